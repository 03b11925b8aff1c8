"""The JSON data of report.html: a table of each stage's trials, and each trial's details."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any

import numpy as np

from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import merge_names, to_curve_rows
from analysis.formatting import (
    format_duration,
    format_seed,
    format_value,
    summarise_error,
    truncate_text,
)
from analysis.records import Stage, Trial

CHUNK_SIZE = 200
"""The number of trials whose details are compressed together, and loaded on a click."""
_MAX_COLUMNS_PER_KIND = 24
_MAX_CURVE_LENGTH, _MIN_CURVE_LENGTH, _MAX_TOTAL_POINT_COUNT = 200, 16, 600_000
_MAX_VALUE_LENGTH = 2000


def build_stage_tables(index: StudyIndex) -> list[dict[str, Any]]:
    """Return the columns and rows of each stage that has trials. A row starts with the id."""
    return [_build_stage_table(index, s) for s in index.study.stages if index.trials[s.name]]


def _build_stage_table(index: StudyIndex, stage: Stage) -> dict[str, Any]:
    trials = index.trials[stage.name]
    parameters = merge_names(trial.point for trial in trials)[:_MAX_COLUMNS_PER_KIND]
    metrics = merge_names(trial.metrics for trial in trials)
    metrics = sorted(metrics, key=lambda name: name != stage.select_metric)[:_MAX_COLUMNS_PER_KIND]
    columns = [
        ("trial", [trial.id for trial in trials]),
        ("seed", [trial.seed for trial in trials]),
        *((n, [_to_json_value(t.conditions, n) for t in trials]) for n in stage.conditions),
        *((name, [_to_json_value(t.point, name) for t in trials]) for name in parameters),
        ("status", [trial.status for trial in trials]),
        ("selected", ["yes" if index.is_selected(trial) else None for trial in trials]),
        *((name, [_to_json_value(t.metrics, name) for t in trials]) for name in metrics),
        ("seconds", [round(trial.seconds, 2) for trial in trials]),
        ("attempts", [trial.attempts for trial in trials]),
    ]
    if any(trial.error for trial in trials):
        columns.append(("error", [summarise_error(trial.error) or None for trial in trials]))
    titles, values = zip(*columns, strict=True)
    return {"stage": stage.name, "columns": titles, "rows": list(zip(*values, strict=True))}


def _to_json_value(values: Mapping[str, Any], name: str) -> int | float | str | None:
    """Return `values[name]` as a number if JavaScript can hold it, else as text; None if absent."""
    if name not in values:
        return None
    value = values[name]
    if type(value) is int and abs(value) <= 2**53:
        return value
    text = format_value(value)
    if isinstance(value, float) and math.isfinite(float(text)):
        return float(text)
    return truncate_text(text, 80)


def iter_detail_chunks(index: StudyIndex) -> Iterator[bytes]:
    """Yield the compressed details of `CHUNK_SIZE` trials at a time, in the order of the tables."""
    trials = [trial for stage_trials in index.trials.values() for trial in stage_trials]
    curve_length = _MAX_TOTAL_POINT_COUNT // max(1, sum(len(trial.curves) for trial in trials))
    curve_length = min(max(curve_length, _MIN_CURVE_LENGTH), _MAX_CURVE_LENGTH)
    for chunk in batched(trials, CHUNK_SIZE):
        details = [_build_details(index, trial, curve_length) for trial in chunk]
        yield zlib.compress(json.dumps(details, separators=(",", ":"), allow_nan=False).encode())


def _build_details(index: StudyIndex, trial: Trial, curve_length: int) -> dict[str, Any]:
    summary = [
        ("stage", trial.stage),
        ("seed", format_seed(trial.seed)),
        *_list_entries(trial.conditions),
        ("status", trial.status + (", selected" if index.is_selected(trial) else "")),
        ("time", format_duration(trial.seconds)),
        ("attempts", str(trial.attempts)),
    ]
    return {
        "summary": summary,
        "error": trial.error,
        "metrics": [(name, format_value(value)) for name, value in trial.metrics.items()],
        "params": _list_entries({**trial.point, **index.get_params(trial)}),
        "curves": [_build_curve(trial, name, curve_length) for name in trial.curves],
        "inputs": list(trial.inputs.items()),
        "directory": _describe_directory(trial),
        "log": trial.log,
        "environment": [*{**trial.environment, **trial.libraries}.items()],
    }


def _describe_directory(trial: Trial) -> str:
    if trial.dir is None:
        return ""
    return str(trial.dir) if trial.dir.is_dir() else f"{trial.dir}\n(The trial has no files.)"


def _list_entries(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each name with its value as text. Floats are exact, so that they can be copied."""
    texts = (
        (n, repr(float(v)) if isinstance(v, float) else format_value(v)) for n, v in values.items()
    )
    return [(name, truncate_text(text, _MAX_VALUE_LENGTH)) for name, text in texts]


def _build_curve(trial: Trial, metric: str, max_length: int) -> tuple[str, list[Any], list[Any]]:
    """Return `metric` with evenly spaced steps and values, which include the extreme values."""
    rows = to_curve_rows(trial.curves[metric])
    if len(rows) > max_length:
        indices = np.linspace(0, len(rows) - 1, max_length).round().astype(int)
        rows = rows[np.union1d(indices, [rows[:, 1].argmin(), rows[:, 1].argmax()])]
    steps, values = rows.T.tolist()
    # The page's size depends on the digits. A curve that varies little needs more of them.
    halves = [value / 2 for value in values if math.isfinite(value)] or [0]
    variation = (max(halves) - min(halves)) / (max(map(abs, halves)) or 1)
    digits = (5 if max_length == _MAX_CURVE_LENGTH else 3) + max(
        0, round(-math.log10(variation or 1))
    )
    rounded = (float(f"{value:.{digits}g}") for value in values)
    return metric, steps, [value if math.isfinite(value) else None for value in rounded]
