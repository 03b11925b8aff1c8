"""Append-only files with one JSON record a line. `store.messages` defines the records."""

import contextlib
import json
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from sweep.file_system import retry_on_transient_error

_ABSENT_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_BLOCK_BYTES = 2**18
_INVALIDATED_ENDING = b"!\n"
"""Ends a line whose write was truncated. No reader has counted that line, so it is no damage."""


class FileVersion(NamedTuple):
    """A file's size in bytes, and its modification time in nanoseconds."""

    size: int
    modified_ns: int


class Journal[Record]:
    """An append-only file of `Record`s that has one writer, and this object's read offset."""

    def __init__(self, path: Path, *, waits_at_holes: bool = True) -> None:
        self.path, self._offset = path, 0
        self.waits_at_holes = waits_at_holes
        """Whether `read` stops before a line with NUL bytes, instead of skipping it. NFS can show
        a file's new size before its bytes; after a node's crash the hole is permanent."""
        self.damaged_line_count = 0
        """The lines that `read` has skipped so far, because they hold no record."""
        self.is_truncated = False
        """Whether the file has become shorter than what was read from it."""
        self.read_version: FileVersion | None = None
        """The file's version when it was last read; None if it was absent."""
        self._checksum = 0
        self._unread: deque[Record | None] = deque()

    def append(self, records: Iterable[Record], *, durable: bool = True) -> None:
        """Append `records`, and with `durable` flush them to disk.

        The file is reopened each time, because NFS shows a write to other nodes only after a close.
        """
        content = "".join(json.dumps(r, separators=(",", ":")) + "\n" for r in records).encode()
        start: int | None = None

        def write() -> None:
            nonlocal start
            # A failed call may have written some bytes, so a retry writes over them.
            flags = os.O_RDWR | os.O_CREAT | (os.O_APPEND if start is None else 0)
            with os.fdopen(os.open(self.path, flags, 0o666), "r+b") as file:
                start = file.seek(0, os.SEEK_END) if start is None else file.seek(start)
                is_torn = start and os.pread(file.fileno(), 1, start - 1) != b"\n"
                file.write(_INVALIDATED_ENDING + content if is_torn else content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())

        retry_on_transient_error(write, self.path)

    def read(self) -> Iterator[Record]:
        """Yield each complete record that this object has not yielded before."""
        unread, has_more = self._unread, True
        while unread or has_more:
            while unread:
                if (record := unread.popleft()) is None:
                    self.damaged_line_count += 1
                else:
                    yield record
            if has_more:
                has_more = self._read_block()

    def _read_block(self) -> bool:
        """Parse the next lines into `_unread`, and return whether the file may have more."""
        size_hint = _BLOCK_BYTES if self._offset else 1  # Some callers want only the first record.
        try:
            lines, version = retry_on_transient_error(
                lambda: self._read_lines(size_hint), self.path
            )
        except _ABSENT_ERRORS:
            return False
        self.read_version = version
        self.is_truncated |= version.size < self._offset
        line_count = len(lines)
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        if (records := _parse_lines(lines)) is None:
            records = []
            for index, line in enumerate(lines):
                if line.endswith(_INVALIDATED_ENDING):
                    continue
                if self.waits_at_holes and b"\0" in line:
                    del lines[index:]
                    break
                records += _parse_lines([line]) or [None]
        self._unread += records
        content = b"".join(lines)
        self._offset += len(content)
        self._checksum = zlib.crc32(content, self._checksum)
        return 0 < len(lines) == line_count and self._offset < version.size

    def _read_lines(self, size_hint: int) -> tuple[list[bytes], FileVersion]:
        with self.path.open("rb") as file:
            version = _get_version(os.fstat(file.fileno()))
            file.seek(self._offset)
            return file.readlines(size_hint), version

    def get_read_checksum(self) -> tuple[int, int]:
        """Return the number of bytes that `read` has consumed, and their CRC-32."""
        return self._offset, self._checksum

    def get_current_version(self) -> FileVersion | None:
        """Return the file's version; None if it is absent. It is opened, as NFS caches `stat`."""
        try:
            with retry_on_transient_error(lambda: self.path.open("rb", buffering=0)) as file:
                return _get_version(retry_on_transient_error(lambda: os.fstat(file.fileno())))
        except _ABSENT_ERRORS:
            return None


def _get_version(attributes: os.stat_result) -> FileVersion:
    return FileVersion(attributes.st_size, attributes.st_mtime_ns)


def _parse_lines(lines: list[bytes]) -> list[Any] | None:
    """Return the record of each line; None if any is damaged. One call is twice as fast as many."""
    with contextlib.suppress(ValueError):
        text = b"[%b]" % b",".join(lines)
        try:
            records = from_json(text, cache_strings="keys")
        except ValueError:  # It refuses lone surrogates and deep nesting, which `json` writes.
            records = json.loads(text.decode())
        if len(records) == len(lines) and set(map(type, records)) <= {dict}:
            return records
    return None
