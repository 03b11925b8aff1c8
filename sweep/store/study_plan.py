"""A validated, expanded study, and the launch that stores it as JSON."""

import operator
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field

from slurm.resources import Resources, Seconds
from slurm.site import Site
from sweep.hashing import hash_values
from sweep.study.metric_source import MetricSource
from sweep.study.schema import Budget, Select, Settings, Stop, get_watched_metric


class StoredModel(Settings, validate_by_name=True, serialize_by_alias=True):
    """A model that is stored as JSON. A field's alias is its stored key."""


class Point(StoredModel):
    """One point of a search space, with the complete parameters of its trial."""

    values: dict[str, Any]
    """The swept parameters."""
    params: dict[str, Any]
    """Every parameter, defaults included."""
    key: str
    """The hash of `params`, in which a file or a `DirectoryPath` counts by its content."""
    files: tuple[tuple[str, str], ...] = ()
    """The path of each of those, and the hash that a job checks."""
    key_order: str = Field(default="", exclude_if=operator.not_)
    """The hash of the order of nested keys, if a parameter has a dict with several."""
    encoded_params: dict[str, Any] | None = Field(default=None, exclude_if=operator.not_)
    """`params` after `encode_keys`, if the function receives keys that are not strings."""
    model_input: dict[str, Any] | None = Field(default=None, exclude_if=lambda value: value is None)
    """The input of the parameter model in a job, if `params` would give other values."""
    former_keys: tuple[tuple[str, str], ...] = Field(default=(), exclude_if=operator.not_)
    """`key` and `key_order` without each subset of the parameters that `backfill` covers."""

    @property
    def command_params(self) -> dict[str, Any]:
        """The parameters as a job receives them."""
        return self.encoded_params or self.params


class Sweep(StoredModel):
    """One stage under one value of each condition. It is run once for each seed."""

    conditions: dict[str, Any]
    parents: dict[str, int]
    """For each needed stage, the index of its sweep with matching conditions."""
    gathered: dict[str, tuple[int, ...]] = Field(default_factory=dict, exclude_if=operator.not_)
    """For each needed stage that `gather` makes a list, the indices of all its matching sweeps."""
    source: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """The index of the matching sweep of the `params_from` stage."""
    resources: Resources | None = Field(default=None, exclude_if=lambda value: value is None)
    """Those of its variant, if they differ from `StagePlan.resources`."""
    size: int
    points: tuple[Point, ...] = ()
    """Empty when a searcher proposes them, or the points of `source`."""
    block_offsets: tuple[int, ...] = Field(default=(), exclude_if=operator.not_)
    """Where in `points` the block for each point of `source` starts, and where the last ends."""
    inherited: dict[str, Any] | None = Field(default=None, exclude=True)
    """Without `points`, the values that `source` has chosen. A `TrialGraph` sets them."""
    search: str | None = None
    """The hash of the searcher, its space and the fixed parameters."""
    resolver: dict[str, Any] | None = None
    """The `PointResolver` for the searcher's proposals. In format 1 it is inside `packed`."""
    packed: str | None = None
    """Ray Tune's searcher, pickled. Only a controller unpickles it."""

    def get_group_key(self, over: Collection[str]) -> str:
        """Return a key that is equal for sweeps that differ only in the conditions `over`."""
        return hash_values({name: v for name, v in self.conditions.items() if name not in over})


class CodeVersion(StoredModel):
    """A stage's function and code version. `generation` increases with each `--redo`."""

    stage: str
    run: str
    code: str = ""
    """A label that changes when a file changes that an attempt under this label has used."""
    generation: int = 0
    kept: tuple[str, ...] = ()
    """The hashes of the changes that `--keep` has accepted."""


class CommandPlan(StoredModel):
    """The command that a stage runs in place of a function."""

    words: list[str]
    """Its arguments, with placeholders."""
    metrics: MetricSource | None
    directory: str
    """The live directory in whose frozen copy it runs."""
    grace: Seconds | None
    environment: str | None = None
    """The Python environment that was activated at launch, unless it is the harness's own."""

    @property
    def name(self) -> str:
        """Its `CodeVersion.run`, through which trial ids depend on `words` and `metrics`."""
        metrics = self.metrics and self.metrics.model_dump(exclude_none=True)
        return f"command {hash_values(self.words, metrics)}"


