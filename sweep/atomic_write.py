"""Atomic, durable replacement of whole files."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from sweep.file_system import path_exists, retry_on_transient_error


def sync_path(path: Path) -> None:
    """Flush the file or directory `path` to disk.

    A file's failed flush is not repeated: the kernel has dropped the data and would report success.
    """
    descriptor = retry_on_transient_error(lambda: os.open(path, os.O_RDONLY))
    try:
        if path.is_dir():
            retry_on_transient_error(lambda: os.fsync(descriptor), path)
        else:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some shared file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)


def rename_path(source: Path, target: Path) -> None:
    """Rename `source` to `target`. On NFS, a rename that reports an error may have succeeded."""
    is_retry = False

    def rename() -> None:
        nonlocal is_retry
        if not is_retry or path_exists(source):
            is_retry = True
            source.replace(target)

    retry_on_transient_error(rename)
    sync_path(target.parent)


@contextlib.contextmanager
def _create_temporary_path(path: Path) -> Iterator[Path]:
    retry_on_transient_error(lambda: path.parent.mkdir(parents=True, exist_ok=True))
    temporary_path = path.with_name(f".part-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    with _create_temporary_path(path) as temporary_path:
        yield temporary_path
        sync_path(temporary_path)
        rename_path(temporary_path, path)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically with `content`. Text is encoded as UTF-8."""
    data = content.encode() if isinstance(content, str) else content
    with _create_temporary_path(path) as temporary_path:

        def write() -> None:
            temporary_path.write_bytes(data)
            sync_path(temporary_path)

        retry_on_transient_error(write, path)
        rename_path(temporary_path, path)


def is_disk_full(error: OSError) -> bool:
    """Return whether `error` is ENOSPC or EDQUOT."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
