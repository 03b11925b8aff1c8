"""Record the user's files that one process of a trial reads, and refuse those that have changed.

A trial's working directory is the live project, so a relative path does not reach the frozen tree.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from sweep.store.manifest import (
    CONFIG_SUFFIXES,
    SOURCE_SUFFIXES,
    Manifest,
    compute_signature,
    is_binary_file,
    list_library_prefixes,
)
from sweep.store.usage import (
    SAVED_AGAIN,
    Entry,
    InputChangedError,
    Kind,
    UsageFile,
    UsageRecord,
    search_records,
)

_MAX_FILE_COUNT, _MAX_DIRECTORY_FILE_COUNT = 1000, 100
"""The limits on a trial's recorded files outside the frozen tree: in all, and per directory."""
_SYSTEM_PREFIXES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/lib64/", "/run/")
_CLOCK_TOLERANCE_SECONDS = 0.02
"""File times come from a clock that lags by a scheduler tick."""

type Writer = Literal["library", "program"]


class TrialScope(NamedTuple):
    """What every process of a trial knows about it. Children receive it as JSON."""

    run_path: str
    snapshot: str
    usage_path: str
    data: str | None
    usage_offset: int = 0
    """The size of the usage file when the attempt started."""
    attempt: str = ""
    code: str = ""
    input_paths: Sequence[str] = ()
    """The paths in the parameters, whose content is part of the trial's id."""


def _list_ignored_prefixes(manifest: Manifest) -> tuple[str, ...]:
    """Return the directories of the system, of libraries and of their caches."""
    temporary = os.environ.get("TMPDIR") or "/tmp"
    suffixes = ("_CACHE", "_CACHE_DIR", "_CACHE_HOME", "HF_HOME", "TORCH_HOME")
    caches = [path for name, path in os.environ.items() if name.endswith(suffixes) and path]
    prefixes = (
        *_SYSTEM_PREFIXES,
        *(os.path.join(os.path.abspath(path), "") for path in [temporary, *caches]),
        os.path.join(temporary, "torchinductor_"),
        os.path.expanduser("~/."),
    )
    others = (prefix for prefix in prefixes if not f"{manifest.anchor}/".startswith(prefix))
    return (*list_library_prefixes(), *others)


