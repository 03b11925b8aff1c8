"""A run's open jobs, as the control loop sees and stops them."""

import contextlib
import time
from collections.abc import Sequence

from slurm.backend import Backend
from slurm.local_backend import LocalBackend
from slurm.resources import Resources
from slurm.slurm_backend import SlurmBackend
from sweep.controller.job_allocation import JobLoad
from sweep.controller.job_monitor import JobMonitor
from sweep.controller.job_submitter import JobSubmitter
from sweep.controller.node_excluder import NodeExcluder
from sweep.state.history import History
from sweep.state.job_state import Job, JobUpdates
from sweep.store.messages import RunCommand
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch

CONTROLLER_JOB_COUNT = 2
"""A detached controller's job, and its successor in the queue."""
_STOP_TIMEOUT_SECONDS = 120
_MAX_IDLE_DELAY_SECONDS = 10
_MAX_LOCAL_DELAY_SECONDS = 0.1
"""A local controller shares its cores with the trials, and at `tick` it takes 5% of one."""


def create_backend(run: RunDirectory, launch: Launch) -> Backend:
    """Return the backend that `launch` runs on."""
    if launch.on == "local":
        return LocalBackend()
    return SlurmBackend(launch.site, run.job_prefix, CONTROLLER_JOB_COUNT if launch.detach else 0)


class JobPool:
    """The open jobs of a run. A `JobSubmitter` adds to them, and a `JobMonitor` closes them."""

    def __init__(self, history: History, launch: Launch, backend: Backend | None = None) -> None:
        self.history, self.launch, self.jobs = history, launch, history.open_jobs.values()
        self.backend = backend or create_backend(history.run, launch)
        self.excluder = NodeExcluder(history, launch)
        self.submitter = JobSubmitter(history, launch, self.backend, self.excluder)
        self.monitor = JobMonitor(history, self.backend, self.excluder)
        self._update_time = time.monotonic()
        self.queue_reason = self._submit_error = ""
        self._idle_since: dict[Job, float] = {}
        self._is_compatible: dict[Job, bool] = {}

    @property
    def backend_error(self) -> str:
        """Why no job can be submitted now; empty if one can."""
        return self.monitor.error or self._submit_error

    def get_submit_limit(self) -> int:
        """Return how many jobs may be submitted now."""
        return 0 if self.monitor.error else self.submitter.get_submit_limit()

    def submit(self, resources: Resources, assignments: Sequence[Sequence[RunCommand]]) -> None:
        """Submit one job with `resources` for each item of `assignments`, unless rate-limited."""
        if self.get_submit_limit():
            self._submit_error = self.submitter.submit(resources, assignments)

    def observe_updates(self, updates: JobUpdates) -> None:
        """Take note of what the jobs have done since the last call."""
        if updates.started or updates.ended or updates.rungs:
            self._update_time = time.monotonic()
        self.excluder.observe_attempts(updates.ended)

    def get_step_delay(self) -> float:
        """Return the seconds until the next step: 5% of the time since an update, within limits."""
        timing, idle_seconds = self.backend.timing, time.monotonic() - self._update_time
        limit = self.monitor.get_poll_delay() if timing.poll else _MAX_LOCAL_DELAY_SECONDS
        return max(timing.tick, min(idle_seconds / 20, _MAX_IDLE_DELAY_SECONDS, limit))

    def review_nodes(self) -> bool:
        """Update the excluded nodes and stop their jobs. Return whether the ledger has changed."""
        has_written = self.excluder.review()
        if excluded := self.excluder.excluded:
            for job in self.jobs:
                nodes = (node for (start, _), node in job.nodes.items() if start == job.restart)
                if not job.is_queued and any(node in excluded for node in nodes):
                    self.stop_job(job)
        return has_written

    def refresh(self) -> None:
        """Poll the backend if that is due. A job that has ended makes space for a deferred one."""
        if not self.monitor.get_poll_delay() and self.monitor.poll():
            if any(job.id for job in self.monitor.apply_statuses()):
                self._update_time = time.monotonic()
                self.submitter.end_backoff()
            self.queue_reason = self.monitor.format_queue_reason()
        elif self.monitor.error:
            self._submit_error = ""

    def get_loads(self) -> list[JobLoad]:
        """Return the load of each open job."""
        now, idle_jobs = time.monotonic(), (job for job in self.jobs if not job.assigned_indices)
        self._idle_since = {job: self._idle_since.get(job, now) for job in idle_jobs}
        return [self._get_load(job, now - self._idle_since.get(job, now)) for job in self.jobs]

    def is_compatible(self, job: Job) -> bool:
        """Return whether `job` runs a trial as a new job would, whichever launch submitted it."""
        if job.config.launch == self.launch.number:
            return True
        if job not in self._is_compatible:
            expected = self.submitter.build_config(job.config.name, job.config.resources)
            actual = job.config.model_copy(update={"launch": self.launch.number})
            self._is_compatible[job] = actual.model_dump() == expected.model_dump()
        return self._is_compatible[job]

    def _get_load(self, job: Job, idle_seconds: float) -> JobLoad:
        is_ending = job.has_quit_command or (job.is_stopping and not job.is_queued)
        is_ending |= job in self.monitor.absent_since or not self.is_compatible(job)
        stages = [stage for _, stage in job.list_assignments()]
        is_pending = self.launch.on == "slurm" and job.is_queued
        load = not is_ending, len(stages), frozenset(stages), is_pending, idle_seconds
        return JobLoad(job.directory.label, job.config.resources, *load)

    def stop_job(self, job: Job, *, cancel: bool = False) -> None:
        """Tell `job` to exit after its running trials, or with `cancel` interrupt them."""
        if not job.has_quit_command:
            job.send({"e": "quit"})
            if cancel:
                self.monitor.interrupt_job(job)

    def stop_all(self, *, is_finished: bool = False) -> str:
        """End every job, waiting up to 120 s. Running trials save a checkpoint first.

        With `is_finished`, running jobs have 5 s to exit before they are cancelled. Between polls,
        the journals show which jobs have exited. Return why the backend could not be polled; empty
        if it could.
        """
        start_time, cancelled_ids = time.monotonic(), set[str]()
        self.history.refresh()
        with contextlib.suppress(OSError):
            for job in self.jobs:
                self.stop_job(job)
        live = {job: job.id for job in self.jobs}
        while (seconds := time.monotonic() - start_time) < _STOP_TIMEOUT_SECONDS:
            if not self.monitor.get_poll_delay():
                if not self.monitor.poll():
                    break
                statuses = {k: s for k, s in self.monitor.statuses.items() if s.phase != "ended"}
                jobs = self.history.jobs.values()
                live = {job: statuses[job.key].id for job in jobs if job.key in statuses}
            with contextlib.suppress(OSError):
                self.history.refresh()
            has_grace = is_finished and seconds < 5
            job_ids = {i for job, i in live.items() if i and (job.is_queued or not has_grace)}
            self.backend.cancel(job_ids - cancelled_ids)
            cancelled_ids |= job_ids
            is_settled = all(job.has_exited or (is_finished and job.is_queued) for job in live)
            if not live or (is_settled and self.monitor.get_poll_delay() > 2):
                break
            time.sleep(3 * self.backend.timing.tick)
        with contextlib.suppress(OSError):  # A remaining job exits when it reads this command.
            for job in self.jobs:
                job.send({"e": "closed", "state": "COMPLETED" if is_finished else "CANCELLED"})
        return self.monitor.error
