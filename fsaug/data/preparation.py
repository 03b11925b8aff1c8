"""Resolve a source's name or path, choose its reader, and decode it into the cache."""

import contextlib
import difflib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from fsaug.data import cache, downloads, imageset, source_files
from fsaug.data.cache_files import get_cache_directory, write_atomically
from fsaug.data.readers import arrays, cifar, class_directories, digits, idx, omniglot, unlabelled
from fsaug.data.readers.decoded import DecodedSource
from fsaug.data.readers.image_files import is_image
from fsaug.data.value_ranges import ValueRanges

_logger = logging.getLogger(__name__)
_DATASET_NAMES = ("digits", *downloads.ARCHIVES)
_OFFICIAL_ARCHIVES = {"cifar-100-binary.tar.gz"}.union(*downloads.ARCHIVES.values())
_TIMESTAMP_RESOLUTION_SECONDS = 2
"""A file changed more recently than this could change again and keep its timestamps."""
_MAX_WARNING_COUNT = 10
_FORMATS = "a directory or archive of class directories or official files, or an .npz or HDF5 file"


def prepare(source: str) -> Path:
    """Decode a source into the cache, unless it is cached, and log a warning for each problem.

    Args:
        source: `digits`, `emnist`, `omniglot`, `cifar100`, or the path of a directory, an archive
            or an array file. A named data set is downloaded if needed.

    Returns:
        The directory of the decoded image set, to pass to `load`.

    Raises:
        FileNotFoundError: `source` is neither a known name nor an existing path.
        ValueError: The source is corrupt, in no supported format, over a size limit, or has fewer
            than two classes.
        OSError: A download failed, the cache is not writable, or the source changed during the
            call.
    """
    return _log_problems(source, prepare_with_diagnostics(source))


def prepare_unlabelled(path: Path, value_ranges: ValueRanges) -> Path:
    """Decode all image files in a directory or an archive as one class; otherwise as `prepare`."""
    if not path.exists():
        raise FileNotFoundError(f"no directory or archive of unlabelled images at {str(path)!r}")
    return _log_problems(str(path), _prepare_path(path.absolute(), value_ranges))


def prepare_with_diagnostics(source: str) -> cache.CacheEntry:
    """Decode `source` as `prepare` does, but return its diagnostics instead of logging them."""
    if source == "digits":
        return cache.load_or_create_entry(cache.compute_key(source), digits.decode_digits)
    if source in downloads.ARCHIVES:
        return _prepare_path(downloads.download_archives(source))
    path = Path(source).expanduser().absolute()
    if not source or not path.exists():
        matches = difflib.get_close_matches(path.name.lower(), _DATASET_NAMES, n=1, cutoff=0.75)
        raise FileNotFoundError(
            f"no data at {source!r}. Give the path of {_FORMATS}; or one of the names "
            f"{', '.join(_DATASET_NAMES)}" + (f". Did you mean {matches[0]}?" if matches else "")
        )
    if (path / imageset.MANIFEST_FILE).exists():
        imageset.load(path)
        return path, cache.SourceDiagnostics("already decoded", [], [])
    return _prepare_path(path)


def resolve_source(source: str | Path) -> str:
    """Return the argument for `prepare`. An existing path takes precedence over a data set name."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source and path.exists() else str(source)


def _log_problems(source: str, entry: cache.CacheEntry) -> Path:
    """Log the first problems of `entry` as warnings, and return its directory."""
    directory, diagnostics = entry
    for problem in diagnostics.problems[:_MAX_WARNING_COUNT]:
        _logger.warning("%s: %s", source, problem)
    if (omitted_count := len(diagnostics.problems) - _MAX_WARNING_COUNT) > 0:
        _logger.warning("%s: %d more problems; `fsaug data` lists them", source, omitted_count)
    return directory


def _prepare_path(path: Path, labelled_ranges: ValueRanges | None = None) -> cache.CacheEntry:
    """Look `path` up by its stamp, then by its content, and decode it if neither is cached.

    If `labelled_ranges` is given, `path` holds unlabelled images, which are scaled with them.
    """
    start_time, is_labelled = time.time(), labelled_ranges is None
    disk_files = source_files.list_disk_files(path)
    stamp, change_time = cache.compute_stamp(disk_files)
    suffix = "" if is_labelled else f"-unlabelled-{cache.compute_key(labelled_ranges)}"
    stamp_path = get_cache_directory() / "stamps" / (stamp + suffix)
    with contextlib.suppress(OSError, ValueError):
        return cache.load_entry(stamp_path.read_text())

    with contextlib.ExitStack() as stack:
        files = source_files.expand_archives(disk_files, _OFFICIAL_ARCHIVES, stack)
        reader = _choose_reader(path, files) if is_labelled else unlabelled

        def decode_source() -> DecodedSource:
            decoded = reader.decode_files(files, *([] if is_labelled else [labelled_ranges]))
            if is_labelled and len(decoded.class_names) < 2:
                raise ValueError(
                    f"{path}: {decoded.class_names[0]!r} is the only class, and two are needed. "
                    + next(iter(decoded.problems), "Give the directory that holds all classes")
                )
            if cache.compute_stamp(source_files.list_disk_files(path))[0] != stamp:
                raise OSError(f"{path} changed while it was read. Try again when it is complete")
            return decoded

        key = cache.compute_content_key(files, reader.select_files(files)) + suffix
        entry = cache.load_or_create_entry(key, decode_source)
    if start_time - change_time > _TIMESTAMP_RESOLUTION_SECONDS:
        # The stamp is only an optimisation, and a shared cache may be read-only.
        with contextlib.suppress(OSError), write_atomically(stamp_path) as file:
            file.write(key.encode())
    return entry


def _choose_reader(path: Path, files: Sequence[source_files.SourceFile]) -> ModuleType:
    """Return the reader whose format `files` have. Class directories are the fallback."""
    readers = [reader for reader in (idx, omniglot, cifar, arrays) if reader.select_files(files)]
    if len(readers) > 1:
        paths = " and ".join(str(reader.select_files(files)[0].disk_path) for reader in readers)
        raise ValueError(f"{path} holds several data sets, in {paths}. Give the path of one")
    if not readers and not any(map(is_image, files)):
        names = ", ".join([str(file.path) for file in files if not file.is_directory][:3])
        raise ValueError(
            f"{path}: no data that fsaug reads (first files: {names or 'none'}). "
            f"Give the path of {_FORMATS}"
        )
    return readers[0] if readers else class_directories
