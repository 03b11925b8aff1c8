"""Retries for a shared file system that is full, or that shows another node's files late."""

import time
from collections.abc import Callable
from pathlib import Path

from sweep.atomic_write import is_disk_full
from sweep.file_system import list_directory, path_exists, retry_on_transient_error
from sweep.worker.channel import SupervisorChannel


def retry_on_full_disk[Value](write: Callable[[], Value], channel: SupervisorChannel) -> Value:
    """Return `write()`. On ENOSPC or EDQUOT, retry every second until a stop is requested."""
    while True:
        try:
            return retry_on_transient_error(write)
        except OSError as error:
            if not is_disk_full(error) or channel.stop_request.is_set:
                raise
        channel.send({"e": "waiting"})
        channel.receive(1.0)


def wait_for_file(path: Path, timeout: float, interval: float) -> Path:
    """Return `path` once it exists or `timeout` has passed, checking every `interval` seconds."""
    deadline = time.monotonic() + timeout
    while not path_exists(path) and time.monotonic() < deadline:
        time.sleep(interval)
        list_directory(path.parent)  # Listing a directory refreshes NFS's cache of it.
    return path
