"""Support for a stage that resumes from its own files, without `trial.checkpoint`."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, TypedDict

from sweep.atomic_write import write_file
from sweep.journal import Journal
from sweep.store.messages import Metrics
from sweep.worker.channel import SupervisorChannel

REPORT_LOG_NAME = "reports.jsonl"
_RESUME_POINTS_NAME = "resumed.jsonl"
_MAX_RESUME_COUNT = 100
"""The attempts that may count as progress. A file that each one rewrites looks like progress."""


class Report(TypedDict):
    """One call of `Trial.report`."""

    step: float
    metrics: Metrics


class _ResumePoint(TypedDict):
    """A version of a file, or a count of reports, from which attempt `number` has continued."""

    number: int
    point: str


class OwnCheckpoints:
    """Keeps the reports behind such a stage's checkpoint, and detects that it makes progress.

    Args:
        directory: The trial's directory, which contains `trial.dir`.
        channel: The trial's channel to its supervisor.
    """

    def __init__(self, directory: Path, channel: SupervisorChannel) -> None:
        self._log_path, self._channel = directory / REPORT_LOG_NAME, channel
        self._resume_points = Journal[_ResumePoint](directory / _RESUME_POINTS_NAME)
        self._known_points: set[str] = set()
        self._resume_number = 0
        self._earlier_reports: list[Report] | None = None
        self._unread_files: dict[str, str] = {}
        self._pid = os.getpid()
        self._descriptor: int | None = None

    @property
    def has_unread_files(self) -> bool:
        """Whether an earlier attempt has left a file that this one has not opened."""
        return bool(self._unread_files)

    def load_earlier_attempts(self, output_directory: Path) -> None:
        """Load what earlier attempts have reported, and list their files."""
        for record in self._resume_points.read():
            self._known_points.add(record["point"])
            self._resume_number = record["number"] + 1
        self._earlier_reports = list(Journal[Report](self._log_path).read())
        for path in output_directory.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                self._unread_files[str(path)] = f"{path.name} {status.st_size} {status.st_mtime_ns}"

    def watch_reads(self) -> None:
        """Detect when this process reads a file of an earlier attempt."""
        sys.addaudithook(self._check_open_event)

    def _check_open_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and os.getpid() == self._pid:
            is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            self.record_open(os.fsdecode(arguments[0]), is_read=is_read)

    def record_open(self, path: str, *, is_read: bool) -> None:
        """Report progress if this attempt reads `path` as an earlier one has left it."""
        if (point := self._unread_files.pop(path, None)) and is_read:
            self.record_resume_point(point)

    def record_resume_point(self, point: str) -> None:
        """Report progress, unless an earlier attempt has resumed from `point` too."""
        if point not in self._known_points and self._resume_number < _MAX_RESUME_COUNT:
            with contextlib.suppress(OSError):
                self._resume_points.append([{"number": self._resume_number, "point": point}])
                self._channel.send({"e": "resumed"})

    def pop_earlier_reports(self, first_report: Report | None) -> list[Report]:
        """Return the earlier attempts' reports up to the one that `first_report` repeats.

        `first_report` is this attempt's first, or None if it has returned without one. A later call
        returns nothing.
        """
        reports, self._earlier_reports = self._earlier_reports, None
        if not reports:
            return []
        if first_report:
            step, names = first_report["step"], first_report["metrics"].keys()
            is_repeated = [
                r["step"] >= step and not names.isdisjoint(r["metrics"]) for r in reports
            ]
            del reports[[*is_repeated, True].index(True) :]
        write_file(self._log_path, "".join(json.dumps(report) + "\n" for report in reports))
        if reports:
            self.record_resume_point(f"report {len(reports)}")
        return reports

    def log_report(self, report: Report) -> None:
        """Append `report` for a later attempt. A full disk does not fail the trial for that."""
        with contextlib.suppress(OSError):
            if self._descriptor is None:
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
                self._descriptor = os.open(self._log_path, flags, 0o666)
            os.write(self._descriptor, f"{json.dumps(report)}\n".encode())