class StagePlan(StoredModel):
    """A validated stage, expanded into sweeps."""

    name: str
    version: CodeVersion
    command: CommandPlan | None = None
    select: Select | None
    stop: Stop | None
    scheduler: str | None
    """The hash of the scheduler's settings."""
    packed_scheduler: str | None
    milestones: list[float] | None = None
    reads_name: bool = False
    """Its code may read `trial.stage`, so its name is part of its trials' ids."""
    returns_nothing: bool = False
    """Its function certainly returns None."""
    seeds: list[int] | None = None
    """None if they are the study's, and empty if it runs once for all seeds."""
    params_from: str | None = None
    gather: tuple[str, ...] = ()
    parallel: int
    resources: Resources
    """Those of its first sweep."""
    stall: Seconds | None
    sweeps: list[Sweep]

    def list_resources(self) -> list[Resources]:
        """Return the distinct resources of its sweeps."""
        return list(dict.fromkeys(sweep.resources or self.resources for sweep in self.sweeps))

    @property
    def signature(self) -> str:
        """The part of the trial id's input that all of the stage's trials share."""
        stopping = None
        if self.select and get_watched_metric(self.select, self.stop, bool(self.scheduler)):
            patience = self.stop.patience if self.stop else None
            stopping = [self.select.metric, self.select.mode, patience, self.scheduler]
        return hash_values(self.version.run, self.version.generation, stopping)


class DataInfo(StoredModel):
    """A study's data: the configured source, the prepared path and the hash of its content."""

    source: str
    prepare: str | None
    path: str
    digest: str


class StudyPlan(StoredModel):
    """A validated, expanded study: everything that a controller or a reader needs."""

    name: str
    seeds: list[int]
    data: DataInfo | None
    checkpoint_seconds: float
    retries: int
    budget: Budget | None = None
    stages: dict[str, StagePlan]
    """In topological order."""
    report: dict[str, Any]
    text: str
    """The study as YAML, for the report, with `secrets` masked."""
    secrets: tuple[str, ...] = ()
    """The stated values of secret parameters."""

    def get_seeds(self, stage: StagePlan) -> list[int]:
        """Return the seeds that the trials of `stage` receive: 0 if it runs once for all seeds."""
        return self.seeds if stage.seeds is None else stage.seeds or [0]


class StudySource(StoredModel):
    """What `run DIR` needs to plan a launch's study again."""

    text: str | None
    """The study as YAML, with its secrets; None if it holds a Python object."""
    directories: list[str]
    """The directories of the study's files."""
    linked_directories: list[str]
    """The project's directories that the snapshot does not hold, relative to its root."""


class Launch(StoredModel):
    """The plan, code snapshot and site of one `run`, which `resume` reuses."""

    number: int
    plan: Annotated[StudyPlan, Field(alias="blueprint")]
    versions: list[CodeVersion]
    """Of every stage that the run directory has had, newest first."""
    redo: tuple[str, ...] = ()
    resets: tuple[Any, ...] = ()
    """The `ResetRecord`s that a controller appends to the ledger before it runs this launch."""
    only: tuple[str, ...] = ()
    part: dict[str, list[str] | None] | None = None
    """What `only` resolved to: see `StudyPart`. None is the whole study."""
    source: StudySource | None = None
    on: Literal["local", "slurm"]
    site: Site
    detach: bool
    code: str
    cwd: str
    directory: str | None = None
    """The run directory's path at launch. With `cwd`, it locates a project that has moved."""
    commit: str | None = None
    """The project's git commit, followed by ` (modified)` if tracked files differed from it."""
    started: float
    command: str | None = None
    """The command line, with secrets masked."""
    changes: list[str] | None = None
    """How it differs from the previous launch, for `history`."""
