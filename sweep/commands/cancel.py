"""Cancel some of a run's trials, or end its controller and jobs, also when its disk is full."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from slurm.backend import SlurmUnreachableError
from slurm.processes import find_process
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from sweep.atomic_write import is_disk_full
from sweep.controller.cancellation import withdraw_cancelled_trials
from sweep.controller.job_pool import JobPool
from sweep.errors import RunError, StudyError
from sweep.file_system import path_exists
from sweep.results.trial_filter import select_entries
from sweep.state.history import History
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.trial_graph import load_graph
from sweep.store import lease as leases
from sweep.store.cancellations import write_cancellation
from sweep.store.lease import Lease, LeaseHolder
from sweep.store.run_directory import RunDirectory


def _supersede_controller(run: RunDirectory, number: int, holder: LeaseHolder) -> Lease | None:
    """Make `holder` of lease `number` exit, and return the next lease; None on a full disk."""
    try:
        return Lease(run, number + 1)
    except OSError as error:
        if not is_disk_full(error):
            raise
    # An empty lease file is enough, but a quota on the file count can prevent even that.
    has_lease_file = path_exists(run.controllers / f"{number + 1}.json")
    if not has_lease_file and not holder.released and holder.process and not holder.job_name:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := find_process(holder.process):
                process.terminate()
    return None


def _wait_for_controller(run: RunDirectory, number: int, site: Site, timeout: float) -> None:
    """Wait until the holder of lease `number` has exited, and cancel its jobs if it is detached."""
    deadline, cancelled_ids = time.monotonic() + timeout, set[str]()
    while number and time.monotonic() < deadline:
        holder = leases.read_lease_holder(run, number)
        if holder.job_name:
            with contextlib.suppress(SlurmUnreachableError):
                backend = SlurmBackend(site, holder.job_name)
                job_ids = {job.id for _, job in backend.list_jobs() if job.phase != "ended"}
                backend.cancel(job_ids - cancelled_ids)
                cancelled_ids |= job_ids
        if not leases.is_holder_alive(run, number, holder, math.inf):
            return
        time.sleep(0.5)


def cancel(out: str | Path) -> int:
    """End a run's controller and jobs. Results and checkpoints are kept.

    Args:
        out: The run directory.

    Returns:
        The number of jobs that were still open once the controller had ended.

    Raises:
        StudyError: `out` contains no run that this release can read.
        RunError: The controller is still running, or SLURM is unreachable.
    """
    run = RunDirectory.open(out)
    launch, (number, holder) = run.read_launch(), leases.read_latest_lease(run)
    had_controller = leases.is_holder_alive(run, number, holder, max_clock_skew=0)
    lease = _supersede_controller(run, number, holder)
    with lease.release_on_error() if lease else contextlib.nullcontext():
        # Until the controller has exited, it may submit jobs.
        timeout = leases.HEARTBEAT_TIMEOUT_SECONDS + launch.site.file_delay
        _wait_for_controller(run, number, launch.site, timeout)
        pool = JobPool(History.load(run), launch)
        job_count, backend_error = len(pool.jobs), pool.stop_all()
        if had_controller and launch.on == "slurm" and not backend_error:
            # squeue may omit a live job. These ids are recent, so SLURM has not reused them.
            unlisted = (job for job in pool.jobs if job.key not in pool.monitor.statuses)
            pool.backend.cancel([job.id for job in unlisted if job.id and not job.has_exited])
        if number and leases.is_holder_alive(run, number, leases.read_lease_holder(run, number)):
            raise RunError(
                f"controller {number} is still running after {timeout:g} s and may submit jobs; "
                f"run `fsaug cancel {out}` again"
            )
        if backend_error:
            raise RunError(f"{backend_error}; the jobs were told to exit, and will when they start")
    if lease:
        lease.end(released=True, note="cancelled")
    return job_count


def cancel_trials(out: str | Path, filters: Sequence[str]) -> int:
    """Cancel the running and waiting trials that match, until the next `run` or `resume`.

    The other trials continue, also in the same job. A running trial saves a checkpoint first,
    which this call does not wait for. Each sweep selects among its remaining trials.

    Args:
        out: The run directory.
        filters: The filters that a trial must match, such as `["train", "val<0.5"]`.

    Returns:
        The number of cancelled trials.

    Raises:
        StudyError: `out` contains no run that this release can read, or `filters` is empty or
            invalid.
    """
    if not filters:
        raise StudyError("cancel_trials needs a filter; `cancel` ends the whole run")
    run = RunDirectory.open(out)
    graph, keys, counts = load_graph(run), set[str](), Counter[SeededSweep]()
    for entry in select_entries(graph, filters):
        if entry.get_status(graph) in ("running", "waiting"):
            sweep, point, node = entry
            if (key := node.id if node else sweep.get_plan_key(point)) not in keys:
                keys.add(key)
                counts[sweep] += 1 if point else sweep.plan.size - len(sweep.trials)
    if keys:
        write_cancellation(run, keys)
        if graph.history.open_jobs:
            _notify_jobs(run)
    return sum(min(count, sweep.plan.size) for sweep, count in counts.items())


def _notify_jobs(run: RunDirectory) -> None:
    """Withdraw the cancelled trials from the jobs of a run that has no controller."""
    number, holder = leases.read_latest_lease(run)
    if not leases.is_holder_alive(run, number, holder, math.inf):
        with Lease(run, number + 1).release_on_error() as lease:
            graph = load_graph(run)
            withdraw_cancelled_trials(graph, JobPool(graph.history, run.read_launch()))
        lease.end(released=True, note=holder.note)
