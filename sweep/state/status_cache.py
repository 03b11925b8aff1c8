"""The controller's summary of a run, which saves `status` from replaying the journals.

It lists the size and modification time of each file as the controller read it. A reader uses it
only if it reflects everything that those files held when the reader started. Checksums reveal
records that were damaged after the controller had read them.
"""

import functools
import json
import time
import zlib
from pathlib import Path
from typing import Any

from sweep.atomic_write import write_file
from sweep.file_system import read_file
from sweep.hashing import hash_values
from sweep.journal import FileVersion, Journal
from sweep.state.history import History
from sweep.state.trial_graph import TrialGraph
from sweep.store.cancellations import read_cancelled_keys
from sweep.store.job_directory import list_job_directories
from sweep.store.run_directory import RunDirectory, list_file_numbers

_WAIT_SECONDS = 4.0
"""A controller reads an inactive job's journal every 2 s, and stores a summary every second."""

type _Versions = dict[str, FileVersion]


@functools.cache
def _hash_state_code() -> str:
    """Return the hash of the code that computes a summary, which another release may change."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return hash_values([path.read_text(encoding="utf-8") for path in paths])


def _get_key(run: RunDirectory, journal: Journal[Any]) -> str:
    return str(journal.path).removeprefix(f"{run.path}/")


def _get_read_journals(history: History) -> dict[str, Journal[Any]]:
    jobs = history.jobs.values()
    journals = [history.ledger, *(journal for job in jobs for journal in job.list_open_files())]
    return {_get_key(history.run, j): j for j in journals if j.read_version}


def get_read_versions(history: History) -> _Versions:
    """Return the version of each file that `history` reflects, by its path in the run."""
    return {key: j.read_version for key, j in _get_read_journals(history).items() if j.read_version}


def _is_intact(run: RunDirectory, checksums: dict[str, list[int]]) -> bool:
    """Return whether each file still starts with the bytes that were read from it."""
    return all(
        zlib.crc32(memoryview(read_file(run.path / key))[:length]) == checksum
        for key, (length, checksum) in checksums.items()
    )


def _get_current_versions(run: RunDirectory) -> _Versions:
    journals: list[Journal[Any]] = [run.open_ledger()]
    for directory in list_job_directories(run):
        journals.append(directory.commands)
        journals += (directory.open_journal(*key) for key in directory.list_journals())
    return {_get_key(run, j): version for j in journals if (version := j.get_current_version())}


def write_summary(
    graph: TrialGraph, launch_number: int, summary: dict[str, Any], *, is_final: bool
) -> None:
    """Store `summary` of `graph`. Unless it `is_final`, a newer one follows each change."""
    history = graph.history
    content = {
        "code": _hash_state_code(),
        "launch": launch_number,
        "time": time.time(),
        "is_final": is_final,
        "files": get_read_versions(history),
        "checksums": {key: j.get_read_checksum() for key, j in _get_read_journals(history).items()},
        "cancelled": hash_values(sorted(graph.cancelled_keys)),
        "summary": summary,
    }
    write_file(history.run.status_cache, json.dumps(content))


def _read_cache(run: RunDirectory, launch_number: int) -> dict[str, Any] | None:
    try:
        cache = json.loads(read_file(run.status_cache))
    except OSError, ValueError:
        return None
    if not isinstance(cache, dict) or cache.get("code") != _hash_state_code():
        return None
    cache["files"] = {key: FileVersion(*version) for key, version in cache["files"].items()}
    is_same_plan = cache["launch"] == launch_number
    cancelled = hash_values(sorted(read_cancelled_keys(run)))
    return cache if is_same_plan and cache["cancelled"] == cancelled else None


def _has_caught_up(stored: _Versions, required: _Versions) -> bool:
    """Return whether each file was read at its `required` version, or after it had grown."""
    return all(
        key in stored and (stored[key] == version or stored[key].size > version.size)
        for key, version in required.items()
    )


def read_summary(run: RunDirectory, *, has_controller: bool) -> dict[str, Any] | None:
    """Return the stored summary if it is at least as new as this call; otherwise None."""
    launch_number, deadline = list_file_numbers(run.launches)[-1], time.monotonic() + _WAIT_SECONDS
    if (cache := _read_cache(run, launch_number)) is None:
        return None
    first_time, versions = cache["time"], _get_current_versions(run)
    is_current = cache["files"] == versions
    while not is_current:
        if not has_controller or cache["is_final"] or time.monotonic() > deadline:
            return None
        time.sleep(0.1)
        if (cache := _read_cache(run, launch_number)) is None:
            return None
        is_current = cache["time"] != first_time and _has_caught_up(cache["files"], versions)
    if not has_controller and not _is_intact(run, cache["checksums"]):
        return None
    summary: dict[str, Any] = cache["summary"]
    for trial in summary["running"]:
        trial["silent_seconds"] += round(max(0.0, time.time() - cache["time"]))
    return summary
