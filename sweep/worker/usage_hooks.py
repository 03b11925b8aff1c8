"""Observe one process of a trial, through audit events and `sys.monitoring`.

Monitoring is enabled only in the user's code objects, and each location disables itself once seen.
"""

import linecache
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from sweep.worker.file_usage import FileUsage
from sweep.worker.project_outputs import OutputLinker

_TOOL_ID = 4
"""A `sys.monitoring` tool id that is not reserved for debuggers, coverage or profilers."""
_MAX_CALL_COUNT = 200
"""The number of paths that are examined at one call site."""
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_NATIVE_STANDARD_MODULES = ("sqlite3", "_sqlite3", "ctypes", "dbm")
_WRITER_NAME = re.compile("save|write|dump|export|^to_", re.IGNORECASE)
_READER_NAME = re.compile("load|read|open|^from_", re.IGNORECASE)
_FILE_NAME = re.compile(r"[\w.=+-]+\.\w{1,12}")
_WRITE_MODE = re.compile(r"""["'](?:[wax]b?-?|r\+)["']""")


def _convert_path(value: Any) -> str | None:
    """Return `value` as an absolute path; None if it is a descriptor or cannot be a path."""
    if isinstance(value, str | bytes | PurePath):
        path = os.fsdecode(value)
        if 0 < len(path) < 4096 and "\0" not in path:
            return os.path.abspath(path)
    return None


