"""The schema of a study's `report:` key.

The settings hold only names and values, so writing a report executes none of the study's code.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

Value = bool | int | float | str
"""A scalar value of a condition or parameter."""
Filter = dict[str, Value | list[Value]]
"""The accepted value or values, by name of a condition, a parameter or `seed`."""
DecimalCount = Annotated[int, Field(ge=0, le=12, strict=True)]
FileStem = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
"""A file name without directory or extension."""


def is_same_value(first: Any, second: Any) -> bool:
    """Return whether two values are equal. Unlike with `==`, a boolean equals no number."""
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def contains_value(values: Iterable[Any], value: Any) -> bool:
    """Return whether one of `values` is the same as `value`, by `is_same_value`."""
    return any(is_same_value(item, value) for item in values)


class _Settings(BaseModel):
    """Base class of the settings: immutable, and unknown keys are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class _View(_Settings):
    """The keys that figures and sheets share: which trials to show, with a title and caption."""

    stage: str
    title: str | None = None
    caption: str = ""
    where: Filter = {}
    """Keeps the trials whose condition, parameter or `seed` has this value, or one of these."""


class FigureSettings(_View):
    """A figure of one stage's trials. It is omitted while no trial has its metrics.

    `x`, `hue` and `panel` each name a condition, `seed`, or a parameter of the stage or of one of
    its ancestors. `hue` and `panel` also take `metric`. Several metrics get a panel each unless
    `hue` is `metric`.
    """

    kind: Literal["box", "curve"] = "box"
    """`box` shows final values by `x`; `curve` shows reported values by step."""
    metrics: list[str] = Field(min_length=1)
    x: str | None = None
    hue: str | None = None
    panel: str | None = None
    trials: Literal["selected", "all"] = "selected"
    log: bool = False


class SheetSettings(_View):
    """A PNG or JPEG file from the directory of each selected trial of a stage."""

    file: str

    @field_validator("file")
    @classmethod
    def _validate_relative_path(cls, file: str) -> str:
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError("must be a path inside the trial's directory, such as sheet.png")
        return file


class PublishedRow(_Settings):
    """The published values for one combination of conditions."""

    at: dict[str, Value] = {}
    """The main stage's conditions. A row that the study does not run is not shown."""
    values: dict[str, tuple[float, float | None]]
    """Metric to [mean, std]."""


class PublishedSettings(_Settings):
    """Results from a publication, shown beside the main results."""

    source: str
    note: str = ""
    rows: list[PublishedRow]


class ReportSettings(_Settings):
    """The settings of a report. Every key is optional."""

    stage: str | None = None
    """The main stage. By default, the last one that has numeric metrics."""
    metrics: list[str] = []
    """The main metrics; the conclusion describes the first. By default, the stage's."""
    compare: str | None = None
    """The condition whose values are compared. By default, the baseline's or the last one."""
    baseline: Value | None = None
    """The value of `compare` that is subtracted from the others in paired differences."""
    contrasts: list[tuple[Value, Value]] = []
    """Further paired differences: the first value of `compare` minus the second."""
    better: dict[str, Literal["higher", "lower"]] = {}
    """The better direction, by metric. A stage's `select` implies it for its own metric."""
    measured_by: dict[str, str] = {}
    """Metric to the text metric that names its instrument, such as `fid: extractor`.

    Values from different instruments are never subtracted, and a mean over them is marked.
    """
    relative: list[str] = []
    """Metrics whose scale depends on the instrument. If instruments differ, figures divide them
    by the median of the same instrument and effects are given in percent."""
    ddof: Literal[0, 1] = 1
    """0 prints the population deviation. Intervals and tests always use the sample deviation."""
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    digits: DecimalCount | dict[str, DecimalCount] = {}
    """The number of decimals of every metric, or by metric. By default, it suits the values."""
    percent: bool | list[str] = False
    """The metrics to show multiplied by 100. True means those whose values are all in [0, 1]."""
    log_lines: int = Field(default=20, ge=0, le=1000)
    """The number of lines at the end of each trial's output that the page includes."""
    tuning_warnings: bool = True
    """Warns about selections at the edge of a grid, best steps that are last, and budgets."""
    labels: dict[str, str] = {}
    """Display names for metrics, conditions, parameters and conditions' text values."""
    figures: dict[FileStem, FigureSettings] = {}
    default_figures: bool = True
    """Draws the paired differences and, if no figures are listed, the results and curves."""
    sheets: dict[FileStem, SheetSettings] = {}
    published: PublishedSettings | None = None


