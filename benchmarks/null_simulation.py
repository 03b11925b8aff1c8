"""Simulate studies in which all methods are equally good, and measure the report's errors.

    python -m benchmarks.null_simulation [--studies 10000]

Prints the table of docs/statistics.md. Exits 1 if false claims exceed 5%, or the coverage of an
interval is below 93%, by more than three standard errors.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from analysis.statistics import adjust_p_values_holm, run_paired_t_test, summarise_values

ACCURACY, ALPHA, MIN_COVERAGE = 0.7, 0.05, 0.93
SEED_COUNTS = (2, 3, 5, 10)

type Values = NDArray[np.floating]
"""A row per method, the baseline first, and a column per seed. The true mean is `ACCURACY`."""


def draw_normal(rng: np.random.Generator, seed_count: int) -> Values:
    """Draw two methods' normal values that share each seed's difficulty."""
    values = rng.normal(ACCURACY, 0.04, seed_count) + rng.normal(0, 0.01, (2, seed_count))
    return values.astype(np.float32)


def draw_accuracies(rng: np.random.Generator, seed_count: int, method_count: int = 2) -> Values:
    """Draw accuracies on 50 examples. The methods share their predictions on 45 of them."""
    shared_counts = rng.binomial(45, ACCURACY, seed_count)
    counts = shared_counts + rng.binomial(5, ACCURACY, (method_count, seed_count))
    return counts.astype(np.float32) / np.float32(50)


def draw_with_gaps(rng: np.random.Generator, seed_count: int) -> Values:
    """Draw the accuracies of four methods, of which each value is missing with probability 0.2."""
    values = draw_accuracies(rng, seed_count, method_count=4)
    values[rng.random(values.shape) < 0.2] = math.nan
    return values


SCENARIOS = {"normal": draw_normal, "ties": draw_accuracies, "ties and gaps": draw_with_gaps}


class Rates(NamedTuple):
    """The share of studies with a false claim, and of the printed intervals that cover."""

    false_claims: float
    mean_coverage: float
    difference_coverage: float


def find_claims(values: Values) -> tuple[list[bool], list[tuple[float, float]]]:
    """Return whether each method differs significantly from the baseline, and the intervals."""
    tests = [run_paired_t_test(row, values[0]) for row in values[1:]]
    p_values = adjust_p_values_holm([test.p_value for test in tests])
    return (p_values < ALPHA).tolist(), [test.interval for test in tests]


def simulate_studies(
    draw_values: Callable[[np.random.Generator, int], Values], seed_count: int, study_count: int
) -> Rates:
    """Return the rates over `study_count` studies of `seed_count` seeds each."""
    rng, claim_count = np.random.default_rng(seed_count), 0
    mean_intervals, difference_intervals = [], []
    for _ in range(study_count):
        values = draw_values(rng, seed_count)
        claims, intervals = find_claims(values)
        claim_count += any(claims)
        difference_intervals += intervals
        mean_intervals.append(summarise_values(values[0]).interval)

    def compute_coverage(intervals: list[tuple[float, float]], true_value: float) -> float:
        hits = [low <= true_value <= high for low, high in intervals if not math.isnan(low)]
        return sum(hits) / len(hits)

    coverages = (
        compute_coverage(mean_intervals, ACCURACY),
        compute_coverage(difference_intervals, 0),
    )
    return Rates(claim_count / study_count, *coverages)


def meets_targets(rates: Rates, study_count: int) -> bool:
    """Return whether `rates` meet the targets, within three standard errors."""
    margin = 3 * math.sqrt(ALPHA * (1 - ALPHA) / study_count)
    return rates.false_claims <= ALPHA + margin and min(rates[1:]) >= MIN_COVERAGE - margin


def main() -> int:
    """Run the simulation, and return the exit status."""
    parser = argparse.ArgumentParser(description="Simulate studies under the null hypothesis.")
    parser.add_argument("--studies", type=int, default=10_000, help="for each row of the table")
    study_count, has_passed = parser.parse_args().studies, True
    print("| Values | Seeds | False claims | CI of the mean covers | CI of the difference covers |")
    print("|---|--:|--:|--:|--:|")
    for (name, draw_values), seed_count in itertools.product(SCENARIOS.items(), SEED_COUNTS):
        rates = simulate_studies(draw_values, seed_count, study_count)
        has_passed &= meets_targets(rates, study_count)
        print(f"| {name} | {seed_count} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
