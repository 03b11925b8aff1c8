"""Give a trial the frozen tree, check its inputs, and record what it uses."""

import itertools
import json
import os
import platform
import sys
import time
from collections import defaultdict
from importlib.machinery import PathFinder
from pathlib import Path

from slurm.task import TaskEnvironment
from sweep.hashing import hash_values
from sweep.planning.input_files import DataChecker, check_files
from sweep.planning.nested_values import iter_values
from sweep.store.frozen_imports import FrozenTreeFinder
from sweep.store.job_config import JobConfig
from sweep.store.job_directory import JobDirectory
from sweep.store.manifest import Manifest
from sweep.store.messages import AttemptResult, InputReference, RunCommand
from sweep.store.result_files import ResultChecker, describe_files
from sweep.store.usage import (
    USE_KINDS,
    Entry,
    InputChangedError,
    UpstreamDamagedError,
    UsageFile,
    UsageRecord,
    decode_set,
)
from sweep.worker.child_processes import ChildObserver, build_variables
from sweep.worker.file_usage import FileUsage, TrialScope
from sweep.worker.library_versions import list_loaded_libraries
from sweep.worker.trial_files import TrialFiles
from sweep.worker.usage_hooks import UsageHooks


class TrialMonitor:
    """Lives in the process from which trials are forked, which calls `prepare` before each fork.

    The forked process calls `start` before it imports the stage, and `finish` after it. In a
    shared process, each trial counts as having used all that the process has used until its end.
    """

    def __init__(self, directory: JobDirectory, config: JobConfig, task: TaskEnvironment) -> None:
        self._run, self._config, self._rank = directory.get_run_directory(), config, task.rank
        snapshot = str(self._run.code / config.code)
        manifest = Manifest.read(snapshot)
        self._finder = FrozenTreeFinder(snapshot, manifest)
        self._import_paths = self._finder.list_import_paths()
        PathFinder.find_spec("", self._import_paths)  # Each trial inherits the cached listings.
        for entry in (*self._import_paths, *sys.path):
            self._finder.list_copies(entry)
        path = str(directory.path / f"{task.restart}.{task.rank}.{os.getpid()}.usage")
        self._file = UsageFile(path)
        scope = TrialScope(str(self._run.path), snapshot, path, config.data)
        self._usage = FileUsage(scope, manifest)
        self._hooks = UsageHooks(self._usage)
        self._children = ChildObserver(self._usage, self._hooks, self._finder)
        self._known: defaultdict[str, set[Entry]] = defaultdict(set)
        """The entries in the file, by `CodeVersion.code`."""
        self._set_ids: dict[frozenset[Entry], str] = {}
        self._results = ResultChecker(self._run)
        self._error: Exception | None = None
        self._data = DataChecker(
            self._run.path, config.data, config.data_digest, manifest.data_metadata
        )
        self._harness_libraries = list_loaded_libraries(snapshot, sys.modules)
        self._python_version = platform.python_version()
        self._is_installed = False

    def get_frozen_path(self, path: str) -> str:
        """Return the copy of the project's `path` in the frozen tree; `path` if it has none."""
        return next(iter(self._finder.list_copies(path)), path)

    def prepare(self, command: RunCommand, attempt: str) -> None:
        """Check the inputs of `command`. An error is raised by `start`, in the trial's process."""
        self._hooks.call_unobserved(self._prepare, command, attempt)

    def _prepare(self, command: RunCommand, attempt: str) -> None:
        self._command, self._error = command, None
        try:
            self._read_known_entries()
            check_files(command["files"])
            self._data.check()
            for source in command["inputs"].values():
                if source["files"]:
                    self._check_input(source)
        except (OSError, InputChangedError) as error:
            self._error = error
        scope = self._usage.scope._replace(
            usage_offset=self._file.offset,
            attempt=attempt,
            code=self._config.stages[command["stage"]].code,
            input_paths=[path for path, _ in command["files"]],
        )
        self._usage.set_trial(scope, self._known[scope.code])
        os.environ.update(build_variables(scope))
        if not self._is_installed:
            self._last_module = next(reversed(sys.modules))

    def _read_known_entries(self) -> None:
        for record in self._file.read():
            if record.kind == "set":
                self._set_ids[decode_set(record.value)] = record.key
            elif record.kind in USE_KINDS:
                self._known[record.code].add(record[2:])

    def _check_input(self, source: InputReference) -> None:
        """Raise UpstreamDamagedError if a file is not whole within the site's `file_delay`."""
        deadline = time.monotonic() + self._config.file_delay
        directory = self._run.get_trial_directory(source["id"]) / source["directory"]
        while path := self._results.find_changed_file(directory, source["attempt"]):
            if time.monotonic() >= deadline:
                message = f"{path} is missing or has changed since its trial ended"
                raise UpstreamDamagedError(message, source["id"])
            time.sleep(self._config.tick)

    def start(self) -> None:
        """Import from the frozen tree and record usage from now on.

        Raises:
            InputChangedError: `prepare` found an input that has changed.
        """
        usage = self._usage
        usage.add("library", "python", self._python_version)
        if self._error:
            raise self._error
        for value in iter_values(self._command["params"]):
            if isinstance(value, str) and "." in value and Path(value).is_file():
                usage.record_name(os.path.normpath(Path.cwd() / value))
        if not self._is_installed:
            self._is_installed = True
            sys.path[:0] = self._import_paths
            self._finder.install()
            self._children.install()
            self._hooks.install()

    def finish(self, command: RunCommand, attempt: str) -> None:
        """Record the usage of `attempt`, which has run `command`.

        Raises:
            InputChangedError: An input changed while the trial ran, so its result is not valid.
        """
        self._hooks.call_unobserved(self._finish, command, attempt)

    def _finish(self, command: RunCommand, attempt: str) -> None:
        usage = self._usage
        conflicts = [
            record.value for record in usage.read_new_records() if record.kind == "conflict"
        ]
        if conflict := usage.conflict or next(iter(conflicts), None):
            raise InputChangedError(conflict)
        self._children.check_live_files()
        for path in self._hooks.native_paths:
            usage.record_read(path)
        check_files(command["files"])
        self._data.check(force=usage.has_read_new_data)
        entries = frozenset(
            [*(e for e in usage.entries if e[0] in USE_KINDS), *self._list_libraries()]
        )
        records = []
        if (set_id := self._set_ids.get(entries)) is None:
            set_id = hash_values(text := json.dumps(sorted(entries)))
            records.append(UsageRecord("", "", "set", set_id, text))
        self._file.append(*records, UsageRecord(attempt, "", "end", set_id, ""))

    def _list_libraries(self) -> list[Entry]:
        """Return the trial's libraries. The harness's own count if the user's code names them.

        Only the end of `sys.modules` is visited, since each older entry would copy a memory page.
        """
        names = itertools.takewhile(self._last_module.__ne__, reversed(sys.modules))
        versions = list_loaded_libraries(self._usage.scope.snapshot, names)
        versions |= {n: v for n, v in self._harness_libraries.items() if n in self._hooks.names}
        return [("library", name, version) for name, version in versions.items()]

    def record_files(self, result: AttemptResult, files: TrialFiles) -> None:
        """Sync and record the `files` that a finished attempt has left, and update its `result`."""
        if result["outcome"] != "done":
            return
        result["files"] = files.sync_files()
        if result["files"] and self._rank == 0:
            is_complete = self._config.resources.ranks == 1  # Another rank may still flush a file.
            description = describe_files(files.output_directory, is_complete=is_complete)
            self._file.append(UsageRecord(files.attempt, "", "files", "", description))
