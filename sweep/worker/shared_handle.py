"""The supervisor's handles on the slots of a job with `resources.shared_process`."""

import contextlib
import multiprocessing
import socket
import subprocess
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

from sweep.store.job_config import StageConfig
from sweep.store.messages import Assignment, EndMessage
from sweep.worker.process_handle import ProcessHandle, RunningTrial


class SharedProcess(NamedTuple):
    """A `SharedServer`. It exits once `control` and the pipes of all its slots are closed."""

    process: subprocess.Popen[bytes]
    control: socket.socket


class SharedProcessHandle(ProcessHandle):
    """Runs one trial at a time in a thread of the process that serves its stage and its GPUs.

    Args:
        job_path: The job's directory.
        log_path: The file that this slot's output is appended to.
        variables: The environment variables to set for the trials.
        servers: The job's processes that accept new trials, which all of its handles share.
    """

    def __init__(
        self,
        job_path: Path,
        log_path: Path,
        variables: Mapping[str, str],
        servers: dict[Hashable, SharedProcess],
    ) -> None:
        super().__init__(job_path, log_path, variables, [])
        self._servers = servers
        self._key: Hashable = None

    def start_trial(self, assignment: Assignment, stage: StageConfig) -> RunningTrial:
        """Start the trial of `assignment`, and return it."""
        self._key = assignment["command"]["stage"], frozenset(self._variables.items())
        if self._server and not self._is_server_current():
            self._disconnect()
        trial = super().start_trial(assignment, stage)
        trial.is_resumable = True  # Killing it at a stop request would kill the others too.
        return trial

    def _is_server_current(self) -> bool:
        return self._key in self._servers and self._servers[self._key].process is self._server

    def _disconnect(self) -> None:
        self._server_pipe.close()
        self._server = None

    def _retire_server(self) -> None:
        """Give no further trial to the current process. Its running trials continue."""
        self._servers.pop(self._key).control.close()

    def _start_server(self) -> None:
        if self._server:
            self._disconnect()
        if self._key in self._servers and self._servers[self._key].process.poll() is not None:
            self._retire_server()
        if self._key not in self._servers:
            control, child_control = socket.socketpair()
            with child_control:
                process = self._start_process("shared_server", [child_control.fileno()])
            self._servers[self._key] = SharedProcess(process, control)
        self._server, control = self._servers[self._key]
        self._server_pipe, child_pipe = multiprocessing.Pipe()
        # `read_messages` detects a server that has died meanwhile.
        with child_pipe, self._open_log() as log, contextlib.suppress(ConnectionError):
            socket.send_fds(control, [b"."], [child_pipe.fileno(), log.fileno()])

    def pop_end(self) -> EndMessage | None:
        """Return the trial's end, if it has ended. An error may have left its process unusable."""
        end = super().pop_end()
        if end and end["result"]["outcome"] != "done" and self._is_server_current():
            self._retire_server()
        return end
