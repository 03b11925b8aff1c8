import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch_fidelity.metric_prc import calculate_precision_recall_full

from fsaug.metrics import extractors
from fsaug.metrics import precision_recall as module
from fsaug.metrics.precision_recall import precision_recall


def create_points(seed, count, width=5):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(count, width)))


def compute_manifold_fraction(queries, points, k):
    """Evaluate equation 1 of Kynkäänniemi et al., from differences rather than products."""
    radii = np.sort(cdist(points, points), axis=1)[:, k]
    return (cdist(queries, points) <= radii).any(1).mean()


@pytest.mark.parametrize("k", [1, 3, 5])
@pytest.mark.parametrize("block", [1, 7000, 2**22])
def test_matches_independent_implementations_at_any_block_size(
    digits, network, monkeypatch, k, block
):
    monkeypatch.setattr(module, "_BLOCK_SIZE", block)
    extractor = extractors.from_module(network, "x", "cpu")
    real = extractor.features(digits[:300]).double()
    fake = extractor.features(digits[1000:1200]).double()
    scores = precision_recall(real, fake, k)
    assert 0 < min(scores) < max(scores) < 1
    assert scores == (
        compute_manifold_fraction(fake, real, k),
        compute_manifold_fraction(real, fake, k),
    )
    assert scores == pytest.approx(calculate_precision_recall_full(fake, real, k))


def test_missing_mode_lowers_recall_and_extra_mode_lowers_precision():
    one, two = create_points(0, 200), torch.cat([create_points(1, 200), create_points(2, 200) + 50])
    precision, recall = precision_recall(two, one)
    assert precision > 0.9 and 0.4 < recall <= 0.5
    assert precision_recall(one, two) == (recall, precision)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_copied_images_give_full_precision_and_partial_recall(offset):
    real = create_points(0, 100, 300) + offset
    assert precision_recall(real, real[:5].repeat(10, 1)) == (1.0, 0.05)
    assert precision_recall(real, real) == (1.0, 1.0)


def test_collapsed_generator_gives_zero_and_diverged_gives_nan():
    real = create_points(0, 50)
    assert precision_recall(real, torch.full((20, 5), 1e30)) == (0.0, 0.0)
    assert all(map(math.isnan, precision_recall(real, torch.full((20, 5), math.nan))))


def test_too_few_images_or_neighbours_raise_error():
    with pytest.raises(ValueError, match="at least 4 real images, not 3"):
        precision_recall(create_points(0, 3), create_points(1, 9))
    with pytest.raises(ValueError, match="at least 1"):
        precision_recall(create_points(0, 9), create_points(1, 9), k=0)
