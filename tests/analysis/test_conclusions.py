"""The conclusion and result tables state only what the statistical tests support."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import stats

from analysis.formatting import format_p_value
from analysis.merging import merge_studies
from analysis.records import Stage, Trial
from analysis.settings import ReportSettings
from tests.analysis.studies import make_score_study, make_study

BASE = np.array([85.0, 94.0, 90.0, 97.0, 88.0])
CLEAR = BASE + np.array([1.0, 1.1, 0.9, 1.2, 0.8])
NOISY = BASE + np.array([1.0, -1.5, 2.0, 0.5, -0.5])
HIGHER = {"baseline": "base", "better": {"score": "higher"}}
DIFFERENCES = "score: difference from base"
RESULTS = "Results of stage fit"


def test_paired_test_detects_gain_smaller_than_seed_variation(create_report):
    files = create_report(make_score_study({"base": BASE, "clear": CLEAR, "noisy": NOISY}, HIGHER))
    assert stats.ttest_ind(CLEAR, BASE).pvalue > 0.5
    clear, noisy = files.read_table(DIFFERENCES)
    assert (clear["Difference"], clear["Wins"], clear["Verdict"]) == (
        "+1.00",
        "5 of 5",
        "**better**",
    )
    assert (noisy["Wins"], noisy["Verdict"]) == ("3 of 5", "no detectable difference")
    assert noisy["Corrected p"] == f"{stats.ttest_rel(NOISY, BASE).pvalue:.3f}"
    assert int(noisy["Seeds needed"]) > 100
    assert "clear is better than base by 1.00" in files.unwrapped_text
    # `clear` is significantly better than the baseline but not than `noisy`, so no row is bold.
    assert not any("**" in row["score"] for row in files.read_table(RESULTS))


def test_contrast_uses_its_reference_and_shares_holm_correction(create_report):
    values = {"base": BASE, "clear": CLEAR, "noisy": NOISY}
    files = create_report(make_score_study(values, HIGHER | {"contrasts": [["noisy", "clear"]]}))
    clear, _, contrast = files.read_table(f"{DIFFERENCES}, unless another is named")
    assert (contrast["method"], contrast["Difference"]) == ("noisy against clear", "−0.70")
    assert contrast["Corrected p"] == f"{2 * stats.ttest_rel(NOISY, CLEAR).pvalue:.3f}"
    assert clear["Verdict"] == "**better**"
    assert "For noisy against clear: −0.70, no detectable difference." in files.unwrapped_text


def test_difference_is_not_reported_if_corrected_p_exceeds_alpha(create_report):
    marginal = BASE + np.array([1.0, 0.1, 1.5, 0.4, 1.2])
    raw_p_value = stats.ttest_rel(marginal, BASE).pvalue
    assert raw_p_value < 0.05 < 2 * raw_p_value
    files = create_report(make_score_study({"base": BASE, "a": marginal, "b": NOISY}, HIGHER))
    assert files.read_table(DIFFERENCES)[0]["Corrected p"] == f"{2 * raw_p_value:.3f}"
    assert "no detectable difference from base in any of 2 comparisons" in files.unwrapped_text


@pytest.mark.parametrize(
    ("better", "expected_outcome", "bold_methods"),
    [
        ({"score": "higher"}, "better", ["new"]),
        ({"score": "lower"}, "worse", ["base"]),
        ({}, "higher", []),
    ],
)
def test_outcome_and_winner_follow_configured_direction(
    create_report, better, expected_outcome, bold_methods
):
    files = create_report(
        make_score_study({"base": BASE, "new": CLEAR}, {"baseline": "base", "better": better})
    )
    assert files.read_table(DIFFERENCES)[0]["Verdict"] == f"**{expected_outcome}**"
    assert [
        row["method"] for row in files.read_table(RESULTS) if "**" in row["score"]
    ] == bold_methods


def test_missing_seeds_are_listed_with_reason(create_report):
    values = {
        "base": [*BASE, 90, 91, 92],
        "new": [*CLEAR[:3], "failed", "running", "waiting", None, math.nan],
    }
    files = create_report(make_score_study(values, HIGHER, finished=False))
    row = files.read_table("score by seed")[1]
    gaps = ["failed", "running", "waiting", "missing", "no value"]
    assert [row[f"Seed {seed}"] for seed in range(3, 8)] == gaps
    assert files.read_table(RESULTS)[1]["score"] == "90.67 ± 4.55 (3 of 8)"
    assert files.read_table(DIFFERENCES)[0]["Wins"] == "3 of 3"
    assert files.read_table("Errors")[0]["Error"] == "ValueError: boom"
    summary = files.read_rows("summary.csv")[1]
    assert (summary["n"], summary["seeds"]) == ("3", "8")
    assert all(gap in summary["note"] for gap in gaps)
    for phrase in ["incomplete", "has not finished", "1 trial failed"]:
        assert phrase in files.unwrapped_text


def test_single_seed_has_no_std_and_no_test(create_report):
    files = create_report(make_score_study({"base": [80.0], "new": [99.0]}, HIGHER | {"ddof": 0}))
    assert [row["score"] for row in files.read_table(RESULTS)] == ["80.00", "99.00"]
    assert [row["std"] for row in files.read_rows("summary.csv")] == ["", ""]
    assert files.read_table(DIFFERENCES)[0]["Verdict"] == "too few seeds"


def test_constant_difference_on_two_seeds_is_not_significant(create_report):
    files = create_report(make_score_study({"base": [80.0, 90.0], "new": [81.0, 91.0]}, HIGHER))
    assert files.read_table(DIFFERENCES)[0]["Corrected p"] == "0.500"
    assert "no detectable difference" in files.unwrapped_text


def test_study_without_results_shows_cell_states(create_report):
    settings = HIGHER | {"metrics": ["score"], "default_figures": True}
    files = create_report(
        make_score_study({"base": ["running", "waiting"]}, settings, finished=False)
    )
    assert "has returned score yet" in files.unwrapped_text
    assert files.read_table(RESULTS)[0]["score"] == "running, waiting"
    assert [(row["n"], row["mean"]) for row in files.read_rows("summary.csv")] == [("0", "")]


def test_unknown_metric_warning_lists_returned_metrics(create_report):
    files = create_report(make_score_study({"base": BASE}, {"metrics": ["scor"]}))
    assert "report.metrics names scor" in files.unwrapped_text
    assert "it has returned score" in files.unwrapped_text


def make_dependent_trials(get_score_metrics):
    stages = [
        Stage(name="fit", conditions=["k"], select_metric="loss", select_mode="min"),
        Stage(name="score", conditions=["k"]),
        Stage(name="export"),
    ]
    trials = [Trial(id=f"export{s}", stage="export", seed=s, metrics={"file": "x"}) for s in (0, 1)]
    for seed, k in [(0, 5), (0, 10), (1, 5), (1, 10)]:
        key = {"seed": seed, "conditions": {"k": k}}
        fit = Trial(id=f"fit{seed}{k}", stage="fit", metrics={"loss": 1 + seed}, **key)
        inputs = {"fit": fit.id}
        metrics = get_score_metrics(seed, k)
        trials += [
            fit,
            Trial(id=f"s{seed}{k}", stage="score", inputs=inputs, metrics=metrics, **key),
        ]
    return trials, stages


def test_default_main_stage_is_last_with_numeric_metrics(create_report):
    files = create_report(
        make_study(*make_dependent_trials(lambda seed, k: {"size": 7, "loss": k + seed}))
    )
    assert list(files.read_table("Results of stage score")[0]) == ["k", "loss", "size"]
    assert "loss: the mean ranges from 5.500 (k = 5) to 10.500 (k = 10)" in files.unwrapped_text
    covered = {(row["stage"], row["metric"]) for row in files.read_rows("summary.csv")}
    assert covered == {("fit", "loss"), ("score", "loss"), ("score", "size")}


def test_numeric_baseline_uses_direction_of_upstream_select(create_report):
    trials, stages = make_dependent_trials(lambda seed, k: {"loss": 100 / k + seed * k / 100})
    files = create_report(make_study(trials, stages, {"baseline": 5}))
    assert files.read_table("loss: difference from k = 5")[0]["Verdict"] == "**better**"


def test_incomplete_sweep_marks_downstream_values_provisional(create_report):
    files = create_report(
        make_study(
            *make_dependent_trials(lambda seed, k: {"loss": k + seed}), incomplete_ids=["fit15"]
        )
    )
    assert ["†" in row["loss"] for row in files.read_table("Results of stage score")] == [
        True,
        False,
    ]
    by_seed = files.read_table("loss by seed")[0]
    assert ("†" in by_seed["Seed 0"], "†" in by_seed["Seed 1"]) == (False, True)
    assert "incomplete sweep" in files.unwrapped_text


def make_instrument_study(get_extractor):
    trials = [
        Trial(
            id=f"{method}{seed}",
            stage="fit",
            seed=seed,
            conditions={"method": method},
            metrics={"score": value, "extractor": get_extractor(method, seed)},
        )
        for method, values in {"base": BASE, "new": CLEAR}.items()
        for seed, value in enumerate(values)
    ]
    settings = HIGHER | {"measured_by": {"score": "extractor"}}
    return make_study(trials, [Stage(name="fit", conditions=["method"])], settings)


def test_mean_over_mixed_instruments_is_marked(create_report):
    assert (
        "‡"
        not in create_report(make_instrument_study(lambda method, seed: "inception")).terminal_text
    )
    files = create_report(make_instrument_study(lambda method, seed: f"classifier{seed}"))
    assert all("‡" in row["score"] for row in files.read_table(RESULTS))
    assert files.read_table(DIFFERENCES)[0]["Wins"] == "5 of 5"
    assert files.read_rows("summary.csv")[0]["note"] == "extractor differs between seeds"


def test_values_from_different_instruments_are_not_compared(create_report):
    files = create_report(make_instrument_study(lambda method, seed: method))
    row = files.read_table(DIFFERENCES)[0]
    assert (row["Difference"], row["Verdict"]) == ("–", "not comparable")
    assert "**" not in files.read_text("report.md")


def test_baseline_without_condition_is_compared_at_each_value(create_report):
    variants = [({"method": "base"}, BASE)]
    variants += [({"method": "gan", "sigma": 1}, CLEAR), ({"method": "gan", "sigma": 2}, NOISY)]
    trials = [
        Trial(
            id=f"{i}{seed}", stage="fit", seed=seed, conditions=conditions, metrics={"score": value}
        )
        for i, (conditions, values) in enumerate(variants)
        for seed, value in enumerate(values)
    ]
    files = create_report(
        make_study(trials, [Stage(name="fit", conditions=["method", "sigma"])], HIGHER)
    )
    differences = {row["sigma"]: row["Difference"] for row in files.read_table(DIFFERENCES)}
    assert differences == {"1": "+1.00", "2": "+0.30"}


def test_published_table_has_only_groups_that_ran(create_report):
    rows = [{"at": {"method": m}, "values": {"score": [90.65, 4.52]}} for m in ("base", "other")]
    files = create_report(
        make_score_study({"base": BASE}, {"published": {"source": "A paper", "rows": rows}})
    )
    assert files.read_table("score: this study and the published numbers") == [
        {
            "method": "base",
            "This study": "90.80 ± 4.76",
            "Published": "90.65 ± 4.52",
            "Gap": "+0.15",
        }
    ]


def test_variance_table_gives_seed_and_condition_shares(create_report):
    files = create_report(make_score_study({"base": [0.0, 6.0], "new": [8.0, 14.0]}))
    row = files.read_table("Where the variance comes from")[0]
    assert (row["seed"], row["method"], row["Residual"]) == ("36.0%", "64.0%", "0.0%")


def test_runs_with_different_seeds_are_compared_unpaired(create_report):
    old, new = make_score_study({"a": BASE}), make_score_study({"a": CLEAR[:4] + 12})
    new = dataclasses.replace(
        new,
        seeds=range(10, 14),
        sweeps=[dataclasses.replace(sweep, seed=sweep.seed + 10) for sweep in new.sweeps],
        trials=[dataclasses.replace(trial, seed=trial.seed + 10) for trial in new.trials],
    )
    settings = ReportSettings(compare="run", baseline="old", default_figures=False)
    files = create_report(merge_studies({"old": old, "new": new}, settings))
    (row,) = files.read_table("score: difference from old")
    expected = stats.ttest_ind(CLEAR[:4] + 12, BASE, equal_var=False).pvalue
    assert (row["Higher"], row["Corrected p"]) == ("unpaired", format_p_value(expected))
    assert "unpaired because the seeds differ, new is higher than old" in files.unwrapped_text
    assert "incomplete" not in files.unwrapped_text
