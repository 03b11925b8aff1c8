"""The location of the cache, and atomic writes to it that need no lock."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fsaug.data.staging import stage_files

_STALE_AFTER_SECONDS = 24 * 3600


def get_cache_directory() -> Path:
    """Return `$FSAUG_CACHE` as an absolute path, or `~/.cache/fsaug` if it is unset or empty."""
    return Path(os.environ.get("FSAUG_CACHE") or "~/.cache/fsaug").expanduser().absolute()


@contextlib.contextmanager
def stage_cache_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    # Trial ids hash the content of `path.parent`, so temporary files must be elsewhere.
    temporary_parent = get_cache_directory() / "unfinished"
    with contextlib.ExitStack() as stack:
        try:
            temporary_parent.mkdir(parents=True, exist_ok=True)
            temporary = stack.enter_context(stage_files(path.parent, temporary_parent)) / path.name
        except OSError as error:
            raise OSError(
                f"cannot write to the cache {get_cache_directory()} ({error.strerror}). "
                "Set FSAUG_CACHE to a writable directory."
            ) from error
        _remove_stale_directories(temporary_parent)
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path`, in the cache, if the block succeeds."""
    with stage_cache_file(path) as temporary, temporary.open("wb") as file:
        yield file


def _remove_stale_directories(parent: Path) -> None:
    """Delete the temporary directories of writers that were killed."""
    for directory in parent.iterdir():
        with contextlib.suppress(OSError):  # another process may delete it concurrently
            if time.time() - directory.stat().st_mtime > _STALE_AFTER_SECONDS:
                shutil.rmtree(directory)
