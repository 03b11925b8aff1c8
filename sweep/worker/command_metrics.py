"""Report the metrics of a running command as its trial's."""

import re
import threading
from pathlib import Path

from sweep.journal import Journal
from sweep.store.messages import Metrics
from sweep.study.metric_source import MetricSource
from sweep.worker.file_retries import retry_on_full_disk
from sweep.worker.metric_files import MetricFiles
from sweep.worker.metric_rows import match_patterns
from sweep.worker.row_history import RowHistory
from sweep.worker.trial import Trial

_MATCHES_NAME, _HISTORY_NAME = "matches.jsonl", "rows.jsonl"


class InvalidMetricsError(Exception):
    """A command has not given the metrics that its stage needs. A retry would not either."""


class CommandMetrics:
    """Reads `source` on rank 0, and calls `trial.report` up to the step at which it is stopped.

    Matches of a pattern go to a file as soon as they are printed, and are read from there like any
    metrics file. So they outlive a kill that comes while a report waits for the scheduler.
    """

    def __init__(self, trial: Trial, source: MetricSource) -> None:
        self._trial, self._job, self._source = trial, trial._job, source
        select = trial._config.select
        self._selected_name = select.metric if select else None
        self._patterns = list(map(re.compile, source.pattern or ()))
        parent = trial.dir.parent
        self._matches, self._lock = Journal[Metrics](parent / _MATCHES_NAME), threading.Lock()
        directory, name = (trial.dir, source.file) if source.file else (parent, _MATCHES_NAME)
        self._files = MetricFiles(directory, name, source.step)
        self._history = RowHistory(parent / _HISTORY_NAME)
        self._names: dict[str, None] = {}
        self._stop_step: float | None = None
        self._is_closed = False
        for file in self._files.list_files():
            file.remove_partial_line()
        self._history.add_earlier_rows(self._files.read_rows())

    def match_lines(self, lines: list[str]) -> None:
        """Store the matches in `lines` of the command's output. Any thread may call this."""
        matches = [match_patterns(self._patterns, line) for line in lines]
        if matches := list(filter(None, matches)):
            with self._lock:
                self._matches.append(matches, durable=False)

    def report_rows(self, *, is_complete: bool = False, is_final: bool = False) -> bool:
        """Report the new rows, and return whether there were any.

        Args:
            is_complete: The script has ended by itself, so its last line is whole.
            is_final: No attempt follows, so every row of the earlier attempts counts.
        """
        rows = self._files.read_rows(is_complete=is_complete)
        history, resume_step = self._history, self._history.resume_step
        retry_on_full_disk(lambda: history.add_rows(rows), self._job.channel)
        if history.resume_step != resume_step:
            self._job.files.own_checkpoints.record_resume_point(f"step {history.resume_step}")
        for step, metrics in history.pop_reports(is_final=is_final):
            self._report_row(step, metrics)
        return bool(rows)

    def _report_row(self, step: float, metrics: Metrics) -> None:
        value = metrics.get(self._selected_name) if self._selected_name else None
        if self._stop_step is not None:
            # How far the script gets before the signal must not change the result.
            self._is_closed |= step != self._stop_step or value is not None
        if self._is_closed:
            return
        if isinstance(value, str):
            raise InvalidMetricsError(f"{self._selected_name} is {value!r}, which is not a number")
        self._names |= dict.fromkeys(metrics)
        self._trial._report_metrics(step, metrics)
        if self._trial.should_stop:
            self._stop_step = step

    def check_result(self, last_line: str) -> None:
        """Raise InvalidMetricsError if a command that ended with `last_line` lacks its metrics."""
        source, files = self._source, self._files.list_files()
        if not self._trial.should_stop and (damaged := [f for f in files[-1:] if f.error]):
            raise InvalidMetricsError(f"{damaged[0].path.name}: {damaged[0].error}")
        if source.pattern and not self._names:
            patterns = " or ".join(f"'{pattern}'" for pattern in source.pattern)
            message = f"metrics.pattern {patterns} matched no line of output, such as {last_line!r}"
            raise InvalidMetricsError(message)
        if not self._names:
            if any(file.path.is_file() for file in files):
                raise InvalidMetricsError(f"metrics.file {source.file} has no rows")
            names = ", ".join(_list_files(self._trial.dir)) or "no file"
            message = f"the command wrote no metrics.file {source.file} in {{dir}}"
            raise InvalidMetricsError(f"{message}; it wrote {names:.300}")
        if self._selected_name and self._selected_name not in self._names:
            message = f"select names the metric {self._selected_name}, but the command gave only"
            raise InvalidMetricsError(f"{message} {', '.join(self._names):.300}")


def _list_files(directory: Path) -> list[str]:
    return sorted(str(p.relative_to(directory)) for p in directory.rglob("*") if p.is_file())
