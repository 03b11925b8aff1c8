"""Statistics over seeds, as pure functions on arrays.

A value that is not finite represents a seed without a result. A statistic that cannot be computed
from the remaining values is NaN.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special  # scipy.stats takes three times as long to import

from analysis.rounding import compute_tie_range, compute_tolerances

TARGET_POWER = 0.8
"""The statistical power for which `estimate_seed_count` solves."""
MAX_SEED_COUNT = 1000
"""The largest seed count that `estimate_seed_count` considers."""
_NO_INTERVAL = (math.nan, math.nan)


@dataclass(frozen=True)
class Summary:
    """The mean and standard deviation of `n` values."""

    n: int
    mean: float
    std: float
    interval: tuple[float, float]
    """The confidence interval of the mean."""


@dataclass(frozen=True)
class DifferenceTest(Summary):
    """The summary of `n` paired differences, with the test of whether their mean is zero.

    If not `is_paired`, `mean` is the difference of two means and `n` the smaller sample's size.
    """

    p_value: float
    positive_count: int
    negative_count: int
    is_paired: bool = True


@dataclass(frozen=True)
class VarianceShares:
    """Fractions of the total sum of squares, over the `n` seeds that have every value."""

    n: int
    seed: float
    condition: float
    residual: float


def compute_scale(values: Iterable[float]) -> float:
    """Return a power of two by which to divide the finite `values`, so that no sum overflows."""
    return math.ldexp(1, math.frexp(max(map(abs, values), default=0))[1] - 1)


def compute_mean(values: Sequence[float]) -> float:
    """Compute the mean of one or more finite `values` of any magnitude."""
    scale = compute_scale(values)
    if min(values) == max(values):  # rounding in the sum could give another value
        return values[0]
    return math.fsum(value / scale for value in values) / len(values) * scale


def summarise_values(values: ArrayLike, ddof: int = 1, confidence: float = 0.95) -> Summary:
    """Compute the mean, the standard deviation and Student's t interval of the mean.

    Args:
        values: One value per seed.
        ddof: 1 for the sample deviation, 0 for the population deviation. The interval always uses
            the sample deviation.
        confidence: The confidence level of the interval.

    Returns:
        The summary of the finite values. With fewer than two, the deviation and interval are NaN.
        If all are tied, so is the interval: ties on a few seeds do not show an exact mean.
    """
    sample = list(filter(math.isfinite, np.asarray(values, dtype=float).tolist()))
    if (n := len(sample)) < 2:
        return Summary(n, sample[0] if n else math.nan, math.nan, _NO_INTERVAL)
    mean = compute_mean(sample)
    if max(sample) - min(sample) <= max(compute_tolerances([sample])):
        return Summary(n, mean, 0.0, _NO_INTERVAL)
    scale = compute_scale(sample)
    norm = math.hypot(*(value / scale - mean / scale for value in sample))
    margin = float(special.stdtrit(n - 1, (1 + confidence) / 2)) * norm / math.sqrt(n * (n - 1))
    interval = mean - margin * scale, mean + margin * scale
    return Summary(n, mean, norm / math.sqrt(n - ddof) * scale, interval)


def run_paired_t_test(
    values: ArrayLike, baseline_values: ArrayLike, confidence: float = 0.95
) -> DifferenceTest:
    """Run the two-sided paired t-test on `values - baseline_values`.

    If all differences are equal up to rounding, the t-test would give p = 0 from as few as two
    seeds. The sign test is used then, and the interval is NaN. A difference within rounding error
    counts as zero.

    Args:
        values: One value per seed.
        baseline_values: The values to subtract, in the same order of seeds.
        confidence: The confidence level of the interval.

    Returns:
        The result over the seeds that have both values. With fewer than two, the p-value is NaN.
    """
    pairs = np.array([values, baseline_values], dtype=float)
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if (n := pairs.shape[1]) == 0:
        return DifferenceTest(0, math.nan, math.nan, _NO_INTERVAL, math.nan, 0, 0)
    table = pairs.tolist()
    scale = 4.0 if np.abs(pairs).max() > 1e300 else 1.0  # so that no difference overflows
    differences = [
        first / scale - second / scale if abs(first - second) > tolerance else 0.0
        for first, second, tolerance in zip(*table, compute_tolerances(table), strict=True)
    ]
    sign_counts = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
    summary = summarise_values(differences, confidence=confidence)
    mean, std = summary.mean * scale, summary.std * scale
    if n < 2:
        return DifferenceTest(n, mean, math.nan, _NO_INTERVAL, math.nan, *sign_counts)
    if std == 0 or max(differences) - min(differences) <= compute_tie_range(table, mean) / scale:
        p_value = 2.0 ** (1 - n) if n in sign_counts else 1.0
        return DifferenceTest(n, mean, 0.0, _NO_INTERVAL, p_value, *sign_counts)
    p_value = 2 * float(special.stdtr(n - 1, -abs(summary.mean) / summary.std * math.sqrt(n)))
    interval = summary.interval[0] * scale, summary.interval[1] * scale
    return DifferenceTest(n, mean, std, interval, p_value, *sign_counts)


def run_welch_t_test(
    values: ArrayLike, baseline_values: ArrayLike, confidence: float = 0.95
) -> DifferenceTest:
    """Run Welch's two-sided t-test on two samples from different seeds.

    If each sample is constant, the permutation test is used instead, and the interval is NaN.

    Args:
        values: One value per seed, at least two of them finite.
        baseline_values: The sample whose mean is subtracted, with at least two finite values.
        confidence: The confidence level of the interval.

    Returns:
        The result, whose `std` is the root of the sum of the two variances.
    """
    first, second = summarise_values(values), summarise_values(baseline_values)
    n, mean = min(first.n, second.n), first.mean - second.mean
    if abs(mean) <= compute_tolerances([[first.mean], [second.mean]])[0]:
        mean = 0.0
    if (std := math.hypot(first.std, second.std)) == 0:
        p_value = min(1.0, 2 / math.comb(first.n + second.n, n)) if mean else 1.0
        return DifferenceTest(n, mean, 0.0, _NO_INTERVAL, p_value, 0, 0, is_paired=False)
    error = math.hypot(*(s.std / math.sqrt(s.n) for s in (first, second)))
    freedom = 1 / sum((s.std / error) ** 4 / (s.n**2 * (s.n - 1)) for s in (first, second))
    margin = float(special.stdtrit(freedom, (1 + confidence) / 2)) * error
    p_value = 2 * float(special.stdtr(freedom, -abs(mean) / error))
    interval = mean - margin, mean + margin
    return DifferenceTest(n, mean, std, interval, p_value, 0, 0, is_paired=False)


def adjust_p_values_holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Apply Holm's step-down correction for multiple comparisons.

    Args:
        p_values: One p-value per test. A NaN is a planned test without a result: it stays NaN and
            counts towards the size of the family.

    Returns:
        The adjusted p-values, in the order of `p_values`.
    """
    raw = np.asarray(p_values, dtype=float)
    order = np.argsort(raw)
    adjusted = np.empty_like(raw)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(adjusted, 1.0)


