"""All output formats give the same numbers, and escape users' text."""

import dataclasses
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt

from analysis.formatting import NumberFormat
from analysis.records import Stage, Trial
from tests.analysis.studies import SPECIAL_TEXTS, make_score_study, make_study

PARENT_DOCUMENT = r"""\documentclass{article}\usepackage{booktabs}
\begin{document}Before.\input{tables}After the tables.\end{document}"""


def compile_latex(directory, tables, main="tables"):
    (directory / "tables.tex").write_text(tables, encoding="utf-8")
    (directory / "paper.tex").write_text(PARENT_DOCUMENT)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", main]
    log = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert log.returncode == 0, log.stdout[-2000:]
    command = ["pdftotext", "-layout", f"{main}.pdf", "-"]
    return log.stdout, subprocess.check_output(command, cwd=directory, encoding="utf-8")


def test_all_formats_match_selected_trials(pipeline_report):
    trials = pipeline_report.read_rows("trials.csv")
    assert len(trials) == len(pipeline_report.study.trials)
    summary = pipeline_report.read_rows("summary.csv")
    assert list(summary[0])[:7] == ["stage", "k", "method", "metric", "n", "mean", "std"]
    assert {row["stage"] for row in summary} == {"finetune", "head", "test"}
    for row in summary:
        values = [
            float(t[row["metric"]])
            for t in trials
            if t["selected"] == "True"
            and all(t[key] == row[key] for key in ("stage", "k", "method"))
        ]
        mean, std = np.mean(values), np.std(values, ddof=1)
        assert [float(row[key]) for key in ("n", "mean", "std")] == pytest.approx([3, mean, std])
        if row["stage"] == "test":
            expected_text = f"{mean:.2f} ± {std:.2f}"
            assert expected_text in pipeline_report.terminal_text
            assert expected_text in pipeline_report.read_text("report.md")
            assert expected_text in pipeline_report.read_text("report.html")
            assert expected_text.replace("±", r"$\pm$") in pipeline_report.read_text("tables.tex")


def test_latex_compiles_standalone_without_overflow(pipeline_report, tmp_path):
    log, text = compile_latex(tmp_path, pipeline_report.read_text("tables.tex"))
    assert "Overfull" not in log
    assert "too large" not in log
    assert "Test accuracy (%)" in text


def test_latex_escapes_special_characters_when_included(special_text_report, tmp_path):
    _, text = compile_latex(tmp_path, special_text_report.read_text("tables.tex"), "paper")
    assert "After the tables." in text
    text_without_spaces = re.sub(r"\s", "", text)
    for name in [
        "<b>bold</b>",
        "50%&more",
        "=1+1",
        r"\input{x}",
        "[link](x)",
        "{{7*7}}--@x",
        "U+4E2D",
    ]:
        assert name in text_without_spaces


def test_latex_splits_long_and_wide_tables(create_report, tmp_path):
    rng = np.random.default_rng(0)
    files = create_report(make_score_study({f"m{i}": rng.normal(50, 5, 20) for i in range(500)}))
    log, text = compile_latex(tmp_path, files.read_text("tables.tex"))
    assert "Overfull" not in log
    assert "too large" not in log
    assert "m499" in text
    assert "Seed 19" in text


def test_markdown_escapes_special_characters(special_text_report):
    tokens = MarkdownIt().enable("table").parse(special_text_report.read_text("report.md"))
    assert "html_block" not in {token.type for token in tokens}
    inline = [token.children for token in tokens if token.type == "inline"]
    assert not {c.type for children in inline for c in children} & {"html_inline", "em_open"}
    texts = {"".join(child.content for child in children) for children in inline}
    assert {name.replace("\n", " ") for name in SPECIAL_TEXTS} <= texts


def test_csv_escapes_formula_prefixes(special_text_report):
    for name in ["trials.csv", "summary.csv"]:
        rows = special_text_report.read_rows(name)
        for field in {field for row in rows for field in [*row, *row.values()]}:
            assert not field.startswith(("=", "+", "@"))
        assert {row["'=<b>c_%&"] for row in rows} == {*SPECIAL_TEXTS, "'=1+1"} - {"=1+1"}
    assert all(float(row["mean"]) < 0 for row in special_text_report.read_rows("summary.csv"))


def test_csv_prefixes_names_that_collide_with_fixed_columns(create_report):
    trial = Trial(
        id="t",
        stage="fit",
        seed=3,
        conditions={"n": [1, 2]},
        metrics={"seed": 0.5, "steps": 7},
        params={"steps": 9, "adam": {"lr": 0.1}},
    )
    files = create_report(make_study([trial], [Stage(name="fit", conditions=["n"])]))
    row = files.read_rows("trials.csv")[0]
    expected = {"seed": "3", "metric.seed": "0.5", "steps": "7", "params.steps": "9"}
    assert row.items() >= (expected | {"params.adam.lr": "0.1"}).items()
    assert files.read_rows("summary.csv")[0].items() >= {"n": "1", "condition.n": "[1, 2]"}.items()


