"""Compare two ranks, started by the harness, with each other and with a single process."""

import pytest
import torch
from torch.testing import assert_close

import sweep
from fsaug.studies import load_study
from fsaug.training.placement import Placement
from tests.method import rank_probe
from tests.method.model_factories import make_gan, make_learner
from tests.method.studies import TINY

DISTRIBUTED_STAGES = ["classifier", "gan", "finetune"]
PROBE = """{run: 'tests.method.rank_probe:record_rank_state',
across: {case: [pretraining, frozen, biggan]},
select: {metric: loss, mode: min}, stop: {patience: 2}}"""
parametrize_gan_cases = pytest.mark.parametrize("case", rank_probe.GAN_CASES)


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    ranks = [
        f"stages.{stage}.resources={{ranks: 2, gpus: 0}}"
        for stage in [*DISTRIBUTED_STAGES, "probe"]
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(pytestconfig.rootpath)
        study = load_study("quickstart", [*TINY, f"stages.probe={PROBE}", *ranks])
        return sweep.run(study, tmp_path_factory.mktemp("ranks"), quiet=True)


def load_rank_states(results, case="pretraining"):
    trial_directory = results.selected("probe", 0, case=case).dir
    return [torch.load(trial_directory / f"rank{rank}.pt") for rank in (0, 1)]


def test_builtin_stages_run_on_two_ranks(results):
    assert results.ok
    tuned = results.selected("finetune", 0, method="gan-semi").metrics
    on_one_rank = results.selected("samples", 0, method="gan-semi").metrics
    assert tuned["fid"] == pytest.approx(on_one_rank["fid"], rel=1e-6)


@parametrize_gan_cases
def test_ranks_get_disjoint_shards_of_global_batch(results, case):
    first, second = (rank["batch"] for rank in load_rank_states(results, case))
    kind, settings = rank_probe.GAN_CASES[case]
    global_batch = make_learner(make_gan(kind), **settings).draw_batch(0)
    assert not torch.equal(first["real"], second["real"])
    assert torch.equal(torch.cat([first["z"], second["z"]]), global_batch.z)
    assert_close(torch.cat([first["real"][:4], second["real"][:4]]), global_batch.real[:8])


@parametrize_gan_cases
def test_ranks_have_equal_weights_and_stop_step(results, case):
    first, second = load_rank_states(results, case)
    assert first["steps"] == second["steps"] == (2, 4)
    for weights in ("last", "best"):
        assert_close(first[weights], second[weights], rtol=0, atol=0)


@parametrize_gan_cases
def test_gan_gradients_match_single_process(results, case):
    expected = rank_probe.compute_gan_gradients(case, Placement())
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert_close(
        load_rank_states(results, case)[1]["gradients"], expected, rtol=1e-3, atol=1e-4 * largest
    )


def test_classifier_normalises_over_the_global_batch(results):
    expected = rank_probe.compute_classifier_state(Placement())
    assert_close(load_rank_states(results)[1]["classifier"], expected, rtol=1e-3, atol=1e-5)


def test_flow_gradients_match_single_process(results):
    expected = rank_probe.compute_flow_gradients(Placement())
    assert_close(load_rank_states(results)[1]["flow"], expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("count", [10, 150])  # with 10 images, one rank generates none
def test_scores_are_independent_of_rank_count(results, count):
    first, second = (rank["scores"][count] for rank in load_rank_states(results))
    assert first == second == pytest.approx(rank_probe.compute_scores(count, Placement()), rel=1e-6)
