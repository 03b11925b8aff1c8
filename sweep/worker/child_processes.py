"""Make the processes that a trial starts see the frozen tree, and record what they use."""

import atexit
import functools
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from sweep.store.frozen_imports import FrozenTreeFinder
from sweep.store.manifest import CONFIG_SUFFIXES, SOURCE_SUFFIXES, Manifest, compute_signature
from sweep.worker.child_signals import protect_children
from sweep.worker.file_usage import FileUsage, TrialScope, get_change_time
from sweep.worker.library_versions import list_loaded_libraries
from sweep.worker.resume_reads import log_resume_reads
from sweep.worker.shared_checkpoints import refuse_shared_checkpoints
from sweep.worker.usage_hooks import UsageHooks

_SCOPE_VARIABLE = "FSAUG_TRIAL_SCOPE"
_STARTUP_DIRECTORY = os.path.join("slurm", "startup")
_UTILITIES = (
    "date",
    "df",
    "free",
    "git",
    "hostname",
    "kill",
    "nproc",
    "nvidia-smi",
    "sleep",
    "uname",
)
"""Programs whose output does not depend on a project file that their arguments do not name."""
_SCRIPT_SUFFIXES = (*SOURCE_SUFFIXES, *CONFIG_SUFFIXES, "/Makefile")
_REDIRECTION = re.compile(r">+\s*\S+")
_COMMAND_MODULE, _WRAPPER_MODULE = "sweep.worker.command_process", protect_children.__module__
_POPEN_SIGNATURE = inspect.signature(subprocess.Popen.__init__)


def build_variables(scope: TrialScope) -> dict[str, str]:
    """Return the environment variables with which a new interpreter calls `start_child`."""
    return {
        _SCOPE_VARIABLE: json.dumps(scope),
        "FSAUG_CODE_DIRECTORY": scope.snapshot,
        "FSAUG_STARTUP": f"{sys.implementation.cache_tag}:{__name__}:start_child",
    }


@functools.cache
def _hash_file(path: str, change_time: float) -> str:
    return compute_signature(path, by_content=True)


def _is_observed_python(program: str, arguments: list[str]) -> bool:
    """Return whether `program` is this interpreter, with options that let `start_child` run."""
    if os.path.realpath(shutil.which(program) or program) != os.path.realpath(sys.executable):
        return False
    return not any(re.fullmatch("-[a-zA-Z]*[IES][a-zA-Z]*", argument) for argument in arguments)