class FileUsage:
    """The entries of one process of a trial.

    The fork server keeps one that records nothing itself, and calls `set_trial` before each fork.
    """

    def __init__(self, scope: TrialScope, manifest: Manifest) -> None:
        self.manifest = manifest
        self.set_trial(scope, set())
        self.entries: set[Entry] = set()
        self.conflict: str | None = None
        self.has_read_new_data = False
        """A file of the data was opened that is newer than the snapshot."""
        self._is_child = False
        self._snapshot_prefix, self._data_prefix = f"{scope.snapshot}/", f"{scope.data}/"
        self._ignored_prefixes = (*_list_ignored_prefixes(manifest), f"{scope.run_path}/")
        self._launch_time = os.stat(scope.snapshot).st_mtime
        self._writer_start_times: dict[Writer, float] = {}
        self._outputs: set[str] = set()
        self._saved_keys: set[str] = set()
        self._verified: dict[str, tuple[int, int] | None] = {}
        self._directory_counts: Counter[tuple[bool, str | None]] = Counter()

    def set_trial(self, scope: TrialScope, known: set[Entry]) -> None:
        """Record for the attempt of `scope`, except the entries `known` to be in its usage file."""
        self.scope, self._known = scope, known
        self._file = UsageFile(scope.usage_path, scope.usage_offset)
        self._input_prefixes = tuple(f"{path}/" for path in scope.input_paths)

    def become_child(self) -> None:
        """Write each entry that the attempt lacks from now on: a child may end at any time."""
        self._is_child, self._known = True, set()

    def add(self, kind: Kind, key: str = "", value: str = "") -> None:
        """Record one entry."""
        if (entry := (kind, key, value)) in self.entries:
            return
        if self._is_child:
            self._known.update(record[2:] for record in self.read_new_records())
        if entry not in self._known:
            self._file.append(UsageRecord(self.scope.attempt, self.scope.code, *entry))
        self.entries.add(entry)

    def read_new_records(self) -> list[UsageRecord]:
        """Return the attempt's records since the last call, those of other processes included."""
        return [record for record in self._file.read() if record.attempt == self.scope.attempt]

    def expect_unseen_writes(self, writer: Writer) -> None:
        """Note that a library's native code or another program may write files from now on."""
        self._writer_start_times.setdefault(writer, time.time() - _CLOCK_TOLERANCE_SECONDS)

    def _may_have_written(self, path: str) -> bool:
        """Return whether this trial, rather than an editor, accounts for the change of `path`."""
        change_time, times = get_change_time(path), self._writer_start_times.items()
        writers = {writer for writer, start_time in times if start_time <= change_time}
        if path.endswith(SOURCE_SUFFIXES + CONFIG_SUFFIXES):
            return False
        return "program" in writers or (bool(writers) and is_binary_file(path))

    def find_key(self, path: str) -> tuple[str, bool] | None:
        """Return the absolute `path`'s key and whether it is frozen; None if not the user's."""
        if path.startswith(self._snapshot_prefix):
            if self.manifest.is_copied(key := path[len(self._snapshot_prefix) :]):
                return key, True
            if key.partition("/")[0] not in self.manifest.trees or "/__pycache__" in key:
                return None
            if (path := os.path.realpath(path)).startswith(self._snapshot_prefix):
                return key, True
        if f"{path}/".startswith((self._data_prefix, *self._input_prefixes)):
            return None
        live_key = self.manifest.get_key(path)
        if live_key and self.manifest.is_copied(live_key):
            return live_key, False
        is_restored = live_key and path.startswith(f"{self.scope.run_path}/project/")
        is_ignored = not is_restored and f"{path}/".startswith(self._ignored_prefixes)
        if is_ignored or "/__pycache__" in path:
            return None
        return live_key or path, False

    def record_read(self, path: str, kind: Kind = "read") -> str | None:
        """Record that `path` is read or imported, and return its key if it is the user's.

        Raises:
            InputChangedError: It is a live file that has changed, and no trial has written it.
        """
        if (found := self.find_key(path)) is None:
            if path.startswith(self._data_prefix) and not self.has_read_new_data:
                self.has_read_new_data = get_change_time(path) >= self._launch_time
            return None
        key, is_frozen = found
        if frozen_hash := self.manifest.get_hash(key):
            self.add(kind, key, "" if kind == "import" else frozen_hash)
        if is_frozen:
            if not frozen_hash and os.path.isfile(path):  # A trial has created it.
                self.add("shared")
            elif not frozen_hash:
                self.add("read", key, compute_signature(path))
        elif key in self._verified or frozen_hash or self._is_within_limits(key, is_write=False):
            self._check_live_file(path, key, frozen_hash)
        return key

    def record_name(self, path: str) -> None:
        """Record that native code may read the file `path`, or the files in that directory."""
        if (found := self.find_key(path)) is None:
            return
        if os.path.isfile(path):
            if self._is_within_limits(found[0], is_write=False):
                self.add("name", found[0], compute_signature(path))
        elif not f"{self.manifest.anchor}/".startswith(os.path.join(path, "")) and "/" in found[0]:
            file_count = 0
            for parent, _, names in os.walk(path):
                for name in sorted(names)[: _MAX_DIRECTORY_FILE_COUNT - file_count]:
                    self.record_name(os.path.join(parent, name))
                if (file_count := file_count + len(names) + 1) >= _MAX_DIRECTORY_FILE_COUNT:
                    break

    def record_write(self, path: str) -> None:
        """Record that `path` is about to be written, which makes it an output of the run."""
        if path.startswith(self._snapshot_prefix):
            path = os.path.realpath(path)
        if path.startswith(self._data_prefix):
            if not os.path.lexists(path):
                self.add("create", path[len(self._data_prefix) :])
        elif (found := self.find_key(path)) and (key := found[0]) not in self._outputs:
            self._outputs.add(key)
            if self.manifest.get_hash(key) or self._is_within_limits(key, is_write=True):
                self.add("write", key)

    def record_save(self, path: str) -> None:
        """Like `record_write`, and record if `path` replaces content that this process saved."""
        self.record_write(path)
        if (found := self.find_key(path)) and not (key := found[0]).startswith("/"):
            if key in self._saved_keys and os.path.isfile(path) and os.path.getsize(path):
                self.add("write", key, SAVED_AGAIN)
            self._saved_keys.add(key)

    def is_output(self, key: str) -> bool:
        """Return whether a trial of the run has written the file `key`."""
        if key not in self._outputs:
            records = search_records(self.scope.run_path, key)
            self._outputs.update(record.key for record in records if record.kind == "write")
        return key in self._outputs

    def refuse(self, message: str) -> None:
        """Raise InputChangedError, and record it in case the stage catches it."""
        self.conflict = message
        if self._is_child:
            self.add("conflict", "", message)
        raise InputChangedError(message)

    def _is_within_limits(self, key: str, *, is_write: bool) -> bool:
        """Count the file `key`, and return whether it is among those that are recorded."""
        counts, directory = self._directory_counts, (is_write, os.path.dirname(key))
        if (
            counts[is_write, None] >= _MAX_FILE_COUNT
            or counts[directory] >= _MAX_DIRECTORY_FILE_COUNT
        ):
            return False
        counts.update([directory, (is_write, None)])
        return True

    def _check_live_file(self, path: str, key: str, frozen_hash: str | None) -> None:
        try:
            status = os.stat(path)
        except OSError:
            status = None
        state = status and (status.st_ctime_ns, status.st_size)
        is_first_read = key not in self._verified
        if not is_first_read and (self._verified[key] == state or key in self._outputs):
            return
        self._check_frozen_output(path, key, status)
        signature = compute_signature(path, by_content=bool(frozen_hash))
        if frozen_hash:
            has_changed = signature != frozen_hash
        elif status is None or stat.S_ISDIR(status.st_mode):
            has_changed = False
        else:
            has_changed = status.st_ctime >= self._launch_time and self._was_read_otherwise(
                key, signature
            )
        if has_changed and not self.is_output(key):
            if not self._may_have_written(path):
                self.refuse(
                    f"{path} has changed since the launch; restore it, or use `run` to launch "
                    "again. If trials write this file, write it to trial.dir instead"
                )
            self.record_write(path)
        self._verified[key] = state
        if has_changed or key in self._outputs:
            self.add("shared")
        if not frozen_hash and is_first_read and (signature or not key.startswith("/")):
            self.add("read", key, signature)

    def _was_read_otherwise(self, key: str, signature: str) -> bool:
        """Return whether the stage's current code has read `key` with another signature."""
        return any(
            (record.code, record.kind) == (self.scope.code, "read")
            and record.value not in ("", signature)
            for record in search_records(self.scope.run_path, key)
        )

    def _check_frozen_output(self, path: str, key: str, status: os.stat_result | None) -> None:
        """Refuse to read the live `path` if a trial has written its frozen counterpart instead."""
        copy = self._snapshot_prefix + key
        if status and not key.startswith("/") and os.path.isfile(copy):
            is_newer = os.stat(copy).st_mtime_ns > status.st_mtime_ns
            if is_newer and compute_signature(copy, by_content=True) != self.manifest.get_hash(key):
                self.refuse(
                    f"{path} is out of date: the trial wrote {copy}, in the frozen tree; "
                    "write outputs to trial.dir"
                )


def get_change_time(path: str) -> float:
    """Return the `st_ctime` of `path`; 0 if it is absent."""
    try:
        return os.stat(path).st_ctime
    except OSError:
        return 0.0