Conditions = Mapping[str, Collection[Any]]
"""The values of each condition of a stage, by condition name."""


def check_report(
    settings: ReportSettings,
    stages: Mapping[str, Conditions],
    parameters: Mapping[str, Collection[str]] | None = None,
) -> None:
    """Check that each stage, condition and parameter named in `settings` exists in the study.

    Metric names are not checked, because they are unknown until trials have run.

    Args:
        settings: The study's `report:` key.
        stages: The conditions of each stage, in stage order.
        parameters: For each stage, the dotted names of its own and its ancestors' parameters.
            If None, names that could be parameters are not checked.

    Raises:
        ValueError: If a name is unknown. The message has one `report.KEY: ...` line per error.
    """
    errors = list(_find_main_result_errors(settings, stages))
    views: dict[str, _View] = {f"figures.{name}": view for name, view in settings.figures.items()}
    views |= {f"sheets.{name}": view for name, view in settings.sheets.items()}
    for key, view in views.items():
        if view.stage not in stages:
            error = _format_name_error(f"{key}.stage", "stage", view.stage, stages)
            errors.append(f"{error}, or set report.{key} to null")
        elif parameters is not None:
            valid_names = ["seed", *stages[view.stage], *parameters.get(view.stage, ())]
            errors += _find_view_errors(key, view, valid_names)
    if errors:
        raise ValueError("\n".join(errors))


def _find_main_result_errors(
    settings: ReportSettings, stages: Mapping[str, Conditions]
) -> Iterator[str]:
    if settings.stage is not None and settings.stage not in stages:
        yield _format_name_error("stage", "stage", settings.stage, stages)
        return
    conditions: dict[str, list[Any]] = {}
    for stage in stages if settings.stage is None else [settings.stage]:
        for name, values in stages[stage].items():
            conditions.setdefault(name, []).extend(values)
    if settings.compare is not None and settings.compare not in conditions:
        yield _format_name_error("compare", "condition", settings.compare, conditions)
    elif settings.baseline is not None:
        names = list(conditions) if settings.compare is None else [settings.compare]
        if matches := [
            name for name in names if contains_value(conditions[name], settings.baseline)
        ]:
            yield from _find_contrast_errors(settings, conditions[matches[-1]])
        else:
            values = [value for name in names for value in conditions[name]]
            yield _format_name_error("baseline", "condition value", settings.baseline, values)
    elif settings.contrasts:
        yield "report.contrasts: contrasts require a baseline; set report.baseline"
    for index, row in enumerate(settings.published.rows if settings.published else []):
        for name in row.at:
            if name not in conditions:
                key = f"published.rows.{index}.at"
                yield _format_name_error(key, "condition", name, conditions)


def _find_contrast_errors(settings: ReportSettings, values: list[Any]) -> Iterator[str]:
    choices = [value for value in values if not is_same_value(value, settings.baseline)]
    for index, pair in enumerate(settings.contrasts):
        key = f"contrasts.{index}"
        if unknown := [value for value in pair if not contains_value(choices, value)]:
            yield _format_name_error(key, "non-baseline value", unknown[0], choices)
        elif pair[0] == pair[1] or set(pair) in map(set, settings.contrasts[:index]):
            yield f"report.{key}: name two different values, and each pair once"


def _find_view_errors(key: str, view: _View, valid_names: list[str]) -> Iterator[str]:
    references = [("where", name) for name in view.where]
    if isinstance(view, FigureSettings):
        dimensions = {"x": view.x, "hue": view.hue, "panel": view.panel}
        references += [(field, name) for field, name in dimensions.items() if name]
    for field, name in references:
        choices = [*valid_names, "metric"] if field in ("hue", "panel") else valid_names
        if name not in choices:
            yield _format_name_error(f"{key}.{field}", "condition or parameter", name, choices)


def _format_name_error(key: str, kind: str, name: Any, choices: Collection[Any]) -> str:
    choice_list = ", ".join(dict.fromkeys(map(str, choices)))
    hint = f"use one of {choice_list}" if choice_list else "the study has none, so remove the key"
    return f"report.{key}: there is no {kind} {name!r}; {hint}"
