"""The files through which the controller and one job communicate."""

import re
from pathlib import Path

from sweep.file_system import list_directory
from sweep.journal import Journal
from sweep.store.messages import Command, CurvePoint, JournalRecord
from sweep.store.run_directory import NUMBER_PATTERN, RunDirectory, list_numbered_entries

_JOURNAL_NAME = re.compile(rf"({NUMBER_PATTERN})\.({NUMBER_PATTERN})\.jsonl")


class JobDirectory:
    """The directory `jobs/BATCH/INDEX` of a run.

    Only the controller writes `commands`. Each start of each rank writes a journal of its own.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.label = path, f"{path.parent.name}-{path.name}"
        self.commands = Journal[Command](path / "orders.jsonl")

    def get_run_directory(self) -> RunDirectory:
        """Return the run directory that contains this job."""
        return RunDirectory(self.path.parents[2])

    def open_journal(self, restart: int, rank: int) -> Journal[JournalRecord]:
        """Return the journal of one start of one rank, positioned at its first record."""
        return Journal(self.path / f"{restart}.{rank}.jsonl")

    def list_journals(self) -> list[tuple[int, int]]:
        """Return the `(restart, rank)` of each journal, oldest first."""
        matches = map(_JOURNAL_NAME.fullmatch, list_directory(self.path))
        return sorted((int(match[1]), int(match[2])) for match in matches if match)

    def open_curves(self, restart: int) -> Journal[CurvePoint]:
        """Return the journal of the values that trials reported in one start of the job."""
        return Journal(self.path / f"{restart}.curves", waits_at_holes=False)

    def get_log_path(self, restart: int, rank: int, process_index: int) -> Path:
        """Return the path of one trial process's stdout and stderr."""
        return self.path / f"{restart}.{rank}.{process_index}.log"

    def get_attempt_name(self, restart: int, assignment_index: int) -> str:
        """Return an attempt's name, which is unique in the run."""
        return f"{self.label}.{restart}.{assignment_index}"


def list_job_directories(run: RunDirectory) -> list[JobDirectory]:
    """Return the directory of each job of `run`, oldest first."""
    batches = (run.jobs / str(number) for number in list_numbered_entries(run.jobs))
    return [JobDirectory(b / str(index)) for b in batches for index in list_numbered_entries(b)]


def get_job_path(run: RunDirectory, attempt_name: str) -> Path:
    """Return the directory of the job that ran the attempt `attempt_name`."""
    return run.jobs.joinpath(*attempt_name.partition(".")[0].split("-"))
