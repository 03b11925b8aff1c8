"""Rounding and ties do not make a difference significant."""

import math

import numpy as np
import pytest
from scipy import stats

from analysis.aggregate.main_results import MainResults
from analysis.aggregate.study_index import StudyIndex
from analysis.statistics import run_paired_t_test, run_welch_t_test, summarise_values
from benchmarks import null_simulation
from tests.analysis.studies import make_score_study


def to_bfloat16(values):
    significands, exponents = np.frexp(values)
    return np.ldexp((significands * 256).round() / 256, exponents)


CONVERSIONS = {
    "float64": lambda accuracy: accuracy,
    "float32": np.float32,
    "float32 percent": lambda accuracy: np.float32(accuracy) * np.float32(100),
    "float64 percent of float32": lambda accuracy: 100 * np.float32(accuracy).astype(float),
    "float32 error rate": lambda accuracy: 1 - np.float32(accuracy),
    "float32 percent error": lambda accuracy: 100 - np.float32(accuracy) * np.float32(100),
    "float16": np.float16,
    "bfloat16": to_bfloat16,
    "4 decimals": lambda accuracy: accuracy.round(4),
    "percent with 2 decimals": lambda accuracy: (100 * accuracy).round(2),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_constant_difference_is_not_significant_at_any_precision(name):
    rng, convert = np.random.default_rng(0), CONVERSIONS[name]
    for _ in range(200):
        size, n = rng.choice([30, 50, 75, 120]), rng.integers(2, 6)
        counts = rng.integers(size // 2, size - 2, n)
        test = run_paired_t_test(convert((counts + 2) / size), convert(counts / size))
        assert test.p_value == 2.0 ** (1 - n), (size, counts)


def test_equal_values_of_different_precision_are_tied():
    values = np.arange(21, 31) / 50
    test = run_paired_t_test(values.astype(np.float32), values)
    assert (test.mean, test.positive_count, test.p_value) == (0, 0, 1)


@pytest.mark.parametrize(
    ("baseline", "differences"),
    [
        ([1e9, 2e9, 3e9], [100, 101, 103]),
        ([-1234.567891, -1234.567702, -1234.5681234], [1.0e-5, 1.1e-5, 1.3e-5]),
        ([0.80, 0.82, 0.81], [0.05, 0.06, 0.05]),
        ([1e-9, 2e-9, 3e-9], [1.0e-10, 1.1e-10, 1.3e-10]),
        ([80, 90, 85], [1, 1.5, 1]),
    ],
)
def test_small_real_variation_uses_t_test(baseline, differences):
    values = np.add(baseline, differences)
    expected = stats.ttest_rel(values, baseline).pvalue
    assert run_paired_t_test(values, baseline).p_value == pytest.approx(expected)


def test_tied_seeds_have_no_interval():
    summary = summarise_values([0.62, 0.62])
    assert (summary.mean, summary.std) == (0.62, 0)
    assert math.isnan(summary.interval[0])


def test_welch_test_matches_scipy_and_handles_constant_samples():
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 3, 7), rng.normal(0, 1, 4)
    actual, expected = (
        run_welch_t_test(first, second),
        stats.ttest_ind(first, second, equal_var=False),
    )
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(expected.confidence_interval())
    assert run_welch_t_test([1, 1], [2, 2]).p_value == pytest.approx(1 / 3)


@pytest.mark.parametrize("seed_count", null_simulation.SEED_COUNTS)
@pytest.mark.parametrize("scenario", ["ties", "ties and gaps"])
def test_null_simulation_meets_targets(scenario, seed_count):
    rates = null_simulation.simulate_studies(null_simulation.SCENARIOS[scenario], seed_count, 600)
    assert null_simulation.meets_targets(rates, 600), rates


def test_null_simulation_makes_same_claims_as_report():
    rng, claim_count = np.random.default_rng(0), 0
    for _ in range(40):
        values = null_simulation.draw_with_gaps(rng, 10)
        values[1] += 0.03
        study = make_score_study(dict(zip("abcd", values.tolist(), strict=True)), {"baseline": "a"})
        claims = [c.is_significant for c in MainResults(StudyIndex(study)).comparisons["score"]]
        assert claims == null_simulation.find_claims(values)[0]
        claim_count += any(claims)
    assert 0 < claim_count < 40
