"""The shell completion of filters."""

from pathlib import Path
from typing import Annotated

import typer

import sweep


def complete_filter(context: typer.Context, incomplete: str) -> list[str]:
    """Suggest the filters of the run that the command line names, or of its study's default."""
    earlier = list(context.params.get("filters") or ())
    # bash splits a word at `=`, and replaces only the part after it.
    if incomplete == "=":
        earlier, incomplete = [*earlier, "="], ""
    prefix = "".join(earlier[-2:]) if earlier[-1:] == ["="] else ""
    directory = context.params.get("directory") or context.params.get("out")
    source = Path(context.params.get("source") or "")
    directory = directory or (source if source.is_dir() else Path("runs", source.stem))
    try:
        filters = sweep.suggest_filters(directory, prefix + incomplete)
    except sweep.StudyError, OSError:
        return []
    return [text.removeprefix(prefix) for text in filters]


Filters = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILTER]...",
        help="A stage, the start of a trial's id, NAME=VALUE, status=failed, or 'val>0.9'.",
        autocompletion=complete_filter,
    ),
]
