"""List the launches of a run."""

import time
from pathlib import Path
from typing import Any

from sweep.errors import StudyError
from sweep.store.run_directory import SUMMARY_KEYS, RunDirectory, list_file_numbers
from sweep.terminal_text import escape_control_characters


def _summarise_old_launch(run: RunDirectory, number: int, previous_number: int) -> dict[str, Any]:
    """Return the summary of a launch that stores none, as in format 1, or that is damaged."""
    from sweep.commands.launch_changes import list_launch_changes

    summary: dict[str, Any] = dict.fromkeys(SUMMARY_KEYS) | {"number": number}
    try:
        launch = run.read_launch(number)
        summary |= {key: getattr(launch, key) for key in SUMMARY_KEYS}
        if launch.changes is None:
            previous = run.read_launch(previous_number) if previous_number else None
            summary["changes"] = list_launch_changes(run, previous, launch)
    except StudyError as error:
        summary["changes"] = [str(error).partition(";")[0]]
    return summary


def history(out: str | Path) -> list[dict[str, Any]]:  # fixed name
    """List the launches of a run: each `run` or `resume` that has changed something.

    Args:
        out: The run directory.

    Returns:
        What `fsaug history --json` prints, oldest first: each launch's `number`, `started` (a Unix
        time), `command` (with secrets masked), `commit` and `changes` (a list of lines). A value
        that the launch did not record is None.

    Raises:
        StudyError: `out` contains no run that this release can read.
    """
    run = RunDirectory.open(out)
    numbers, launches = list_file_numbers(run.launches), []
    for previous_number, number in zip([0, *numbers], numbers, strict=False):
        if (summary := run.read_launch_summary(number)).get("changes") is None:
            summary = _summarise_old_launch(run, number, previous_number)
        launches.append(summary)
    return launches


def format_history(launches: list[dict[str, Any]]) -> str:
    """Format the launches of a run as `fsaug history` prints them.

    Args:
        launches: The result of `history`.

    Returns:
        A paragraph for each launch, with its time in the local time zone.
    """
    paragraphs = []
    for launch in launches:
        heading = [f"launch {launch['number']}"]
        if launch["started"]:
            heading.append(time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(launch["started"])))
        if launch["commit"]:
            commit, _, remark = launch["commit"].partition(" ")
            heading.append(f"commit {commit[:10]} {remark}".rstrip())
        command = [f"$ {launch['command']}"] if launch["command"] else []
        paragraphs.append("\n  ".join(["  ".join(heading), *command, *launch["changes"]]))
    return escape_control_characters("\n\n".join(paragraphs))