class ChildObserver:
    """Wraps `subprocess.Popen` and `os.system`, and audits the other ways to start a program.

    A Python child observes itself. For any other program the whole frozen tree counts, and if the
    project's scripts or configuration have changed since the launch, it runs in the frozen tree.
    """

    def __init__(self, usage: FileUsage, hooks: UsageHooks, finder: FrozenTreeFinder) -> None:
        self._usage, self._hooks, self._finder = usage, hooks, finder
        self._live_keys: set[str] = set()
        """The scripts and settings that programs in the live project may be reading."""
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._startup_paths = [entry for entry in entries if entry.endswith(_STARTUP_DIRECTORY)][:1]
        call, initialise, system = self._hooks.call_unobserved, subprocess.Popen.__init__, os.system

        @functools.wraps(initialise)
        def initialise_popen(*arguments: Any, **options: Any) -> None:
            bound = _POPEN_SIGNATURE.bind(*arguments, **options)
            call(self._adapt_popen, sys._getframe(1), bound.arguments)
            initialise(*bound.args, **bound.kwargs)

        @functools.wraps(system)
        def run_system(command: Any) -> int:
            options = {"args": command, "shell": True}
            call(self._adapt_popen, sys._getframe(1), options)
            prefix = f"cd {shlex.quote(options['cwd'])} || exit\n" if "cwd" in options else ""
            return system(prefix + os.fsdecode(options["args"]))

        self._wrappers: tuple[Any, Any] = initialise_popen, run_system
        hooks.handlers |= dict.fromkeys(("os.exec", "os.posix_spawn"), self._handle_spawn)

    def install(self) -> None:
        """Observe the children of this process for the rest of its life."""
        os.register_at_fork(after_in_child=self._usage.become_child)
        subprocess.Popen.__init__, os.system = self._wrappers  # type: ignore[method-assign]

    def _handle_spawn(self, frame: FrameType | None, path: Any, arguments: Any, _: Any) -> None:
        """Record a program that cannot be redirected, and refuse it if the project has changed."""
        if frame and frame.f_globals.get("__name__") != "subprocess":
            words = [
                os.fsdecode(word) for word in (path, *arguments[1:]) if not isinstance(word, int)
            ]
            if changed := self._record_program(frame, words, os.getcwd(), is_shell=False):
                self._refuse(changed)

    def _adapt_popen(self, frame: FrameType, options: dict[str, Any]) -> None:
        """Record the program that the `Popen` arguments `options` start, and update them."""
        if (environment := options.get("env")) is None:
            environment = os.environ
        entries = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
        if _SCOPE_VARIABLE not in environment or not set(self._startup_paths) <= set(entries):
            python_path = os.pathsep.join(filter(None, [*self._startup_paths, *entries]))
            options["env"] = {
                **environment,
                **build_variables(self._usage.scope),
                "PYTHONPATH": python_path,
            }
        command, is_shell = options["args"], bool(options.get("shell"))
        is_text = isinstance(command, str | bytes | os.PathLike)
        words = list(map(os.fsdecode, [command] if is_text else command))
        options["args"] = command if is_text else words
        directory = os.path.abspath(os.fsdecode(options.get("cwd") or "."))
        if changed := self._record_program(frame, words, directory, is_shell=is_shell):
            frozen_words = [self._freeze_paths(word, is_shell=is_shell) for word in words]
            options["args"] = frozen_words[0] if is_text else frozen_words
            if copies := self._finder.list_copies(directory):
                options["cwd"] = copies[0]
            elif frozen_words == words and os.path.basename(changed) in " ".join(words):
                self._refuse(changed)

    def _refuse(self, path: str) -> None:
        self._usage.refuse(f"{path} has changed since the launch; use `run` to launch again")

    def check_live_files(self) -> None:
        """Raise InputChangedError if a program may have read a script or setting after an edit."""
        if changed := self._find_changed_file(self._live_keys):
            self._refuse(changed)

    def _freeze_paths(self, word: str, *, is_shell: bool) -> str:
        """Return `word` with each absolute path of a frozen file replaced by its copy's."""

        def replace(match: re.Match[str]) -> str:
            copies = self._finder.list_copies(match[0])
            return copies[0] if copies and os.path.isfile(copies[0]) else match[0]

        return re.sub(
            r"""(?<![\w./])/[^\s"';|&<>()]+""" if is_shell else "(?:^|(?<==))/.+", replace, word
        )

    def _record_program(
        self, frame: FrameType, words: list[str], directory: str, *, is_shell: bool
    ) -> str | None:
        """Record the command `words`. Return a live file that it may read and that has changed."""
        if not words or (not is_shell and _is_observed_python(words[0], words[1:])):
            return None
        text = _REDIRECTION.sub("", " ".join(words))
        names = [*words, *re.findall(r"""[^\s"';|&<>()=]+""", text)]
        paths = {
            os.path.abspath(os.path.join(directory, name)) for name in names if "\0" not in name
        }
        named = {
            p: found[0] for p in paths if os.path.isfile(p) and (found := self._usage.find_key(p))
        }
        is_utility = os.path.basename(text.split(" ")[0]) in _UTILITIES and not re.search(
            "[;|&\n`$]", text
        )
        names_project = any(not key.startswith("/") for key in named.values())
        if not names_project and (is_utility or not self._is_started_by_user(frame)):
            return None
        self._usage.add("process")
        self._usage.expect_unseen_writes("program")
        for path in named:
            self._usage.record_name(path)
        in_snapshot = f"{self._usage.scope.snapshot}/"
        live_keys = {key for path, key in named.items() if not path.startswith(in_snapshot)}
        if directory.startswith(in_snapshot) and live_keys.isdisjoint(self._copied_keys):
            return None
        mentioned = self._list_mentioned(set(named.values()))
        sources = (key for key in self._copied_keys if key.endswith(_SCRIPT_SUFFIXES))
        if not (changed := self._find_changed_file([*mentioned, *sources])):
            # Its Python processes import frozen modules.
            self._live_keys |= {
                k for k in mentioned if k.endswith(_SCRIPT_SUFFIXES) and not k.endswith(".py")
            }
        return changed

    def _is_started_by_user(self, frame: FrameType | None) -> bool:
        """Return whether the user's code or a stage's `command` is behind the call in `frame`."""
        while frame:
            module = frame.f_globals.get("__name__", "")
            if (
                module.partition(".")[0] not in sys.stdlib_module_names
                and module != _WRAPPER_MODULE
            ):
                return module == _COMMAND_MODULE or self._hooks.is_user_frame(frame)
            frame = frame.f_back
        return True

    @functools.cached_property
    def _copied_keys(self) -> list[str]:
        return list(filter(self._usage.manifest.get_hash, self._usage.manifest.list_signatures()))

    def _list_mentioned(self, named_keys: set[str]) -> list[str]:
        """Return the copied `named_keys`, and the files that shell scripts among them mention."""
        keys = [key for key in self._copied_keys if key in named_keys]
        for key in keys:
            if key.endswith((".sh", ".bash", ".zsh")) or "." not in os.path.basename(key):
                with open(os.path.join(self._usage.scope.snapshot, key), errors="replace") as file:
                    names = set(re.findall(r"[\w.+-]+", _REDIRECTION.sub("", file.read())))
                keys += [
                    k for k in self._copied_keys if os.path.basename(k) in names and k not in keys
                ]
        return keys

    def _find_changed_file(self, keys: Iterable[str]) -> str | None:
        """Return the live path of one of the copied files `keys` that has been edited."""
        manifest = self._usage.manifest
        for key in keys:
            path = manifest.get_live_path(key)
            signature = _hash_file(path, get_change_time(path))
            if signature != manifest.get_hash(key) and not self._usage.is_output(key):
                return path
        return None


def start_child() -> None:
    """Observe this interpreter, which a trial has started, and run its script's frozen copy."""
    scope = TrialScope(*json.loads(os.environ[_SCOPE_VARIABLE]))
    manifest = Manifest.read(scope.snapshot)
    finder = FrozenTreeFinder(scope.snapshot, manifest)
    if (copies := finder.list_copies(sys.argv[0])) and os.path.isfile(copies[0]):
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, copies[0], *sys.argv[1:]])
    finder.install()
    usage = FileUsage(scope, manifest)
    usage.become_child()
    hooks = UsageHooks(usage)
    ChildObserver(usage, hooks, finder).install()

    def record_libraries() -> None:
        for name, version in list_loaded_libraries(scope.snapshot, sys.modules).items():
            usage.add("library", name, version)

    atexit.register(hooks.call_unobserved, record_libraries)
    protect_children(is_child=True)
    log_resume_reads()
    refuse_shared_checkpoints(usage, hooks)
    hooks.install()
