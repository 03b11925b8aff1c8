"""File operations that wait out a shared file system's transient errors.

`Path.glob`, `exists` and `is_dir` answer "absent" on ESTALE and EIO, which would read as lost work.
"""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

RETRY_DELAYS_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)
"""About two minutes in all, which covers the failover of an NFS or Lustre server."""


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` is ESTALE or EIO."""
    return isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO)


def retry_on_transient_error[Value](
    operation: Callable[[], Value], path: Path | None = None
) -> Value:
    """Return `operation()`, which must be idempotent, repeating it after ESTALE and EIO.

    An error that is raised without a file name, as by `write`, gets `path`.
    """
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return operation()
        except OSError as error:
            if not is_transient_error(error) or (delay := next(delays, None)) is None:
                if path and error.errno and error.filename is None:
                    error.filename = str(path)
                raise
        time.sleep(delay)


def read_file(path: Path) -> bytes:
    """Return the content of `path`."""
    return retry_on_transient_error(path.read_bytes, path)


def list_directory(path: Path) -> list[str]:
    """Return the names in `path`; none if it is absent or is not a directory."""
    try:
        return retry_on_transient_error(lambda: os.listdir(path))  # noqa: PTH208
    except FileNotFoundError, NotADirectoryError:
        return []


def path_exists(path: Path) -> bool:
    """Return whether `path` exists."""
    try:
        retry_on_transient_error(path.stat)
    except FileNotFoundError, NotADirectoryError:
        return False
    return True
