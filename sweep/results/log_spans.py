"""Locate an attempt's output in the log that it shares with other attempts."""

from pathlib import Path
from typing import NamedTuple

from sweep.journal import Journal
from sweep.state.job_state import Attempt
from sweep.store.messages import JournalRecord


class LogSpan(NamedTuple):
    """An attempt's log, and its offsets in that log. `end` is None while it runs."""

    path: Path
    start: int
    end: int | None


class LogSpanReader:
    """Reads each journal once, and again from where it stopped for a span that has no end."""

    def __init__(self) -> None:
        self._journals: dict[tuple[str, int, int], Journal[JournalRecord]] = {}
        self._spans: dict[tuple[str, int, int, int], tuple[int, int, int | None]] = {}
        """By job, restart, rank and assignment index: the process index and the offsets."""

    def find_span(self, attempt: Attempt, rank: int) -> LogSpan | None:
        """Return the span of one rank of `attempt`; None if that rank has not started it."""
        directory, spans = attempt.job.directory, self._spans
        key = directory.label, attempt.restart, rank
        if (span := spans.get((*key, attempt.assignment_index))) is None or span[2] is None:
            if key not in self._journals:
                self._journals[key] = directory.open_journal(attempt.restart, rank)
            self._journals[key].waits_at_holes = attempt.outcome is None
            for record in self._journals[key].read():
                if record["e"] == "start":
                    spans[*key, record["ticket"]] = record["slot"], record["log"], None
                elif record["e"] == "end" and (span := spans.get((*key, record["ticket"]))):
                    spans[*key, record["ticket"]] = span[0], span[1], record.get("log")
            span = spans.get((*key, attempt.assignment_index))
        return span and LogSpan(directory.get_log_path(attempt.restart, rank, span[0]), *span[1:])
