"""Selection of the figures that a report contains.

`plotting` is imported only when there is a figure to plot, because Matplotlib is slow to import.
"""

from analysis.aggregate.conclusion import describe_pairing
from analysis.aggregate.main_results import MainResults
from analysis.aggregate.study_index import StudyIndex
from analysis.document import Block, EmbeddedImage
from analysis.figures.chart_data import MAX_MAGNITUDE, FigureSkippedError, build_chart
from analysis.output_files import FIGURE_DIRECTORY
from analysis.settings import FigureSettings

_MAX_DIFFERENCE_COUNT = 40
_MIN_DEFAULT_CURVE_LENGTH = 3


def build_figures(results: MainResults) -> list[Block]:
    """Plot the configured or default figures. A note follows for each configured one omitted."""
    index, settings = results.index, results.index.settings
    figures = settings.figures
    if not figures and settings.default_figures and len(index.seeds[results.stage]) > 1:
        figures = _choose_result_figure(results) | _choose_curve_figure(index)
    images, notes = [], []
    for name, figure in figures.items():
        try:
            chart = build_chart(index, figure)
        except FigureSkippedError as error:
            notes.append(f"Figure {name} is omitted: {error}.")
            continue
        from analysis.figures.plotting import plot_chart

        images.append(_build_image(name, figure.title or name, chart.caption, *plot_chart(chart)))
    return [*images, *notes] if settings.figures else [*images]


def build_difference_figures(results: MainResults) -> list[EmbeddedImage]:
    """Plot the paired differences of the first main metric, unless none or too many were tested."""
    settings = results.index.settings
    if not (results.metrics and settings.default_figures):
        return []
    comparisons = results.comparisons[results.metrics[0]]
    if len(comparisons) > _MAX_DIFFERENCE_COUNT or all(c.test.n < 2 for c in comparisons):
        return []
    if any((abs(comparison.differences) > MAX_MAGNITUDE).any() for comparison in comparisons):
        return []
    from analysis.figures.plotting import plot_differences

    caption = (
        f"Diamonds are mean differences, lines their {100 * settings.confidence:g}% intervals and "
        "dots single seeds. A filled diamond is a difference that is significant after correction."
    )
    png, pdf = plot_differences(results, results.metrics[0])
    # A configured figure's name cannot contain a dot, so this name never collides with one.
    title = f"Differences {describe_pairing(comparisons)}"
    return [_build_image("paired.differences", title, caption, png, pdf)]


def _choose_result_figure(results: MainResults) -> dict[str, FigureSettings]:
    """Return the default box plot of the main metrics, if there are at most three conditions."""
    others = results.other_conditions
    if not (results.metrics and results.compare) or len(results.groups) < 2 or len(others) > 2:
        return {}
    figure = FigureSettings(
        stage=results.stage,
        title="Results by condition",
        metrics=results.metrics[: 1 if len(others) > 1 else 3],
        x=others[0] if others else results.compare,
        hue=results.compare if others else None,
        panel=others[1] if len(others) > 1 else None,
    )
    return {"results": figure}


def _choose_curve_figure(index: StudyIndex) -> dict[str, FigureSettings]:
    """Return the default curve plot, of the last stage whose selected trials report curves."""
    for stage in reversed(index.study.stages):
        trials = index.filter_trials(stage.name, {}, only_selected=True)
        curves = (item for trial in trials for item in trial.curves.items())
        if metrics := {n: None for n, c in curves if len(c) // 2 >= _MIN_DEFAULT_CURVE_LENGTH}:
            figure = FigureSettings(
                stage=stage.name,
                title=f"Curves of stage {stage.name}",
                kind="curve",
                metrics=sorted(metrics, key=lambda name: name != stage.select_metric)[:3],
                hue=stage.conditions[-1] if stage.conditions else None,
                panel=stage.conditions[0] if len(stage.conditions) > 1 else None,
            )
            return {"curves": figure}
    return {}


def _build_image(name: str, title: str, caption: str, png: bytes, pdf: bytes) -> EmbeddedImage:
    return EmbeddedImage(title, caption, png, f"{FIGURE_DIRECTORY}/{name}.png", pdf=pdf)
