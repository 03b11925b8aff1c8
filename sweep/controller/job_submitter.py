"""The submission of jobs, with exponential backoff."""

import math
import re
import shutil
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from slurm import backend
from slurm.resources import Resources
from sweep.atomic_write import sync_path
from sweep.controller.node_excluder import NodeExcluder
from sweep.errors import RunError
from sweep.file_system import path_exists, retry_on_transient_error
from sweep.state.history import History
from sweep.state.job_state import Job
from sweep.store.job_config import JobConfig, StageConfig
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import ConfigCommand, RunCommand
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch

MAX_SUBMISSIONS_PER_POLL = 10
"""The calls of sbatch in any interval of the site's `poll`."""
_MAX_RETRY_DELAY_SECONDS = 60.0


def get_job_paths(run: RunDirectory, launch: Launch) -> tuple[Path, Path]:
    """Return a job's code snapshot and working directory. Raise RunError if that is gone."""
    if not path_exists(Path(launch.cwd)):
        raise RunError(
            f"the launch's working directory {launch.cwd} no longer exists; "
            "call `resume` from where it is now"
        )
    return run.code / launch.code, Path(launch.cwd)


class JobSubmitter:
    """Writes the directories of new jobs and submits them to the backend."""

    def __init__(
        self, history: History, launch: Launch, job_backend: backend.Backend, excluder: NodeExcluder
    ) -> None:
        self._history, self._launch, self._backend = history, launch, job_backend
        self._excluder = excluder
        self._unsubmitted: list[Job] = []
        self._retry_time, self._retry_delay = 0.0, 1.0
        self._submit_times = deque([-math.inf] * MAX_SUBMISSIONS_PER_POLL, MAX_SUBMISSIONS_PER_POLL)
        self._rejections: dict[Resources, tuple[float, str]] = {}
        """The time and message of the refusal of each request that has never been accepted."""

    def get_submit_limit(self) -> int:
        """Return how many jobs may be submitted now; 0 during a backoff or at the rate limit."""
        start_time = max(self._retry_time, self._submit_times[0] + self._backend.timing.poll)
        return self._backend.batch_limit if time.monotonic() >= start_time else 0

    def end_backoff(self) -> None:
        """Allow the next submission at once."""
        self._retry_time = 0.0

    def submit(self, resources: Resources, assignments: Sequence[Sequence[RunCommand]]) -> str:
        """Submit one job for each item of `assignments`. Return the cause of a backoff, or "".

        The jobs and their batch name are on disk first, so a crash here cannot duplicate them.
        """
        if resources in self._rejections:
            rejection_time, message = self._rejections[resources]
            if not any(job.assigned_indices for job in self._history.open_jobs.values()):
                raise RunError(message)
            if time.monotonic() - rejection_time < _MAX_RETRY_DELAY_SECONDS:
                return f"{message}; the run stops once its other jobs are idle"
            del self._rejections[resources]
        self._submit_times.append(time.monotonic())
        run = self._history.run
        self._history.last_batch_number += 1
        path = run.jobs / str(self._history.last_batch_number)
        name = run.format_job_name(self._launch.plan.name, path.name)
        config = self.build_config(name, resources).model_dump()
        first: ConfigCommand = {"e": "job", "t": time.time(), "brief": config}
        jobs = [self._create_job(path / str(i), first, runs) for i, runs in enumerate(assignments)]
        sync_path(path)
        sync_path(run.jobs)
        arguments, paths = [str(j.directory.path) for j in jobs], get_job_paths(run, self._launch)
        entry_point = "sweep.worker.supervisor:run_job"
        excluded_nodes = list(self._excluder.excluded)
        batch = backend.Batch(name, resources, entry_point, arguments, path, *paths, excluded_nodes)
        try:
            job_ids = self._backend.submit(batch)
        except (backend.SubmissionDeferredError, backend.JobRejectedError) as error:
            for job in jobs:
                job.send({"e": "closed", "state": "UNSUBMITTED"})
            self._unsubmitted += jobs
            if isinstance(error, backend.JobRejectedError):
                return self._handle_rejection(batch, error)
            return "" if self._backend.batch_limit < len(jobs) else self._schedule_retry(error)
        except backend.SlurmUnreachableError as error:
            return self._schedule_retry(error)
        self._retry_delay = 1.0
        for job, job_id in zip(jobs, job_ids, strict=True):
            job.send({"e": "id", "id": job_id})
        return ""

    def _handle_rejection(self, batch: backend.Batch, error: Exception) -> str:
        """Handle a refusal of `batch` for an unknown cause, and return the cause of a backoff."""
        if batch.excluded_nodes and re.search("node", str(error), re.IGNORECASE):
            self._excluder.lift_exclusions(only_suspected=False)  # Too few nodes may remain.
            return ""
        request = self._launch.number, batch.resources
        accepted = (job.config for job in self._history.jobs.values() if job.id)
        if any((config.launch, config.resources) == request for config in accepted):
            return self._schedule_retry(error)
        self._rejections[batch.resources] = time.monotonic(), f"SLURM refused the job: {error}"
        return ""

    def delete_unsubmitted_jobs(self) -> None:
        """Delete the directories of deferred batches, of which a full queue causes thousands."""
        for job in [job for job in self._unsubmitted if job.final_state]:
            self._unsubmitted.remove(job)
            del self._history.jobs[job.directory.label]
            shutil.rmtree(job.directory.path.parent, ignore_errors=True)

    def _create_job(self, path: Path, config: ConfigCommand, runs: Sequence[RunCommand]) -> Job:
        retry_on_transient_error(lambda: path.mkdir(parents=True, exist_ok=True), path)
        directory = JobDirectory(path)
        try:
            directory.commands.append([config, *runs])
        finally:
            self._history.add_job(directory)
        sync_path(path)
        return self._history.jobs[directory.label]

    def _schedule_retry(self, error: Exception) -> str:
        self._retry_time = time.monotonic() + self._retry_delay
        self._retry_delay = min(_MAX_RETRY_DELAY_SECONDS, 2 * self._retry_delay)
        return f"waiting for SLURM: {' '.join(str(error).split())}"

    def build_config(self, name: str, resources: Resources) -> JobConfig:
        """Return the settings of a new job in the batch `name`."""
        plan, timing = self._launch.plan, self._backend.timing
        return JobConfig(
            name=name,
            launch=self._launch.number,
            on=self._launch.on,
            code=self._launch.code,
            resources=resources,
            gpu_group_count=self._backend.count_gpu_groups(resources),
            data=plan.data.path if plan.data else None,
            data_digest=plan.data.digest if plan.data else None,
            checkpoint_seconds=plan.checkpoint_seconds,
            tick=timing.tick,
            prefetch_seconds=timing.prefetch,
            idle_timeout=timing.idle_timeout,
            file_delay=timing.file_delay,
            stages={name: StageConfig.from_plan(stage) for name, stage in plan.stages.items()},
        )
