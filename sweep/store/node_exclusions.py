"""The file in which the controller records the nodes that it avoids."""

import contextlib
from typing import Literal

from pydantic import BaseModel, ValidationError

from sweep.atomic_write import write_file
from sweep.file_system import read_file
from sweep.store.run_directory import RunDirectory, list_file_numbers

_FILE_NAME = "excluded_nodes.json"


class NodeExclusion(BaseModel):
    """A node whose failures are `suspected` or `confirmed` to be its own, or are not (`lifted`)."""

    node: str
    cause: str
    state: Literal["suspected", "confirmed", "lifted"] = "suspected"
    trials: list[str] = []
    """The ids of the trials that failed on it. Empty if its jobs failed before their first."""


class _ExclusionFile(BaseModel):
    """The exclusions of one launch. The next launch starts without any."""

    launch: int
    exclusions: list[NodeExclusion]


def read_exclusions(run: RunDirectory, launch_number: int) -> list[NodeExclusion]:
    """Return the exclusions of launch `launch_number`; none if the file is absent or damaged."""
    with contextlib.suppress(FileNotFoundError, ValidationError):
        stored = _ExclusionFile.model_validate_json(read_file(run.path / _FILE_NAME))
        if stored.launch == launch_number:
            return stored.exclusions
    return []


def write_exclusions(run: RunDirectory, launch_number: int, items: list[NodeExclusion]) -> None:
    """Replace the stored exclusions by `items`."""
    content = _ExclusionFile(launch=launch_number, exclusions=items).model_dump_json()
    write_file(run.path / _FILE_NAME, content)


def read_excluded_nodes(run: RunDirectory) -> dict[str, str]:
    """Return the cause of each node that the latest launch avoids."""
    exclusions = read_exclusions(run, max(list_file_numbers(run.launches), default=0))
    return {item.node: item.cause for item in exclusions if item.state != "lifted"}
