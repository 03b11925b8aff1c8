"""The output of trials and controllers."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sweep.results.log_spans import LogSpan, LogSpanReader
from sweep.results.trial_filter import select_nodes
from sweep.state.history import pause_garbage_collection
from sweep.state.job_state import Attempt
from sweep.state.seeded_sweep import TrialNode
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.run_directory import RunDirectory
from sweep.terminal_text import collapse_progress_bars, escape_control_characters

MAX_BYTES = 2**20
"""Only the last `MAX_BYTES` of a longer output are shown."""
MAX_TRIAL_COUNT = 10


def read_excerpt(span: LogSpan) -> str:
    """Return the text of `span`, or its last `MAX_BYTES`."""
    path, start, end = span
    if not path.exists():
        return ""
    end = path.stat().st_size if end is None else end
    header = f"[the rest is in {path}]\n" if end - start > MAX_BYTES else ""
    with path.open("rb") as log:
        log.seek(max(start, end - MAX_BYTES))
        text = log.read(max(0, end - log.tell())).decode(errors="replace")
    return header + collapse_progress_bars(text)


def list_attempts(node: TrialNode) -> list[Attempt]:
    """Return the attempts of `node`, oldest first."""
    return sorted(node.history.attempts, key=lambda attempt: attempt.start_time)


def format_attempt(node: TrialNode, attempt: Attempt) -> str:
    """Return the number, job, duration and outcome of `attempt` on one line."""
    outcome = ": ".join(filter(None, [attempt.outcome or "running", attempt.error]))
    host = (attempt.environment or {}).get("host")
    location = " on ".join(filter(None, [f"job {attempt.job.id}", host]))
    number = list_attempts(node).index(attempt) + 1
    return f"attempt {number}, {location}, {attempt.seconds:.1f} s, {outcome}"


def sort_by_start(nodes: list[TrialNode]) -> list[TrialNode]:
    """Return `nodes` by their latest start, after those that have not started."""
    return sorted(nodes, key=lambda n: max([a.start_time for a in n.history.attempts], default=0))


def _format_trial_log(graph: TrialGraph, node: TrialNode, spans: LogSpanReader) -> Iterator[str]:
    yield f"=== {node.id} {node.format_label()}: {graph.get_status(node)}"
    for attempt in list_attempts(node):
        yield f"--- {format_attempt(node, attempt)}"
        rank_count = attempt.job.config.resources.ranks
        for rank in range(rank_count):
            if (span := spans.find_span(attempt, rank)) and (text := read_excerpt(span).rstrip()):
                yield f"[rank {rank}]\n{text}" if rank_count > 1 else text


@pause_garbage_collection()
def logs(out: str | Path, trial: str | Sequence[str] | None = None) -> str:  # fixed name
    """Read the output and tracebacks of up to 10 trials.

    Args:
        out: The run directory.
        trial: One filter or several, such as a stage's name or the start of an id. The default is
            the failed trials, or else the running ones, or else the latest, after a detached
            controller's output.

    Returns:
        The output of each attempt, under a heading with its job, duration and outcome.

    Raises:
        StudyError: `out` contains no run that this release can read, or a filter is invalid.
    """
    run = RunDirectory.open(out)
    graph, lines, spans = load_graph(run), [], LogSpanReader()
    nodes = [node for node in select_nodes(graph, trial or ()) if node.history.attempts]
    if not trial:
        unfinished = [(graph.get_status(n), n) for n in nodes if not n.history.result]
        groups = ([n for status, n in unfinished if status == s] for s in ("failed", "running"))
        nodes = next(filter(None, groups), nodes)
        paths = sorted(run.controllers.glob("logs/*_log.out"), key=lambda p: p.stat().st_mtime)
        lines = [
            f"=== controller\n{read_excerpt(LogSpan(p, 0, None)).rstrip()}" for p in paths[-1:]
        ]
    if len(nodes) > MAX_TRIAL_COUNT:
        lines.append(
            f"The last {MAX_TRIAL_COUNT} of {len(nodes)} trials; give a filter for others."
        )
    for node in sort_by_start(nodes)[-MAX_TRIAL_COUNT:]:
        lines += _format_trial_log(graph, node, spans)
    absence = f"No {'matching ' if trial else ''}trial has started yet."
    return escape_control_characters("\n".join(lines)) or absence
