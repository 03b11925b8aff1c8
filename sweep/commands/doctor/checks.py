"""Submit the doctor's job, follow it, and report each check."""

import math
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from slurm.backend import (
    Batch,
    JobRejectedError,
    JobStatus,
    SlurmUnreachableError,
    SubmissionDeferredError,
)
from slurm.local_backend import LocalBackend
from slurm.resources import Resources
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from slurm.variables import resolve_cluster
from sweep.atomic_write import write_file
from sweep.commands.doctor import findings, probe
from sweep.commands.doctor.findings import Finding
from sweep.commands.doctor.probe import Observations, ProbeRequest
from sweep.controller.job_monitor import format_queue_notes, read_log_tail

_JOB_MINUTES = 10
_COLLECTIVE_TIMEOUT_SECONDS = 120
_SUBMISSION_ERRORS = JobRejectedError, SubmissionDeferredError, SlurmUnreachableError


class _JobEndedError(Exception):
    """The job has ended, or the wait for it has timed out. The message is its state."""


class _ProbeJob:
    """The doctor's job, with its files in `directory`. Without a `site` it runs locally."""

    def __init__(self, site: Site | None, directory: Path, timeout: float) -> None:
        self._site, self._directory, self._name = site, directory, directory.name
        self.backend = SlurmBackend(site, self._name) if site else LocalBackend()
        self.id: str | None = None
        self.status: JobStatus | None = None
        self._deadline, self._rank_count = time.monotonic() + timeout, 0
        self._poll_time, self._end_time = -math.inf, math.inf

    def submit(self, resources: Resources, paths: Sequence[Path]) -> ProbeRequest:
        """Submit the job with `resources`, to look for `paths`, and return its request."""
        resources, directory = self.backend.fit_resources(resources), self._directory
        request = ProbeRequest(site=self._site, resources=resources, paths=list(map(str, paths)))
        write_file(directory / probe.REQUEST_NAME, request.model_dump_json())
        entry_point, self._rank_count = f"{probe.__name__}:run_probe", resources.ranks
        locations = directory, Path(__file__).parents[3], Path.cwd()
        batch = Batch(self._name, resources, entry_point, [str(directory)], *locations)
        try:
            (self.id,) = self.backend.submit(batch)
        except SlurmUnreachableError:  # The job may exist.
            self._poll()
            if self.status is None:
                raise
            self.id = self.status.id
        return request

    def wait_for_ranks(
        self, condition: Callable[[Observations], bool], timeout: float = math.inf
    ) -> list[Observations]:
        """Return the ranks' observations once all meet `condition`, or after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            files = (probe.read_observations(self._directory, r) for r in range(self._rank_count))
            if len(ranks := list(filter(None, files))) == self._rank_count and (
                all(map(condition, ranks)) or time.monotonic() > deadline
            ):
                return ranks
            if time.monotonic() > min(self._deadline, self._end_time):
                raise _JobEndedError(self.status.state if self.status else "LOST")
            if time.monotonic() - self._poll_time >= self.backend.timing.poll:
                self._poll()
            time.sleep(0.2)

    def _poll(self) -> None:
        self._poll_time, previous = time.monotonic(), self.status
        try:
            self.status = self.backend.poll({(self._name, 0): self.id}).get((self._name, 0))
        except SlurmUnreachableError:
            return
        if not self.status or self.status.phase == "ended":
            self.status = self.status or previous
            # A failed job has no result to wait for, only the end of its log.
            has_failed = self.status and self.status.state == "FAILED"
            delay = min(5 if has_failed else math.inf, self.backend.timing.file_delay)
            self._end_time = min(self._end_time, self._poll_time + delay)
        elif self.status != previous:
            for note in format_queue_notes([self.status]):
                print(note, file=sys.stderr)


def _list_requests(gpus: int | None, nodes: int | None) -> list[Resources]:
    """Return the requests to try in order, from the one that checks most."""
    layouts = [(1, 1), (1, 2), (0, 1)] if nodes is None else [(1, nodes), (0, nodes)]
    return [
        Resources(nodes=count, ranks=2, gpus=gpu_count, time=_JOB_MINUTES)
        for gpu_count, count in layouts
        if gpus in (None, gpu_count)
    ]


def _check_job(
    job: _ProbeJob, request: ProbeRequest, directory: Path, *, needs_gpu: bool
) -> Iterator[Finding]:
    ranks = job.wait_for_ranks(lambda _: True)
    yield findings.diagnose_environment(ranks)
    write_file(directory / probe.TOKEN_NAME, "token")
    start_time = time.monotonic()
    ranks = job.wait_for_ranks(lambda rank: rank.has_token)
    yield findings.diagnose_files(request, ranks, time.monotonic() - start_time)
    job.backend.send_signal(str(job.id), signal.SIGUSR2)
    ranks = job.wait_for_ranks(lambda rank: rank.gpu_error is not None)
    yield findings.diagnose_signal(ranks[0])
    if request.site:
        yield findings.diagnose_detach(ranks[0])
    yield from findings.diagnose_gpus(request, ranks, is_required=needs_gpu)
    timeout = _COLLECTIVE_TIMEOUT_SECONDS + job.backend.timing.file_delay
    ranks = job.wait_for_ranks(lambda rank: rank.collective_error is not None, timeout)
    yield findings.diagnose_collective(request, ranks)


def _run_job(
    job: _ProbeJob,
    directory: Path,
    requests: list[Resources],
    paths: Sequence[Path],
    *,
    needs_gpu: bool,
) -> Iterator[Finding]:
    refusals, request = list[str](), None
    for resources in requests:
        try:
            request = job.submit(resources, paths)
            break
        except _SUBMISSION_ERRORS as error:
            refusals.append(str(error))
            if not isinstance(error, JobRejectedError):
                break
    refusal = "\n".join(dict.fromkeys(refusals))
    if request is None:
        yield Finding("submission", "error", refusal, findings.advise_on_refusal(refusal))
        return
    yield Finding("submission", "ok", f"job {job.id}")
    if requests[0].gpu_count and not request.resources.gpu_count:
        detail = f"not checked: {refusal or 'this machine has none'}"
        yield Finding(
            "GPU", "error" if needs_gpu else "warning", detail, findings.advise_on_refusal(refusal)
        )
    try:
        yield from _check_job(job, request, directory, needs_gpu=needs_gpu)
    except _JobEndedError as error:
        if job.status and job.status.phase == "pending":
            advice = findings.advise_on_refusal(job.status.reason) or "allow a longer --timeout"
            yield Finding("job", "error", f"it has not started: {job.status.reason}", advice)
        else:
            has_started = probe.read_observations(directory, 0) is not None
            log_tail = read_log_tail(directory)
            yield findings.diagnose_early_end(str(error), log_tail, has_started=has_started)
    except SlurmUnreachableError as error:
        yield Finding("signals", "error", f"scancel failed: {error}")


def check_site(
    site: Site | None = None,
    *,
    gpus: int | None = None,
    nodes: int | None = None,
    paths: Sequence[Path] = (),
    timeout: float = 1800,
) -> Iterator[Finding]:
    """Run one two-rank job from the working directory, and yield the result of each check.

    Args:
        site: The cluster's settings. Without it and without sbatch, the job runs on this machine.
        gpus: The GPUs of each rank, 0 or 1. The default is 1 if the cluster accepts that.
        nodes: The number of nodes, 1 or 2. The default is 1 if that has enough GPUs.
        paths: Paths that must exist on the compute nodes, such as the data's.
        timeout: The seconds to wait for the job, including its time in the queue.

    Yields:
        One `Finding` for each check, as soon as it is known.
    """
    site = resolve_cluster(site or Site()) if site or SlurmBackend.is_available() else None
    needs_gpu = bool(gpus or (site and (site.gpu_type or site.node_gpus)))
    directory = Path(tempfile.mkdtemp(prefix="fsaug-doctor-", dir=Path.cwd()))
    job = _ProbeJob(site, directory, timeout)
    try:
        requests = _list_requests(gpus, nodes)
        yield from _run_job(job, directory, requests, paths, needs_gpu=needs_gpu)
    finally:
        job.backend.cancel([job.id] if job.id else [])
        shutil.rmtree(directory, ignore_errors=True)
