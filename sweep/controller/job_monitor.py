"""The polling of the backend, and the detection of jobs that have ended."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from slurm.backend import Backend, BackendTiming, JobKey, JobStatus, Phase, SlurmUnreachableError
from sweep.controller.node_excluder import NodeExcluder
from sweep.errors import RunError
from sweep.state.history import History
from sweep.state.job_state import Job
from sweep.terminal_text import escape_control_characters

CLEANUP_TIMEOUT_SECONDS = 120
"""The time that SLURM may take to complete a job."""
UNSCHEDULABLE_TIMEOUT_SECONDS = 180
"""How long a pending job's reason must say that it cannot start, before that is believed."""
_MAX_FAILED_BATCHES = 3
_HELD_STATES = ("PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT")
_EXTERNAL_STATES = ("CANCELLED", "PREEMPTED", "NODE_FAIL", "TIMEOUT", "UNSUBMITTED")


def is_lost(
    phase: Phase | None, absent_seconds: float, timing: BackendTiming, *, has_id: bool, exited: bool
) -> bool:
    """Return whether a job not pending or running for `absent_seconds` can be closed.

    Unless its journal says that it `exited`, it may have results that are not yet visible here.
    A job without an id may have been accepted although its submission timed out.
    """
    if phase in ("pending", "running"):
        return False
    if phase == "ending":
        return absent_seconds > CLEANUP_TIMEOUT_SECONDS + timing.file_delay
    if not has_id:
        return absent_seconds >= timing.file_delay + 2 * timing.poll
    return exited or absent_seconds >= timing.file_delay


def read_log_tail(batch_directory: Path) -> str:
    logs = sorted(batch_directory.glob("*_log.out"), key=lambda path: path.stat().st_size)
    if not logs:
        return "(nothing: can the compute nodes write to the run directory?)"
    lines = logs[-1].read_text(errors="replace").splitlines()[-15:]
    return "\n".join(map(escape_control_characters, lines))


def _has_exceeded_memory(job: Job) -> bool:
    """Return whether SLURM's `OverMemoryKill` ended `job`, which only the job's log says."""
    paths = job.directory.path.parent.glob(f"{job.id}_0_log.out")
    return any(b"Exceeded job memory limit" in path.read_bytes() for path in paths)


def format_queue_notes(statuses: Iterable[JobStatus]) -> list[str]:
    """Return notes that name the held and suspended jobs, and why most other jobs are pending."""
    job_ids, reasons = defaultdict[str, list[str]](list), Counter[str]()
    for status in statuses:
        if status.state in ("SUSPENDED", "STOPPED"):
            job_ids["is suspended"].append(status.id)
        elif status.phase == "pending" and re.search(
            "held|hold", status.reason + status.state, re.I
        ):
            job_ids[f"is held ({status.reason}) until `scontrol release`"].append(status.id)
        elif status.phase == "pending" and status.reason != "None":
            reasons[status.reason] += 1
    notes = [f"job {', '.join(ids[:5])} {condition}" for condition, ids in job_ids.items()]
    return notes + [f"jobs wait in the queue: {reason}" for reason, _ in reasons.most_common(1)]


