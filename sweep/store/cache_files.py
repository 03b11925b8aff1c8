"""The files of `trial.cached`. An empty marker file names each one's size and modification time."""

import contextlib
import stat
from collections.abc import Callable
from pathlib import Path

from sweep.atomic_write import sync_path, write_atomically
from sweep.file_system import path_exists, retry_on_transient_error


def _get_marker(path: Path, content_path: Path) -> Path:
    """Return the marker that declares the present content of `content_path` valid for `path`."""
    attributes = retry_on_transient_error(content_path.stat)
    is_file = stat.S_ISREG(attributes.st_mode)  # A directory cannot be replaced atomically.
    version = f"{attributes.st_size}-{attributes.st_mtime_ns}" if is_file else "directory"
    return path.with_name(f".{path.name[:100]}.{version}")


def build_cache_file(path: Path, build: Callable[[Path], None]) -> None:
    """Have `build` write the file `path`, unless it exists unchanged since it was built."""
    with contextlib.suppress(FileNotFoundError):
        if path_exists(_get_marker(path, path)):
            return
    with write_atomically(path) as temporary_path:
        build(temporary_path)
        sync_path(temporary_path)  # On NFS, the flush sets the modification time.
        retry_on_transient_error(_get_marker(path, temporary_path).touch)
