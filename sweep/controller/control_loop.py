"""The loop that steps a `Controller` until the run ends, logs its state and writes the report."""

import contextlib
import time
from collections.abc import Callable

from slurm.backend import Backend
from sweep.atomic_write import is_disk_full
from sweep.controller.end_command import EndState, run_end_command
from sweep.controller.job_pool import JobPool, create_backend
from sweep.controller.trial_controller import Controller
from sweep.errors import RunError
from sweep.file_system import path_exists
from sweep.results.progress import ProgressDisplay
from sweep.results.report_client import write_report
from sweep.state.history import History
from sweep.state.run_status import summarise_graph
from sweep.store.lease import Lease
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch

_RETRY_DELAYS_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300)
_RECOVERY_SECONDS = 600
"""The time without an error after which the delays start again."""


def run_control_loop(
    lease: Lease, launch: Launch, display: ProgressDisplay, should_continue: Callable[[], bool]
) -> str | None:
    """Run `launch` and return the report's table; None if `should_continue` returns False first.

    The controller is rebuilt from the run directory after a file system error, and for each later
    launch that `run` stores meanwhile.
    """
    run, backend = lease.run, create_backend(lease.run, launch)
    delays = iter(_RETRY_DELAYS_SECONDS)
    while True:
        start_time = time.monotonic()
        try:
            table = _run_launch(lease, launch, backend, display, should_continue)
            if not _has_later_launch(run, launch):
                return table
            if not should_continue():
                return None
            while _has_later_launch(run, launch):
                launch = run.read_launch(launch.number + 1)
            if launch.on == "slurm":  # The local backend owns its jobs' processes.
                backend = create_backend(run, launch)
            display.log(f"launch {launch.number}: {'; '.join(launch.changes or ())}")
        except OSError as error:
            if time.monotonic() - start_time > _RECOVERY_SECONDS:
                delays = iter(_RETRY_DELAYS_SECONDS)
            is_deleted = isinstance(error, FileNotFoundError) and not path_exists(run.path)
            if is_deleted or (delay := next(delays, None)) is None:
                advice = "resume the run when the file system is available"
                raise OSError(f"cannot use {run.path} ({error}); {advice}") from error
            display.log(f"{error}; trying again in {delay} s")
            if not _sleep(delay, should_continue):
                return None


def _has_later_launch(run: RunDirectory, launch: Launch) -> bool:
    return path_exists(run.get_launch_path(launch.number + 1))


def _sleep(seconds: float, should_continue: Callable[[], bool]) -> bool:
    """Sleep for `seconds` and return True, or return False as soon as `should_continue` does."""
    deadline = time.monotonic() + seconds
    while should_continue():
        if (remaining := deadline - time.monotonic()) <= 0:
            return True
        time.sleep(min(0.2, remaining))
    return False


def _run_step(controller: Controller, display: ProgressDisplay) -> tuple[bool, bool]:
    """Step `controller` and log what it is waiting for.

    Return whether work remains, and whether failures were attributed to a node.
    """
    pool, has_work, has_reset, disk_error = controller.pool, True, False, ""
    try:
        has_work = controller.step()
        has_reset = pool.review_nodes()
    except OSError as error:
        if not is_disk_full(error):
            raise
        has_work, disk_error = (
            True,
            f"waiting for space in {pool.history.run.path}: {error.strerror}",
        )
    display.log_change("disk", disk_error)
    display.log_change("backend", pool.backend_error)
    if pool.queue_reason:
        display.log_change("queue", pool.queue_reason)
    for node, exclusion in pool.excluder.excluded.items():
        display.log_change(f"nodes.{node}", f"avoiding node {node}, on which {exclusion.cause}")
    if disk_error:
        time.sleep(1)
    return has_work, has_reset


def _run_launch(
    lease: Lease,
    launch: Launch,
    backend: Backend,
    display: ProgressDisplay,
    should_continue: Callable[[], bool],
) -> str | None:
    """Return the report's table; None after a stop request or if there is a later launch."""

    def load_controller() -> Controller:
        history = History(lease.run)
        history.discover_jobs()
        return Controller(lease, JobPool(history, launch, backend), display.log)

    controller = load_controller()
    try:
        while any(outcome := _run_step(controller, display)):
            if outcome[1]:  # The ignored failures may have ended sweeps and halted stages.
                previous, controller = controller, load_controller()
                controller.pool.monitor.poll_time = previous.pool.monitor.poll_time
                continue
            display.show(controller.graph)
            if not _sleep(controller.pool.get_step_delay(), should_continue):
                return None
            if _has_later_launch(lease.run, launch):
                return None
    except (RunError, KeyboardInterrupt) as error:
        display.log("ending the jobs; running trials save a checkpoint first")
        _stop_jobs(controller, display, is_finished=False)
        display.log(f"continue with: fsaug resume {lease.run.path}")
        if isinstance(error, RunError):
            display.log_change("end", run_end_command(lease.run, launch, "stopped", str(error)))
        raise
    return None if _has_later_launch(lease.run, launch) else _finish_run(controller, display)


def _stop_jobs(controller: Controller, display: ProgressDisplay, *, is_finished: bool) -> None:
    display.log_change("backend", controller.pool.stop_all(is_finished=is_finished))
    controller.store_final_status()
    with contextlib.suppress(OSError):
        controller.pool.excluder.lift_exclusions(only_suspected=True)


def _finish_run(controller: Controller, display: ProgressDisplay) -> str:
    """End the jobs, write the report, run the `on_end` command, and return the report's table."""
    pool, halted = controller.pool, controller.find_halted_stages()
    note = controller.budget.describe_stop()
    display.show(controller.graph, is_final=True)
    _stop_jobs(controller, display, is_finished=True)
    table = write_report(pool.history.run.path)
    if halted:
        stage, cause = next(iter(halted.items()))
        note = f"stage {stage} was halted, because every trial so far has failed: {cause}"
    if pool.launch.site.on_end:
        run_state = summarise_graph(controller.graph)["state"]
        is_finished, has_cancelled_trials = run_state == "finished", run_state == "stopped"
        is_part_done = bool(pool.launch.only) and controller.part.has_succeeded(controller.graph)
        is_stopped = is_part_done or ((note or has_cancelled_trials) and not halted)
        state: EndState = "finished" if is_finished else "stopped" if is_stopped else "failed"
        end_note = "the trials of --only are done" if is_part_done and not is_finished else note
        display.log_change("end", run_end_command(pool.history.run, pool.launch, state, end_note))
    if note:
        raise RunError(note)
    return table
