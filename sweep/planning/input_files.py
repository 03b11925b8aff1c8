"""The data, and the files and directories in parameters, which count by their content."""

import functools
import time
import typing
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, DirectoryPath
from pydantic.types import PathType

from sweep.hashing import hash_content, hash_values, iter_children
from sweep.planning.nested_values import iter_values
from sweep.store.run_directory import RunDirectory
from sweep.store.usage import InputChangedError, list_created_data

_MAX_ROUTINE_FILE_COUNT, _MAX_CHECK_SHARE = 500, 0.02
"""Checks of data with more files than the first may take this share of a process's time."""


def _has_directory_type(annotation: Any) -> bool:
    """Return whether `annotation` contains `pydantic.DirectoryPath`."""
    if isinstance(annotation, PathType):
        return annotation.path_type == "dir"
    if isinstance(annotation, typing.TypeAliasType):
        return annotation.__value__ == DirectoryPath
    return any(map(_has_directory_type, typing.get_args(annotation)))


@functools.cache
def _list_directory_fields(model: type[BaseModel]) -> list[str]:
    fields = model.model_fields.items()
    return [n for n, f in fields if any(map(_has_directory_type, [f.annotation, *f.metadata]))]


def find_directories(instance: BaseModel) -> set[Path]:
    """Return the resolved directories in the `DirectoryPath` fields of `instance` and its parts.

    A directory in a plain `Path` field is not included, since a trial may write to it.
    """
    models = (value for value in iter_values(instance) if isinstance(value, BaseModel))
    values = [getattr(m, name) for m in models for name in _list_directory_fields(type(m))]
    return {
        path.resolve() for path in iter_values(values) if isinstance(path, Path) and path.is_dir()
    }


def _iter_files(
    path: Path, excluded: Collection[Path] = (), ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield the files at or under `path`, except hidden ones, `excluded` and run directories."""
    if not path.is_dir():
        yield path
    elif not (path.joinpath("run.json").is_file() and RunDirectory(path).launches.is_dir()):
        ancestors = (*ancestors, path.resolve())
        for child in iter_children(path, ancestors):
            if child not in excluded:
                yield from _iter_files(child, excluded, ancestors)


@functools.lru_cache(maxsize=4096)
def _hash_file(path: Path, change_time: int) -> str:
    return hash_content(path)


def _hash_stats(paths: Iterable[Path]) -> str:
    stats = {str(path): path.stat() for path in paths}
    return hash_values({name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()})


def hash_metadata(path: Path, excluded: Collection[Path] = ()) -> str:
    """Return a hash of the names, sizes and modification times of the files at or under `path`."""
    return _hash_stats(_iter_files(path, excluded))


def _hash_directory_content(directory: Path) -> str:
    return hash_values(
        {str(p.relative_to(directory)): hash_content(p) for p in _iter_files(directory)}
    )


class InputHasher:
    """Hashes files and directories. It reads each directory once, so use one for one launch."""

    def __init__(self) -> None:
        self._directory_hashes: dict[Path, tuple[str, str]] = {}

    def hash_path(self, path: Path) -> tuple[str, str]:
        """Return the hash of the content of `path`, and the value that `check_files` compares."""
        if not path.is_dir():
            content_hash = _hash_file(path, path.stat().st_ctime_ns)
            return content_hash, content_hash
        if path not in self._directory_hashes:
            metadata_hash, content_hash = (
                hash_metadata(path),
                _hash_directory_content(path),
            )
            self._directory_hashes[path] = content_hash, f"{content_hash}:{metadata_hash}"
        return self._directory_hashes[path]


def check_files(files: Iterable[tuple[str, str]]) -> None:
    """Raise InputChangedError if a path in `files` no longer has the hash in the trial id.

    A directory's files are read only if their sizes or times have changed.
    """
    for name, expected in files:
        path, (content_hash, _, metadata_hash) = Path(name), expected.partition(":")
        if not metadata_hash:
            if _hash_file(path, path.stat().st_ctime_ns) != content_hash:
                raise InputChangedError(
                    f"{path} has changed since the launch; use `run` to launch again"
                )
        elif hash_metadata(path) != metadata_hash and _hash_directory_content(path) != content_hash:
            raise InputChangedError(
                f"{path} has changed since the launch; use `run` to launch again, "
                "or declare it as Path, not DirectoryPath, if trials write to it"
            )


def hash_data(path: Path, run_path: Path | None, expected: str | None) -> tuple[str, str]:
    """Return the hashes of the content and of the metadata of the data `path`.

    What the trials of the run at `run_path` have created in it is left out, unless the content
    has the `expected` hash with it: a trial may delete and create a cache that was there at launch.
    """
    created = {path / name for name in list_created_data(str(run_path))} if run_path else set()
    metadata_hash, content_hash = hash_metadata(path, created), hash_content(path, created)
    if created and expected not in (None, content_hash) and hash_content(path) == expected:
        return expected, metadata_hash
    return content_hash, metadata_hash


class DataChecker:
    """Checks that the data `path` has the hash `digest`. Files are read only if touched."""

    def __init__(self, run_path: Path, path: str | None, digest: str | None, metadata: str) -> None:
        self._run_path, self._path = run_path, Path(path) if path else None
        self._digest, self._metadata_hash = digest, metadata
        self._created: set[Path] = set()
        self._next_check_time = 0.0

    def check(self, *, force: bool = False) -> None:
        """Raise InputChangedError if the data has changed. Unless `force`, this is rate-limited."""
        if (path := self._path) is None or (not force and time.monotonic() < self._next_check_time):
            return
        start_time, paths = time.monotonic(), []
        try:
            paths = list(_iter_files(path, self._created))
            is_same = _hash_stats(paths) == self._metadata_hash
        except FileNotFoundError:  # A trial may have deleted a temporary file of its own.
            is_same = False
        seconds = time.monotonic() - start_time
        if not is_same and not (path.exists() and self._has_same_content(path)):
            raise InputChangedError(
                f"the data {path} has changed since the launch; restore it, or use `run` to "
                "launch again. If trials write to it, write to trial.dir or trial.cached instead"
            )
        if len(paths) > _MAX_ROUTINE_FILE_COUNT:
            self._next_check_time = time.monotonic() + seconds / _MAX_CHECK_SHARE

    def _has_same_content(self, path: Path) -> bool:
        self._created = {path / name for name in list_created_data(str(self._run_path))}
        if hash_metadata(path, self._created) != self._metadata_hash:
            digest, metadata_hash = hash_data(path, self._run_path, self._digest)
            if digest != self._digest:
                return False
            self._metadata_hash = metadata_hash
        return True
