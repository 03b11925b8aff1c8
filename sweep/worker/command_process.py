"""The processes of a running command: their output, their signals and their exit."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from sweep.planning.command_template import SHELL_NAMES
from sweep.worker.metric_rows import decode_line
from sweep.worker.process_control import adopt_orphans

_MAX_LINE_BYTES = 2**20
_DRAIN_SECONDS = 2
"""The time for the end of the output, which a background process may keep open."""
_LOG_NAME = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl|wandb|lock)$|tfevents")
_ERROR_LINE = re.compile(r"(Error|Exception|\berror)\b")


def _has_handler(process: psutil.Process, number: int) -> bool:
    """Return whether `process` has a handler for the signal `number`. Only Linux can tell."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
        mask = int(status.partition("SigCgt:")[2].split()[0], 16)
        return bool(mask & (1 << (number - 1)))
    return False


class OutputStream:
    """Copies `pipe` to the file `descriptor` in a thread, and passes its lines to `on_lines`."""

    def __init__(
        self, pipe: IO[bytes], descriptor: int, on_lines: Callable[[list[str]], None]
    ) -> None:
        self._pipe, self._descriptor, self._on_lines = pipe, descriptor, on_lines
        self._partial_line = b""
        self._error: OSError | None = None
        self.byte_count = 0
        self.last_lines: deque[str] = deque(maxlen=50)
        self._thread = threading.Thread(target=self._copy_output, daemon=True)
        self._thread.start()

    def _copy_output(self) -> None:
        with self._pipe:
            while block := os.read(self._pipe.fileno(), 2**16):
                self.byte_count += len(block)
                *lines, rest = re.split(rb"[\r\n]", self._partial_line + block)
                self._partial_line = rest[-_MAX_LINE_BYTES:]
                self._handle_lines(lines)
                with contextlib.suppress(OSError):  # A log that is full must not block the script.
                    while block:
                        block = block[os.write(self._descriptor, block) :]

    def _handle_lines(self, raw_lines: list[bytes]) -> None:
        lines = [decode_line(line) for line in raw_lines if line.strip()]
        self.last_lines += lines
        try:
            self._on_lines(lines)
        except OSError as error:
            self._error = error

    def finish(self, *, is_complete: bool) -> None:
        """Wait for the last output. A last line without a line break counts if `is_complete`.

        Raises:
            OSError: `on_lines` has raised it, so a line may be lost.
        """
        self._thread.join(_DRAIN_SECONDS)
        if is_complete:
            self._handle_lines([self._partial_line])
        if self._error:
            raise self._error


class CommandProcess:
    """A started command, and the processes that descend from it.

    Args:
        arguments: The program and its arguments.
        directory: The working directory.
        environment: All environment variables.
        on_lines: Receives the lines of stdout and of stderr, from two threads.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        directory: str,
        environment: Mapping[str, str],
        on_lines: Callable[[list[str]], None],
    ) -> None:
        self._other_pids = {child.pid for child in psutil.Process().children()}
        self._process = process = subprocess.Popen(
            arguments,
            cwd=directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        adopt_orphans()
        assert process.stdout and process.stderr
        self.stdout = OutputStream(process.stdout, 1, on_lines)
        self.stderr = OutputStream(process.stderr, 2, on_lines)

    def wait_for_exit(self, timeout: float) -> int | None:
        """Return the command's exit status; None if it still runs after `timeout` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        # A script may be waiting for the pid of a process that this one has adopted to disappear.
        exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if exited and exited.si_pid not in (self._process.pid, *self._other_pids):
            os.waitpid(exited.si_pid, 0)
        return None

    def list_processes(self) -> list[psutil.Process]:
        """Return the command's processes that have not exited."""
        return list(self._iter_processes(lambda _: True))

    def _iter_processes(
        self, should_descend: Callable[[psutil.Process], bool]
    ) -> Iterator[psutil.Process]:
        parent_pids = {os.getpid()}
        for process in psutil.Process().children(recursive=True):  # Each follows its parent.
            with contextlib.suppress(psutil.Error):
                is_reached = process.ppid() in parent_pids and process.pid not in self._other_pids
                if is_reached and process.status() != psutil.STATUS_ZOMBIE:
                    parent_pids |= {process.pid} if should_descend(process) else set()
                    yield process

    def handles_signal(self, *numbers: int) -> bool:
        """Return whether one of the processes has a handler for one of the signals `numbers`."""
        return any(_has_handler(p, number) for p in self.list_processes() for number in numbers)

    def is_saving(self, directory: Path) -> bool:
        """Return whether a process is writing a file in `directory` that is not a log."""
        for process in self.list_processes():
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    is_written = getattr(file, "mode", "r") in ("w", "r+") and file.fd > 2
                    is_output = Path(file.path).is_relative_to(directory)
                    if is_written and is_output and not _LOG_NAME.search(Path(file.path).name):
                        return True
        return False

    def terminate(self, *, skips_handlers: bool) -> None:
        """Send SIGTERM to each process, except those below a program that has a handler for it.

        Such a program ends its own workers. With `skips_handlers`, it gets no signal either.
        """

        def should_descend(process: psutil.Process) -> bool:
            is_shell = Path(process.exe()).name in SHELL_NAMES
            return is_shell or not _has_handler(process, signal.SIGTERM)

        for process in list(self._iter_processes(should_descend)):
            with contextlib.suppress(psutil.Error):
                if not (skips_handlers and _has_handler(process, signal.SIGTERM)):
                    process.terminate()

    def kill(self) -> None:
        """Send SIGKILL to each process."""
        for process in self.list_processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        """Kill the processes that are left."""
        self.kill()
        adopt_orphans(is_enabled=False)

    def get_last_line(self) -> str:
        """Return the last line of stdout, or else of stderr."""
        return ["", *self.stderr.last_lines, *self.stdout.last_lines][-1][:200]

    def get_error_line(self) -> str:
        """Return the line of output that is most likely to say why the command has failed."""
        lines = [*self.stdout.last_lines, *self.stderr.last_lines]
        error_lines = [line for line in self.stderr.last_lines if _ERROR_LINE.search(line)]
        return (error_lines or lines or ["it printed nothing"])[-1].strip()[:300]
