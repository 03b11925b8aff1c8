import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fsaug.training.head import HeadLearner, HeadTraining, compute_accuracy
from fsaug.training.linear import fit_linear_discriminant
from fsaug.training.seeding import create_rng
from fsaug.training.views import StoredViews, ViewSettings, create_fresh_views, stack_views
from fsaug.transforms import to_float
from tests.method.model_factories import create_random_images

IMAGES, LABELS = create_random_images(6, 1), torch.arange(6) % 3


def extract_pixels(images):
    return images[:, 0, 9, :8]


def create_views(**settings):
    return create_fresh_views(extract_pixels, IMAGES, LABELS, ViewSettings(**settings), seed=0)


def test_without_augmentation_every_view_is_the_images():
    assert torch.equal(create_views()(3).features, extract_pixels(to_float(IMAGES)))


def test_mixup_mixes_images_as_it_mixes_labels():
    view = create_fresh_views(
        extract_pixels, IMAGES, torch.arange(6), ViewSettings(mixup=1.0), seed=0
    )(0)
    plain, share = extract_pixels(to_float(IMAGES)), view.partner_share[:, None]
    assert_close(view.features, (1 - share) * plain + share * plain[view.partner_labels])
    assert not torch.equal(view.features, plain)


def test_stored_views_are_fresh_views_of_the_same_image():
    fresh = create_views(min_scale=0.5)
    stored = StoredViews(stack_views(fresh, 4), seed=0)
    for image in range(6):
        shown = {tuple(stored(epoch).features[image].tolist()) for epoch in range(40)}
        assert shown == {tuple(fresh(view).features[image].tolist()) for view in range(4)}
        assert len(shown) == 4


@pytest.mark.parametrize("batch_size", [4, 64])
def test_head_follows_plain_cross_entropy_with_soft_labels(batch_size):
    source = create_views(min_scale=0.5, mixup=0.5)
    settings = HeadTraining(lr=0.01, batch_size=batch_size)
    learner = HeadLearner(8, 3, [source], settings, 0, torch.device("cpu"))
    weight, bias = torch.zeros(3, 8, requires_grad=True), torch.zeros(3, requires_grad=True)
    with torch.no_grad():  # from zero, the bias's gradient is rounding noise that Adam magnifies
        learner.layer["bias"].copy_(bias.copy_(torch.tensor([0.1, 0.0, -0.2])))
    adam = torch.optim.Adam([weight, bias], 0.01)
    for epoch in range(5):
        view = source(epoch)
        share = view.partner_share[:, None]
        soft = (1 - share) * F.one_hot(view.labels, 3) + share * F.one_hot(view.partner_labels, 3)
        for rows in torch.randperm(6, generator=create_rng(0, "order", epoch)).split(batch_size):
            F.cross_entropy(F.linear(view.features[rows], weight, bias), soft[rows]).backward()
            adam.step()
            adam.zero_grad()
        learner.step(epoch)
    assert_close(learner.weights(), {"weight": weight, "bias": bias})


def test_a_resumed_head_is_bit_identical():
    sources, settings = [create_views(min_scale=0.5)], HeadTraining(batch_size=4)
    whole, resumed = (HeadLearner(8, 3, sources, settings, 0, torch.device("cpu")) for _ in "ab")
    whole.step(0)
    resumed.load_state_dict(whole.state_dict())
    for learner in (whole, resumed):
        learner.step(1)
    assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)


def test_accuracy_is_a_percentage_and_does_not_hide_nan():
    logits = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    assert compute_accuracy(logits, torch.tensor([0, 0, 1, 0])) == 75
    assert math.isnan(compute_accuracy(logits * math.nan, torch.zeros(4)))


@pytest.mark.parametrize("count", [9, 300])  # fewer images than features, and more
def test_linear_discriminant_separates_classes_despite_dead_features(count):
    labels = torch.arange(count) % 3
    features = torch.randn(count, 20, generator=create_rng(0)) + 10 * F.one_hot(labels, 20) + 5
    features[:, -1] = 0
    assert (
        compute_accuracy(F.linear(features, *fit_linear_discriminant(features, labels, 3)), labels)
        == 100
    )
