"""Run the controller as a chain of SLURM jobs, each of which submits its successor."""

import contextlib
import json
import platform
import sys
import time

from slurm.backend import (
    Batch,
    JobRejectedError,
    JobStatus,
    SlurmUnreachableError,
    SubmissionDeferredError,
)
from slurm.resources import Resources
from slurm.slurm_backend import SlurmBackend
from slurm.task import StopRequest
from sweep.controller.control_loop import run_control_loop
from sweep.controller.end_command import run_end_command
from sweep.controller.job_monitor import UNSCHEDULABLE_TIMEOUT_SECONDS
from sweep.controller.job_submitter import get_job_paths
from sweep.errors import RunError
from sweep.results.progress import ProgressDisplay
from sweep.results.report_client import ReportKilledError
from sweep.store.lease import Lease, LeaseHolder, LeaseSupersededError, read_lease_holder
from sweep.store.run_directory import RunDirectory, list_file_numbers
from sweep.store.study_plan import Launch

_MAX_FAILED_STARTS = 5
"""The chain ends after this many consecutive controllers have crashed or died before a step."""
_SUBMIT_TIMEOUT_SECONDS = 300


class _ControllerChain:
    """The controller jobs called `name`, of which SLURM runs one at a time."""

    def __init__(self, run: RunDirectory, launch: Launch, name: str) -> None:
        self._backend = SlurmBackend(launch.site, name)
        self._poll_interval = min(launch.site.poll, 30)
        self._retry_time = 0.0
        resources = Resources(**launch.site.controller.model_dump(include={"time", "memory"}))
        arguments = [json.dumps([str(run.path), name, launch.site.file_delay])]
        paths = run.controllers / "logs", *get_job_paths(run, launch)
        self._batch = Batch(name, resources, f"{__name__}:run_controller_job", arguments, *paths)

    def start(self) -> str:
        """Submit the first job and return its id. Raise RunError if SLURM will not run it."""
        deadline = time.monotonic() + _SUBMIT_TIMEOUT_SECONDS
        while True:
            try:
                # After a timeout, the job may exist.
                jobs = self._backend.list_jobs(max_age=0)
                job_id = jobs[0][1].id if jobs else self._submit()
                break
            except JobRejectedError as error:
                raise RunError(f"SLURM refused the controller's job: {error}") from None
            except (SubmissionDeferredError, SlurmUnreachableError) as error:
                if time.monotonic() > deadline:
                    raise RunError(f"SLURM cannot accept the controller's job: {error}") from None
                print(f"waiting for SLURM: {error}", file=sys.stderr)
            time.sleep(self._poll_interval)
        with contextlib.suppress(SlurmUnreachableError):
            self._wait_until_schedulable()
        return job_id

    def _wait_until_schedulable(self) -> None:
        """Return once no pending job's reason says that it cannot start, or raise RunError."""
        deadline, shown_reason = time.monotonic() + UNSCHEDULABLE_TIMEOUT_SECONDS, ""
        while job := next((job for job in self._list_pending() if job.is_unschedulable), None):
            if time.monotonic() > deadline:
                self._backend.cancel([job.id])
                raise RunError(f"SLURM will never start the controller's job: {job.reason}")
            if shown_reason != (shown_reason := job.reason):
                print(f"the controller's job waits in the queue: {job.reason}", file=sys.stderr)
            time.sleep(self._poll_interval)

    def _submit(self) -> str:
        return self._backend.submit(self._batch, is_controller=True)[0]

    def _list_pending(self) -> list[JobStatus]:
        return [job for _, job in self._backend.list_jobs(max_age=0) if job.phase == "pending"]

    def ensure_successor(self, *, force: bool = False) -> str:
        """Submit a job if none is pending, and return the message of a refusal, if there is one.

        Without `force`, this check is rate-limited.
        """
        if not force and time.monotonic() < self._retry_time:
            return ""
        self._retry_time = time.monotonic() + 30
        try:
            if not self._backend.is_available() or not self._list_pending():
                self._submit()
            self._retry_time += 600
        except JobRejectedError as error:
            return str(error)
        except SubmissionDeferredError, SlurmUnreachableError, OSError:
            pass
        return ""

    def end(self, lease: Lease, note: str) -> None:
        """Release `lease` with `note`, and cancel the pending successor."""
        lease.end(released=True, note=note)
        with contextlib.suppress(SlurmUnreachableError):
            self._backend.cancel([job.id for job in self._list_pending()])


