"""Mutual exclusion between controllers, without file locks.

Each controller creates the next numbered file in `controllers/`. The highest number holds the
lease, and a controller exits when it finds a number higher than its own.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from slurm.backend import SlurmUnreachableError
from slurm.processes import find_process, get_process_name, is_local
from slurm.slurm_backend import SlurmBackend
from sweep.atomic_write import write_file
from sweep.errors import RunError, StudyError
from sweep.file_system import path_exists, read_file, retry_on_transient_error
from sweep.store.run_directory import RunDirectory, list_file_numbers
from sweep.store.study_plan import StoredModel
from sweep.terminal_text import escape_control_characters

HEARTBEAT_INTERVAL_SECONDS = 5
HEARTBEAT_TIMEOUT_SECONDS = 90
"""The time without a heartbeat after which a controller on another host counts as dead."""
SUPERSEDED_MESSAGE = "the run was cancelled, or taken over by another controller"


class LeaseHolder(StoredModel):
    """The content of a lease file: which controller wrote it, and that controller's state."""

    process: str | None = None
    job_name: str | None = None
    """The name that the successive controller jobs of a detached run share."""
    has_started: Annotated[bool, Field(alias="steering")] = False
    """The controller completed one step of its loop."""
    launch: int = Field(default=0, exclude_if=lambda number: not number)
    """The number of the launch that it has stepped last."""
    note: str = ""
    released: bool = False


class LeaseSupersededError(Exception):
    """Another controller, or `cancel`, has taken over the lease."""


def read_lease_holder(run: RunDirectory, number: int) -> LeaseHolder:
    """Return the holder of lease `number`; an empty one if its file is not yet written."""
    try:
        return LeaseHolder.model_validate_json(read_file(run.controllers / f"{number}.json"))
    except ValidationError, IsADirectoryError:
        return LeaseHolder()


def read_latest_lease(run: RunDirectory) -> tuple[int, LeaseHolder]:
    """Return the number and holder of the latest lease; 0 and a released one if there is none."""
    number = max(list_file_numbers(run.controllers), default=0)
    return number, read_lease_holder(run, number) if number else LeaseHolder(released=True)


def _read_heartbeat(path: Path) -> float:
    """Return the modification time of `path`. It is opened, because NFS caches `stat`."""
    descriptor = retry_on_transient_error(lambda: os.open(path, os.O_RDONLY))
    try:
        return retry_on_transient_error(lambda: os.fstat(descriptor)).st_mtime
    finally:
        os.close(descriptor)


def _has_heartbeat(path: Path, max_clock_skew: float) -> bool:
    """Return whether the lease file `path` is recent or, since clocks differ, still changing."""
    heartbeat = _read_heartbeat(path)
    age, observed_seconds = time.time() - heartbeat, 2.4 * HEARTBEAT_INTERVAL_SECONDS
    if -observed_seconds < age < HEARTBEAT_TIMEOUT_SECONDS:
        return True
    deadline = time.monotonic() + observed_seconds
    while abs(age) < max_clock_skew and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 10)
        if _read_heartbeat(path) != heartbeat:
            return True
    return False


def is_holder_alive(
    run: RunDirectory, number: int, holder: LeaseHolder, max_clock_skew: float = 900
) -> bool:
    """Return whether `holder` of lease `number` is running, or has a job in SLURM's queue.

    Another host's heartbeat that seems expired is observed for 12 s, unless it differs from this
    host's clock by more than `max_clock_skew` seconds.
    """
    if holder.released:
        return False
    path = run.controllers / f"{number}.json"
    if holder.process and is_local(holder.process):
        if find_process(holder.process):
            return True
    elif holder.process and not holder.job_name:
        return _has_heartbeat(path, max_clock_skew)
    elif not holder.job_name:  # The file is being written, or a crash or full disk left it empty.
        time.sleep(1 if abs(time.time() - _read_heartbeat(path)) < 1 else 0)
        holder = read_lease_holder(run, number)
        return bool(holder.process) and is_holder_alive(run, number, holder, max_clock_skew)
    try:
        name = holder.job_name
        jobs = SlurmBackend(run.read_launch().site, name).list_jobs() if name else []
    except SlurmUnreachableError:
        return SlurmBackend.is_available() or _has_heartbeat(path, max_clock_skew)
    return any(job.phase != "ended" for _, job in jobs)


def require_no_controller(run: RunDirectory) -> int:
    """Return the latest lease's number. Raise StudyError if its holder is alive."""
    number, holder = read_latest_lease(run)
    if is_holder_alive(run, number, holder, math.inf):
        host, pid, _ = (holder.process or "?:?:").rsplit(":", 2)
        owner = f"SLURM job {holder.job_name}" if holder.job_name else f"process {pid} on {host}"
        raise StudyError(
            f"{run.path} already has a controller ({owner}); "
            "follow it with `fsaug status --watch`, or end it with `fsaug cancel`"
        )
    return number


class Lease:
    """This process's lease on a run. A thread updates the file's time as a heartbeat."""

    def __init__(self, run: RunDirectory, number: int, job_name: str | None = None) -> None:
        self.run, self.number, self._path = run, number, run.controllers / f"{number}.json"
        self._holder = LeaseHolder(process=get_process_name(os.getpid()), job_name=job_name)
        retry_on_transient_error(lambda: run.controllers.mkdir(exist_ok=True))
        try:
            retry_on_transient_error(lambda: self._path.touch(exist_ok=False))
        except FileExistsError:
            raise StudyError(f"another controller has just started on {run.path}") from None
        content = self._holder.model_dump_json().encode()
        retry_on_transient_error(lambda: self._path.write_bytes(content), self._path)
        self._ended = threading.Event()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    @classmethod
    def acquire(cls, run: RunDirectory) -> Self:
        """Create the next lease. Raise StudyError if the run has a live controller."""
        return cls(run, require_no_controller(run) + 1)

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(HEARTBEAT_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._path)

    def check_current(self) -> None:
        """Raise LeaseSupersededError if a later lease exists."""
        if path_exists(self.run.controllers / f"{self.number + 1}.json"):
            raise LeaseSupersededError

    def update(self, **changes: Any) -> None:
        """Store `changes` to the fields of the `LeaseHolder`."""
        if (holder := self._holder.model_copy(update=changes)) != self._holder:
            write_file(self._path, holder.model_dump_json())
            self._holder = holder

    def end(self, **changes: Any) -> None:
        """Stop the heartbeat and store `changes`. If that fails, the lease expires at exit."""
        self._ended.set()
        with contextlib.suppress(OSError):
            self.update(**changes)

    @contextlib.contextmanager
    def release_on_error(self) -> Iterator[Self]:
        """Release the lease if the block raises, and store the error for `status`."""
        try:
            yield self
        except LeaseSupersededError:
            self.end(released=True)
            raise RunError(SUPERSEDED_MESSAGE) from None
        except BaseException as error:
            self.end(released=True, note=escape_control_characters(str(error)) or "interrupted")
            raise
