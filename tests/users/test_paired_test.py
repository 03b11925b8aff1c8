"""The paired test and its confidence interval, checked by enumeration and by simulation."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from fsaug.augment.conclusion import format_conclusion
from fsaug.augment.paired_test import (
    compare_classifiers,
    compute_mcnemar_p_value,
    estimate_difference,
)


def make_comparison(gained, lost, image_count):
    rows = np.arange(image_count)
    return compare_classifiers(rows >= gained, (rows < gained) | (rows >= gained + lost))


@pytest.mark.parametrize(
    ("gained", "lost", "expected_prefix"),
    [
        (0, 0, "Generated images made no detectable difference."),
        (5, 0, "Generated images made no detectable difference."),
        (6, 0, "Generated images helped."),
        (12, 5, "Generated images made no detectable difference."),
        (1, 9, "Generated images did harm"),
    ],
)
def test_conclusion_and_p_value_follow_discordant_counts(gained, lost, expected_prefix):
    result = make_comparison(gained, lost, 45)
    assert format_conclusion(result, None)[0].startswith(expected_prefix)
    assert result.augmented.value - result.baseline.value == pytest.approx(result.difference.value)
    assert result.difference.low < result.difference.value < result.difference.high
    tail = sum(math.comb(gained + lost, count) for count in range(min(gained, lost) + 1))
    assert result.p == pytest.approx(min(1, 2 * tail / 2 ** (gained + lost)))


def test_conclusion_reports_small_sample_and_plentiful_loss():
    assert "no difference can be detected" in format_conclusion(make_comparison(4, 0, 4), None)[-1]
    scarce, plentiful = make_comparison(9, 0, 45), make_comparison(0, 20, 400)
    assert "plentiful classes did worse" in format_conclusion(scarce, plentiful)[-1]
    assert format_conclusion(None, None)[0].startswith("Not measured")


@pytest.mark.parametrize("image_count", [10, 45])
def test_interval_coverage_and_type_one_error_rate(image_count):
    counts = [(g, lost) for g in range(image_count + 1) for lost in range(image_count + 1 - g)]
    estimates = [estimate_difference(gained, lost, image_count) for gained, lost in counts]
    low, high = np.array([(estimate.low, estimate.high) for estimate in estimates]).T
    is_significant = np.array([compute_mcnemar_p_value(*c) < 0.05 for c in counts])
    table = [(g, lost, image_count - g - lost) for g, lost in counts]
    for gain_rate, loss_rate in itertools.product([0.01, 0.05, 0.1, 0.2, 0.3], repeat=2):
        probabilities = stats.multinomial.pmf(
            table, image_count, [gain_rate, loss_rate, 1 - gain_rate - loss_rate]
        )
        true_difference = 100 * (gain_rate - loss_rate)
        assert probabilities[(low <= true_difference) & (true_difference <= high)].sum() > 0.92
        assert gain_rate != loss_rate or probabilities[is_significant].sum() <= 0.05


def test_false_positive_rate_with_overlapping_folds():
    """Simulate two equally accurate nearest-mean classifiers on 9 classes of 5 images."""
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(1000):
        images = 0.7 * rng.normal(size=(9, 16)) + rng.normal(size=(5, 9, 16))
        means = (images.sum(0) - images) / 4 + 0.4 * rng.normal(size=(2, 5, 9, 16))
        distances = np.square(images[:, :, None] - means[:, :, None]).sum(-1)
        first, second = distances.argmin(-1) == np.arange(9)
        if compute_mcnemar_p_value((second & ~first).sum(), (first & ~second).sum()) < 0.05:
            false_positive_count += 1
    assert false_positive_count <= 50