def submit_controller(lease: Lease, launch: Launch) -> str:
    """Transfer `lease` to a new chain of controller jobs, and return the first job's id."""
    name = lease.run.format_job_name(launch.plan.name, "controller")
    lease.update(job_name=name, has_started=True)
    job_id = _ControllerChain(lease.run, launch, name).start()
    lease.end()
    return job_id


def _format_compute_node_refusal(run: RunDirectory, message: str) -> str:
    return (
        f"--detach needs sbatch on compute nodes, and {platform.node()} refuses it: {message}\n"
        f"Repeat `fsaug run` with --out {run.path} and without --detach, on a login node, under "
        "tmux or nohup"
    )


def _wait_for_lease(run: RunDirectory, name: str, timeout: float) -> int | None:
    """Return the latest lease's number if chain `name` holds it within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        number = max(list_file_numbers(run.controllers), default=0)
        # A controller that was killed while it created its lease has left the file empty.
        holders = (read_lease_holder(run, earlier) for earlier in range(number, 0, -1))
        holder = next((holder for holder in holders if holder != LeaseHolder()), LeaseHolder())
        if holder.job_name == name:
            return None if holder.released else number
        if time.monotonic() > deadline:
            return None
        time.sleep(1)


def _abandon_run(chain: _ControllerChain, lease: Lease, launch: Launch, note: str) -> int:
    """End `chain` with `note` before the run has been stepped, and return the exit status."""
    print(note, run_end_command(lease.run, launch, "stopped", note), sep="\n")
    chain.end(lease, note)
    return 1


def run_controller_job(argument: str) -> int:
    """Run one controller of the chain that the JSON `argument` names; return its exit status."""
    stop_request = StopRequest().register_handlers()
    path, name, file_delay = json.loads(argument)
    run = RunDirectory(path)
    if (number := _wait_for_lease(run, name, file_delay)) is None:
        return 0
    launch = run.read_launch()
    chain = _ControllerChain(run, launch, name)
    recent = [read_lease_holder(run, n) for n in range(1, number + 1)[-_MAX_FAILED_STARTS:]]
    has_started = any(holder.has_started for holder in recent)
    refusal = chain.ensure_successor() if has_started else ""
    lease = Lease(run, number + 1, name)
    # A later controller was itself submitted from a compute node, so its refusal is transient.
    is_first = sum(holder.job_name == name for holder in recent) == 1
    if refusal and is_first:
        return _abandon_run(chain, lease, launch, _format_compute_node_refusal(run, refusal))
    if not has_started:
        note = f"the controller keeps failing: {recent[-1].note or 'out of memory?'}"
        return _abandon_run(chain, lease, launch, note)

    def should_continue() -> bool:
        chain.ensure_successor(force=stop_request.is_set)
        return not stop_request.is_set

    try:
        with ProgressDisplay(quiet=False) as display:
            table = run_control_loop(lease, launch, display, should_continue)
    except LeaseSupersededError:
        return 0
    except ReportKilledError as error:
        chain.ensure_successor(force=True)
        lease.end(has_started=False, note=str(error))
        return 1
    except RunError as error:
        print(error)
        chain.end(lease, str(error))
        return 1
    except Exception as error:
        lease.end(has_started=False, note=repr(error))  # The successor continues the run.
        raise
    if table is not None:
        print(table)
        chain.end(lease, "")
    return 0
