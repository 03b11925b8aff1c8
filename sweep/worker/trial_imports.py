"""A trial's imports, which get a preloaded package only where a new import would give the same."""

import copy
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

from sweep.file_system import list_directory
from sweep.store.messages import PreloadRequest, RestartMessage
from sweep.worker import preload
from sweep.worker.channel import SupervisorChannel
from sweep.worker.preload import ImportRecord, Package, Preloader, get_package_name


class _CallbackLoader:
    """A loader that calls `execute` in place of a module's body, and otherwise is `loader`."""

    def __init__(self, loader: Any, execute: Callable[[], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> None:
        """Request a default module."""

    def exec_module(self, module: ModuleType) -> None:
        """Call `execute`, which may replace `module` in `sys.modules`."""
        self._execute()


def _replace_loader(spec: ModuleSpec, execute: Callable[[], None]) -> ModuleSpec:
    spec = copy.copy(spec)
    spec.loader = _CallbackLoader(spec.loader, execute)  # type: ignore[assignment]
    return spec


def _is_called_by_library(frame: FrameType | None) -> bool:
    """Return whether the innermost caller outside `os.environ`'s own methods is a library."""
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", __name__):
        frame = frame.f_back
    return frame is None or preload.is_library_file(frame.f_code.co_filename)


class TrialImporter:
    """The first finder on `sys.meta_path` in a trial's process.

    A preloaded package enters `sys.modules` when the trial imports it. If it was loaded under other
    environment variables or from other files than it would be now, the trial is restarted without
    it. While the stage's module is imported, a library that is not yet preloaded also restarts the
    trial, so that the job imports that library only once.

    Args:
        preloader: The fork server's libraries.
        refused: The modules that must not be preloaded.
        stage_module: The name of the stage's module.
        channel: The trial's channel to its supervisor.
    """

    def __init__(
        self,
        preloader: Preloader,
        refused: Iterable[str],
        stage_module: str,
        channel: SupervisorChannel,
    ) -> None:
        packages = preloader.packages
        self._hidden, self._channel, self._pid = dict(packages), channel, os.getpid()
        self._refused_prefixes = tuple(f"{name}." for name in refused)
        self._environment, self._search_path = preloader.environment, preloader.search_path
        self._library_variables = {
            item for package in packages.values() for item in package.written_variables.items()
        }
        self._stage_module, self._is_importing_stage = stage_module, True
        self._is_requesting = True
        self._requests: list[PreloadRequest] = []
        self._submodule_records: list[ImportRecord] = []
        self.hooks: dict[str, Callable[[ModuleType], None]] = {}
        """What to call after the import of each named module."""

    def end_stage_import(self) -> None:
        """Record that the trial has begun work which a restart would repeat."""
        self._is_importing_stage = False

    def list_requests(self) -> list[PreloadRequest]:
        """Return the modules that this trial has imported, and that later ones can share."""
        return [request for request in self._requests if request["module"] in sys.modules]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of module `name`; None to leave it to the other finders."""
        is_shared = get_package_name(name) in preload.PRELOADED_PACKAGES
        if target or not (is_shared or name in self._hidden or name in self.hooks):
            return None
        if (spec := self._find_original_spec(name, path)) is None:
            return None
        if name in self._hidden:
            if self._is_preloaded_from(name, spec):
                return _replace_loader(spec, lambda: self._reveal_package(name))
        elif is_shared and preload.is_library_file(spec.origin or ""):
            # The modules that a refused one imports may be importable only from there.
            self._is_requesting &= not f"{name}.".startswith(self._refused_prefixes)
            if self._is_requesting and self._is_importing_stage and os.getpid() == self._pid:
                return _replace_loader(spec, lambda: self._restart(request=name))
            if self._is_requesting:
                self._requests.append(self._build_request(name))
        if name in self.hooks and spec.loader:
            execute = spec.loader.exec_module

            def execute_with_hook(module: ModuleType) -> None:
                execute(module)
                self._call_hooks([name])

            spec.loader.exec_module = execute_with_hook  # type: ignore[method-assign]
        return spec

    def _find_original_spec(self, name: str, path: Any = None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)

    def _is_preloaded_from(self, name: str, spec: ModuleSpec | None) -> bool:
        """Return whether importing `spec` would load the file of the preloaded package `name`."""
        preloaded = preload.get_spec(self._hidden[name].modules[name])
        return not spec or not preloaded or not spec.origin or spec.origin == preloaded.origin

    def _build_request(self, name: str) -> PreloadRequest:
        variables = preload.list_variable_changes(self._environment)
        importer = self._stage_module if self._is_importing_stage else None
        return {"module": name, "variables": variables, "importer": importer}

    def _call_hooks(self, names: Iterable[str]) -> None:
        for name in names:
            if hook := self.hooks.pop(name, None):
                hook(sys.modules[name])

    def _reveal_package(self, root_name: str) -> None:
        """Put the package `root_name` and its dependencies in `sys.modules`."""
        changes = preload.list_variable_changes(self._environment)
        revealed: list[Package] = []
        new_paths = [path for path in sys.path if path not in self._search_path]
        file_names = (name for path in new_paths for name in list_directory(Path(path)))
        user_names = set(map(get_package_name, file_names))
        pending, had_records = [root_name], bool(self._submodule_records)
        while pending:
            if (name := pending.pop()) not in self._hidden:
                continue
            package = self._hidden[name]
            if name != root_name and (name in user_names or name in sys.modules):
                spec = preload.get_spec(sys.modules.get(name)) or self._find_original_spec(name)
                if not self._is_preloaded_from(name, spec):
                    self._restart_without(package.records[0])  # A user's module has this name.
            for record in package.records:
                for variable in changes.keys() | record.request["variables"].keys():
                    value = changes.get(variable, self._environment.get(variable))
                    self._check_variable(record, variable, value)
            del self._hidden[name]
            revealed.append(package)
            pending += package.dependencies
            self._submodule_records += [r for r in package.records if not r.is_first]
            for variable, value in package.written_variables.items():
                if variable not in changes:
                    os.environ[variable] = value
            if package.output:
                os.write(2, package.output)
        for package in revealed:
            sys.modules.update(package.modules)
        if self._submodule_records and not had_records:
            sys.addaudithook(self._check_variable_write)
        self._call_hooks([name for name in self.hooks if any(name in p.modules for p in revealed)])

    def _check_variable(self, record: ImportRecord, variable: str, value: str | None) -> None:
        """Restart if `record` depends on `variable`, and it had another value than `value`."""
        original = self._environment.get(variable)
        values = {value, record.request["variables"].get(variable, original)}
        values = {original if (variable, v) in self._library_variables else v for v in values}
        if len(values) > 1 and record.depends_on(variable):
            self._restart_without(record)

    def _check_variable_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Check a variable against the submodules that this trial may not have imported yet."""
        if event not in ("os.putenv", "os.unsetenv") or _is_called_by_library(sys._getframe()):
            return
        value = os.fsdecode(arguments[1]) if event == "os.putenv" else None
        for record in self._submodule_records:
            if self._is_importing_stage or record.request["importer"] != self._stage_module:
                self._check_variable(record, os.fsdecode(arguments[0]), value)

    def _restart_without(self, record: ImportRecord) -> None:
        if os.getpid() == self._pid:  # A forked worker cannot restart its trial.
            self._restart(conflict=record.request["module"])

    def _restart(self, *, request: str | None = None, conflict: str | None = None) -> NoReturn:
        message: RestartMessage = {
            "e": "restart",
            "requests": [self._build_request(request)] if request else [],
            "conflict": conflict,
            "has_begun": not self._is_importing_stage,
        }
        self._channel.send(message)
        os._exit(0)
