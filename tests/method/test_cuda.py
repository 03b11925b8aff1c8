"""CUDA against the CPU, and CUDA graphs against eager steps. These need no data."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fsaug.metrics import extractors
from fsaug.metrics.frechet import Reference
from fsaug.metrics.precision_recall import precision_recall
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate
from fsaug.training.scoring import RealFeatures, Scorer
from fsaug.training.seeding import create_rng
from tests.method.learner_cases import (
    IMAGES,
    LEARNERS,
    make_classifier,
    make_head_learner,
    run_training,
)
from tests.method.model_factories import (
    TARGETS,
    create_random_images,
    make_flow_learner,
    make_gan,
    make_teacher_learner,
)
from tests.method.studies import (
    SHARED_PROCESS,
    assert_same_trials,
    assert_same_weights,
    run_quickstart,
)

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CPU, CUDA = Placement(), Placement(torch.device("cuda"))
GANS = ["pretraining", "frozen", "biggan"]


def assert_gan_gradients_match_cpu(name, **settings):
    losses, gradients = [], []
    for learner in LEARNERS[name](CPU, precision="fp32"), LEARNERS[name](CUDA, **settings):
        losses.append(torch.stack(learner.compute_gradients(learner.draw_batch(0), True)).cpu())
        gradients.append(
            [
                torch.cat([parameter.grad.flatten().cpu() for parameter in optimizer.parameters])
                for optimizer in (learner.g_optimizer, learner.d_optimizer)
            ]
        )
    assert_close(losses[1], losses[0], rtol=0.02, atol=0)
    tolerance = 0.05 if settings["precision"] == "fp32" else 0.5
    for expected, actual in zip(*gradients, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def assert_replay_and_resume_are_bit_identical(make):
    eager, replayed, resumed = make(CUDA), make(CUDA), make(CUDA)
    eager.runner.enabled = False
    weights, monitor = run_training(replayed)
    assert replayed.runner.enabled and replayed.runner.graphs
    assert_close(weights, run_training(eager)[0], rtol=0, atol=0)
    assert_close(weights, run_training(resumed, monitor.checkpoints[12])[0], rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("name", GANS)
def test_gan_gradients_match_cpu(name, precision):
    assert_gan_gradients_match_cpu(name, precision=precision)


@pytest.mark.parametrize("name", LEARNERS)
def test_replayed_and_resumed_training_equals_eager_training(name):
    assert_replay_and_resume_are_bit_identical(LEARNERS[name])


@pytest.mark.parametrize("name", GANS)
def test_compiled_gan_matches_cpu_and_resumes_exactly(name, caplog):
    settings = {"compile": True, "precision": "fp32"}
    assert_gan_gradients_match_cpu(name, **settings)
    assert_replay_and_resume_are_bit_identical(partial(LEARNERS[name], **settings))
    assert "Continuing without" not in caplog.text


def test_overlapping_trials_equal_separate_ones(tmp_path):
    overrides = ["stages.finetune.params={steps: 60, evaluate_every: 20, cuda_graphs: true}"]
    overrides += ["stages.head.params={epochs: 100, cuda_graphs: true}"]
    separate = run_quickstart(tmp_path / "separate", overrides)
    shared = run_quickstart(tmp_path / "shared", [*overrides, *SHARED_PROCESS])
    assert_same_trials(shared, separate)
    assert_same_weights(shared, separate)


def test_failed_capture_continues_eagerly_with_the_same_weights(caplog):
    def synchronize(gradient):  # a wait in the middle of a backward pass cannot be captured
        gradient.sum().item()

    failing, expected = LEARNERS["pretraining"](CUDA), LEARNERS["pretraining"](CUDA)
    failing.gan.discriminator.blocks[0].conv1.bias.register_hook(synchronize)
    assert_close(run_training(failing)[0], run_training(expected)[0], rtol=0, atol=0)
    assert caplog.text.count("Continuing without CUDA graphs") == 1
    assert expected.runner.graphs and not failing.runner.graphs
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.parametrize("make", [make_flow_learner, partial(make_teacher_learner, neighbours=2)])
def test_flow_and_teacher_gradients_match_cpu(make):
    moments = []
    for placement in (CPU, CUDA):
        learner = make(placement, precision="fp32")
        learner.step(3)  # the teacher relabels first
        moments.append(torch.cat([each.flatten().cpu() for each in learner.optimizer.moments]))
    assert (moments[1] - moments[0]).norm() < 0.05 * moments[0].norm()


def test_head_weights_match_cpu():
    weights = [run_training(make_head_learner(placement))[0] for placement in (CPU, CUDA)]
    assert_close(*weights, check_device=False, rtol=1e-3, atol=1e-7)


def test_fp32_features_are_not_rounded_to_tf32():
    backbone = make_classifier().backbone
    cpu, cuda = (extractors.from_module(backbone, "x", d).features(IMAGES) for d in ("cpu", "cuda"))
    assert (cuda - cpu).norm() < 2e-5 * cpu.norm()


def test_generated_images_match_cpu_across_batch_boundaries():
    outputs = []
    for placement in (CPU, CUDA):
        generator = make_gan("resnet").generator.to(placement.device)
        chunks = generate(generator, torch.tensor(TARGETS), 700, 0, placement)
        outputs.append([torch.cat(parts).cpu() for parts in zip(*chunks, strict=True)])
    assert_close(outputs[1], outputs[0], rtol=0, atol=0.05)


def test_metrics_of_the_same_features_match_cpu():
    real, fake = torch.randn(2, 300, 40, generator=create_rng(0))
    cpu, cuda = (
        (Reference.fit(x, "x").distance(y, "x"), *precision_recall(x, y))
        for x, y in [(real, fake), (real.cuda(), fake.cuda())]
    )
    assert cuda == pytest.approx(cpu, rel=1e-9)


@pytest.mark.parametrize("on_device", [False, True])
def test_scores_match_cpu(on_device):
    scores = []
    for placement, precision in [(CPU, "fp32"), (CUDA, "auto")]:
        dtype = placement.resolve_dtype(precision)
        extractor = extractors.from_module(make_classifier().backbone, "x", placement.device, dtype)
        images, labels = create_random_images(100, 1), torch.tensor(TARGETS * 50)
        real = RealFeatures.measure(images, labels, extractor)
        generator = make_gan("resnet").generator.to(placement.device)
        scorer = Scorer(real, extractor, 0, placement, precision, on_device)
        scores.append(scorer.compute_scores(generator, recall_weight=0.5))
    assert scores[1]["fid"] == pytest.approx(scores[0]["fid"], rel=0.05)
    assert scores[1]["pr_score"] == pytest.approx(scores[0]["pr_score"], abs=0.05)


@pytest.mark.parametrize("name", LEARNERS)
def test_steps_do_not_synchronize_with_the_device(name):
    learner = LEARNERS[name](CUDA)
    for number in range(12):  # a capture synchronizes once
        learner.step(number)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for number in range(12, 18):
            learner.step(number)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.isfinite().all() for weight in learner.weights().values())
