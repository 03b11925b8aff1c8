"""Unusual values, gaps, failures and library versions are reported correctly."""

import dataclasses
import math
import sys

import pytest

from analysis.records import Stage, Trial
from analysis.settings import ReportSettings, check_report
from tests.analysis.studies import make_score_study, make_study

MAX = sys.float_info.max


def test_booleans_do_not_match_numbers(create_report):
    trials = [
        Trial(
            id=f"{seed}{dropout}{augment}",
            stage="fit",
            seed=seed,
            conditions={"dropout": dropout, "augment": augment},
            metrics={"loss": seed + dropout + augment},
        )
        for seed in range(2)
        for dropout in (0, 0.1)
        for augment in (False, True)
    ]
    stages = [Stage(name="fit", conditions=["dropout", "augment"])]
    published = {"source": "s", "rows": [{"at": {"augment": 1}, "values": {"loss": [1, 0]}}]}
    files = create_report(make_study(trials, stages, {"baseline": 0, "published": published}))
    assert len(files.read_table("loss: difference from dropout = 0")) == 2
    assert "Published" not in files.read_text("report.md")
    with pytest.raises(ValueError, match="no condition value True"):
        check_report(ReportSettings(baseline=True), {"fit": {"layers": [1, 2]}})


@pytest.mark.filterwarnings("error")
def test_largest_values_give_complete_report(create_report):
    losses = {"a": [MAX, MAX, MAX / 2], "b": [-MAX, -MAX, 1.0], "c": [10**400, 1.0, 2.0]}
    trials = [
        Trial(
            id=f"{method}{seed}{lr}",
            stage="fit",
            seed=seed,
            conditions={"method": method},
            point={"lr": lr},
            metrics={"loss": loss if lr == 1 else MAX},
            curves={"loss": [0, 1.0, 1, MAX, 2, -MAX]},
        )
        for method, values in losses.items()
        for seed, loss in enumerate(values)
        for lr in (1, 2, MAX)
    ]
    stages = [Stage(name="fit", conditions=["method"], select_metric="loss", select_mode="min")]
    files = create_report(make_study(trials, stages, {"baseline": "b", "default_figures": True}))
    means = [float(row["mean"]) for row in files.read_rows("summary.csv")]
    assert means == pytest.approx([MAX / 6 * 5, -MAX / 3 * 2, 1.5])
    assert "Not drawn: 5 values above 1e+150" in files.read_text("report.md")


def test_small_mean_beside_large_one_keeps_three_digits(create_report):
    files = create_report(make_score_study({"a": [0.999], "b": [500.0], "c": [900.0]}))
    assert files.read_table("Results of stage fit")[0]["score"] == "0.999"


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_seed_without_finite_value_is_named_among_gaps(create_report, value):
    files = create_report(make_score_study({"a": [value if s == 17 else 1.0 for s in range(21)]}))
    (row,) = files.read_table("Seeds without a final result")
    assert (row["State"], row["Which seeds"]) == ("no finite score", "17")


def read_causes(create_report, errors):
    trials = [
        Trial(
            id=f"t{i}", stage="fit", seed=0, status="failed" if error else "diverged", error=error
        )
        for i, error in enumerate(errors)
    ]
    files = create_report(make_study(trials, [Stage(name="fit", select_metric="loss")]))
    return {row["Error"]: int(row["Trials"]) for row in files.read_table("Errors")}


def test_failures_are_grouped_by_first_line_without_numbers(create_report):
    errors = [f"RuntimeError: out of memory at 0x{i}f: {i}.5 {'MG'[i % 2]}iB" for i in range(30)]
    errors += ["RuntimeError: device-side assert\nCompile with DSA", "killed by signal 9", None]
    errors += ["killed by signal 11", "ValueError: Caught in worker:\nbad label\nmore"]
    assert read_causes(create_report, errors) == {
        "RuntimeError: out of memory at 0x0f: 0.5 MiB": 30,
        "RuntimeError: device-side assert": 1,
        "killed by signal 9": 1,
        "diverged: no finite loss": 1,
        "killed by signal 11": 1,
        "ValueError: Caught in worker: bad label": 1,
    }


def test_every_cause_is_named_however_many_there_are(create_report):
    words = [first + second for first in "ghijklmn" for second in "pqrstuvw"]
    errors = [f"{word}Error" for word in words] + [f"KeyError: '{word}'" for word in words]
    causes = read_causes(create_report, errors)
    assert causes == {"KeyError: 'gp'": 64} | {f"{word}Error": 1 for word in words}


def test_mixed_library_versions_are_shown_beside_dependent_results(create_report):
    trials = []
    for seed, version in enumerate(["1.0", "1.0", "2.0"]):
        libraries = {"python": "3", "lib": version} | ({"extra": "1"} if seed else {})
        fit = Trial(id=f"f{seed}", stage="fit", seed=seed, libraries=libraries)
        inputs = {"fit": fit.id}
        trials += [
            fit,
            Trial(id=f"s{seed}", stage="score", seed=seed, metrics={"v": 1}, inputs=inputs),
        ]
    stages = [Stage(name="fit"), Stage(name="score")]
    files = create_report(make_study(trials, stages))
    assert "1.000 ± 0.000§" in files.terminal_text
    assert (
        "lib 1.0 (seeds 0 and 1) and 2.0 (seed 2). Recompute it with --redo fit."
        in files.unwrapped_text
    )
    assert (
        files.read_rows("summary.csv")[0]["note"] == "lib version differs in stage fit: 1.0 and 2.0"
    )
    same = [dataclasses.replace(trial, libraries={"lib": "1.0"}) for trial in trials]
    assert "version" not in create_report(make_study(same, stages)).terminal_text
