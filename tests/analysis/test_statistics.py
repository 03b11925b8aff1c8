import math

import numpy as np
import pytest
from scipy import stats

from analysis.statistics import (
    adjust_p_values_holm,
    compute_power,
    compute_variance_shares,
    estimate_seed_count,
    run_paired_t_test,
    summarise_values,
)

NAN = math.nan
# Section S7.6 of the paper: each seed's selected value, with the published mean and deviation.
PAPER_VALUES = [
    ([0.6, 0.2, 0.8, 0.6, 0.8], "0.60 ± 0.22"),
    ([0.1] * 5, "0.10 ± 0.00"),
    ([15, 5, 5, 10, 20], "11.00 ± 5.83"),
    ([50, 10, 50, 20, 10], "28.00 ± 18.33"),
    ([0.8, 0.6, 0.8, 0.4, 0.6], "0.64 ± 0.15"),
    ([5, 10, 10, 20, 15], "12.00 ± 5.10"),
    ([10, 10, 20, 50, 50], "28.00 ± 18.33"),
    ([0.8, 0.4, 0.8, 0.8, 0.4], "0.64 ± 0.20"),
    ([5, 5, 10, 10, 20], "10.00 ± 5.48"),
    ([20, 20, 20, 20, 50], "26.00 ± 12.00"),
]


@pytest.mark.parametrize(("values", "expected_text"), PAPER_VALUES)
def test_population_std_matches_paper(values, expected_text):
    summary = summarise_values(values, ddof=0)
    assert f"{summary.mean:.2f} ± {summary.std:.2f}" == expected_text


@pytest.mark.parametrize("n", [2, 3, 5, 40])
@pytest.mark.parametrize("confidence", [0.9, 0.95])
def test_summary_and_paired_test_match_scipy(n, confidence):
    a, b = np.random.default_rng(n).normal(90, 4, (2, n))
    summary = summarise_values(a, confidence=confidence)
    assert (summary.n, summary.mean, summary.std) == pytest.approx((n, a.mean(), stats.tstd(a)))
    interval = stats.t.interval(confidence, n - 1, a.mean(), stats.sem(a))
    assert summary.interval == pytest.approx(interval)

    actual, expected = run_paired_t_test(a, b, confidence), stats.ttest_rel(a, b)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(expected.confidence_interval(confidence))
    assert (actual.positive_count, actual.negative_count) == ((a > b).sum(), (a < b).sum())


def test_ddof_does_not_change_interval():
    sample, population = summarise_values([1, 2, 6]), summarise_values([1, 2, 6], ddof=0)
    assert population.std < sample.std
    assert population.interval == sample.interval


@pytest.mark.parametrize("n", [2, 5])
def test_intervals_have_95_percent_coverage(n):
    rng = np.random.default_rng(0)
    draw_count, mean_hits, difference_hits = 4000, 0, 0
    for _ in range(draw_count):
        split = rng.normal(90, 4, n)
        summary = summarise_values(split)
        test = run_paired_t_test(split + rng.normal(1, 0.5, n), split)
        mean_hits += summary.interval[0] <= 90 <= summary.interval[1]
        difference_hits += test.interval[0] <= 1 <= test.interval[1]
    assert mean_hits / draw_count == pytest.approx(0.95, abs=0.012)
    assert difference_hits / draw_count == pytest.approx(0.95, abs=0.012)


def test_holm_bounds_familywise_error_with_shared_baseline():
    rng = np.random.default_rng(1)
    raw_count = corrected_count = 0
    for _ in range(1500):
        baseline, *methods = rng.normal(90, 4, 5) + rng.normal(0, 0.5, (7, 5))
        p = np.array([run_paired_t_test(method, baseline).p_value for method in methods])
        raw_count += (p < 0.05).any()
        corrected_count += (adjust_p_values_holm(p) < 0.05).any()
    assert corrected_count / 1500 <= 0.055 < 0.15 < raw_count / 1500


def test_holm_matches_known_values():
    assert adjust_p_values_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )
    assert adjust_p_values_holm([0.6, 0.7]) == pytest.approx([1, 1])
    assert adjust_p_values_holm([NAN, 0.02]) == pytest.approx([NAN, 0.04], nan_ok=True)
    assert len(adjust_p_values_holm([])) == 0


