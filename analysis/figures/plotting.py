"""Plotting with Matplotlib. Only a report that has figures imports this module."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import NDArray

from analysis.aggregate.main_results import MainResults
from analysis.figures.chart_data import Chart, Panel
from analysis.formatting import to_single_line, truncate_text
from analysis.output_files import FIGURE_SIGNATURE

# The first six are from Okabe and Ito's palette, which colour-blind readers can distinguish.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"]
_COLOURS += ["#333333", "#b8a900", "#7b4fa3", "#999999"]
_DPI, _CHARACTERS_PER_INCH = 180, 13
_MAX_VECTOR_POINTS, _MAX_LINES, _MAX_STEPS = 200, 40, 200
_MIN_BOX_VALUES = 4
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#555555",
    "axes.linewidth": 0.7,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.wspace": 0.05,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject the default Type 3 fonts
    "text.parse_math": False,  # a $ in a label is literal text
    "text.usetex": False,
}


@contextmanager
def _use_style() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@_use_style()
def plot_chart(chart: Chart) -> tuple[bytes, bytes]:
    """Plot `chart`, and return the figure as PNG and as PDF."""
    column_count = 2 if len(chart.panels) == 4 else min(len(chart.panels), 3)
    row_count = math.ceil(len(chart.panels) / column_count)
    box_count = len(chart.positions) * len(chart.hues)
    width = min(max(4.6, 0.3 * box_count), 8.4) if column_count == 1 else 3 + 1.8 * column_count
    figure = Figure(figsize=(width, 2.5 * row_count + 0.5), layout="constrained")
    axes_by_label: dict[str, Axes] = {}
    for index, panel in enumerate(chart.panels):
        shared_axes = axes_by_label.get(panel.y_label)
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=shared_axes)
        axes_by_label.setdefault(panel.y_label, axes)
        if shared_axes is None or index % column_count == 0:
            axes.set_ylabel(_wrap_label(panel.y_label, 32))
        axes.set(title=_wrap_label(panel.title, 32), xlabel=_wrap_label(chart.x_label, 32))
        axes.grid(axis="y")
        if chart.is_log_scale:
            axes.set_yscale("log")
            axes.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
        else:
            axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        if chart.kind == "box":
            _draw_boxes(axes, chart, panel, width / column_count)
        else:
            _draw_curves(axes, chart, panel)
    if chart.hues != [""]:
        _add_legend(figure, chart, width)
    return _encode_figure(figure)


@_use_style()
def plot_differences(results: MainResults, metric: str) -> tuple[bytes, bytes]:
    """Plot the comparisons of `metric`, and return the figure as PNG and as PDF.

    Each comparison is a row with each seed's difference, their mean and its interval.
    """
    comparisons, names = results.comparisons[metric], results.index.names
    scale = results.formats[metric].scale
    figure = Figure(figsize=(6.4, 0.9 + 0.27 * len(comparisons)), layout="constrained")
    axes = figure.add_subplot()
    axes.axvline(0, color="#555555", linewidth=0.8)
    labels, y, previous_set = {}, 0.0, comparisons[0].comparison_set
    for comparison in comparisons:
        comparison_set, differences = comparison.comparison_set, scale * comparison.differences
        mean, *interval = scale * np.array([comparison.test.mean, *comparison.test.interval])
        y += 1 if comparison_set is previous_set else 1.5
        previous_set = comparison_set
        conditions = names.format_conditions(comparison_set.conditions)
        label = ", ".join(filter(None, [conditions, results.format_comparison(comparison)]))
        labels[y] = _truncate_label(label, 40)
        colour = _COLOURS[0] if comparison.is_significant else "#555555"
        seed_y = np.full(len(differences), y + 0.28)
        axes.plot(differences, seed_y, "o", color=colour, alpha=0.4, markersize=3, mew=0)
        axes.plot(interval, [y, y], color=colour, linewidth=1.5)
        fill = colour if comparison.is_significant else "white"
        axes.plot(mean, y, "D", color=colour, markerfacecolor=fill, markersize=5)
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set_ylim(y + 0.8, 0.3)
    x_label = f"{names(metric)} minus that of {results.describe_reference(metric)}"
    axes.set_xlabel(_wrap_label(x_label, 60))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return _encode_figure(figure)


def _draw_boxes(axes: Axes, chart: Chart, panel: Panel, width_inches: float) -> None:
    spacing = min(0.8 / len(chart.hues), 0.2 * len(chart.positions), 0.55)
    for centre, position in enumerate(chart.positions):
        hues = [hue for hue in chart.hues if (position, hue) in panel.traces]
        for index, hue in enumerate(hues):
            values = np.concatenate(panel.traces[position, hue])[:, 1]
            x = centre + (index - (len(hues) - 1) / 2) * spacing
            _draw_box(axes, x, 0.4 * spacing, values, _COLOURS[chart.hues.index(hue)])
    labels = [_truncate_label(position, 24) for position in chart.positions]
    label_length = (max(map(len, labels)) + 1) * len(labels)
    do_labels_fit = label_length <= _CHARACTERS_PER_INCH * (width_inches - 0.7)
    rotation: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(labels)), labels, **({} if do_labels_fit else rotation))
    axes.set_xlim(-0.55, len(labels) - 0.45)


def _draw_box(axes: Axes, x: float, half_width: float, values: NDArray[Any], colour: str) -> None:
    minimum, lower, median, upper, maximum = np.percentile(values, [0, 25, 50, 75, 100])
    left, right, has_box = x - half_width, x + half_width, len(values) >= _MIN_BOX_VALUES
    whiskers = [minimum, lower, math.nan, upper, maximum] if has_box else [minimum, maximum]
    axes.plot([x] * len(whiskers), whiskers, color=colour, linewidth=0.7)
    if has_box:
        box = Rectangle((left, lower), 2 * half_width, upper - lower, linewidth=0.7)
        box.set(facecolor=(colour, 0.18), edgecolor=colour)
        axes.add_patch(box)
    axes.plot([left, right], [median, median], color=colour, lw=1.8, solid_capstyle="butt")
    # Multiples of the golden ratio give an evenly spread, deterministic jitter.
    jitter = (np.arange(len(values)) * 0.618034 + 0.5) % 1 - 0.5
    point_x = x + jitter * half_width * (1.3 if has_box else 0.4)
    is_dense = len(values) > _MAX_VECTOR_POINTS
    size, alpha = (1.2, 0.3) if is_dense else (2.2, 0.55) if len(values) > 15 else (4, 0.85)
    axes.plot(point_x, values, "o", color=colour, ms=size, alpha=alpha, mew=0, rasterized=is_dense)


def _draw_curves(axes: Axes, chart: Chart, panel: Panel) -> None:
    for (_, hue), curves in panel.traces.items():
        colour = _COLOURS[chart.hues.index(hue)]
        if 1 < len(curves) <= _MAX_LINES:
            axes.add_collection(LineCollection(curves, colors=colour, linewidths=0.5, alpha=0.25))
        steps, (lower, median, upper) = compute_quartiles(curves)
        axes.fill_between(steps, lower, upper, color=colour, alpha=0.15, linewidth=0)
        axes.plot(steps, median, color=colour, linewidth=1.8, marker="o" if len(steps) < 2 else "")
    is_integer = not any((c[:, 0] % 1).any() for curves in panel.traces.values() for c in curves)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=is_integer))


def compute_quartiles(curves: Sequence[NDArray[np.float64]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Compute the quartiles of `curves` at up to 200 of the steps that half or more of them cover.

    Other steps are omitted, because their quartiles would have survivorship bias.

    Args:
        curves: An array of (step, value) rows per trial, sorted by step.

    Returns:
        The steps, and an array with a row for each of the three quartiles.
    """
    steps = np.unique(np.concatenate(curves)[:, 0])
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MAX_STEPS)).round().astype(int)]
    values = np.array([np.interp(steps, c[:, 0], c[:, 1], np.nan, np.nan) for c in curves])
    is_covered = 2 * np.isfinite(values).sum(axis=0) >= len(curves)
    if not is_covered.any():
        return steps[is_covered], np.empty((3, 0))
    return steps[is_covered], np.nanpercentile(values[:, is_covered], [25, 50, 75], axis=0)


