"""Compare two classifiers on the same held-out images. Each image is one paired observation."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05
MIN_DISCORDANT_PAIRS = math.floor(1 - math.log2(SIGNIFICANCE_LEVEL)) + 1
"""With fewer images on which exactly one classifier is correct, no p-value is significant."""

type Outcome = Literal["better", "worse", "no detectable difference"]


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval, in percent or percentage points."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """The result of the paired test on a group of images. The field names are report.json's keys.

    Attributes:
        images: The number of images.
        baseline: The accuracy of the classifier that was trained without generated images.
        augmented: The accuracy of the classifier that was trained with them.
        gained: The number of images on which only the augmented classifier is correct.
        lost: The number of images on which only the baseline classifier is correct.
        difference: The augmented accuracy minus the baseline accuracy.
        p: The p-value of McNemar's test.
        verdict: The outcome for the augmented classifier at SIGNIFICANCE_LEVEL.
    """

    images: int
    baseline: Estimate
    augmented: Estimate
    gained: int
    lost: int
    difference: Estimate
    p: float
    verdict: Outcome  # fixed name


def compare_classifiers(baseline: np.ndarray, augmented: np.ndarray) -> Comparison | None:
    """Compare boolean arrays of each classifier's correctness per image. None if they are empty."""
    if not (image_count := len(baseline)):
        return None
    gained, lost = int((augmented & ~baseline).sum()), int((baseline & ~augmented).sum())
    p_value = compute_mcnemar_p_value(gained, lost)
    direction: Outcome = "better" if gained > lost else "worse"
    return Comparison(
        images=image_count,
        baseline=_estimate_accuracy(baseline),
        augmented=_estimate_accuracy(augmented),
        gained=gained,
        lost=lost,
        difference=estimate_difference(gained, lost, image_count),
        p=p_value,
        verdict=direction if p_value < SIGNIFICANCE_LEVEL else "no detectable difference",
    )


def compute_mcnemar_p_value(gained: int, lost: int) -> float:
    """Return the p-value of McNemar's exact two-sided test for the two discordant counts."""
    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def estimate_difference(gained: int, lost: int, image_count: int) -> Estimate:
    """Return the accuracy difference with Bonett and Price's interval for paired proportions.

    The interval adds one gain and one loss, so it has a positive width without discordant pairs.
    """
    gain_rate, loss_rate = (gained + 1) / (image_count + 2), (lost + 1) / (image_count + 2)
    centre = gain_rate - loss_rate
    standard_error = math.sqrt((gain_rate + loss_rate - centre**2) / (image_count + 2))
    half_width = float(stats.norm.ppf(1 - SIGNIFICANCE_LEVEL / 2)) * standard_error
    low, high = max(-1.0, centre - half_width), min(1.0, centre + half_width)
    return Estimate(100 * (gained - lost) / image_count, 100 * low, 100 * high)


def _estimate_accuracy(is_correct: np.ndarray) -> Estimate:
    """Return the mean of `is_correct` with its Clopper-Pearson interval."""
    result = stats.binomtest(int(is_correct.sum()), len(is_correct))
    low, high = result.proportion_ci(1 - SIGNIFICANCE_LEVEL)
    return Estimate(100 * float(is_correct.mean()), 100 * low, 100 * high)