class UsageHooks:
    """Reports the files and functions that this process uses to a `FileUsage`."""

    def __init__(self, usage: FileUsage) -> None:
        self._usage, self._state = usage, threading.local()
        self._linker = OutputLinker(usage.scope.snapshot, usage.manifest)
        self._keys: dict[str, str] = {}
        """The key of each of the user's modules, by the file name in its code objects."""
        self._call_counts: Counter[tuple[CodeType, int]] = Counter()
        self.names: set[str] = set()
        """The names in the user's code, which include those of imported packages."""
        self.native_paths: set[str] = set()
        """The files that a library may still be reading."""
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._handle_open,
            "exec": self._handle_exec,
            "object.__getattr__": self._handle_attribute,
            "os.listdir": self._handle_listing,
            "os.scandir": self._handle_listing,
            "os.mkdir": self._handle_change,
            "os.remove": self._handle_removal,
            "os.rename": self._handle_rename,
            "os.link": self._handle_link,
            "os.symlink": self._handle_link,
        }
        """By audit event. A handler receives the calling frame and the event's arguments."""
        monitoring = sys.monitoring
        monitoring.use_tool_id(_TOOL_ID, "fsaug")
        monitoring.register_callback(_TOOL_ID, monitoring.events.PY_START, self._handle_start)
        monitoring.register_callback(_TOOL_ID, monitoring.events.CALL, self._handle_call)

    def install(self) -> None:
        """Observe this process for the rest of its life."""
        handlers = self.handlers

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and (event != "object.__getattr__" or arguments[1] == "__code__"):
                self.call_unobserved(handlers[event], sys._getframe().f_back, *arguments)

        sys.addaudithook(audit)

    def call_unobserved(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` and ignore the events that it causes. A nested call does nothing."""
        if getattr(self._state, "is_busy", False):
            return None
        self._state.is_busy = True
        try:
            return function(*arguments)
        finally:
            self._state.is_busy = False

    def is_user_frame(self, frame: FrameType) -> bool:
        """Return whether `frame` executes the user's code."""
        return frame.f_code.co_filename in self._keys

    def _handle_open(self, frame: FrameType | None, file: Any, mode: Any, flags: int) -> None:
        if (
            (path := _convert_path(file)) is None
            or flags & os.O_DIRECTORY
            or "/__pycache__/" in path
        ):
            return
        if flags & _WRITE_FLAGS:
            if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_EXCL | os.O_APPEND):
                self._usage.record_name(path)
            (self._usage.record_save if flags & os.O_TRUNC else self._usage.record_write)(path)
            if flags & (os.O_TRUNC | os.O_APPEND) and not flags & os.O_EXCL:
                self._linker.prepare_write(path)
        elif not path.endswith(".py"):
            if mode or not os.path.isdir(path):
                self._usage.record_read(path)
        elif (caller := frame and frame.f_globals.get("__name__")) != "tokenize":
            # Tracebacks and `inspect` read through `tokenize`. The latter accesses `__code__` too.
            is_import = caller in (
                None,
                "importlib._bootstrap_external",
                "_frozen_importlib_external",
            )
            self._usage.record_read(path, "import" if is_import else "read")

    def _handle_listing(self, frame: FrameType | None, directory: Any) -> None:
        """Record a listing, except the import system's and that of a root, which gains logs."""
        if frame and "importlib" in frame.f_globals.get("__name__", ""):
            return
        if (path := _convert_path(directory)) and path != self._usage.manifest.anchor:
            found = self._usage.find_key(path)
            if found and "/" in found[0] and not found[0].startswith("/"):
                self._usage.record_read(path)

    def _handle_change(self, _: FrameType | None, target: Any, *others: Any) -> None:
        if others[-1] in (None, -1) and (path := _convert_path(target)):  # The last is `dir_fd`.
            self._usage.record_write(path)

    def _handle_link(self, frame: FrameType | None, _: Any, target: Any, *others: Any) -> None:
        self._handle_change(frame, target, *others)

    def _handle_removal(self, frame: FrameType | None, target: Any, descriptor: int | None) -> None:
        self._handle_change(frame, target, descriptor)
        if descriptor in (None, -1) and (path := _convert_path(target)):
            self._linker.prepare_removal(path)

    def _handle_rename(
        self, frame: FrameType | None, source: Any, target: Any, *others: Any
    ) -> None:
        self._handle_change(frame, target, *others)
        source_path, target_path = _convert_path(source), _convert_path(target)
        if source_path and target_path and set(others) <= {None, -1}:
            self._usage.record_save(target_path)
            self._linker.prepare_rename(source_path, target_path)

    def _handle_exec(self, _: FrameType | None, code: Any) -> None:
        if not isinstance(code, CodeType) or not code.co_filename.endswith(".py"):
            return
        if code.co_filename not in self._keys:
            if not (key := self._usage.record_read(os.path.abspath(code.co_filename), "import")):
                return
            self._keys[code.co_filename] = key
        events, pending = sys.monitoring.events, [code]
        for item in pending:
            sys.monitoring.set_local_events(_TOOL_ID, item, events.PY_START | events.CALL)
            self.names.update(item.co_names)
            pending += [constant for constant in item.co_consts if isinstance(constant, CodeType)]

    def _handle_attribute(self, _: FrameType | None, function: Any, name: str) -> None:
        """Count a function whose code is read: a compiler or a pickler runs it without a call."""
        if isinstance(function, FunctionType):
            self._record_function(function.__code__.co_filename, function.__code__.co_qualname)

    def _record_function(self, file_name: str, name: str) -> None:
        if (key := self._keys.get(file_name)) and "<" not in name:
            self._usage.add("call", key, name)

    def _handle_start(self, code: CodeType, offset: int) -> Any:
        name = code.co_qualname
        if name == "<module>" and sys._getframe(1).f_globals.get("__name__") == "__main__":
            name = "__main__"
        self.call_unobserved(self._record_function, code.co_filename, name)
        return None if code.co_qualname == "<module>" else sys.monitoring.DISABLE

    def _handle_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> Any:
        """Examine a call from the user's code: a library may open a path without an audit event."""
        is_path = issubclass(type(argument), str | PurePath)
        if not is_path and type(function) not in _FUNCTION_TYPES:
            return sys.monitoring.DISABLE
        frame = sys._getframe(1)
        is_relevant = self.call_unobserved(self._examine_call, frame, function, argument, is_path)
        if is_relevant:
            self._call_counts[code, offset] += 1
        is_enabled = is_relevant and self._call_counts[code, offset] < _MAX_CALL_COUNT
        return None if is_enabled else sys.monitoring.DISABLE

    def _examine_call(self, frame: FrameType, function: Any, argument: Any, is_path: bool) -> bool:
        """Record the paths that a library receives. Return whether to examine the next call."""
        if not issubclass(type(function), (*_FUNCTION_TYPES, MethodType, type)):
            function = type(function)  # An instance's `__getattr__` may do anything.
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        name, usage = str(getattr(function, "__name__", "")), self._usage
        if (package, name) == ("sweep", "cached"):
            usage.add("shared")
        is_own = (
            type(function) is FunctionType and function.__globals__.get("__file__") in self._keys
        )
        is_standard = package in sys.stdlib_module_names and package not in _NATIVE_STANDARD_MODULES
        if is_own or is_standard or package == "sweep":
            return False
        if is_writer := bool(_WRITER_NAME.search(name)):
            usage.expect_unseen_writes("library")
        if not is_path and (is_writer or not _READER_NAME.search(name)):
            return False
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if not is_path:  # Only the first argument is visible, and a method's is `self`.
            words = set(re.findall(r"\w+", line))
            values: list[Any] = [
                c for c in frame.f_code.co_consts if isinstance(c, str) and c in line
            ]
            values += [(frame.f_globals | dict(frame.f_locals)).get(word) for word in words]
            for named_path in filter(None, map(_convert_path, values)):
                usage.record_name(named_path)
            return False
        if path := _convert_path(argument):
            is_writer = is_writer or bool(_WRITE_MODE.search(line)) or name == "connect"
            if is_writer or not os.path.isfile(path):
                usage.record_name(path)
            elif usage.record_read(path):
                self.native_paths.add(path)
            if is_writer and _FILE_NAME.fullmatch(os.path.basename(path)):
                usage.record_save(path)
        return True
