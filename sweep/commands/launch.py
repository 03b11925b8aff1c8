"""Start and resume a run."""

import contextlib
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from slurm.site import Site
from sweep.commands import handover
from sweep.commands.launch_checks import BackendName, check_backend, choose_backend
from sweep.commands.launch_draft import LaunchDraft
from sweep.commands.launch_refresh import refresh_launch
from sweep.commands.launch_storage import (
    CONCURRENT_LAUNCH_MESSAGE,
    check_no_later_launch,
    number_launch,
    store_launch,
)
from sweep.commands.study_origin import get_study_origin
from sweep.commands.trial_import import complete_import
from sweep.commands.trial_resets import list_failure_resets, list_unfinished_resets
from sweep.commands.upstream_files import list_damage_resets
from sweep.controller.attached import run_attached
from sweep.controller.detached import submit_controller
from sweep.controller.job_pool import JobPool
from sweep.controller.study_part import StudyPart
from sweep.errors import RunError, StudyError
from sweep.file_system import path_exists
from sweep.results.api import Results
from sweep.results.progress import ProgressDisplay
from sweep.state.history import History
from sweep.state.trial_graph import TrialGraph
from sweep.store import lease as leases
from sweep.store.cancellations import clear_cancellations, list_cancellation_files
from sweep.store.lease import Lease
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch
from sweep.study.schema import Study

MAX_CONTROLLER_BYTES = 350 * 2**20
"""The resident memory above which `run` executes `successor`, as after importing torch."""


def _log_notes(notes: Sequence[str], quiet: bool) -> None:
    with ProgressDisplay(quiet=quiet) as display:
        for note in notes:
            display.log(note)


def _stop_other_backend(directory: RunDirectory, previous: Launch | None, on: str) -> list[str]:
    """End the jobs of `previous` if it is not `on` the same backend, and return any warnings."""
    if previous is None or previous.on == on or not (history := History.load(directory)).open_jobs:
        return []
    return list(filter(None, [JobPool(history, previous).stop_all()]))


def _finish_interrupted_import(directory: RunDirectory) -> None:
    if path_exists(directory.incoming):
        with Lease.acquire(directory).release_on_error() as lease:
            complete_import(directory)
        lease.end(released=True)


def _start_controller(lease: Lease, launch: Launch, quiet: bool) -> Results:
    if launch.detach:
        return Results(lease.run.path, controller_job=submit_controller(lease, launch))
    table = run_attached(lease, launch, quiet=quiet)
    results = Results(lease.run.path, table=table)
    if launch.only and (launch := lease.run.read_launch()).only:
        results.is_part_ok = StudyPart(launch.part).has_succeeded(results._graph)
    return results


def _report_handover(directory: RunDirectory, notes: Sequence[str], quiet: bool) -> Results:
    _log_notes(notes, quiet)
    results = Results(directory.path)
    results.is_handed_over = True
    return results


def _launch_stopped_run(draft: LaunchDraft, detach: bool) -> tuple[Lease, Launch]:
    """Take the lease of a run without a controller, and store `draft` as its launch."""
    directory, study = draft.directory, draft.study
    try:
        directory.write_marker()
    except OSError as error:
        raise StudyError(f"--out {directory.path}: {error.strerror}") from None
    with Lease.acquire(directory).release_on_error() as lease:
        check_no_later_launch(directory, draft.previous)
        if draft.previous and draft.previous.on != draft.on:
            draft.notes += _stop_other_backend(directory, draft.previous, draft.on)
            draft.reload_history()
        reuse_notes = draft.copy_reused_trials()
        launch = draft.build_launch(detach=detach)
        if study._run_directory != directory.path:
            directory.write_marker(origin=get_study_origin(study, directory))
        return lease, store_launch(directory, launch, draft.previous, reuse_notes)


