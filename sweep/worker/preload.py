"""The fork server's imports of libraries, which stay hidden until a trial imports them itself."""

import builtins
import contextlib
import gc
import importlib
import itertools
import os
import re
import sys
import sysconfig
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import FrameType, ModuleType
from typing import Any

import psutil

from sweep.store.messages import PreloadRequest

PRELOADED_PACKAGES = frozenset(
    {
        *("accelerate", "h5py", "lightning", "matplotlib", "numpy", "pandas", "PIL"),
        *("pytorch_lightning", "scipy", "sklearn", "sympy", "timm", "torch", "torch_fidelity"),
        *("torchmetrics", "torchvision", "transformers"),
    }
)
"""The packages whose import is slow, and has no effect on a trial that does not use them.

Each trial imports any other package itself, because an import can patch other modules.
"""

_NATIVE_VARIABLES = re.compile(
    "(?!KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK)"  # Libraries set these, and they change no result.
    "(OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|BLIS|VECLIB|NUMEXPR|NPY|ATEN|TORCH|PYTORCH|C10|DNNL|ONEDNN"
    "|LRU_CACHE|THP|HDF5|ARROW|MIMALLOC)_"
)
"""The variables that compiled code may read when it is loaded. Such reads cannot be traced."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

type VariableChanges = dict[str, str | None]
"""New values of environment variables. None unsets one."""


def is_library_file(path: str) -> bool:
    """Return whether `path` is of an installed package, or of a standard or frozen module."""
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return is_installed or path.startswith((_STANDARD_LIBRARY, "<frozen"))


def get_package_name(module_name: str) -> str:
    """Return the top-level package of the dotted `module_name`."""
    return module_name.partition(".")[0]


def get_spec(module: object) -> ModuleSpec | None:
    """Return the spec of an entry of `sys.modules`, without triggering a lazy module's import."""
    return vars(module).get("__spec__") if isinstance(module, ModuleType) else None


def is_user_module(module: object) -> bool:
    """Return whether `module` was loaded from a file outside the installed libraries."""
    spec = get_spec(module)
    return bool(spec and spec.has_location and not is_library_file(spec.origin or ""))


def list_variable_changes(original: Mapping[str, str]) -> VariableChanges:
    """Return how `os.environ` differs from `original`, apart from the harness's variables."""
    current = dict(os.environ)
    names = (name for name in current.keys() | original.keys() if not name.startswith("FSAUG_"))
    return {name: current.get(name) for name in names if current.get(name) != original.get(name)}


def _apply_variable_changes(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@dataclass
class ImportRecord:
    """What one request loaded of one package, and which environment variables that depends on."""

    request: PreloadRequest
    is_first: bool
    """It loaded the package itself, and not only further submodules."""
    has_native_code: bool
    read_variables: set[str]

    def depends_on(self, variable: str) -> bool:
        """Return whether the loaded modules may have read the environment variable `variable`."""
        is_native = self.has_native_code and _NATIVE_VARIABLES.match(variable)
        return bool(is_native) or variable in self.read_variables


@dataclass
class Package:
    """A preloaded top-level package, with the effects that its import has in a new process."""

    modules: dict[str, ModuleType] = field(default_factory=dict)
    dependencies: set[str] = field(default_factory=set)
    records: list[ImportRecord] = field(default_factory=list)
    written_variables: dict[str, str] = field(default_factory=dict)
    output: bytes = b""


class _ImportTrace:
    """The packages that each package imports, and the variables that it reads and writes."""

    def __init__(self) -> None:
        self.imports: defaultdict[str, set[str]] = defaultdict(set)
        self.reads: defaultdict[str, set[str]] = defaultdict(set)
        self.writes: defaultdict[str, dict[str, str]] = defaultdict(dict)

    @staticmethod
    def _get_running_package() -> str:
        """Return the package of the innermost module whose body is executing."""
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_code.co_name == "<module>" and "__spec__" in frame.f_globals):
            frame = frame.f_back
        return get_package_name(frame.f_globals.get("__name__", "")) if frame else ""

    @contextlib.contextmanager
    def record_calls(self) -> Iterator[None]:
        """Within the block, record import statements and uses of `os.environ`."""
        environ: Any = type(os.environ)
        import_name, read, write = builtins.__import__, environ.__getitem__, environ.__setitem__

        def record_import(name: str, *arguments: Any, **options: Any) -> ModuleType:
            if not (arguments[3] if len(arguments) > 3 else options.get("level")):
                self.imports[self._get_running_package()].add(get_package_name(name))
            return import_name(name, *arguments, **options)

        def record_read(mapping: Any, name: str) -> Any:
            self.reads[self._get_running_package()].add(os.fsdecode(name))
            return read(mapping, name)

        def record_write(mapping: Any, name: str, value: str) -> None:
            write(mapping, name, value)
            self.writes[self._get_running_package()][os.fsdecode(name)] = os.fsdecode(value)

        builtins.__import__ = record_import
        environ.__getitem__, environ.__setitem__ = record_read, record_write
        try:
            yield
        finally:
            builtins.__import__, environ.__getitem__, environ.__setitem__ = import_name, read, write


