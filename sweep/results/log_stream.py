"""Follow the output of trials as they write it, for `fsaug logs -f`."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sweep.results.log_spans import LogSpan, LogSpanReader
from sweep.results.logs import (
    MAX_BYTES,
    MAX_TRIAL_COUNT,
    format_attempt,
    list_attempts,
    read_excerpt,
    sort_by_start,
)
from sweep.results.trial_filter import TrialFilter, iter_entries
from sweep.state.job_state import Attempt
from sweep.state.seeded_sweep import TrialNode
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.cancellations import read_cancelled_keys
from sweep.store.lease import is_holder_alive, read_latest_lease
from sweep.store.run_directory import RunDirectory, list_file_numbers
from sweep.terminal_text import escape_control_characters

_POLL_SECONDS = 0.5
_PROGRESS_BAR_SECONDS = 5.0
"""The interval at which a progress bar that writes no newline is shown."""
_EARLIER_LINE_COUNT = 20


@dataclass
class _RankOutput:
    """How far one rank's output of one attempt has been shown."""

    offset: int = 0
    size: int = 0
    """The log's size at the last poll. Later bytes may be from a trial whose start is unread."""
    show_time: float = field(default_factory=time.monotonic)

    def read_lines(self, span: LogSpan, *, has_ended: bool) -> list[str]:
        """Return the lines of `span` that are new and, unless it `has_ended`, complete."""
        start, end = max(self.offset, span.start), span.end
        if not has_ended and end is None:
            end = self._find_line_end(span.path, start)
        if end is not None:
            self.offset = max(start, end)
        text = read_excerpt(LogSpan(span.path, start, end))
        self.show_time = time.monotonic() if text else self.show_time
        return text.removesuffix("\n").split("\n") if text else []

    def _find_line_end(self, path: Path, start: int) -> int:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
            end, self.size = self.size, log.seek(0, 2)
            offset = log.seek(max(start, end - MAX_BYTES))
            content = log.read(max(0, end - offset))
            length = content.rfind(b"\n") + 1
            if time.monotonic() - self.show_time > _PROGRESS_BAR_SECONDS:
                length = max(length, content.rfind(b"\r"))
            return offset + length if length else start
        return start


class _LogFollower:
    """Formats the new output of the trials that it is given, each line after its trial's id."""

    def __init__(self) -> None:
        self._spans, self._seen = LogSpanReader(), set[Attempt]()
        self._outputs: dict[tuple[TrialNode, Attempt], list[_RankOutput]] = {}

    @property
    def is_following(self) -> bool:
        """Whether an attempt has not ended."""
        return bool(self._outputs)

    def skip_ended_attempts(self, nodes: list[TrialNode]) -> None:
        """Show nothing of the attempts of `nodes` that have ended."""
        self._seen.update(a for node in nodes for a in node.history.attempts if a.outcome)

    def add_attempts(self, nodes: list[TrialNode]) -> None:
        """Follow the new attempts of `nodes`."""
        new_nodes = [node for node in nodes if not self._seen.issuperset(node.history.attempts)]
        for node in sort_by_start(new_nodes):
            self._outputs |= {(node, a): [] for a in list_attempts(node) if a not in self._seen}
            self._seen.update(node.history.attempts)

    def read_lines(self, max_count: int | None, *, is_final: bool) -> Iterator[str]:
        """Yield each attempt's heading, end and new lines, at most `max_count` for each rank."""
        for (node, attempt), outputs in list(self._outputs.items()):
            if not outputs:
                yield f"=== {node.id} {node.format_label()}"
                outputs += (_RankOutput() for _ in range(attempt.job.config.resources.ranks))
            has_ended = is_final or attempt.outcome is not None
            for rank, output in enumerate(outputs):
                if span := self._spans.find_span(attempt, rank):
                    prefix = node.id[:8] + (f" rank {rank}" if len(outputs) > 1 else "")
                    lines = output.read_lines(span, has_ended=has_ended)
                    yield from (f"{prefix}| {line}" for line in lines[-(max_count or len(lines)) :])
            if has_ended:
                del self._outputs[node, attempt]
                yield f"--- {node.id[:8]} {format_attempt(node, attempt)}"


def _refresh_graph(graph: TrialGraph, launch_number: int) -> tuple[TrialGraph, int]:
    """Return the current graph and launch number. `graph` is reused if nothing has changed."""
    history, plan = graph.history, graph.plan
    history.discover_jobs()
    updates, records = history.refresh()
    if (number := list_file_numbers(history.run.launches)[-1]) != launch_number:
        plan = history.run.read_launch().plan
    keys = read_cancelled_keys(history.run)
    has_changed = updates.started or updates.ended or updates.reassigned or records
    if has_changed or plan is not graph.plan or keys != graph.cancelled_keys:
        graph = TrialGraph(plan, history, keys)
    return graph, number


def _iter_lines(graph: TrialGraph, trial_filter: TrialFilter, launch_number: int) -> Iterator[str]:
    run, follower, poll_count = graph.history.run, _LogFollower(), 0
    while True:
        start_time = time.monotonic()
        has_controller = is_holder_alive(run, *read_latest_lease(run))
        graph, launch_number = _refresh_graph(graph, launch_number)
        entries = [entry for entry in iter_entries(graph) if trial_filter.matches(entry, graph)]
        nodes = list(dict.fromkeys(entry.node for entry in entries if entry.node))
        if not poll_count:
            latest_nodes = sort_by_start(nodes)[-MAX_TRIAL_COUNT:]
            follower.skip_ended_attempts([n for n in graph.nodes.values() if n not in latest_nodes])
        follower.add_attempts(nodes)
        max_count = _EARLIER_LINE_COUNT if poll_count < 2 else None  # An open log lags by one poll.
        yield from follower.read_lines(max_count, is_final=not has_controller)
        is_open = any(entry.get_status(graph) in ("waiting", "running") for entry in entries)
        may_start = is_open or trial_filter.depends_on_results
        if not has_controller or not (may_start or follower.is_following):
            return
        poll_count += 1
        time.sleep(max(_POLL_SECONDS, 5 * (time.monotonic() - start_time)))


def follow_logs(out: str | Path, filters: Sequence[str] = ()) -> Iterator[str]:
    """Follow the output of trials, including their retries and those that start later.

    Args:
        out: The run directory.
        filters: The filters that a trial must match.

    Returns:
        The lines that `fsaug logs -f` prints. They end when the matching trials have ended, or
        the run has no controller.

    Raises:
        StudyError: `out` contains no run that this release can read, or a filter is invalid.
    """
    run = RunDirectory.open(out)
    launch_number, graph = list_file_numbers(run.launches)[-1], load_graph(run)
    lines = _iter_lines(graph, TrialFilter(filters, graph), launch_number)
    return map(escape_control_characters, lines)
