"""The SLURM backend: submits job arrays, and polls with one `squeue` call."""

import contextlib
import math
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Mapping

from slurm import backend, client
from slurm.backend import Batch, JobKey, JobStatus, ResourceVector, SlurmUnreachableError
from slurm.job_request import JobRequest
from slurm.resources import Resources
from slurm.site import Site
from slurm.variables import get_sbatch_environment, read_variable_flags

_MAX_LISTING_AGE_SECONDS = 30
_listings: dict[str, tuple[float, list[tuple[str, JobStatus]]]] = {}
"""By `name_part`, the time and result of this process's latest `list_jobs` that had a live job."""


class SlurmBackend:
    """The `Backend` for this user's SLURM jobs whose names contain `name_part`.

    `reserved_job_count` of the site's `max_jobs` are left for a detached controller.
    """

    def __init__(self, site: Site, name_part: str, reserved_job_count: int = 0) -> None:
        self._site, self._name_part = site, name_part
        self._cluster = str(site.get_flags().get("clusters") or "")
        self._reserved_count = reserved_job_count
        flags = site.flags | ((site.cpu and site.cpu.flags) or {})
        has_arrays = flags.get("array", True)
        self._array_limit = self.batch_limit = site.max_array_size if has_arrays else 1
        self._has_accounting = True
        self._queued_count = 0
        self.timing = backend.BackendTiming(
            0.2, site.poll, site.file_delay, prefetch=20, idle_timeout=20, doubling_time=10
        )

    @staticmethod
    def is_available() -> bool:
        """Return whether SLURM's commands are on the PATH."""
        return all(map(shutil.which, ("sbatch", "squeue", "srun")))

    def check_variables(self) -> None:
        """Raise JobRejectedError if one of the user's variables cannot be obeyed."""
        read_variable_flags(self._site)

    def fit_resources(self, resources: Resources) -> Resources:
        """Return `resources` as the site's settings change them. `gpus: auto` becomes 0."""
        return JobRequest(self._site, resources).fit_resources()

    def count_gpu_groups(self, resources: Resources) -> int:
        """Return the number of disjoint GPU sets in a job with `resources`; at least 1."""
        return JobRequest(self._site, resources).count_gpu_groups()

    def get_cost(self, resources: Resources) -> ResourceVector:
        """Return a cost of one job. SLURM accounts for CPUs and GPUs."""
        return ResourceVector(0, 0, 1)

    def get_capacity(self) -> ResourceVector:
        """Return the site's job limit, less the reserved jobs."""
        return ResourceVector(math.inf, math.inf, self._site.max_jobs - self._reserved_count)

    def submit(self, batch: Batch, *, is_controller: bool = False) -> list[str]:
        """Submit `batch` as a job array and return its job ids.

        With `is_controller`, the job has the site's `controller` settings, and stays pending until
        the other jobs of its name have ended.
        """
        job_count, process = len(batch.arguments), self._call_sbatch(batch, is_controller)
        printed_ids = re.findall(r"^Submitted batch job (\d+)", process.stdout, re.MULTILINE)
        if not printed_ids and not process.returncode:  # A wrapper has its own output.
            jobs = (job for name, job in self.list_jobs(max_age=0) if name == batch.name)
            new_jobs = (job for job in jobs if job.phase == "pending" or not is_controller)
            printed_ids = [job.id.partition("_")[0] for job in new_jobs]
            printed_ids = printed_ids or re.findall(r"\A(\d+)(?:;\S+)?\s*\Z", process.stdout)
        if not printed_ids:
            raise self._adapt_to_error(client.classify_sbatch_error(process), job_count)
        self.batch_limit = min(self._array_limit, 2 * max(job_count, self.batch_limit))
        self._queued_count += job_count
        job_id = printed_ids[-1]
        return [f"{job_id}_{index}" for index in range(job_count)] if job_count > 1 else [job_id]

    def test_controller_submission(self, batch: Batch) -> None:
        """Raise JobRejectedError unless sbatch would accept `batch` as a controller's job."""
        process = self._call_sbatch(batch, True, "--test-only")
        if process.returncode or "to start at" not in process.stdout + process.stderr:
            raise backend.JobRejectedError(str(client.classify_sbatch_error(process)))

    def _call_sbatch(
        self, batch: Batch, is_controller: bool, *options: str
    ) -> subprocess.CompletedProcess[str]:
        from slurm.job_script import format_job_script

        if not self.is_available():
            raise backend.JobRejectedError("sbatch, squeue and srun are not all on the PATH")
        path = batch.log_directory / f"{batch.name}.sh"
        batch.log_directory.mkdir(parents=True, exist_ok=True)
        script = format_job_script(self._site, batch, is_controller=is_controller)
        path.write_text(script, encoding="utf-8", errors="surrogateescape")
        return client.call_command(["sbatch", *options, str(path)], get_sbatch_environment())

    def _adapt_to_error(self, error: Exception, job_count: int) -> Exception:
        """Lower `batch_limit` if `error` reports a limit, and return the exception to raise."""
        message = str(error)
        if client.is_queue_full(message, has_other_jobs=self._queued_count > 0 or job_count > 1):
            self.batch_limit = max(1, job_count // 2)
        elif re.search(r"\barrays?\b", message, re.IGNORECASE) and job_count > 1:
            self._array_limit = self.batch_limit = job_count // 2
        else:
            return error
        is_ambiguous = isinstance(error, SlurmUnreachableError)
        return error if is_ambiguous else backend.SubmissionDeferredError(message)

    def poll(self, job_ids: Mapping[JobKey, str | None]) -> dict[JobKey, JobStatus]:
        """Return the statuses from squeue, and from sacct for `job_ids` that squeue omits."""
        statuses = {}
        for name, job in self.list_jobs(max_age=0):
            index = job.id.partition("_")[2]
            statuses[name, int(index) if index.isdigit() else 0] = job
        self._queued_count = sum(s.phase != "ended" for s in statuses.values())
        self._queued_count -= self._reserved_count
        missing = {job_id: key for key, job_id in job_ids.items() if job_id and key not in statuses}
        if missing and self._has_accounting:
            statuses |= {missing[job.id]: job for job in self._read_accounting(missing)}
        return statuses

    def list_jobs(self, max_age: float = _MAX_LISTING_AGE_SECONDS) -> list[tuple[str, JobStatus]]:
        """Return the name and status of each of the run's jobs that squeue lists.

        A listing with a live job is reused for the site's `poll`, or `max_age` seconds if less.
        """
        listing_time, jobs = _listings.get(self._name_part, (-math.inf, []))
        if time.monotonic() - listing_time < min(max_age, self._site.poll):
            return jobs
        options = ("--me", "--all", "-h", "-r", "-t", "all", "-o", client.SQUEUE_FORMAT)
        rows = map(client.parse_squeue_line, self._read_output("squeue", *options).splitlines())
        jobs = [row for row in rows if row and self._name_part in row[0]]
        has_live_job = any(job.phase != "ended" for _, job in jobs)
        _listings[self._name_part] = time.monotonic() if has_live_job else -math.inf, jobs
        return jobs

    def _read_output(self, program: str, *arguments: str) -> str:
        """Return the output of the SLURM command `program` on the site's cluster."""
        return client.read_command_output(self._cluster, program, *arguments)

    def _read_accounting(self, job_ids: Collection[str]) -> list[JobStatus]:
        """Return the final statuses of `job_ids` from sacct, if the site has accounting."""
        options = ("-n", "-P", "-X", "-o", "JobID,State,NodeList", "-j", ",".join(job_ids))
        try:
            rows = [line.split("|") for line in self._read_output("sacct", *options).splitlines()]
        except SlurmUnreachableError as error:
            self._has_accounting = not re.search("disabled|No such file", str(error))
            return []
        return [
            JobStatus(row[0], "ended", row[1].split()[0], nodes=row[-1])
            for row in rows
            if row[0] in job_ids and len(row) > 1
        ]

    def send_signal(self, job_id: str, number: signal.Signals) -> None:
        """Send the signal `number` to the tasks of the job `job_id`."""
        self._read_output("scancel", f"--signal={number.name.removeprefix('SIG')}", job_id)

    def cancel(self, job_ids: Collection[str]) -> None:
        """Call scancel on `job_ids`.

        It takes no filter: up to SLURM 23.11, a filter with one array task selects the whole array.
        Errors are ignored: a job that has just ended causes one, and the next poll shows the rest.
        """
        with contextlib.suppress(SlurmUnreachableError):
            if job_ids:
                self._read_output("scancel", *job_ids)