@contextlib.contextmanager
def _capture_output() -> Iterator[bytearray]:
    """Yield a buffer that, after the block, holds what it wrote to stdout and stderr."""
    output, log = bytearray(), os.dup(2)
    with tempfile.TemporaryFile() as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        try:
            yield output
        finally:
            for descriptor in (1, 2):
                os.dup2(log, descriptor)
            os.close(log)
        file.seek(0)
        output += file.read()


def _count_process_resources() -> tuple[int, int]:
    """Return the numbers of Python threads and open files. CUDA's initialisation opens files."""
    return threading.active_count(), psutil.Process().num_fds()


class Preloader:
    """Imports libraries in the fork server, and keeps them out of `sys.modules`."""

    def __init__(self) -> None:
        self.packages: dict[str, Package] = {}
        self.environment, self.search_path = dict(os.environ), frozenset(sys.path)
        self._inherited_count = len(sys.modules)

    def list_new_modules(self) -> list[str]:
        """Return the modules that a trial has imported, without preloaded packages' submodules."""
        # Visiting the inherited names would copy every memory page that holds one.
        count = max(0, len(sys.modules) - self._inherited_count)
        names = itertools.islice(reversed(sys.modules), count)
        prefixes = tuple(f"{name}." for name in self.packages)
        return [name for name in names if not name.startswith(prefixes)]

    def load_requests(self, requests: list[PreloadRequest]) -> str | None:
        """Import the modules of `requests`.

        Returns:
            The first module that raised, imported a user's module, started a thread or left a
            file open. This process must not be forked then. None if there is none.
        """
        for package in self.packages.values():
            sys.modules.update(package.modules)
        for request in requests:
            if request["module"] not in sys.modules and not self._load_request(request):
                return request["module"]
        for package in self.packages.values():
            for name in package.modules:
                sys.modules.pop(name, None)
        for candidate in gc.get_objects():
            if type(candidate) is weakref.finalize:
                candidate.atexit = False  # Its object, such as a directory, outlives each trial.
        self._inherited_count = len(sys.modules)
        return None

    def _load_request(self, request: PreloadRequest) -> bool:
        old_names, environment, trace = set(sys.modules), dict(os.environ), _ImportTrace()
        resource_counts = _count_process_resources()
        _apply_variable_changes(request["variables"])
        try:
            with _capture_output() as output, trace.record_calls():
                importlib.import_module(request["module"])
        except Exception:
            return False
        changed_names = list_variable_changes(environment)
        _apply_variable_changes({name: environment.get(name) for name in changed_names})
        modules = {name: module for name, module in sys.modules.items() if name not in old_names}
        self._store_modules(request, modules, trace)
        if package := self.packages.get(get_package_name(request["module"])):
            package.output += output
        has_user_code = any(map(is_user_module, modules.values()))
        return not has_user_code and _count_process_resources() == resource_counts

    def _store_modules(
        self, request: PreloadRequest, modules: dict[str, ModuleType], trace: _ImportTrace
    ) -> None:
        by_package: defaultdict[str, dict[str, ModuleType]] = defaultdict(dict)
        for name, module in modules.items():
            by_package[get_package_name(name)][name] = module
        root_name = get_package_name(request["module"])
        # No import statement names a package that `importlib` or compiled code has loaded.
        unnamed = (by_package.keys() & modules.keys()).difference(*trace.imports.values())
        trace.imports[root_name] |= unnamed
        for name, members in by_package.items():
            if name not in members and name not in self.packages:
                continue  # The harness has imported this package.
            package = self.packages.setdefault(name, Package())
            package.modules |= members
            package.dependencies |= trace.imports[name]
            package.written_variables |= trace.writes[name]
            specs = filter(None, map(get_spec, members.values()))
            is_native = any(isinstance(spec.loader, ExtensionFileLoader) for spec in specs)
            record = ImportRecord(request, name in members, is_native, trace.reads[name])
            package.records.append(record)