def _add_legend(figure: Figure, chart: Chart, width_inches: float) -> None:
    labels = [_truncate_label(hue, 40) for hue in chart.hues]
    handles = [Patch(color=colour) for colour in _COLOURS[: len(labels)]]
    if chart.hue_label:
        handles.insert(0, Patch(visible=False))
        labels.insert(0, _truncate_label(chart.hue_label, 30) + ":")
    lengths, max_length = [len(label) + 5 for label in labels], _CHARACTERS_PER_INCH * width_inches
    figure.legend(
        handles,
        [" " + label for label in labels],  # the space separates the label from its handle
        loc="outside upper center",
        ncols=len(labels) if sum(lengths) <= max_length else max(1, int(max_length / max(lengths))),
        handlelength=0.9,
        handletextpad=0.2,
        columnspacing=1.1,
    )


def _truncate_label(text: str, max_length: int) -> str:
    return truncate_text(to_single_line(text), max_length)


def _wrap_label(text: str, width: int) -> str:
    return textwrap.fill(to_single_line(text), width, max_lines=3, placeholder="…")


def _encode_figure(figure: Figure) -> tuple[bytes, bytes]:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=_DPI, metadata={"Software": FIGURE_SIGNATURE})
    figure.set_layout_engine(None)  # reuse the layout that was computed for the PNG
    metadata = {"Creator": FIGURE_SIGNATURE, "CreationDate": None}
    figure.savefig(pdf, format="pdf", dpi=_DPI, metadata=metadata)
    return png.getvalue(), pdf.getvalue()