def _launch_running_run(draft: LaunchDraft, detach: bool) -> tuple[Lease | None, Launch]:
    """Store `draft` for the run's controller. If that ends without it, return the next lease."""
    directory, previous = draft.directory, draft.previous
    assert previous is not None
    launch = number_launch(directory, draft.build_launch(detach=previous.detach), previous)
    clear_cancellations(directory)
    if launch is not previous:
        try:
            directory.add_launch(launch)
        except FileExistsError:
            raise StudyError(CONCURRENT_LAUNCH_MESSAGE.format(directory.path)) from None
    note, lease = None, None
    while not lease and (note := handover.wait_for_confirmation(directory, launch)) is None:
        with contextlib.suppress(StudyError):  # Another command has taken the lease first.
            lease = Lease.acquire(directory)
    if lease:
        with lease.release_on_error():
            draft.notes.append("its controller has ended meanwhile, so this command takes over")
            latest = directory.read_launch()
            return lease, store_launch(
                directory, latest.model_copy(update={"detach": detach}), latest
            )
    if directory.read_launch_summary(launch.number).get("started") != launch.started:
        raise StudyError(CONCURRENT_LAUNCH_MESSAGE.format(directory.path))
    draft.notes.append(f"{note}, which is this plan already" if launch is previous else f"{note}")
    if detach and not previous.detach:
        draft.notes.append("it stays attached to its terminal; to detach it, `cancel` first")
    return None, launch


def run(
    study: Study,
    out: str | Path | None = None,
    *,
    on: BackendName | None = None,
    site: Site | None = None,
    detach: bool = False,
    keep: bool = False,
    redo: Collection[str] = (),
    only: Collection[str] = (),
    reuse: Path | Collection[str | Path] = (),
    retry_failed: bool = False,
    quiet: bool = False,
    successor: Sequence[str] = (),
) -> Results:
    """Run the trials of a study that have no result yet, and write the report.

    If the run has a controller, give it the new plan and return at once, with
    `Results.is_handed_over` set.

    Args:
        study: The study.
        out: The run directory. The default is `runs/NAME`, which must not hold another study.
        on: `local` or `slurm`. The default is `slurm` with `site` or `detach`, or if the last
            launch used it, and otherwise `local`.
        site: The cluster's settings. The default is those of the last launch on SLURM.
        detach: Whether to run the controller as a SLURM job, and return once that is submitted.
        keep: Whether to reuse the results of stages whose code has changed.
        redo: What to compute again, each as `STAGE` or `STAGE:FILTER`.
        only: Filters for the trials to run, with their ancestors. The study stays whole.
        reuse: Other run directories, from which to copy the trials whose id, code and data match.
        retry_failed: Whether to run failed trials again.
        quiet: Whether to suppress progress output.
        successor: A command that replaces this process if validating the study has grown it past
            350 MiB. It must pass the two arguments that are appended to it to `take_over`.

    Returns:
        The run's results. A failed trial raises nothing, and makes `Results.ok` false.

    Raises:
        StudyError: The study or an argument is invalid, the run's controller cannot take the plan,
            or a stage's code has changed and neither `keep` nor `redo` covers it. Nothing was
            submitted.
        RunError: The run cannot continue, as when SLURM rejects a job or a stage is halted.
    """
    if os.environ.get("FSAUG_IN_JOB"):
        raise StudyError("a job imported your script: call run under `if __name__ == '__main__':`")
    draft = LaunchDraft(study, out, on, site, detach)
    _finish_interrupted_import(directory := draft.directory)
    draft.prepare(redo, only, reuse, keep=keep, retry_failed=retry_failed)
    draft.check_launchable(detach=detach)
    store = _launch_running_run if draft.has_controller else _launch_stopped_run
    lease, launch = store(draft, detach)
    notes = [f"{launch.plan.name}: running in {directory.path}", *draft.notes]
    del draft
    if lease is None:
        return _report_handover(directory, notes, quiet)
    with lease.release_on_error():
        _log_notes(notes, quiet)
        if successor and not detach and psutil.Process().memory_info().rss > MAX_CONTROLLER_BYTES:
            sys.stdout.flush()
            os.execv(successor[0], [*successor, str(directory.path), str(lease.number)])
        return _start_controller(lease, launch, quiet)


