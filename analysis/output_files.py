"""Atomic replacement of the files in a report directory."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

FIGURE_DIRECTORY = "figures"
"""The subdirectory of the report directory that holds the plotted figures."""
FIGURE_SIGNATURE = "fsaug report"
"""Text in each figure's metadata, which distinguishes it from a user's file in that directory."""
TABLE_DIRECTORY = "tables"
"""The subdirectory of the report directory that holds a LaTeX file for each table."""
TABLE_SIGNATURE = f"% Written by {FIGURE_SIGNATURE}. It needs \\usepackage{{booktabs}}."
"""The first line of each of those files."""


def replace_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write each file atomically, then delete an earlier report's obsolete figures and tables.

    Args:
        directory: The report directory. It is created if it does not exist.
        contents: The content of each file, by path relative to `directory`.
    """
    for name, content in contents.items():
        _write_atomically(directory / name, content)
    patterns = [
        f"{FIGURE_DIRECTORY}/*.png",
        f"{FIGURE_DIRECTORY}/*.pdf",
        f"{TABLE_DIRECTORY}/*.tex",
    ]
    for path in (path for pattern in patterns for path in directory.glob(pattern)):
        if path.relative_to(directory).as_posix() not in contents:
            with suppress(FileNotFoundError):  # a concurrent writer has deleted it
                if FIGURE_SIGNATURE.encode() in path.read_bytes():
                    path.unlink()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique because the controller and `fsaug report` may write concurrently.
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
