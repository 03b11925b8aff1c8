"""Display a run's status: as a live table on a terminal, and as plain lines in a log."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweep.state.run_status import COUNT_KEYS, status, summarise_graph
from sweep.state.trial_graph import TrialGraph
from sweep.terminal_text import escape_control_characters, format_duration, format_json

_MAX_LINE_COUNT = 8
_STYLES = {
    "failed": "red",
    "blocked": "red",
    "diverged": "yellow",
    "running": "cyan",
    "cancelled": "yellow",
}


def _count_ended(stage: dict[str, Any]) -> int:
    return int(stage["total"] - stage["running"] - stage["waiting"] - stage["blocked"])


def _format_counts(stage: dict[str, Any]) -> Text:
    parts = (Text(f"{stage[key]} {key}", _STYLES.get(key, "")) for key in COUNT_KEYS if stage[key])
    return Text(", ").join(parts)


def _format_usage(stage: dict[str, Any]) -> str:
    parts = [f"{format_duration(stage['mean_seconds'])} a trial"] if stage["mean_seconds"] else []
    if megabytes := stage["peak_megabytes"]:
        size = f"{megabytes}M" if megabytes < 1024 else f"{megabytes / 1024:.1f}G"
        parts.append(f"peak memory {size}")
    return ", ".join(parts)


def _format_time_left(summary: dict[str, Any]) -> str:
    stages = (stage for stage in summary["stages"] if stage["running"] or stage["waiting"])
    names = ", ".join(stage["name"] for stage in stages if stage["mean_seconds"] is None)
    if summary["seconds_left"] is None:
        return f"Time left: unknown until a trial of {names} has finished" if names else ""
    untimed = f", plus {names}, of which no trial has finished" if names else ""
    return f"Time left: about {format_duration(summary['seconds_left'])}{untimed}"


def _format_running_trial(trial: dict[str, Any]) -> str:
    numbers = [f"{n}={v:.4g}" for n, v in trial["metrics"].items() if not isinstance(v, str)]
    step = [] if trial["step"] is None else [f"step {trial['step']:.10g}"]
    seconds = trial["silent_seconds"]
    warning = [f"(silent for {seconds // 60} min)"] if seconds > 300 else []
    return "  ".join([f"  {trial['trial'][:8]}", trial["label"], *step, *numbers[:3], *warning])


def _truncate_lines(lines: list[str], style: str = "", **options: Any) -> list[Text]:
    if len(lines) > _MAX_LINE_COUNT:
        lines = [*lines[:_MAX_LINE_COUNT], f"  and {len(lines) - _MAX_LINE_COUNT} more"]
    return [Text(escape_control_characters(line), style, **options) for line in lines]


def _render_summary(summary: dict[str, Any], *, has_bars: bool) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for stage in summary["stages"]:
        ended, total = _count_ended(stage), stage["total"]
        bar = [ProgressBar(total, ended, width=20)] if has_bars else []
        cells = f"{ended}/{total}", _format_counts(stage), Text(_format_usage(stage), "dim")
        table.add_row(Text(stage["name"]), *bar, *cells)
    lines = list(map(_format_running_trial, summary["running"]))
    running = _truncate_lines(lines, "dim", no_wrap=True, overflow="ellipsis")
    failures = [f"  {f['trial'][:8]}  {f['label']}: {f['cause']}" for f in summary["failures"]]
    time_left = _format_time_left(summary) if summary["state"] == "running" else ""
    problems = _truncate_lines(failures + summary["problems"], "red")
    return Group(table, *running, *problems, *([Text(time_left)] if time_left else []))


class ProgressDisplay:
    """A controller's messages and progress, on stderr."""

    def __init__(self, *, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False)
        self._next_show_time = 0.0
        self._last_messages: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def log(self, message: str) -> None:
        """Print `message`, after the time if stderr is not a terminal."""
        timestamp = "" if self._console.is_terminal else time.strftime("%H:%M:%S ")
        try:
            self._console.print(
                Text(timestamp + escape_control_characters(message)), soft_wrap=True
            )
        except OSError:  # A full disk under the log file must not stop the run.
            self._console = Console(stderr=True, highlight=False)

    def log_change(self, topic: str, message: str) -> None:
        """Print `message` unless it is empty or equals the previous one for `topic`."""
        if message and message != self._last_messages.get(topic):
            self.log(message)
        self._last_messages[topic] = message

    def show(self, graph: TrialGraph, *, is_final: bool = False) -> None:
        """Show the progress of `graph`, rate-limited to 5% of the controller's time."""
        start_time = time.monotonic()
        if self._console.quiet or (start_time < self._next_show_time and not is_final):
            return
        summary = summarise_graph(graph)
        if self._console.is_terminal:
            self._live.start()
            self._live.update(_render_summary(summary, has_bars=True), refresh=True)
        else:
            for stage in summary["stages"]:
                if stage["waiting"] < stage["total"]:
                    counts = f"{_count_ended(stage)}/{stage['total']}: {_format_counts(stage)}"
                    self.log_change(f"stages.{stage['name']}", f"{stage['name']} {counts}")
            for problem in summary["problems"] if is_final else ():
                self.log(problem)
        interval = 0.25 if self._console.is_terminal else 5.0
        self._next_show_time = start_time + max(interval, 20 * (time.monotonic() - start_time))


def _render_status(summary: dict[str, Any], console: Console) -> RenderableType:
    jobs, directory = summary["jobs"], shlex.quote(summary["directory"])
    title = f"{summary['name']}: {summary['state']}, {summary['device_hours']:.3g} device-hours"
    if any(jobs.values()):
        title += f", {jobs['running']} jobs running and {jobs['queued']} queued"
    advice = {
        "stopped": f"No controller is running. Continue with: fsaug resume {directory}",
        "failed": f"See why with: fsaug logs {directory}\n"
        f"Try again with: fsaug resume {directory} --retry-failed",
    }
    lines = [f"Node {n} is excluded: {cause}" for n, cause in summary["excluded_nodes"].items()]
    lines += [summary["note"], advice.get(summary["state"], "")]
    notes = [Text(escape_control_characters(line)) for line in lines if line]
    stages = _render_summary(summary, has_bars=console.is_terminal)
    return Group(Text(title, "bold"), stages, *notes)


def _poll_status(out: str | Path, watch: bool) -> Iterator[dict[str, Any]]:
    while True:
        start_time = time.monotonic()
        yield (summary := status(out))
        if not watch or summary["state"] != "running":
            return
        time.sleep(max(2.0, 5 * (time.monotonic() - start_time)))


def show_status(out: str | Path, *, watch: bool = False, as_json: bool = False) -> None:
    """Print a run's status to stdout.

    Args:
        out: The run directory.
        watch: Whether to keep printing updates until the run's controller ends.
        as_json: Whether to print each update as one line of JSON, with the keys of `status`.

    Raises:
        StudyError: `out` contains no run that this release can read.
    """
    console, last_shown = Console(highlight=False), None
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for summary in _poll_status(out, watch):
                live.update(_render_status(summary, console), refresh=True)
        return
    for summary in _poll_status(out, watch):
        if as_json:
            print(format_json(summary), flush=True)
        elif last_shown != (
            last_shown := [summary["state"], *map(_format_counts, summary["stages"])]
        ):
            print(render_plain_text(_render_status(summary, console)), flush=True)


def render_plain_text(renderable: RenderableType) -> str:
    """Return `renderable` as text without styles, wrapping or trailing spaces."""
    console = Console(width=1000, color_system=None, highlight=False, markup=False)
    with console.capture() as capture:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
