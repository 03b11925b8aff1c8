"""Conversion of a figure's settings to the data and labels to plot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analysis.aggregate.study_index import MISSING, StudyIndex
from analysis.aggregate.values import assign_levels, to_curve_rows, to_finite_float
from analysis.formatting import format_count, format_list, format_value
from analysis.records import Trial
from analysis.settings import FigureSettings

_MAX_PANELS, _MAX_HUES, _MAX_POSITIONS = 12, 10, 30
_MISSING_LABEL = "not set"
MAX_MAGNITUDE = 1e150
"""Larger values are not drawn, because the arithmetic of an axis would overflow."""


class FigureSkippedError(Exception):
    """Raised when a figure cannot be plotted. The message is the reason shown in the report."""


@dataclass
class Panel:
    """The data of one subplot."""

    title: str
    y_label: str
    traces: dict[tuple[str, str], list[NDArray[np.float64]]] = field(default_factory=dict)
    """By (position, hue), an array of (step, value) rows per trial. A final value is one row."""


@dataclass(frozen=True)
class Chart:
    """The data and labels of one figure, independent of the plotting library."""

    kind: str
    is_log_scale: bool
    x_label: str
    positions: Sequence[str]
    """The labels of the x axis of a box plot, in order."""
    hue_label: str
    hues: Sequence[str]
    """The labels of the colours, in order."""
    panels: Sequence[Panel]
    caption: str


@dataclass(eq=False)
class _Trace:
    """The (step, value) rows of one metric of one trial."""

    trial: Trial
    metric: str
    rows: NDArray[np.float64]


def build_chart(index: StudyIndex, figure: FigureSettings) -> Chart:
    """Collect the data that `figure` describes.

    Raises:
        FigureSkippedError: If no trial has the data, or the figure would exceed a size limit.
    """
    names = index.names
    traces, omitted_count = _collect_traces(index, figure)
    x_name = figure.x if figure.kind == "box" else None
    panel_name = None if figure.panel == "metric" else figure.panel
    trace_positions, positions = _label_traces(index, traces, x_name, _MAX_POSITIONS)
    trace_hues, hues = _label_traces(index, traces, figure.hue, _MAX_HUES)
    trace_panels, panel_labels = _label_traces(index, traces, panel_name, _MAX_PANELS)
    title_prefix = f"{names(panel_name)} = " if panel_name else ""
    axes = [figure.metrics] if figure.hue == "metric" else [[metric] for metric in figure.metrics]
    panels, notes = [], []
    if omitted_count:
        notes.append(f"Not drawn: {format_count(omitted_count, 'value')} above {MAX_MAGNITUDE:g}.")
    for metrics in axes:
        axis_traces = [trace for trace in traces if trace.metric in metrics]
        y_label, note = _normalise_traces(index, axis_traces, metrics)
        notes.append(note)
        axis_panels = {label: Panel(title_prefix + label, y_label) for label in panel_labels}
        for trace in axis_traces:
            key = trace_positions[trace], trace_hues[trace]
            axis_panels[trace_panels[trace]].traces.setdefault(key, []).append(trace.rows)
        panels += [panel for panel in axis_panels.values() if panel.traces]
    if len(panels) > _MAX_PANELS:
        reason = f"it would have more than {_MAX_PANELS} panels; filter it with `where`"
        raise FigureSkippedError(reason)
    caption = [figure.caption, _describe_traces(index, figure, traces), *dict.fromkeys(notes)]
    return Chart(
        kind=figure.kind,
        is_log_scale=figure.log and all((trace.rows[:, 1] > 0).all() for trace in traces),
        x_label="Step" if figure.kind == "curve" else names(x_name or ""),
        positions=positions,
        hue_label="" if figure.hue == "metric" else names(figure.hue or ""),
        hues=hues,
        panels=panels,
        caption=" ".join(filter(None, caption)),
    )


def _collect_traces(index: StudyIndex, figure: FigureSettings) -> tuple[list[_Trace], int]:
    """Return the traces of `figure`, and the number of values that are too large to draw."""
    trials = index.filter_trials(figure.stage, figure.where, figure.trials == "selected")
    # The instrument is among a trial's final metrics, so it is unknown while the trial runs.
    if any(metric in index.settings.measured_by for metric in figure.metrics):
        trials = [trial for trial in trials if trial.metrics]
    traces, omitted_count = [], 0
    for metric in figure.metrics:
        for trial in trials:
            if figure.kind == "curve":
                rows = to_curve_rows(trial.curves.get(metric, ()))
            else:
                rows = np.array([[0, to_finite_float(trial.metrics.get(metric))]])
            rows = rows[np.isfinite(rows[:, 1])]
            is_drawn = (np.abs(rows) <= MAX_MAGNITUDE).all(axis=1)
            omitted_count += int((~is_drawn).sum())
            if len(rows := rows[is_drawn]):
                rows[:, 1] *= 100 if metric in index.percent_metrics else 1
                traces.append(_Trace(trial, metric, rows))
    if not traces:
        verb = "reported" if figure.kind == "curve" else "returned"
        raise FigureSkippedError(
            f"no matching trial of stage {figure.stage} has {verb} {' or '.join(figure.metrics)}"
        )
    return traces, omitted_count


def _label_traces(
    index: StudyIndex, traces: Sequence[_Trace], name: str | None, max_count: int
) -> tuple[dict[_Trace, str], list[str]]:
    """Return each trace's label for the condition or parameter `name`, and the labels in order."""
    if name is None:
        return dict.fromkeys(traces, ""), [""]
    values = {t: t.metric if name == "metric" else index.find_value(t.trial, name) for t in traces}
    values = {trace: value for trace, value in values.items() if value is not MISSING}
    if not values:
        raise FigureSkippedError(f"its trials have no condition or parameter {name}")
    labels = {text: index.names(level) for text, level in assign_levels(values.values()).items()}
    ordered_labels = list(dict.fromkeys(labels.values()))
    if len(values) < len(traces):
        ordered_labels.append(_MISSING_LABEL)
    if len(ordered_labels) > max_count:
        raise FigureSkippedError(f"{name} has more than {max_count} values; filter it with `where`")
    trace_labels = {trace: labels[format_value(value)] for trace, value in values.items()}
    return dict.fromkeys(traces, _MISSING_LABEL) | trace_labels, ordered_labels