class JobMonitor:
    """Compares the backend's job statuses with the history, and closes the jobs that have ended."""

    def __init__(self, history: History, backend: Backend, excluder: NodeExcluder) -> None:
        self._excluder = excluder
        self._history, self._backend, self._jobs = history, backend, history.open_jobs.values()
        self.statuses: dict[JobKey, JobStatus] = {}
        self.error = ""
        """Why the last poll failed; empty if it succeeded."""
        self.absent_since: dict[Job, float] = {}
        """The time of the first poll in which each job was neither pending nor running."""
        self._redundant: list[Job] = []
        self._cancelled: set[Job] = set()
        self._interrupted: set[Job] = set()
        self._unschedulable_since: dict[Job, float] = {}
        self._failed_batches: set[str] = set()
        self._replacement_note = ""
        self.poll_time = -math.inf

    def get_poll_delay(self) -> float:
        """Return the seconds until the site's interval allows the next poll; 0 if it does now."""
        return max(0.0, self.poll_time + self._backend.timing.poll - time.monotonic())

    def poll(self) -> bool:
        """Update `statuses` and `error`, and return whether the backend responded."""
        self.poll_time, job_ids = time.monotonic(), {job.key: job.id for job in self._jobs}
        try:
            self.statuses, self.error = self._backend.poll(job_ids), ""
        except SlurmUnreachableError as error:
            self.error = f"waiting for SLURM: {error}"
        return not self.error

    def cancel_pending(self, jobs: list[Job]) -> None:
        """Cancel each of `jobs` that the next poll shows as pending. A later call replaces them."""
        self._redundant = jobs

    def interrupt_job(self, job: Job) -> None:
        """Cancel `job` after the next poll, even if it is running."""
        self._interrupted.add(job)

    def apply_statuses(self) -> list[Job]:
        """Record the last poll's job ids, requeues and ends; return the jobs that it closed."""
        statuses = {job: self.statuses[job.key] for job in self._jobs if job.key in self.statuses}
        pending = {job for job, status in statuses.items() if status.phase == "pending"}
        cancelled = pending.intersection(self._redundant)
        job_ids = [s.id for job, s in statuses.items() if job in cancelled | self._interrupted]
        self._backend.cancel(job_ids + self._list_closed_job_ids())
        self._cancelled |= cancelled
        self._interrupted.clear()
        unstarted = [job for job in cancelled if job.restart < 0]
        for job in unstarted:
            self._close_job(job, "CANCELLED")
        return unstarted + [j for j in self._jobs if j not in unstarted and self._apply_status(j)]

    def format_queue_reason(self) -> str:
        """Return why the open jobs are not running; empty if SLURM gives no reason."""
        statuses = filter(None, (self.statuses.get(job.key) for job in self._jobs))
        return "; ".join(filter(None, [*format_queue_notes(statuses), self._replacement_note]))

    def _check_schedulable(self, job: Job, status: JobStatus | None) -> None:
        """Raise RunError if `status` has long said that `job` cannot start, and no equal job has.

        The error waits until no trial is running, because it ends all jobs.
        """
        if not (status and status.is_unschedulable):
            self._unschedulable_since.pop(job, None)
            return
        seconds = self.poll_time - self._unschedulable_since.setdefault(job, self.poll_time)
        if seconds < UNSCHEDULABLE_TIMEOUT_SECONDS or any(other.running for other in self._jobs):
            return
        started = (other.config for other in self._history.jobs.values() if other.restart >= 0)
        request = job.config.launch, job.config.resources
        if all((config.launch, config.resources) != request for config in started):
            raise RunError(f"SLURM will never start job {status.id}: {status.reason}")

    def _apply_status(self, job: Job) -> bool:
        status = self.statuses.get(job.key)
        self._check_schedulable(job, status)
        if status and job.id is None:
            job.send({"e": "id", "id": status.id})
        if status and status.phase in ("pending", "running"):
            self.absent_since.pop(job, None)
            if status.phase == "running":
                self._cancelled.discard(job)
            elif not job.is_queued:  # Its start was read before this poll, so it was requeued.
                job.send({"e": "requeued", "restart": job.restart})
            return False
        seconds = self.poll_time - self.absent_since.setdefault(job, self.poll_time)
        phase, has_id = status.phase if status else None, bool(status or job.id)
        exited = job.has_exited or (job in self._cancelled and job.restart < 0)
        if has_ended := is_lost(phase, seconds, self._backend.timing, has_id=has_id, exited=exited):
            self._close_job(job, status.state if status else "LOST" if has_id else "UNSUBMITTED")
        return has_ended

    def _close_job(self, job: Job, state: str) -> None:
        """Record that `job` ended as `state`. Raise RunError if jobs keep failing at start."""
        if job.running and state in ("FAILED", "CANCELLED") and _has_exceeded_memory(job):
            state = "OUT_OF_MEMORY"
        job.send({"e": "closed", "state": state})
        if (status := self.statuses.get(job.key)) and re.search("held|Hold", status.reason):
            self._replacement_note = f"job {status.id} was held ({status.reason}) and is replaced"
        if job.attempts or job.has_exited:
            self._failed_batches.clear()
        elif state not in _EXTERNAL_STATES and job not in self._cancelled:
            self._failed_batches.add(job.config.name)
            if status and re.fullmatch(r"[\w.-]+", status.nodes):
                self._excluder.observe_start_failure(status.nodes, state)
            max_count = _MAX_FAILED_BATCHES + self._excluder.count_suspects()
            has_running_trial = any(other.running for other in self._jobs)
            if len(self._failed_batches) >= max_count * (10 if has_running_trial else 1):
                raise RunError(
                    f"jobs end as {state} before they start a trial. The last one printed:\n"
                    f"{read_log_tail(job.directory.path.parent)}"
                )
        self.absent_since.pop(job, None)
        self._cancelled.discard(job)

    def _list_closed_job_ids(self) -> list[str]:
        """Return the closed jobs that SLURM has requeued, held, or accepted after a timeout."""
        open_keys = {job.key for job in self._jobs}
        job_ids = {
            key: status.id
            for key, status in self.statuses.items()
            if key not in open_keys
            and (status.phase in ("pending", "running") or status.state in _HELD_STATES)
        }
        jobs = self._history.jobs.values() if job_ids else ()
        return [job_ids[job.key] for job in jobs if job.key in job_ids]
