"""The trials that `cancel FILTER` has cancelled, until the next `run` or `resume`.

Each call of `cancel` writes one file of keys: trial ids, and `SeededSweep.get_plan_key` for trials
that have no id yet.
"""

import contextlib
import functools
import json
import uuid
from collections.abc import Collection
from pathlib import Path

from sweep.atomic_write import write_file
from sweep.file_system import list_directory, read_file
from sweep.store.run_directory import RunDirectory


def list_cancellation_files(run: RunDirectory) -> list[str]:
    """Return the names of the files, which never change once they are written."""
    names = list_directory(run.cancellations)
    return sorted(name for name in names if name.endswith(".json") and not name.startswith("."))


@functools.lru_cache(maxsize=1)
def _read_keys(directory: Path, *names: str) -> frozenset[str]:
    keys: set[str] = set()
    for name in names:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError, TypeError):
            keys.update(json.loads(read_file(directory / name)))
    return frozenset(keys)


def read_cancelled_keys(run: RunDirectory) -> frozenset[str]:
    """Return the keys of the cancelled trials of `run`."""
    return _read_keys(run.cancellations, *list_cancellation_files(run))


def write_cancellation(run: RunDirectory, keys: Collection[str]) -> None:
    """Cancel the trials with `keys`."""
    write_file(run.cancellations / f"{uuid.uuid4().hex}.json", json.dumps(sorted(keys)))


def clear_cancellations(run: RunDirectory) -> None:
    """Let every cancelled trial of `run` continue."""
    for name in list_cancellation_files(run):
        (run.cancellations / name).unlink(missing_ok=True)
