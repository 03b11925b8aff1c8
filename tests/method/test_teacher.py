import copy

import pytest
import torch
from torch.testing import assert_close

from fsaug.models.classifier import Classifier
from fsaug.training.pseudo_labels import (
    average_over_neighbours,
    compute_class_offsets,
    find_nearest_neighbours,
)
from fsaug.training.seeding import create_rng, seed_initialisation
from tests.method.model_factories import create_random_images, make_teacher_learner


def test_class_offsets_balance_only_confused_classes():
    labels = torch.tensor([0] * 100 + [1] * 100 + [2] * 400)
    logits = torch.randn(600, 3, generator=create_rng(0))
    logits[:200, 0] += 20 + 2  # this bias assigns most of class 1 to class 0
    logits[:200, 1] += 20
    logits[200:, 2] += 20
    assert (logits.argmax(1) == 0).sum() > 170
    predictions = (logits + compute_class_offsets(logits, 10.0)).argmax(1)
    assert 88 < (predictions == 0).sum() < 120
    assert torch.equal(predictions == 2, labels == 2)
    assert not compute_class_offsets(logits, 0.0).any()


@pytest.mark.parametrize("kind", ["small", "resnet18"])
def test_nearest_neighbour_is_perturbed_copy(kind):
    images = create_random_images(6, 1)
    with seed_initialisation(0):
        network = Classifier(kind, 1, 2)
    neighbours = find_nearest_neighbours(network, torch.cat([images, images | 3]), 50)
    assert neighbours.shape == (12, 11)
    assert neighbours[:, 0].tolist() == [*range(6, 12), *range(6)]


def test_neighbour_average_takes_two_hops():
    logits, neighbours = torch.tensor([[4.0], [0], [8]]), torch.tensor([[1, 2], [0, 2], [0, 1]])
    assert average_over_neighbours(logits, neighbours).flatten().tolist() == [4, 3, 5]


def test_relabelling_preserves_support_labels():
    learner = make_teacher_learner()
    learner.classifier.output.bias.data[0] = 100
    learner.step(3)
    assert torch.equal(learner.targets[:3], torch.eye(3))
    assert (learner.targets[3:].argmax(1) == 0).all()


@pytest.mark.parametrize("resume_step", [2, 3, 4])
def test_resume_around_relabelling_is_bit_identical(resume_step):
    uninterrupted, resumed = make_teacher_learner(), make_teacher_learner()
    for number in range(7):
        if number == resume_step:
            uninterrupted.weights()  # an evaluation must not change the state
            resumed.load_state_dict(copy.deepcopy(uninterrupted.state_dict()))
        uninterrupted.step(number)
        if number >= resume_step:
            resumed.step(number)
    assert_close(resumed.weights(), uninterrupted.weights(), rtol=0, atol=0)
