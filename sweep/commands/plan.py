"""Estimate what a study would run, what is already done, and what the rest would cost."""

import math
from collections.abc import Collection
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.table import Column, Table

from slurm.backend import Backend
from slurm.local_backend import LocalBackend
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from sweep.commands.clean import measure_bytes
from sweep.commands.code_changes import format_code_change_error
from sweep.commands.launch_checks import BackendName, fit_resources
from sweep.commands.launch_draft import LaunchDraft
from sweep.commands.plan_reasons import ReasonFinder
from sweep.commands.upstream_files import find_damaged_results, format_damage
from sweep.controller.job_allocation import Demand, count_fitting_jobs, count_required_jobs
from sweep.results.progress import render_plain_text
from sweep.state.run_status import summarise_graph
from sweep.state.trial_graph import TrialGraph
from sweep.study.schema import Study

_DISK_SAMPLE_SIZE = 20
_HEADINGS = ("trials", "done", "failed", "to run", "jobs", "device-hours", "disk (MB)")


@dataclass(frozen=True)
class StageEstimate:
    """One stage's trial counts and remaining cost. The fields are the keys of `plan --json`."""

    stage: str
    trials: int
    done: int
    failed: int
    to_run: int
    """An upper bound: a trial is not repeated if the same inputs are selected as before."""
    jobs: int
    """The number of concurrent jobs."""
    device_hours: float | None
    disk_bytes: int | None
    reasons: dict[str, int]
    """The trials of `to_run` by why they are not done, such as `new` or `changed data`."""


@dataclass(frozen=True)
class StudyEstimate:
    """The result of `plan`. `str` formats it as a table."""

    directory: Path
    stages: list[StageEstimate]
    notes: list[str]
    diff: str = ""

    def __str__(self) -> str:
        rows = [astuple(stage)[:-1] for stage in self.stages]
        _, *counts, job_counts, _, _ = zip(*rows, strict=True)
        costs: list[Any] = [[row[i] for row in rows if row[4]] for i in (-2, -1)]
        costs = [None if None in values else sum(values) for values in costs]
        rows.append(("total", *map(sum, counts), max(job_counts), *costs))
        columns = (Column(heading, justify="right") for heading in _HEADINGS)
        table = Table("stage", *columns, box=None, pad_edge=False)
        for stage, *numbers, hours, disk_bytes in rows:
            megabytes = "?" if disk_bytes is None else f"{disk_bytes / 1e6:,.1f}"
            cells = [f"{number:,}" for number in numbers]
            table.add_row(stage, *cells, "?" if hours is None else f"{hours:.3g}", megabytes)
        legend = "?: no trial of the stage has ended in this directory; one seed gives timings"
        notes = [legend, *self.notes] if None in costs else self.notes
        reasons = [
            f"{stage.stage}: {', '.join(f'{n:,} {reason}' for reason, n in stage.reasons.items())}"
            for stage in self.stages
            if stage.reasons
            and any(other.done or other.reasons.keys() - {"new"} for other in self.stages)
        ]
        lines = [str(self.directory), render_plain_text(table), *reasons, *notes, self.diff]
        return "\n".join(filter(None, lines))


def _estimate_stage(
    graph: TrialGraph,
    counts: dict[str, Any],
    part_count: int | None,
    backend: Backend,
    reasons: ReasonFinder,
) -> StageEstimate:
    """Estimate the stage whose entry in the run's status is `counts`.

    `part_count` is the number of its remaining trials that `--only` includes, if that is given.
    """
    name = counts["name"]
    to_run = counts["running"] + counts["waiting"] if part_count is None else part_count
    resources, history = fit_resources(graph.plan.stages[name], backend), graph.history
    timed = {key: t for key, t in history.trials.items() if t.result and t.result.stage == name}
    seconds = hours = disk_bytes = None
    if timed:
        seconds = fmean(trial.busy_seconds for trial in timed.values())
        usage = (sum(a.device_seconds for a in t.counted_attempts) for t in timed.values())
        hours = to_run * fmean(usage) / 3600
    if trial_ids := [key for key in timed if not timed[key].is_cleaned][-_DISK_SAMPLE_SIZE:]:
        directories = map(history.run.get_trial_directory, trial_ids)
        disk_bytes = round(to_run * fmean(map(measure_bytes, directories)))
    demand = Demand(name, resources, to_run, seconds, math.inf)
    max_job_count = count_fitting_jobs(backend.get_capacity(), backend.get_cost(resources))
    job_count = min(count_required_jobs(demand, to_run, backend.timing), max_job_count)
    done = counts["done"] + counts["stopped"] + counts["diverged"]
    failed = counts["failed"] + counts["blocked"]
    return StageEstimate(
        name,
        counts["total"],
        done,
        failed,
        to_run,
        job_count,
        hours,
        disk_bytes,
        reasons.count_reasons(name) if part_count is None else {},
    )


def plan(  # fixed name
    study: Study,
    out: str | Path | None = None,
    *,
    on: BackendName | None = None,
    site: Site | None = None,
    redo: Collection[str] = (),
    only: Collection[str] = (),
    reuse: Path | Collection[str | Path] = (),
    diff: bool = False,
) -> StudyEstimate:
    """Validate a study as `run` would, and estimate its cost, without changing the run directory.

    Args:
        study: The study.
        out: The run directory, whose finished trials give the timings. The default is `runs/NAME`.
        on: `local` or `slurm`, with the same default as in `run`.
        site: The cluster's settings.
        redo: What to count as computed again, each as `STAGE` or `STAGE:FILTER`.
        only: Filters for the trials to count under `to_run`, with their ancestors.
        reuse: Other run directories, whose matching trials count as done.
        diff: Whether to include the changes to the code that results were computed with.

    Returns:
        An estimate that prints as a table. Each of its `stages` has `stage`, `trials`, `done`,
        `failed`, `to_run`, `reasons` (those trials by why they are not done), `jobs`,
        `device_hours` and `disk_bytes`; the last two may be None.

    Raises:
        StudyError: The study or an argument is invalid.
    """
    draft = LaunchDraft(study, out, on, site)
    draft.prepare(redo, only, reuse)
    draft.assume_reused_trials()
    backend = LocalBackend() if draft.on == "local" else SlurmBackend(draft.site, "")
    graph, comparison = draft.build_graph(), draft.comparison
    reasons = ReasonFinder(graph, comparison.outdated.keys() - comparison.undecided.keys())
    remaining = draft.part.count_remaining(graph)
    stages = [
        _estimate_stage(graph, row, remaining[row["name"]] if only else None, backend, reasons)
        for row in summarise_graph(graph)["stages"]
    ]
    notes = [format_code_change_error(comparison.undecided)] if comparison.undecided else []
    notes += [*draft.notes, *(format_damage(*item) for item in find_damaged_results(graph).items())]
    diff_text = comparison.format_diff(draft.previous) if diff else ""
    return StudyEstimate(draft.directory.path, stages, notes, diff_text)
