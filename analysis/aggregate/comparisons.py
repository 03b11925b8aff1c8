"""Paired comparisons between groups that differ in one condition."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analysis import statistics
from analysis.aggregate.groups import Group
from analysis.aggregate.study_index import MetricSeries, StudyIndex
from analysis.aggregate.values import make_conditions_key
from analysis.settings import is_same_value


@dataclass(frozen=True, eq=False)
class ComparisonSet:
    """Groups that differ only in the compared condition."""

    conditions: Mapping[str, Any]
    """The values of the other conditions."""
    groups: list[Group]


@dataclass(frozen=True)
class Comparison:
    """The paired test of one metric between `group` and `reference`."""

    comparison_set: ComparisonSet
    group: Group
    reference: Group
    """The subtracted group: the baseline, or the second value of a contrast."""
    differences: NDArray[np.float64]
    """The difference on each seed, or NaN."""
    test: statistics.DifferenceTest
    adjusted_p: float
    """The p-value after Holm's correction over all comparisons of the metric."""
    is_significant: bool
    required_seeds: float
    """The result of `estimate_seed_count` at the Bonferroni-corrected significance level."""
    is_provisional: bool
    is_mixed: bool
    """Whether the values of `group` were measured by more than one instrument."""
    incomparable_count: int
    """The number of seeds omitted because the two groups' instruments differ."""


def split_groups(groups: Sequence[Group], compare: str | None) -> list[ComparisonSet]:
    """Partition `groups` by all their conditions except `compare`.

    A group that lacks a condition of the other groups, such as a baseline without the generator's
    `sigma`, is added to the set of each value of that condition.
    """
    sets: dict[frozenset[tuple[str, str]], ComparisonSet] = {}
    for group in groups:
        conditions = {name: value for name, value in group.conditions.items() if name != compare}
        key = make_conditions_key(conditions)
        sets.setdefault(key, ComparisonSet(conditions, [])).groups.append(group)
    max_length = max(map(len, sets), default=0)
    for key in sorted((key for key in sets if len(key) < max_length), key=len, reverse=True):
        if supersets := [superset for other_key, superset in sets.items() if key < other_key]:
            shared_groups = sets.pop(key).groups
            for superset in supersets:
                superset.groups[:0] = shared_groups
    return list(sets.values())


def compare_groups(
    index: StudyIndex, sets: Sequence[ComparisonSet], compare: str | None, metric: str
) -> list[Comparison]:
    """Test `metric` in each of `sets`: every group against the baseline, then the contrasts."""
    confidence = index.settings.confidence
    pairs = [(s, *pair) for s in sets for pair in _iter_pairs(index, s.groups, compare, metric)]
    tests = [_run_test(series, reference, confidence) for _, series, reference in pairs]
    p_values = statistics.adjust_p_values_holm([test.p_value for test in tests]).tolist()
    bonferroni_alpha = (1 - confidence) / max(len(pairs), 1)
    return [
        Comparison(
            comparison_set=comparison_set,
            group=series.group,
            reference=reference.group,
            differences=_subtract_values(_mask_incomparable(series, reference), reference.values),
            test=test,
            adjusted_p=p,
            is_significant=p < 1 - confidence,
            required_seeds=statistics.estimate_seed_count(test.mean, test.std, bonferroni_alpha)
            if test.is_paired
            else math.nan,
            is_provisional=bool(series.provisional_seeds or reference.provisional_seeds),
            is_mixed=series.is_mixed,
            incomparable_count=_count_incomparable(series, reference),
        )
        for (comparison_set, series, reference), test, p in zip(pairs, tests, p_values, strict=True)
    ]


def find_winners(
    index: StudyIndex, sets: Sequence[ComparisonSet], metric: str, direction: int
) -> dict[ComparisonSet, Group]:
    """Find, in each of `sets`, the group that is significantly better than every other.

    A set with missing or provisional results has no winner. The best group is chosen after seeing
    the data, so Bonferroni's correction is applied over all pairs of groups.
    """
    pair_count = sum(math.comb(len(comparison_set.groups), 2) for comparison_set in sets)
    winners, confidence = {}, index.settings.confidence
    for comparison_set in sets:
        series = [index.get_series(group, metric) for group in comparison_set.groups]
        if len(series) < 2 or any(s.gaps or s.provisional_seeds for s in series):
            continue
        best = max(series, key=lambda s: direction * s.summary.mean)
        tests = (_run_test(best, other, confidence) for other in series if other is not best)
        if not any(_count_incomparable(best, other) for other in series) and all(
            direction * test.mean > 0 and test.p_value * pair_count < 1 - confidence
            for test in tests
        ):
            winners[comparison_set] = best.group
    return winners


def _iter_pairs(
    index: StudyIndex, groups: Sequence[Group], compare: str | None, metric: str
) -> Iterator[tuple[MetricSeries, MetricSeries]]:
    """Yield the series of each comparison among `groups`, with that of its reference group."""
    if index.settings.baseline is None or compare is None:
        return
    series = [index.get_series(group, metric) for group in groups if group.is_applicable(metric)]

    def filter_series(value: Any) -> list[MetricSeries]:
        return [s for s in series if is_same_value(s.group.conditions.get(compare), value)]

    pairs = list(product(series, filter_series(index.settings.baseline)))
    for value, reference_value in index.settings.contrasts:
        pairs += product(filter_series(value), filter_series(reference_value))
    yield from (pair for pair in pairs if pair[0] is not pair[1])


def _run_test(series: MetricSeries, other: MetricSeries, level: float) -> statistics.DifferenceTest:
    """Pair the seeds, unless the groups are of runs that planned fewer than two of the same."""
    if (
        len({*series.group.seeds} & {*other.group.seeds})
        < 2
        <= min(series.summary.n, other.summary.n)
        and len({*series.instruments, *other.instruments} - {None}) < 2
    ):
        return statistics.run_welch_t_test(series.values, other.values, level)
    return statistics.run_paired_t_test(_mask_incomparable(series, other), other.values, level)


@np.errstate(over="ignore")
def _subtract_values(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> NDArray[np.float64]:
    return first - second


def _count_incomparable(series: MetricSeries, other: MetricSeries) -> int:
    is_pair = np.isfinite(series.values) & np.isfinite(other.values)
    return int((is_pair & np.isnan(_mask_incomparable(series, other))).sum())


def _mask_incomparable(series: MetricSeries, other: MetricSeries) -> NDArray[np.float64]:
    """Return the values of `series`, with NaN where `other` has a different instrument."""
    is_comparable = [a == b for a, b in zip(series.instruments, other.instruments, strict=True)]
    return np.where(is_comparable, series.values, math.nan)
