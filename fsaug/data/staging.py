"""Write files in a temporary directory, then move each to its destination by one rename."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def stage_files(output_directory: Path, temporary_parent: Path) -> Iterator[Path]:
    """Yield an empty directory, and move its entries to `output_directory` if the block succeeds.

    An entry replaces an existing one of the same name. The yielded directory is created under
    `temporary_parent`, which must be on the same file system as `output_directory`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".part-", dir=temporary_parent, ignore_cleanup_errors=True
    ) as temporary:
        staging_directory = Path(temporary)
        yield staging_directory
        for path in list(staging_directory.iterdir()):
            destination = output_directory / path.name
            if path.is_dir() and destination.exists():  # rename cannot replace a directory tree
                destination.rename(staging_directory / f".old-{path.name}")
            path.replace(destination)
