import copy

import pytest
import torch
from torch.testing import assert_close

from fsaug.models.flow import Flow, FlowArchitecture
from fsaug.models.storage import load_flow, save_generator
from fsaug.training.flow import FlowLearner, FlowTraining
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate
from fsaug.training.seeding import create_rng, seed_initialisation
from fsaug.transforms import to_float
from tests.method.model_factories import TARGETS, create_random_images, make_flow_learner


def generate_images(flow, classes, count):
    images, labels = zip(*generate(flow, torch.tensor(classes), count, 0, Placement()), strict=True)
    return torch.cat(images), torch.cat(labels)


def test_solver_samples_gaussian_given_exact_estimates():
    """For Gaussian pixels the best estimate has a closed form."""
    mean, deviation = 0.2, 0.15

    def estimate_image(state, time, labels):
        t = time.view(-1, 1, 1, 1)
        gain = t * deviation**2 / ((t * deviation) ** 2 + (1 - t) ** 2)
        return mean + gain * (state - t * mean)

    flow = Flow(FlowArchitecture(width=1, solver_steps=200), 1, 1)
    flow.estimate_image = estimate_image
    images, _ = generate_images(flow, [0], 32)
    assert float(images.mean()) == pytest.approx(mean, abs=0.005)
    assert float(images.std()) == pytest.approx(deviation, rel=0.05)


def test_training_learns_both_modes_of_each_class():
    """Class 0 has a dark upper half and class 1 a bright one. The lower half is dark or bright."""
    labels, lower = torch.arange(32) % 2, torch.arange(32) // 2 % 2
    halves = 255 * torch.stack([labels, lower], 1).to(torch.uint8)
    images = halves.repeat_interleave(16, 1)[:, None, :, None].expand(-1, 1, 32, 32)
    with seed_initialisation(0):
        flow = Flow(FlowArchitecture(width=8), 1, 2)
    settings = FlowTraining(steps=200, batch_size=8, lr=5e-3, precision="fp32")
    learner = FlowLearner(flow, settings, images, labels, 0, Placement())
    for number in range(settings.steps):
        learner.step(number)
    images, labels = generate_images(flow, [0, 1], 64)
    upper, lower = images[:, 0, :16].mean((1, 2)), images[:, 0, 16:].mean((1, 2))
    assert_close(upper, 2.0 * labels - 1, rtol=0, atol=0.15)
    assert (lower > 0.5).sum() > 16 and (lower < -0.5).sum() > 16


def test_learner_updates_only_means_of_its_classes():
    flow = make_flow_learner().sampler
    before, images = flow.means.clone(), create_random_images(4, 1, seed=3)
    FlowLearner(flow, FlowTraining(), images, torch.tensor([2, 2, 2, 3]), 0, Placement())
    assert_close(flow.means[2:4], torch.stack([to_float(images[:3]).mean(0), to_float(images[3])]))
    assert torch.equal(flow.means[TARGETS], before[TARGETS])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resume_is_bit_identical(precision):
    uninterrupted, resumed = (make_flow_learner(precision=precision) for _ in range(2))
    for number in range(5):
        if number == 2:
            resumed.load_state_dict(copy.deepcopy(uninterrupted.state_dict()))
        uninterrupted.step(number)
        if number >= 2:
            resumed.step(number)
    assert_close(resumed.weights(), uninterrupted.weights(), rtol=0, atol=0)


def test_loaded_rgb_flow_generates_identical_images(tmp_path):
    learner = make_flow_learner(channels=3)
    learner.step(0)
    save_generator(tmp_path / "flow.pt", learner.sampler)
    noise, labels = torch.randn(2, 3, 32, 32, generator=create_rng(0)), torch.tensor(TARGETS)
    images = load_flow(tmp_path / "flow.pt")(noise, labels)
    assert torch.equal(images, learner.sampler(noise, labels)) and images.abs().max() <= 1