def take_over(out: str | Path, number: int) -> Results:  # fixed name
    """Continue a launch in the process that `run` started as its `successor`.

    Args:
        out: The run directory.
        number: The number of the lease that `run` acquired.

    Returns:
        The run's results.

    Raises:
        StudyError: `out` contains no run that this release can read.
        RunError: Another controller or `cancel` has taken over, or the run cannot continue.
    """
    directory = RunDirectory.open(out)
    try:
        lease = Lease(directory, number + 1)
    except StudyError:
        raise RunError(leases.SUPERSEDED_MESSAGE) from None
    with lease.release_on_error():
        return _start_controller(lease, directory.read_launch(), quiet=False)


def _choose_resumed_trials(
    launch: Launch, history: History, retry_failed: bool
) -> tuple[Launch, list[str]]:
    """Return `launch` with the resets and the part that `resume` runs, and notes on them."""
    plan = launch.plan
    history.assume_resets(launch.resets)
    unfinished = list_unfinished_resets(launch, history)
    resets = list_failure_resets(history, plan.retries, plan.stages if retry_failed else ())
    history.assume_resets(resets)
    damage_resets, notes = list_damage_resets(graph := TrialGraph(plan, history))
    launch = launch.model_copy(update={"resets": (*unfinished, *resets, *damage_resets)})
    if launch.only and StudyPart(launch.part).has_ended(graph):
        launch = launch.model_copy(update={"only": (), "part": None})
    elif launch.only:
        notes.append(f"continuing --only {' '.join(launch.only)}; the next `resume` runs the rest")
    return launch, notes


def resume(
    out: str | Path,
    *,
    on: BackendName | None = None,
    site: Site | None = None,
    detach: bool | None = None,
    retry_failed: bool = False,
    quiet: bool = False,
) -> Results:
    """Continue a run with the study and stage code of its last launch, and this harness.

    If the run has a controller and cancelled trials, let those continue and return at once.

    Args:
        out: The run directory.
        on: `local` or `slurm`, with the same default as in `run`.
        site: The cluster's settings. The default is those of the last launch on SLURM.
        detach: Whether to run the controller as a SLURM job. On SLURM, the default is as before.
        retry_failed: Whether to run failed trials again.
        quiet: Whether to suppress progress output.

    Returns:
        The run's results. A failed trial raises nothing, and makes `Results.ok` false.

    Raises:
        StudyError: `out` contains no run that this release can read, the run has a live
            controller, its code snapshot is missing, or its data has changed.
        RunError: The run cannot continue, as when SLURM rejects a job or a stage is halted.
    """
    directory = RunDirectory.open(out)
    has_options = on or site or detach is not None or retry_failed
    if (
        list_cancellation_files(directory)
        and not has_options
        and handover.has_live_controller(directory)
    ):
        clear_cancellations(directory)
        return _report_handover(directory, ["the cancelled trials continue"], quiet)
    leases.require_no_controller(directory)
    _finish_interrupted_import(directory)
    previous = directory.read_launch()
    on, site = choose_backend(on, site, bool(detach), previous)
    detach = previous.detach and on == "slurm" if detach is None else detach
    notes = check_backend(directory.path, previous.plan, on, site, detach)
    with Lease.acquire(directory).release_on_error() as lease:
        backend = {"on": on, "site": site, "detach": detach}
        launch = refresh_launch(directory, previous).model_copy(update=backend)
        if launch.cwd != previous.cwd:
            notes.append(f"the project's working directory is now {launch.cwd}")
        notes += _stop_other_backend(directory, previous, on)
        launch, trial_notes = _choose_resumed_trials(launch, History.load(directory), retry_failed)
        launch = store_launch(directory, launch, previous)
        _log_notes([*notes, *trial_notes], quiet)
        return _start_controller(lease, launch, quiet)
