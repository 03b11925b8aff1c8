"""Follow the metrics files that a running command appends to, rewrites or replaces."""

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sweep.store.messages import Metrics
from sweep.study.metric_source import STEP_NAMES
from sweep.worker.metric_rows import (
    CsvParser,
    JsonLinesParser,
    MalformedLineError,
    decode_line,
    is_finite_number,
    iter_document_rows,
    load_json,
)

_CHECKED_BYTES = 4096
"""The length of the start and of the end of what was read, by which a rewrite is detected."""
_MAX_WARNING_COUNT = 10
_STEP_SPELLINGS = [text for name in STEP_NAMES for text in (name, name.title(), name.upper())]


class Row(NamedTuple):
    """The metrics of one line."""

    step: float | None
    number: int
    """Its number among the file's rows of this step and these names. At a step, a row that
    equals the one before it has the same number."""
    metrics: Metrics

    @property
    def key(self) -> str:
        """A text that is equal for equal rows, even if they hold NaN."""
        return json.dumps(self, sort_keys=True)


class MetricFile:
    """One JSON lines, JSON or CSV file. `step_name` is the key or column of its steps, if known."""

    def __init__(self, path: Path, step_name: str | None) -> None:
        self.path, self._step_names = path, (step_name,) if step_name else _STEP_SPELLINGS
        self._version: tuple[int, int, int] | None = None
        self._known_keys: set[str] = set()
        self._warning_count = 0
        self._rewind()

    def _rewind(self) -> None:
        self._offset, self._head, self._tail = 0, b"", b""
        self._parser: CsvParser | JsonLinesParser | None = None
        self._last_rows: dict[tuple[float | None, frozenset[str]], Row] = {}
        self.error: str | None = None
        """Why the last whole line is not a row, if it should be one."""

    def read_rows(self, *, is_complete: bool = False) -> list[Row]:
        """Return the new rows. A last line without a line break counts only if `is_complete`."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                version = status.st_ino, status.st_size, status.st_mtime_ns
                if version == self._version and not is_complete:
                    return []
                is_same_size = version != self._version and status.st_size == self._offset
                if is_same_size or not self._is_unchanged(file):
                    self._rewind()
                self._version = version
                file.seek(self._offset)
                content = file.read()
        except FileNotFoundError, IsADirectoryError:
            return []
        is_from_start = self._offset == 0
        rows = list(self._iter_rows(self._parse_content(content, is_complete=is_complete)))
        if is_from_start and rows:
            old_keys, self._known_keys = self._known_keys, {row.key for row in rows}
            return list(itertools.dropwhile(lambda row: row.key in old_keys, rows))
        self._known_keys.update(row.key for row in rows)
        return rows

    def remove_partial_line(self) -> None:
        """Remove a last line that a kill has truncated, so that no later row is joined to it."""
        with contextlib.suppress(FileNotFoundError, IsADirectoryError, PermissionError):
            content = self.path.read_bytes()
            start = content.rfind(b"\n") + 1
            if start == len(content) or (start and self._is_document(content)):
                return
            if not isinstance(load_json(decode_line(content[start:])), dict | list):
                os.truncate(self.path, start)
            else:
                with self.path.open("ab") as file:
                    file.write(b"\n")

    def _is_unchanged(self, file: BinaryIO) -> bool:
        head = file.read(len(self._head))
        file.seek(self._offset - len(self._tail))
        return (head, file.read(len(self._tail))) == (self._head, self._tail)

    def _is_document(self, content: bytes) -> bool:
        """Return whether `content` is one JSON value, rather than one on each line."""
        first_line, _, rest = content.lstrip().partition(b"\n")
        is_lines = rest.strip() and isinstance(load_json(decode_line(first_line)), dict)
        return self.path.suffix.lower() == ".json" and not is_lines

    def _parse_content(self, content: bytes, *, is_complete: bool) -> Iterator[Metrics]:
        if self._offset == 0 and self._is_document(content):
            self._last_rows.clear()
            document = load_json(decode_line(content))
            self.error = "it is not valid JSON" if document is None else None
            yield from iter_document_rows(document)
            return
        length = len(content) if is_complete else content.rfind(b"\n") + 1
        self._offset += length
        self._head = (self._head + content[: min(length, _CHECKED_BYTES)])[:_CHECKED_BYTES]
        self._tail = (self._tail + content[:length])[-_CHECKED_BYTES:]
        for raw_line in content[:length].splitlines(keepends=True):
            line = decode_line(raw_line.rstrip(b"\r\n").rpartition(b"\0")[2])
            if self._parser is None and line.strip():
                is_json = "json" in self.path.suffix.lower() or line.lstrip().startswith("{")
                self._parser = JsonLinesParser() if is_json else CsvParser()
            try:
                if self._parser and (metrics := self._parser.parse_line(line)):
                    self.error = None
                    yield metrics
            except MalformedLineError as error:
                self._record_error(f"the line {line!r:.200} is no row: {error}", raw_line)

    def _record_error(self, message: str, raw_line: bytes) -> None:
        if raw_line.endswith(b"\n"):
            self.error = message
        if (count := self._warning_count) < _MAX_WARNING_COUNT:
            self._warning_count = count + 1
            print(f"{self.path.name}: {message}", file=sys.stderr)

    def _iter_rows(self, records: Iterable[Metrics]) -> Iterator[Row]:
        for metrics in records:
            name = next((n for n in self._step_names if is_finite_number(metrics.get(n))), None)
            step = None if name is None else float(metrics.pop(name))
            last = self._last_rows.get(group := (step, frozenset(metrics)))
            row = Row(step, last.number if last else 0, metrics)
            if step is None or (last and last.key != row.key):
                row = row._replace(number=row.number + 1)
            self._last_rows[group] = row
            if metrics:
                yield row


class MetricFiles:
    """The files in `directory` whose path is `pattern`, or matches it."""

    def __init__(self, directory: Path, pattern: str, step_name: str | None) -> None:
        self._directory, self._pattern, self._step_name = directory, pattern, step_name
        self._files: dict[Path, MetricFile] = {}

    def list_files(self) -> list[MetricFile]:
        """Return the files. Numbers in their paths sort by value: `version_9`, `version_10`."""
        is_glob = "*" in self._pattern
        paths = (
            self._directory.glob(self._pattern) if is_glob else [self._directory / self._pattern]
        )
        for path in sorted(paths, key=lambda p: re.sub(r"\d+", lambda m: m[0].zfill(20), str(p))):
            if path not in self._files:
                self._files[path] = MetricFile(path, self._step_name)
        return list(self._files.values())

    def read_rows(self, *, is_complete: bool = False) -> list[Row]:
        """Return the new rows of every file."""
        return [
            row for file in self.list_files() for row in file.read_rows(is_complete=is_complete)
        ]
