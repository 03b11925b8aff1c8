"""Compare the files that an attempt used with the project as it is now."""

import contextlib
import difflib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sweep.errors import StudyError
from sweep.state.history import History
from sweep.state.job_state import Attempt
from sweep.state.usage_index import Entries, UsageIndex
from sweep.store.manifest import (
    CONFIG_SUFFIXES,
    PROJECT_TREE,
    SOURCE_SUFFIXES,
    Manifest,
    compute_signature,
    is_binary_file,
)
from sweep.store.snapshot import StoredSnapshot
from sweep.store.source_comparison import reduce_module
from sweep.store.user_modules import is_library


class FileChange(NamedTuple):
    """A file that differs. `old` and `new` identify the two versions; "" is an absent file."""

    path: str
    old: str
    new: str
    snapshot: str = ""
    key: str = ""


def _read_bytes(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None


class ChangeFinder:
    """Finds the changes between a run's snapshots and the live files of `manifest`.

    `is_other_project` means that the run's trials cannot have written these live files.
    """

    def __init__(
        self, history: History, manifest: Manifest, *, is_other_project: bool = False
    ) -> None:
        self._is_other_project = is_other_project
        self._run, self._manifest, self.usage = history.run, manifest, UsageIndex(history)
        self._has_open_jobs = bool(history.open_jobs)
        self._snapshots: dict[str, StoredSnapshot | None] = {}
        self._changes: dict[tuple[str, Entries | None], list[FileChange]] = {}
        self._signatures: dict[tuple[str, bool], str] = {}

    def find_changes(self, snapshot_name: str, entries: Entries | None) -> list[FileChange]:
        """Return what has changed of `entries`, or if they are None of the whole snapshot."""
        if (snapshot_name, entries) not in self._changes:
            if snapshot := self._open_snapshot(snapshot_name):
                changes = sorted(set(self._iter_changes(snapshot, entries)))
            else:
                changes = [FileChange(str(self._run.code / snapshot_name), "unreadable", "")]
            self._changes[snapshot_name, entries] = changes
        return self._changes[snapshot_name, entries]

    def find_attempt_changes(self, attempts: Iterable[Attempt]) -> set[FileChange]:
        """Return what has changed of all that `attempts` have used."""
        uses = {(attempt.job.config.code, self.usage.get_entries(attempt)) for attempt in attempts}
        return {change for use in uses for change in self.find_changes(*use)}

    def format_diff(self, change: FileChange) -> str:
        """Return `change` as a unified diff, or a note if the old content is not stored."""
        snapshot = self._open_snapshot(change.snapshot) if change.snapshot else None
        old = (snapshot.read_file(change.key) if snapshot else None) if change.old else b""
        name = os.path.relpath(change.path)
        if old is None or b"\0" in old or is_binary_file(change.path):
            return f"{name} differs; no earlier text of it is stored"
        texts = [text.decode(errors="replace") for text in (old, _read_bytes(change.path) or b"")]
        old_lines, new_lines = (text.splitlines() for text in texts)
        lines = difflib.unified_diff(old_lines, new_lines, f"a/{name}", f"b/{name}", lineterm="")
        return "\n".join(lines)

    def _open_snapshot(self, name: str) -> StoredSnapshot | None:
        if name not in self._snapshots:
            self._snapshots[name] = None
            with contextlib.suppress(StudyError):
                self._snapshots[name] = StoredSnapshot(self._run.code / name)
        return self._snapshots[name]

    def _locate(self, old: Manifest, key: str) -> str:
        """Return the present path of `key`, in a project that may have moved since `old`."""
        path, (name, _, relative) = old.get_live_path(key), key.partition("/")
        if name == PROJECT_TREE:
            relative = os.path.relpath(path, old.anchor)
            return os.path.normpath(Path(self._manifest.anchor, relative))
        return self._manifest.get_live_path(key) if self._manifest.get_hash(key) else path

    def _get_signature(self, path: str, *, by_content: bool) -> str:
        if (path, by_content) not in self._signatures:
            self._signatures[path, by_content] = compute_signature(path, by_content=by_content)
        return self._signatures[path, by_content]

    def _iter_changes(
        self, snapshot: StoredSnapshot, entries: Entries | None
    ) -> Iterator[FileChange]:
        old, files = snapshot.manifest, set()
        modules: dict[str, frozenset[str] | None] = {}
        calls: defaultdict[str, set[str]] = defaultdict(set)
        is_whole_tree = entries is None or ("process", "", "") in entries
        for kind, key, value in entries or ():
            if kind in ("import", "call") and old.get_hash(key):
                calls[key].add(value)
            elif kind in ("read", "name"):
                files.add((key, value, kind == "read"))
        modules.update({key: frozenset(names) for key, names in calls.items()})
        if is_whole_tree:
            study_paths = set(map(self._manifest.get_live_path, self._manifest.study_files))
            signatures = old.list_signatures().items()
            files |= {
                (k, v, False) for k, v in signatures if self._locate(old, k) not in study_paths
            }
        for key, signature, is_read in files:
            if key.endswith(".py") and old.get_hash(key):
                modules[key] = None
                continue
            path = self._locate(old, key)
            current = self._get_signature(path, by_content=bool(old.get_hash(key)))
            if current != signature and not self._is_run_output(key, path, is_read=is_read):
                yield FileChange(path, signature, current, snapshot.path.name, key)
        yield from self._iter_module_changes(snapshot, modules)
        if not snapshot.is_format_1:
            yield from self._iter_new_files(snapshot, modules, is_whole_tree=is_whole_tree)

    def _iter_module_changes(
        self, snapshot: StoredSnapshot, modules: dict[str, frozenset[str] | None]
    ) -> Iterator[FileChange]:
        """Yield the `modules` whose executed part differs. The values name the called functions."""
        old = snapshot.manifest
        paths = {key: self._locate(old, key) for key in modules}
        hashes = {key: self._get_signature(path, by_content=True) for key, path in paths.items()}
        if not (edited := [key for key in modules if hashes[key] != old.get_hash(key)]):
            return
        current = {
            key: reduce_module(_read_bytes(paths[key]) or b"", modules[key]) for key in modules
        }
        references = set[str]().union(*(code.references for code in current.values()))
        for key in edited:
            source = snapshot.read_file(key)
            before = (
                "damaged"
                if source is None
                else reduce_module(source, modules[key]).compute_hash(references)
            )
            after = hashes[key] and current[key].compute_hash(references)
            if before != after:
                yield FileChange(paths[key], before, after, snapshot.path.name, key)

    def _iter_new_files(
        self,
        snapshot: StoredSnapshot,
        modules: dict[str, frozenset[str] | None],
        *,
        is_whole_tree: bool,
    ) -> Iterator[FileChange]:
        """Yield the new modules that an import would find, and a whole tree's new source files."""
        old = snapshot.manifest
        known = {
            self._locate(old, f"{n}/{r}")
            for n, t in old.trees.items()
            for r in (*t.modes, *t.links)
        }
        paths = {self._manifest.get_live_path(key) for key in self._manifest.list_signatures()}
        paths = {path for path in paths - known if path.endswith(SOURCE_SUFFIXES + CONFIG_SUFFIXES)}
        # A project may contain the harness, whose modules are never the user's.
        paths = {path for path in paths if not is_library(Path(path))}
        if not paths:
            return
        sources = ((snapshot.read_file(key) or b"", called) for key, called in modules.items())
        imports = set[str]().union(*(reduce_module(*source).imports for source in sources))
        directories = {Path(self._locate(old, key)).parent for key in modules}
        directories |= set(map(Path, self._manifest.import_paths))
        for path in map(Path, paths):
            module = path.parent if path.name == "__init__.py" else path.with_suffix("")
            is_imported = (
                path.suffix == ".py" and module.name in imports and module.parent in directories
            )
            may_be_listed = (
                is_whole_tree
                and path.parent != Path(self._manifest.anchor)
                and str(path.parent) in known
            )
            if is_imported or (may_be_listed and not self._is_older_than_run(str(path))):
                yield FileChange(str(path), "", "added")

    def _is_run_output(self, key: str, path: str, *, is_read: bool) -> bool:
        """Return whether the trials may account for the difference in `path`, rather than an edit.

        A file outside the project that is absent here may be on a node's own disk.
        """
        outputs = self.usage.outputs
        if not Path(path).exists():
            return key in outputs or key.startswith("/")
        if Path(path).is_dir():
            is_written = any(output.startswith(f"{key}/") for output in outputs)
        elif key in outputs and self._has_open_jobs and not self._is_other_project:
            return True
        else:
            is_written = key in outputs or (not is_read and is_binary_file(path))
        return is_written and self._is_older_than_run(path)

    def _is_older_than_run(self, path: str) -> bool:
        return not self._is_other_project and Path(path).stat().st_mtime <= self._last_activity_time

    @cached_property
    def _last_activity_time(self) -> float:
        """When a job last wrote to its journal or usage file, by the file system's clock."""
        patterns = ("*/*/*.usage", "*/*/[0-9]*.jsonl")
        paths = (path for pattern in patterns for path in self._run.jobs.glob(pattern))
        return max((path.stat().st_mtime for path in paths), default=0.0)
