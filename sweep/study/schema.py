"""The schema of a study. The fields are the keys of a study file."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from slurm.resources import Interval, Resources
from sweep.study.metric_source import MetricSource
from sweep.study.scalars import needs_quotes

MAX_TRIALS = 250_000
SEED = "seed"
"""The name of the seed among the conditions in `select.over` and `gather`."""


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w -]{0,99}", name):
        raise ValueError("a stage's name is also a directory name: use letters, digits, _ and -")
    return name


def _wrap_single_item(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _check_values(values: list[Any]) -> list[Any]:
    if not values or not all(isinstance(value, str | int | float | None) for value in values):
        raise ValueError("give a list of numbers or names, like [5, 10]")
    if len(set(values)) < len(values):
        raise ValueError("a value is listed twice")
    return values


def _read_stage_seeds(value: Any) -> Any:
    if not isinstance(value, list | tuple | range | None) and value != "none":
        raise ValueError("give a list like [100, 101], or none to run once for all seeds")
    return value


_Seed = Annotated[int, Field(ge=0, lt=2**32)]
_Seeds = Annotated[list[_Seed], Field(min_length=1), AfterValidator(_check_values)]
_Exclusion = Annotated[dict[str, Any], Field(min_length=1)]
_Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_single_item)]


def _restore_number_keys(dumped: Any, original: Any) -> Any:
    """Return `dumped`, the JSON form of `original`, with the number keys of `original`."""
    if isinstance(dumped, dict) and isinstance(original, dict):
        keys = {str(key): key for key in original if type(key) in (int, float)}
        items = ((keys.get(name, name), item) for name, item in dumped.items())
        return {key: _restore_number_keys(item, original.get(key)) for key, item in items}
    if isinstance(dumped, list) and isinstance(original, list):
        return [_restore_number_keys(*pair) for pair in zip(dumped, original, strict=True)]
    return dumped


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes each string that the study reader would not read as that string."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Return the node of the string `text`."""
        style = '"' if needs_quotes(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def format_yaml(settings: dict[str, Any]) -> str:
    """Return the JSON-like `settings` as the text of a study file."""
    options: dict[str, Any] = {"default_flow_style": None, "width": 100, "allow_unicode": True}
    return str(yaml.dump(settings, Dumper=_Dumper, sort_keys=False, **options))


class Settings(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Select(Settings):
    """The metric by which the best trial of a sweep is selected."""

    metric: str
    mode: Literal["min", "max"]
    at: Literal["best", "last"] | None = None
    """The report whose metrics count if a trial returns none. In a stored plan, None is `last`."""
    over: _Names = Field(default=(), exclude_if=operator.not_)
    """`seed` and the conditions over which one setting is chosen, by the metric's mean."""

    def to_loss(self, value: float) -> float:
        """Return the metric `value`, negated if necessary so that lower is better."""
        return value if self.mode == "min" else -value


class Stop(Settings):
    """Early stopping after `patience` reports without a new best value."""

    patience: int | None = Field(default=None, ge=1)


class Budget(Settings):
    """The usage of a run directory, over all of its launches, past which no new trial starts."""

    device_hours: float = Field(gt=0, allow_inf_nan=False)


def resolve_select(select: Select | None, stop: Stop | None) -> Select | None:
    """Return `select` with its default `at`, which is `best` if `stop` has a patience."""
    if select is None or select.at:
        return select
    return select.model_copy(update={"at": "best" if stop and stop.patience else "last"})


def get_watched_metric(select: Select | None, stop: Stop | None, has_scheduler: bool) -> str | None:
    """Return the metric that can stop a trial early, if any.

    Only a watched metric is part of the trial id, so only it may influence the trial's result.
    """
    return select.metric if select and (stop or has_scheduler) else None


class Variant(Settings):
    """The settings that one value of a stage's `variants` condition adds to the stage's own.

    Args:
        params: Fixed parameters.
        space: Swept parameters, each a sampler such as `{"grid": [1, 2]}` or a Ray Tune domain.
        needs: The names of the stages whose selected trials are inputs.
        samples: The number of random draws for each grid point, or of a searcher's proposals.
        resources: Overrides of the stage's `resources`.

    Raises:
        pydantic.ValidationError: A key is unknown or a value is invalid.
    """

    params: dict[str, Any] = {}
    space: dict[str, Any] = {}
    needs: Annotated[list[str], BeforeValidator(_wrap_single_item)] = []
    samples: int | None = Field(default=None, ge=1)
    resources: dict[str, Any] | Resources = {}

    @model_validator(mode="before")
    @classmethod
    def _read_empty_keys(cls, raw_value: Any) -> Any:
        """Read a key without a value, such as `baseline:` or `params:`, as its default."""
        if isinstance(raw_value, dict):
            return {
                k: v for k, v in raw_value.items() if v is not None or k not in cls.model_fields
            }
        return {} if raw_value is None else raw_value


class _StageFunction(Settings):
    """The base class that makes `run` or `command` the first field of `Stage`."""

    run: str | Callable[..., Any] | None = None
    command: str | list[Annotated[str, Field(coerce_numbers_to_str=True)]] | None = None
    metrics: MetricSource | None = None
    grace: Interval | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _check_run_or_command(self) -> Self:
        if (self.run is None) == (self.command is None):
            raise ValueError("give either run: module:function, or command: PROGRAM ARGUMENTS")
        if self.run is not None and (self.metrics or self.grace is not None):
            raise ValueError("metrics and grace are for a command; a function calls trial.report")
        if self.command is not None and getattr(self, "select", None) and not self.metrics:
            raise ValueError("select needs metrics: {pattern: REGEX} or metrics: {file: NAME}")
        return self


class Stage(Variant, _StageFunction):
    """One step of a study: a function that runs for each seed, condition and point of its space.

    Args:
        run: The stage function, or its name as `module:function`.
        command: In place of `run`, a command line or a list of arguments, with placeholders.
        metrics: Where a command's metrics are: a `pattern` for its output, or a `file` in `{dir}`.
        grace: The time between SIGTERM and SIGKILL when a command is stopped early; 30 s if unset.
        params: Fixed parameters.
        space: Swept parameters, each a sampler such as `{"grid": [1, 2]}` or a Ray Tune domain.
        needs: The names of the stages whose selected trials are inputs.
        samples: The number of random draws for each grid point, or of a searcher's proposals.
        across: Conditions, each with a list of values that are selected and reported separately.
        variants: One condition, with a `Variant` for each of its values.
        select: The `metric` and `mode` (`min` or `max`) by which the best trial is selected. `at`
            is the report that counts if a trial returns no metrics: `best` (the default with
            `stop.patience`) or `last`. `over` lists `seed` or conditions, over which one setting is
            chosen by its mean.
        seeds: The stage's seeds in place of the study's, or `none` to run once for all seeds.
        params_from: The stage whose conditions and chosen parameters this one takes.
        gather: `seed` or conditions, over which each needed stage's trials become one list.
        exclude: Combinations of conditions and swept values that do not run.
        backfill: By parameter, the value that stored trials without that parameter count as having.
        stop: Early stopping, with `patience` as the number of reports without a new best value.
        scheduler: `asha`, `median`, either of them with settings, or a Ray Tune scheduler.
        search: `optuna`, optionally with settings, or a Ray Tune searcher.
        parallel: The number of points that a searcher proposes at a time.
        resources: Overrides of the study's `resources`.
        stall: The time without a `report` or `checkpoint` call after which a trial is killed, with
            a unit, such as `10m`.

    Raises:
        pydantic.ValidationError: A key is unknown, a value is invalid, or `stop`, `scheduler` or
            `search` is set without `select`.
    """

    across: dict[str, Annotated[list[Any], AfterValidator(_check_values)]] = {}
    variants: dict[str, Annotated[dict[str, Variant], Field(min_length=1)]] = Field(
        default={}, max_length=1
    )
    seeds: Annotated[_Seeds | Literal["none"] | None, BeforeValidator(_read_stage_seeds)] = None
    params_from: str | None = None
    gather: _Names = ()
    exclude: Annotated[list[_Exclusion], BeforeValidator(_wrap_single_item)] = []
    backfill: dict[str, Any] = {}
    select: Select | None = None
    stop: Stop | None = None
    scheduler: Any = None
    search: Any = None
    parallel: int = Field(default=4, ge=1)
    stall: Interval | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _check_metric_is_named(self) -> Self:
        for key in ("stop", "scheduler", "search"):
            if getattr(self, key) is not None and self.select is None:
                raise ValueError(f"{key} needs a metric: add select: {{metric: NAME, mode: min}}")
        return self

    @model_validator(mode="after")
    def _check_gathered_seeds(self) -> Self:
        if SEED in self.gather and isinstance(self.seeds, list):
            raise ValueError("gather: [seed] runs once, on all seeds of its inputs; remove seeds")
        return self


class Study(Settings):
    """A set of stages that depend on each other, repeated for each seed.

    Args:
        name: The name in the report, and of the default run directory `runs/NAME`.
        seeds: The seeds, all distinct.
        data: A file or directory that stages receive as `trial.data`, or the argument of `prepare`.
        prepare: The `module:function` that converts `data` to a path before the launch.
        code: The files, directories and glob patterns to freeze at launch, relative to the study
            file. The default is what git tracks or would track.
        checkpoint_seconds: The interval between a trial's checkpoints.
        retries: The number of further attempts after an exception or a crash.
        budget: `device_hours`, past which no new trial starts.
        resources: The default `Resources` of every stage.
        stages: The stages, by name.
        report: The report's settings.

    Raises:
        pydantic.ValidationError: A key is unknown or a value is invalid.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True, ser_json_inf_nan="constants")

    name: str = "study"
    seeds: _Seeds = [0]
    data: str | Path | None = None
    prepare: str | None = None
    code: Annotated[list[str], BeforeValidator(_wrap_single_item)] | None = None
    checkpoint_seconds: float = Field(default=60.0, ge=0)
    retries: int = Field(default=2, ge=0)
    budget: Budget | None = None
    resources: dict[str, Any] | Resources = {}
    stages: dict[Annotated[str, AfterValidator(_check_name)], Stage] = Field(min_length=1)
    report: dict[str, Any] = {}

    _directories: tuple[Path, ...] = ()
    """The directories of the study's files, from which its modules are imported."""
    _files: tuple[Path, ...] = ()
    """The study file and those that it extends."""
    _run_directory: Path | None = None
    _working_directory: Path | None = None
    """With `_run_directory`, where the study was launched, if it was loaded from a run."""
    _locations: dict[str, str] = {}
    _override_notes: tuple[str, ...] = ()
    """For the user, which variants or stages each override reached."""

    def as_yaml(self) -> str:
        """Format the study as a study file.

        Returns:
            YAML with the keys that were set, after `extends` and overrides. A Python object is
            represented by its name.
        """

        def get_name(value: Any) -> str:
            name = getattr(value, "__name__", type(value).__name__)
            return str(getattr(value, "domain_str", name))

        settings = self.model_dump(
            mode="json", exclude_unset=True, fallback=get_name, warnings=False
        )
        return format_yaml(_restore_number_keys(settings, self.model_dump(warnings=False)))


@dataclass(frozen=True)
class Context:
    """The study's properties that a parameter model's validators receive as `info.context`.

    It is passed when the study is planned. In a job, `info.context` is None.

    Args:
        data: The prepared data path, or None if the study has no `data`.
        seeds: The stage's seeds; only 0 if it runs once for all seeds.
        ranks: The number of ranks of the stage's trials.
        upstream: For each upstream stage, the parameters of every trial that may be selected.
        watched: The metric that `trial.improved` tracks; None without `stop` or `scheduler`.
    """

    data: Path | None
    seeds: tuple[int, ...]
    ranks: int
    upstream: dict[str, list[dict[str, Any]]]
    watched: str | None = None
