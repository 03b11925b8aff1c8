"""The supervisor's buffered writes to its journal and its curves."""

import contextlib
import time
from typing import Literal

from slurm.task import StopRequest, TaskEnvironment
from sweep.atomic_write import is_disk_full
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import CurvePoint, JournalRecord, TaskRecord


def get_timestamp() -> float:
    """Return the Unix time for a journal record, rounded to milliseconds."""
    return round(time.time(), 3)


class JournalWriter:
    """Buffers one task's `records` and curve `points` until `flush`."""

    def __init__(self, job: JobDirectory, task: TaskEnvironment, stop_request: StopRequest) -> None:
        self._journal = job.open_journal(task.restart, task.rank)
        self._curves = job.open_curves(task.restart)
        self._node, self._stop_request = task.node, stop_request
        self._sync_time, self._needs_sync = time.monotonic(), False
        self.records: list[JournalRecord] = []
        self.points: list[CurvePoint] = []

    def add_task_record(self, kind: Literal["hello", "leaving", "bye"]) -> None:
        """Buffer a `TaskRecord`."""
        record: TaskRecord = {"e": kind, "t": get_timestamp()}
        if kind == "hello" and self._node:
            record["node"] = self._node
        self.records.append(record)

    def flush(self, *, durable: bool = False) -> None:
        """Write the buffers, and sync the journal if `durable` or 0.2 s after the last sync.

        On a full disk it waits for space, unless a local job has a final stop request.
        """
        durable |= time.monotonic() - self._sync_time > 0.2
        if self.points:
            with contextlib.suppress(OSError):  # The points stay buffered for the next call.
                self._curves.append(self.points, durable=False)
                self.points.clear()
        while self.records or (durable and self._needs_sync):
            try:
                self._journal.append(self.records, durable=durable)
            except OSError as error:
                if not is_disk_full(error) or (self._stop_request.is_final and not self._node):
                    raise
                time.sleep(1)
                continue
            self.records.clear()
            self._needs_sync = not durable
            self._sync_time = time.monotonic() if durable else self._sync_time