def _normalise_traces(
    index: StudyIndex, traces: Sequence[_Trace], metrics: Sequence[str]
) -> tuple[str, str]:
    """Divide `traces` in place by their instrument's median, if `metrics` are all `relative`.

    Returns:
        The label of the y axis, and a note for the caption if the instruments differ.
    """
    label = _merge_labels([index.names(metric) for metric in metrics])
    by_instrument: dict[Any, list[_Trace]] = defaultdict(list)
    for trace in traces:
        by_instrument[index.get_instrument(trace.trial, trace.metric)].append(trace)
    if len(by_instrument.keys() - {None}) < 2:
        return label, ""
    name = next(index.settings.measured_by[m] for m in metrics if m in index.settings.measured_by)
    samples = [np.concatenate([t.rows[:, 1] for t in subset]) for subset in by_instrument.values()]
    medians = [np.median(sample) for sample in samples]
    is_relative = all(metric in index.settings.relative for metric in metrics)
    # With one value per instrument, every normalised value would be 1.
    if not is_relative or max(map(len, samples)) == 1 or min(medians) <= 0:
        return label, f"The {name} is not the same for all trials, which adds to the variance."
    for subset, median in zip(by_instrument.values(), medians, strict=True):
        for trace in subset:
            trace.rows[:, 1] /= median
    return f"{label} (relative)", (
        f"Relative values are divided by the median of those with the same {name}, because each "
        f"{name} has its own scale."
    )


def _merge_labels(labels: Sequence[str]) -> str:
    """Return the words common to all `labels`: `FID` for `Validation FID` and `Source FID`."""
    words = [label.split() for label in labels]
    shared = [w for w in words[0] if all(w.lower() in map(str.lower, other) for other in words)]
    if len(labels) == 1 or not shared:
        return ", ".join(labels)
    return " ".join([shared[0][0].upper() + shared[0][1:], *shared[1:]])


def _describe_traces(index: StudyIndex, figure: FigureSettings, traces: Sequence[_Trace]) -> str:
    trial_count = len({id(trace.trial) for trace in traces})
    trials = format_count(trial_count, "selected trial" if figure.trials == "selected" else "trial")
    seeds = format_count(len({trace.trial.seed for trace in traces}), "seed")
    text = f"From {trials} of stage {figure.stage} on {seeds}"
    filters = [
        f"{index.names(name)} = {' or '.join(map(index.names, v if isinstance(v, list) else [v]))}"
        for name, v in figure.where.items()
    ]
    text += f", with {format_list(filters)}." if filters else "."
    if figure.kind == "curve":
        return f"{text} Medians and quartiles, over the steps that at least half of them reach."
    return f"{text} A point is a trial, a bar the median and a box the interquartile range."
