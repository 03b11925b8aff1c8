"""The local backend: runs jobs as processes, within this machine's cores and GPUs."""

import contextlib
import math
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping
from typing import NamedTuple

import psutil

from slurm.backend import BackendTiming, Batch, JobKey, JobRejectedError, JobStatus, ResourceVector
from slurm.gpus import list_visible_gpus
from slurm.processes import find_process, get_process_name, kill_process_tree
from slurm.resources import Resources


def count_usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return os.process_cpu_count() or 1


class _LocalJob(NamedTuple):
    """A running job: one process for each rank, and the GPUs allocated to them."""

    id: str
    tasks: list[subprocess.Popen[bytes]]
    gpus: list[str]


class LocalBackend:
    """The `Backend` whose jobs are child processes of the controller."""

    timing = BackendTiming(0.02, 0.0, 0.0, prefetch=0.5, idle_timeout=60.0, doubling_time=0.0)
    batch_limit = 1000

    def __init__(self, core_count: int | None = None, gpus: list[str] | None = None) -> None:
        self._core_count = core_count or count_usable_cores()
        self._gpus = list_visible_gpus() if gpus is None else gpus
        self._jobs: dict[JobKey, _LocalJob] = {}

    def fit_resources(self, resources: Resources) -> Resources:
        """Reduce `resources` to this machine's cores and GPUs.

        Memory and time are not enforced, so they are reset: stages that differ in them share jobs.
        """
        ranks, gpu_count = resources.ranks, len(self._gpus)
        if resources.gpu_count and 0 < gpu_count < ranks:
            raise JobRejectedError(f"{ranks} ranks need a GPU each; this machine has {gpu_count}")
        gpus = min(1 if resources.gpus == "auto" else resources.gpus, gpu_count // ranks)
        if resources.shared_process:
            cpus = min(resources.cpus, self._core_count)
            return Resources(gpus=gpus, cpus=cpus, pack=resources.pack, shared_process=True)
        pack = min(resources.pack, self._core_count) if gpus else 1
        cpus = max(1, min(resources.cpus, self._core_count // (ranks * pack)))
        return Resources(ranks=ranks, gpus=gpus, cpus=cpus, pack=pack)

    def count_gpu_groups(self, resources: Resources) -> int:
        """Return 1: a local job's trials all share its GPUs."""
        return 1

    def get_cost(self, resources: Resources) -> ResourceVector:
        """Return the cores and GPUs that a job with `resources` occupies."""
        process_count = resources.ranks * resources.pack // resources.trials_per_process
        cpus = min(self._core_count, process_count * resources.cpus)
        return ResourceVector(cpus, resources.ranks * resources.gpu_count, 1)

    def get_capacity(self) -> ResourceVector:
        """Return this machine's core and GPU counts."""
        return ResourceVector(self._core_count, len(self._gpus), math.inf)

    def submit(self, batch: Batch) -> list[str]:
        """Start the jobs of `batch` and return their ids, which are process names."""
        return [self._start_job(batch, index) for index in range(len(batch.arguments))]

    def _start_job(self, batch: Batch, index: int) -> str:
        used_gpus = {gpu for job in self._jobs.values() for gpu in job.gpus}
        free_gpus = [gpu for gpu in self._gpus if gpu not in used_gpus]
        gpus = free_gpus[: int(self.get_cost(batch.resources).gpus)]
        entry, variables = batch.build_import_variables()
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [entry, os.getenv("PYTHONPATH")]))
        environment = os.environ | variables | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        arguments = [batch.entry_point, batch.arguments[index]]
        with (batch.log_directory / f"local_{index}_0_log.out").open("ab") as log:
            tasks = [
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "slurm.task", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=batch.working_directory,
                    env=environment | {"FSAUG_LOCAL_RANK": str(rank)},
                    start_new_session=True,
                )
                for rank in range(batch.resources.ranks)
            ]
        job = self._jobs[batch.name, index] = _LocalJob(get_process_name(tasks[0].pid), tasks, gpus)
        return job.id

    def poll(self, job_ids: Mapping[JobKey, str | None]) -> dict[JobKey, JobStatus]:
        """Return the jobs' statuses, and kill the other tasks of a job in which one has failed.

        A live job of an earlier controller is `ending`: it is saving its checkpoints.
        """
        statuses = {
            key: JobStatus(job_id, "ending", "LEAVING")
            for key, job_id in job_ids.items()
            if key not in self._jobs and job_id and find_process(job_id)
        }
        for key, job in list(self._jobs.items()):
            exit_codes = [task.poll() for task in job.tasks]
            for task in job.tasks:
                if any(exit_codes) and task.returncode is None:
                    kill_process_tree(task.pid)
            if None in exit_codes:
                statuses[key] = JobStatus(job.id, "running", "RUNNING")
                continue
            statuses[key] = JobStatus(job.id, "ended", "FAILED" if any(exit_codes) else "COMPLETED")
            for task in self._jobs.pop(key).tasks:
                task.communicate()
        return statuses

    def send_signal(self, job_id: str, number: signal.Signals) -> None:
        """Send the signal `number` to rank 0 of the job `job_id`."""
        if process := find_process(job_id):
            process.send_signal(number)

    def cancel(self, job_ids: Collection[str]) -> None:
        """Send SIGTERM to the jobs `job_ids`."""
        for process in filter(None, map(find_process, job_ids)):
            with contextlib.suppress(psutil.Error):
                process.terminate()