def compute_power(effect_size: float, n: int, alpha: float) -> float:
    """Compute the power of a two-sided one-sample t-test.

    Args:
        effect_size: The true mean, in standard deviations.
        n: The number of seeds, at least 2.
        alpha: The significance level.

    Returns:
        The probability that the test rejects a mean of zero.
    """
    critical_value = special.stdtrit(n - 1, 1 - alpha / 2)
    noncentrality = abs(effect_size) * math.sqrt(n)
    cdf = special.nctdtr(n - 1, noncentrality, [critical_value, -critical_value])
    upper, lower = np.nan_to_num(cdf)  # SciPy returns NaN where a tail probability underflows
    return float(1 - upper + lower)


def estimate_seed_count(mean: float, std: float, alpha: float) -> float:
    """Estimate the total number of seeds at which `run_paired_t_test` has `TARGET_POWER`.

    Args:
        mean: The assumed true mean of the paired differences.
        std: Their assumed true standard deviation. If 0, the count is that of the sign test.
        alpha: The significance level.

    Returns:
        The smallest sufficient count, infinity if it exceeds `MAX_SEED_COUNT`, or NaN if `mean` or
        `std` is not finite.
    """
    if not (math.isfinite(mean) and math.isfinite(std)):
        return math.nan
    if mean == 0:
        return math.inf
    if std == 0:
        return math.floor(1 - math.log2(alpha)) + 1
    counts = range(2, MAX_SEED_COUNT + 1)
    index = bisect_left(counts, TARGET_POWER, key=lambda n: compute_power(mean / std, n, alpha))
    return counts[index] if index < len(counts) else math.inf


def compute_variance_shares(table: ArrayLike) -> VarianceShares:
    """Run a two-way analysis of variance, without replication.

    Args:
        table: A row per seed and a column per condition. A row with a missing value is ignored.

    Returns:
        The shares of the sum of squares. They are NaN if fewer than two rows or columns remain, or
        if all values are equal.
    """
    values = np.asarray(table, dtype=float)
    values = values[np.isfinite(values).all(axis=1)]
    if min(values.shape) < 2 or values.min() == values.max():
        return VarianceShares(len(values), math.nan, math.nan, math.nan)
    values = values / compute_scale(values.flat)
    values -= values.mean()
    values /= np.abs(values).max()
    total = float((values**2).sum())
    seed = values.shape[1] * float((values.mean(axis=1) ** 2).sum()) / total
    condition = values.shape[0] * float((values.mean(axis=0) ** 2).sum()) / total
    return VarianceShares(len(values), seed, condition, max(0.0, 1 - seed - condition))
