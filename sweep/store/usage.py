"""The `.usage` files of a job, which record what its trials have imported, read and run.

The trials of one trial process and their children append to one file. An entry that an earlier
trial of the stage has recorded is not repeated, and a finished trial refers to its set by a hash.
"""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from sweep.file_system import retry_on_transient_error

type Kind = Literal[
    "import", "call", "read", "name", "process", "shared", "library",
    "write", "create", "conflict", "set", "end", "files",
]  # fmt: skip
"""The meaning of a record's `key` and `value`. A key is a `Manifest` key or an absolute path.

import: The module `key` was executed.
call: Its function `value` was called or compiled; `__main__` if it ran as a script.
read: The file or directory listing `key` was read, and had the signature `value`.
name: The file `key`, with the signature `value`, may have been read by native code.
process: A process was started whose reads cannot be seen.
shared: A file was used that another trial may have built.
library: The package `key` was imported, at the version `value`.
write: The file `key` was written; repeatedly by one process if `value` is `SAVED_AGAIN`.
create: The path `key`, relative to the data, was created.
conflict: A child process was refused a changed file; `value` is the message.
set: `value` is the JSON list of the entries whose hash is `key`.
end: The attempt finished, and its own process used the set `key`.
files: `value` is the JSON of the sizes and hashes of the files in the attempt's directory.
"""
type Entry = tuple[Kind, str, str]
SAVED_AGAIN = "saved again"
_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT
USE_KINDS = ("import", "call", "read", "name", "process", "shared", "library")


class InputChangedError(ValueError):
    """A file that a trial uses is not as it was at launch."""


class UpstreamDamagedError(InputChangedError):
    """A file of the upstream trial `trial_id` is missing or has changed."""

    def __init__(self, message: str, trial_id: str) -> None:
        super().__init__(message)
        self.trial_id = trial_id


class UsageRecord(NamedTuple):
    """One line. `code` is the `CodeVersion.code` of the attempt's stage."""

    attempt: str
    code: str
    kind: Kind
    key: str
    value: str


def decode_set(value: str) -> frozenset[Entry]:
    """Return the entries of a `set` record's `value`."""
    return frozenset(map(tuple, json.loads(value)))


def _parse_lines(lines: Iterable[bytes]) -> Iterator[UsageRecord]:
    for line in filter(None, lines):
        try:
            yield UsageRecord(*json.loads(line.decode()))
        except ValueError, TypeError:
            continue


class UsageFile:
    """One `.usage` file, and this object's read offset."""

    def __init__(self, path: str, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self.is_damaged = False
        """A line that was read is not a record."""

    def append(self, *records: UsageRecord) -> None:
        """Append `records` in one write. The leading newline isolates a truncated line."""
        lines = "".join(f"\n{json.dumps(record)}" for record in records)
        retry_on_transient_error(lambda: self._write(f"{lines}\n".encode()))

    def _write(self, content: bytes) -> None:
        descriptor = os.open(self.path, _APPEND_FLAGS, 0o666)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)

    def _read_new_bytes(self) -> bytes:
        if os.stat(self.path).st_size == self.offset:
            return b""
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset)
            return file.read()

    def read(self) -> list[UsageRecord]:
        """Return the complete records that this object has not returned before."""
        try:
            content = retry_on_transient_error(self._read_new_bytes)
        except FileNotFoundError:
            return []
        *lines, rest = content.split(b"\n")
        self.offset += len(content) - len(rest)
        records = list(_parse_lines(lines))
        self.is_damaged |= bool(rest) or len(records) < len(lines) - lines.count(b"")
        return records


def search_records(run_path: str, text: str) -> Iterator[UsageRecord]:
    """Yield the records of the run at `run_path` that have a field equal to `text`."""
    needle = json.dumps(text).encode()
    for name in glob.glob("jobs/*/*/*.usage", root_dir=run_path):
        with open(os.path.join(run_path, name), "rb") as file:
            if needle in (content := file.read()):
                yield from _parse_lines(line for line in content.split(b"\n") if needle in line)


def list_created_data(run_path: str) -> frozenset[str]:
    """Return the paths, relative to the data, that the trials of the run have created in it."""
    return frozenset(r.key for r in search_records(run_path, "create") if r.kind == "create")
