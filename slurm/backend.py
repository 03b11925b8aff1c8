"""The interface between a controller and the system that runs its jobs."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from slurm.resources import Resources

type JobKey = tuple[str, int]
"""A batch's name and a job's index in it. Known before the job has an id."""

type Phase = Literal["pending", "running", "ending", "ended"]


class ResourceVector(NamedTuple):
    """An amount of each limited resource: a backend's capacity, or one job's cost."""

    cpus: float
    gpus: float
    jobs: float


class JobStatus(NamedTuple):
    """One job's status in one poll. `state` and `reason` are SLURM's own strings."""

    id: str
    phase: Phase
    state: str
    reason: str = ""
    is_unschedulable: bool = False
    """`reason` says that the request exceeds a limit. Such a reason can still clear."""
    nodes: str = ""
    """SLURM's list of the job's nodes."""


class Batch(NamedTuple):
    """Jobs with equal resources. Each task of job `i` calls `entry_point(arguments[i])`."""

    name: str
    resources: Resources
    entry_point: str
    arguments: Sequence[str]
    log_directory: Path
    code_directory: Path
    working_directory: Path
    excluded_nodes: Sequence[str] = ()

    def build_import_variables(self) -> tuple[str, dict[str, str]]:
        """Return the entry to prepend to PYTHONPATH, and the variables that name `code_directory`.

        PYTHONPATH cannot hold a path with a colon, so `startup/sitecustomize.py` adds the code.
        """
        paths = (self.code_directory / "slurm" / "startup", Path(__file__).with_name("startup"))
        entry = next(
            (str(path) for path in paths if os.pathsep not in str(path) and path.is_dir()),
            os.devnull,
        )
        return entry, {"FSAUG_CODE_DIRECTORY": str(self.code_directory)}


class BackendTiming(NamedTuple):
    """A backend's intervals and timeouts, in seconds."""

    tick: float
    poll: float
    file_delay: float
    prefetch: float
    """The work assigned to a job in advance, and the minimum that justifies another job."""
    idle_timeout: float
    doubling_time: float
    """Of the job count of a stage whose trial duration is unknown; 0 for no limit."""


class JobRejectedError(Exception):
    """The backend refuses this job, for a cause that is not known to be transient."""


class SubmissionDeferredError(Exception):
    """SLURM did not accept the job now, and may accept it later."""


class SlurmUnreachableError(Exception):
    """SLURM did not respond. A submission may or may not have been accepted."""


class Backend(Protocol):
    """Runs jobs. `batch_limit` is the maximum job count of the next batch."""

    timing: BackendTiming
    batch_limit: int

    def fit_resources(self, resources: Resources) -> Resources:
        """Return the resources of the job that serves the request `resources` on this backend."""

    def count_gpu_groups(self, resources: Resources) -> int:
        """Return the number of disjoint GPU sets in a job with `resources`; at least 1."""

    def get_cost(self, resources: Resources) -> ResourceVector:
        """Return the part of the capacity that one job with `resources` occupies."""

    def get_capacity(self) -> ResourceVector:
        """Return the limit on the total cost of the run's jobs."""

    def submit(self, batch: Batch) -> list[str]:
        """Submit `batch` and return its job ids."""

    def poll(self, job_ids: Mapping[JobKey, str | None]) -> dict[JobKey, JobStatus]:
        """Return the status of all of the run's jobs. A job without a status no longer exists."""

    def cancel(self, job_ids: Collection[str]) -> None:
        """Cancel the jobs `job_ids`."""