@pytest.mark.parametrize("ddof", [0, 1])
def test_std_is_nan_below_two_values(ddof):
    empty, single = summarise_values([NAN, math.inf], ddof), summarise_values([NAN, 3.0], ddof)
    assert (empty.n, single.n, single.mean) == (0, 1, 3.0)
    assert np.isnan([empty.mean, empty.std, single.std, *single.interval]).all()
    assert summarise_values([]).n == 0


def test_std_is_zero_for_equal_values_and_finite_for_huge_values():
    assert summarise_values([0.1] * 3).std == 0
    assert summarise_values([1e200, 3e200]).std == pytest.approx(math.sqrt(2) * 1e200)


def test_paired_test_ignores_seeds_with_missing_value():
    result = run_paired_t_test([1, NAN, 5, 9], [0, 100, 3, NAN])
    assert (result.n, result.mean, result.positive_count) == (2, 1.5, 2)
    assert math.isnan(run_paired_t_test([1, NAN], [0, 1]).p_value)
    assert run_paired_t_test([NAN], [1]).n == 0


@pytest.mark.parametrize("n", [2, 5, 7])
def test_constant_difference_uses_sign_test_despite_rounding(n):
    baseline = np.random.default_rng(n).normal(90, 40, n)
    result = run_paired_t_test(baseline + 0.1, baseline)
    assert result.std == 0
    assert result.p_value == pytest.approx(stats.binomtest(n, n).pvalue)


def test_difference_within_rounding_error_is_zero():
    result = run_paired_t_test([0.1 + 0.2] * 8, [0.3] * 8)
    assert (result.mean, result.p_value, result.positive_count) == (0, 1, 0)


@pytest.mark.parametrize(("effect", "n"), [(0.2, 30), (1, 5), (2, 3)])
def test_power_matches_scipy(effect, n):
    critical = stats.t.isf(0.025, n - 1)
    shifted = stats.nct(n - 1, effect * math.sqrt(n))
    assert compute_power(effect, n, 0.05) == pytest.approx(
        shifted.sf(critical) + shifted.cdf(-critical)
    )


@pytest.mark.parametrize(("mean", "std", "alpha"), [(1, 1, 0.05), (-1, 2, 0.05), (1, 0.8, 0.005)])
def test_seed_count_is_minimum_for_80_percent_power(mean, std, alpha):
    def simulate_power(n):
        draws = np.random.default_rng(2).normal(mean, std, (20_000, n))
        return (stats.ttest_1samp(draws, 0, axis=1).pvalue < alpha).mean()

    seed_count = estimate_seed_count(mean, std, alpha)
    assert simulate_power(seed_count) > 0.79
    assert simulate_power(seed_count - 1) < 0.805


def test_seed_count_handles_extreme_effect_sizes():
    assert estimate_seed_count(0, 1, 0.05) == estimate_seed_count(0.001, 1, 0.05) == math.inf
    assert estimate_seed_count(1, 0, 0.05) == 6
    assert math.isnan(estimate_seed_count(1, NAN, 0.05))
    seed_counts = [estimate_seed_count(effect, 1, 0.004) for effect in np.geomspace(0.2, 1e4, 60)]
    assert seed_counts == sorted(seed_counts, reverse=True)
    assert seed_counts[-1] == 2


def test_variance_shares_match_least_squares():
    rng = np.random.default_rng(3)
    table = rng.normal(0, 4, (5, 1)) + rng.normal(0, 1, 3) + rng.normal(0, 0.5, (5, 3))

    def compute_explained_share(design):
        fitted = design @ np.linalg.lstsq(design, table.ravel(), rcond=None)[0]
        return fitted.var() / table.var()

    shares = compute_variance_shares(np.vstack([table, [1, NAN, 2]]))
    assert shares.n == 5
    assert shares.seed == pytest.approx(compute_explained_share(np.eye(5).repeat(3, axis=0)))
    assert shares.condition == pytest.approx(compute_explained_share(np.tile(np.eye(3), (5, 1))))
    assert shares.seed + shares.condition + shares.residual == pytest.approx(1)


@pytest.mark.parametrize("table", [[[1, 2]], [[1], [2]], [[3, 3], [3, 3]], [[NAN, 1], [1, NAN]]])
def test_variance_shares_are_nan_for_degenerate_table(table):
    assert math.isnan(compute_variance_shares(table).seed)
