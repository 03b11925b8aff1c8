"""Rendering of the CSV files, and of the main table for pasting into a spreadsheet."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from analysis.aggregate.main_results import MainResults
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import merge_names
from analysis.formatting import format_seed, format_value, to_single_line

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_SUMMARY_COLUMNS = ["metric", "n", "mean", "std", "ci_low", "ci_high", "seeds", "note"]
_KEY_COLUMNS, _STATUS_COLUMNS = ["id", "stage", "seed"], ["status", "selected"]
_RUN_COLUMNS = ["seconds", "device_seconds", "attempts", "error"]


def list_summary_rows(results: MainResults) -> list[list[Any]]:
    """Return the header of summary.csv, then a row per stage, group and numeric metric."""
    index = results.index
    conditions = merge_names(stage.conditions for stage in index.study.stages)
    rows = []
    for stage, groups in index.groups.items():
        main_metrics = results.metrics if stage == results.stage else []
        metrics = merge_names([main_metrics, index.metrics[stage]])
        for group in groups:
            version_note = results.versions.describe_group(group)
            for metric in filter(group.is_applicable, metrics):
                series = index.get_series(group, metric)
                notes = [
                    f"seed {format_seed(seed)} {reason}" for seed, reason in series.gaps.items()
                ]
                notes += [
                    f"seed {format_seed(s)} from an incomplete sweep"
                    for s in series.provisional_seeds
                ]
                if series.is_mixed:
                    notes.append(f"{index.settings.measured_by[metric]} differs between seeds")
                notes += filter(None, [version_note])
                summary = series.summary
                statistics = (summary.mean, summary.std, *summary.interval)
                numbers = [None if math.isnan(value) else value for value in statistics]
                keys = [stage, *map(group.conditions.get, conditions), metric]
                rows.append([*keys, summary.n, *numbers, len(group.seeds), "; ".join(notes)])
    condition_columns = _rename_reserved(conditions, ["stage", *_SUMMARY_COLUMNS], "condition")
    return [["stage", *condition_columns, *_SUMMARY_COLUMNS], *rows]


def render_summary_csv(results: MainResults) -> str:
    """Return the content of summary.csv."""
    return _render_rows(list_summary_rows(results))


def render_main_table(results: MainResults, delimiter: str) -> str:
    """Return a row per group of the main stage, with each metric's mean, deviation and count.

    Names and units are those of the main table, and each cell holds one unrounded number.
    """
    names = results.index.names
    header = list(map(names, results.conditions)) or ["Stage"]
    header += [f"{names(m)} {kind}" for m in results.metrics for kind in ("mean", "std", "n")]
    rows: list[list[Any]] = [header]
    for group in results.groups:
        values = map(group.conditions.get, results.conditions)
        row = [to_single_line(names(v)) if isinstance(v, str) else v for v in values]
        rows.append(row or [results.stage])
        for metric in results.metrics:
            summary = results.index.get_series(group, metric).summary
            scaled = (results.formats[metric].scale * x for x in (summary.mean, summary.std))
            rows[-1] += [
                *(float(f"{x:.15g}") if math.isfinite(x) else None for x in scaled),
                summary.n,
            ]
    return _render_rows(rows, delimiter)


def render_trials_csv(index: StudyIndex) -> str:
    """Return the content of trials.csv: a row per trial record."""
    trials = index.study.trials
    conditions = merge_names(stage.conditions for stage in index.study.stages)
    metrics = merge_names(trial.metrics for trial in trials)
    trial_params = [{**trial.point, **index.get_params(trial)} for trial in trials]
    params, inputs = merge_names(trial_params), merge_names(trial.inputs for trial in trials)
    reserved = [*_KEY_COLUMNS, *_STATUS_COLUMNS, *_RUN_COLUMNS]
    header = [*_KEY_COLUMNS, *_rename_reserved(conditions, reserved, "condition"), *_STATUS_COLUMNS]
    header += [*_rename_reserved(metrics, [*reserved, *conditions], "metric"), *_RUN_COLUMNS]
    header += [*(f"params.{name}" for name in params), *(f"inputs.{name}" for name in inputs)]
    rows = (
        [
            *(trial.id, trial.stage, trial.seed),
            *map(trial.conditions.get, conditions),
            *(trial.status, index.is_selected(trial)),
            *map(trial.metrics.get, metrics),
            *(trial.seconds, trial.device_seconds, trial.attempts, trial.error),
            *map(values.get, params),
            *map(trial.inputs.get, inputs),
        ]
        for trial, values in zip(trials, trial_params, strict=True)
    )
    return _render_rows([header, *rows])


def _rename_reserved(names: Sequence[str], reserved: Sequence[str], prefix: str) -> list[str]:
    return [f"{prefix}.{name}" if name in reserved else name for name in names]


def _render_rows(rows: Iterable[Sequence[Any]], delimiter: str = ",") -> str:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(map(_escape_field, row) for row in rows)
    return buffer.getvalue()


def _escape_field(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = format_value(value)
    # A spreadsheet program would evaluate text that starts like a formula.
    return "'" + text if text.startswith(_FORMULA_PREFIXES) else text