def test_terminal_text_has_no_control_characters(create_report):
    assert "\x1b" not in create_report(make_score_study({"a\x1b[2Jb": [1.0, 2.0]})).terminal_text


def test_cost_table_counts_shared_trial_once(create_report):
    trial = Trial(id="t", stage="fit", seed=0, conditions={"k": 1}, seconds=30, attempts=2)
    trials = [trial, dataclasses.replace(trial, conditions={"k": 2})]
    files = create_report(make_study(trials, [Stage(name="fit", conditions=["k"])]))
    row = files.read_table("Cost by stage")[0]
    assert (row["Trials"], row["Attempts"], row["Trial time"]) == ("1", "2", "30.0 s")


def test_rewriting_report_does_not_affect_open_reader(create_report):
    first = create_report(make_score_study({"a": [1.0, 2.0]}))
    old_html = first.read_text("report.html")
    with (first.directory / "report.html").open(encoding="utf-8") as reader:
        second = create_report(make_score_study({"b": [3.0, 4.0]}))
        assert reader.read() == old_html != second.read_text("report.html")
    names = {path.name for path in second.directory.iterdir()}
    csv_names = {"trials.csv", "summary.csv", "results.csv"}
    assert names == {"report.html", "report.md", "tables.tex", "tables", *csv_names}


@pytest.mark.parametrize(
    ("mean", "std", "expected_text"),
    [
        (90.654, 4.5, "90.65 ± 4.50"),
        (0.90654, 0.045, "0.9065 ± 0.0450"),
        (-12.0, 0.0004, "−12.00 ± 0.0004"),
        (12.0, 2e-15, "12.00 ± 0.00"),
        (3e-9, 1e-10, "3.000e-09 ± 1.000e-10"),
        (2e12, math.nan, "2.000e+12"),
    ],
)
def test_number_format_depends_on_magnitude(mean, std, expected_text):
    assert NumberFormat.from_values([mean]).format_mean_std(mean, std) == expected_text


def test_report_without_figures_imports_no_slow_library(tmp_path):
    script = """
import pathlib, sys
from analysis.records import Stage, Study, SweepRecord
assert "numpy" not in sys.modules
from analysis.report import write_report
sweeps = [SweepRecord(stage="fit", seed=0, state="waiting")]
study = Study(name="s", seeds=[0], stages=[Stage(name="fit")], sweeps=sweeps, trials=[])
write_report(study, pathlib.Path("report"))
print(sorted({"matplotlib", "pandas", "scipy.stats", "torch", "ray"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"[]"


def test_each_table_has_latex_file_with_label(pipeline_report, tmp_path):
    paths = sorted((pipeline_report.directory / "tables").iterdir())
    assert {"results-test-accuracy", "selected-head", "variance"} <= {path.stem for path in paths}
    lines = [rf"\input{{{path}}}See \ref{{tab:{path.stem}}}.\clearpage" for path in paths]
    compile_latex(tmp_path, "\n".join(lines), "paper")
    labels = re.findall(r"\\newlabel\{tab:(.*?)\}", (tmp_path / "paper.aux").read_text())
    assert labels == [path.stem for path in paths]


def test_obsolete_latex_tables_are_deleted_and_user_files_kept(create_report):
    scores = {"a": [1.0, 2.0], "b": [2.0, 4.0]}
    tables = create_report(make_score_study(scores, {"baseline": "a"})).directory / "tables"
    assert (tables / "differences-score.tex").exists()
    (tables / "user.tex").write_text("text")
    create_report(make_score_study(scores))
    assert not (tables / "differences-score.tex").exists()
    assert (tables / "user.tex").exists()


@pytest.mark.parametrize(
    "settings", [{"digits": 1, "percent": True}, {"digits": {"score": 1}, "percent": ["score"]}]
)
def test_digits_and_percent_apply_to_tables_and_not_to_summary(create_report, settings):
    scores = {"a": [0.9, 0.92], "b": [0.8, 0.83]}
    files = create_report(make_score_study(scores, settings | {"baseline": "a"}))
    assert files.read_table("Results of stage fit")[0]["score (%)"] == "91.0 ± 1.4"
    assert files.read_table("score (%): difference from a")[0]["Difference"] == "−9.5"
    assert r"91.0 $\pm$ 1.4" in files.read_text("tables/results.tex")
    assert files.read_rows("results.csv")[0]["score (%) mean"] == "91.0"
    assert float(files.read_rows("summary.csv")[0]["mean"]) == pytest.approx(0.91)
