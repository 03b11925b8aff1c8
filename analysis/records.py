"""The input of a report: immutable records of a study, which the caller builds from its run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from analysis.settings import ReportSettings

Metrics = Mapping[str, float | str]
"""Metric values by name."""
SweepState = Literal["done", "running", "waiting", "failed"]
"""The state of a sweep."""
Seed = int | None
"""A seed; None in a stage that runs once for all seeds."""
TrialStatus = Literal["done", "stopped", "diverged", "failed", "running", "waiting", "cancelled"]
"""The status of a trial. Counts by status are printed in this order."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step of a study, with the metric and mode by which its sweeps select a trial."""

    name: str
    conditions: Sequence[str] = ()
    """Names of its conditions, inherited ones included."""
    select_metric: str | None = None
    select_mode: Literal["min", "max"] | None = None
    select_over: Sequence[str] = ()
    """`seed` and the conditions over which it chooses one setting."""
    params_from: str | None = None
    """The stage whose chosen parameters it runs."""
    seeds: Sequence[Seed] | None = None
    """The seeds of its sweeps, or None for the study's."""


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    """One sweep: a stage at one seed and one value of each of its conditions.

    A study lists every planned sweep, started or not, so that missing seeds can be shown. Their
    order is the order of rows and columns in the tables.
    """

    stage: str
    seed: Seed
    conditions: Mapping[str, Any] = field(default_factory=dict)
    state: SweepState = "done"
    selected: str | None = None
    """The id of the selected trial, or of the best so far while the sweep is running."""
    complete: bool = True
    """False when a trial that its parameters were chosen from failed or has not ended."""
    size: int = 0
    """The planned number of trials, or 0 if it is unknown."""
    stage_settings: Mapping[str, Any] = field(default_factory=dict)
    """Its stage's keys in the study file, from which warnings derive their overrides."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One trial in one sweep. A trial that several sweeps share appears once for each."""

    id: str
    stage: str
    seed: Seed
    conditions: Mapping[str, Any] = field(default_factory=dict)
    status: TrialStatus = "done"
    """`stopped` means ended early by a scheduler; `diverged`, NaN in the selected metric."""
    point: Mapping[str, Any] = field(default_factory=dict)
    """The swept values, under their dotted names."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """Every resolved parameter, possibly nested."""
    metrics: Metrics = field(default_factory=dict)
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The id of the selected trial of each ancestor stage."""
    seconds: float = 0.0
    """Wall time over all attempts."""
    device_seconds: float = 0.0
    """Wall time multiplied by the number of allocated devices."""
    attempts: int = 0
    error: str | None = None
    dir: Path | None = None
    """The trial's output directory. Images are read only from inside it."""
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By metric, the alternating steps and values of its reports, or of a sample of them.

    The last value of a repeated step counts.
    """
    environment: Mapping[str, str] = field(default_factory=dict)
    """Host, device and code fingerprint, under arbitrary labels."""
    libraries: Mapping[str, str] = field(default_factory=dict)
    """The version of each library that it imported."""
    log: str = ""
    """The end of its output."""


@dataclass(frozen=True, kw_only=True)
class Study:
    """A running or finished study."""

    name: str
    seeds: Sequence[int]
    stages: Sequence[Stage]
    """The stages in dependency order: each comes after those that it needs."""
    sweeps: Sequence[SweepRecord]
    trials: Sequence[Trial]
    finished: bool = True
    """True when no trial remains to run, even if some failed."""
    report: ReportSettings = field(default_factory=ReportSettings)
    provenance: Mapping[str, str] = field(default_factory=dict)
    """Label to text: the command, the data's hash, the resolved study file and so on."""
    run_condition: str | None = None
    """If the study combines several runs, the name of the condition whose value is the run."""
    run_seeds: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The seeds of each of those runs."""
    warnings: Sequence[str] = ()
