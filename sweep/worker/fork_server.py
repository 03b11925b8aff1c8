"""The process from which trials are forked. It imports the harness and libraries, and no user code.

It runs one trial at a time, and reports its exit once none of its processes is left.
"""

import contextlib
import faulthandler
import gc
import itertools
import os
import pkgutil
import select
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from slurm.task import read_task_environment
from sweep.store.job_config import read_job_config
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import ForkCommand, ServerMessage
from sweep.worker.channel import SupervisorChannel
from sweep.worker.collectives import Collectives
from sweep.worker.directory_lease import CHECK_INTERVAL_SECONDS, DirectoryLease
from sweep.worker.huge_pages import collapse_heap
from sweep.worker.memory_usage import get_peak_bytes
from sweep.worker.preload import Preloader
from sweep.worker.process_control import adopt_orphans, die_with_parent
from sweep.worker.stop_signals import StopSignals
from sweep.worker.trial import JobContext
from sweep.worker.trial_files import TrialFiles
from sweep.worker.trial_monitor import TrialMonitor
from sweep.worker.trial_runner import TrialRunner

_CHILD_EXIT_SECONDS = 0.5
"""The time for children that exit with their parent, such as the tracker of shared memory."""
_COLLAPSE_TRIAL_COUNT = 12
"""`collapse_heap` costs as much as many forks, so only a server with this many trials calls it."""


def receive_command(pipe: Connection) -> tuple[ForkCommand, int]:
    """Wait for the supervisor's next command, and return it with the trial's pipe descriptor."""
    command: ForkCommand = pipe.recv()
    with socket.socket(fileno=os.dup(pipe.fileno())) as supervisor:
        (descriptor,) = socket.recv_fds(supervisor, 1, 1)[1]
    os.set_inheritable(descriptor, False)
    return command, descriptor


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _reap_children() -> tuple[dict[int, tuple[int, int]], bool]:
    """Return each exited child's exit code and peak bytes, by pid, and whether any is left."""
    exits: dict[int, tuple[int, int]] = {}
    try:
        while (status := os.wait4(-1, os.WNOHANG))[0]:
            exits[status[0]] = os.waitstatus_to_exitcode(status[1]), get_peak_bytes(status[2])
    except ChildProcessError:
        return exits, False
    return exits, True


def _end_descendants(group: int, exit_timeout: float) -> None:
    """Kill the process group `group` and all descendants that outlast `exit_timeout` seconds."""
    deadline = time.monotonic() + exit_timeout
    while _reap_children()[1]:
        if time.monotonic() > deadline:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        time.sleep(0.005)
    _signal_group(group, signal.SIGKILL)


class ForkServer:
    """Forks a process for each command that arrives on `pipe`."""

    def __init__(self, directory: JobDirectory, pipe: Connection, peers: list[Connection]) -> None:
        config = read_job_config(directory)
        assert config is not None
        self._directory, self._config, self._pipe = directory, config, pipe
        self._run, self._task = directory.get_run_directory(), read_task_environment()
        peer_count = len(peers) // 2
        self._collectives = Collectives(self._task.rank, peers[:peer_count], peers[peer_count:])
        self._preloader, self._signals = Preloader(), StopSignals()
        self._monitor = TrialMonitor(directory, config, self._task)
        self._wakeup_descriptors = os.pipe()
        os.set_blocking(self._wakeup_descriptors[1], False)
        signal.set_wakeup_fd(self._wakeup_descriptors[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        adopt_orphans()

    def serve_commands(self) -> None:
        """Run trials until the supervisor closes the pipe, or a library cannot be preloaded."""
        with contextlib.suppress(EOFError, ConnectionError):
            for trial_count in itertools.count():
                if trial_count == _COLLAPSE_TRIAL_COUNT:
                    collapse_heap()
                command, descriptor = receive_command(self._pipe)
                requests = command["requests"]
                if requests and (module := self._preloader.load_requests(requests)):
                    return self._send({"e": "refused", "module": module})
                self._run_trial(command, descriptor)

    def _send(self, message: ServerMessage) -> None:
        self._pipe.send(message)

    def _run_trial(self, command: ForkCommand, descriptor: int) -> None:
        assignment, task = command["assignment"], self._task
        trial_directory = self._run.get_trial_directory(assignment["command"]["trial"])
        attempt = self._directory.get_attempt_name(task.restart, assignment["index"])
        lease = DirectoryLease(trial_directory, attempt, task.rank)
        self._monitor.prepare(assignment["command"], attempt)
        gc.freeze()  # The trial's collections then neither copy nor finalise inherited objects.
        if (pid := os.fork()) == 0:
            self._enter_trial(command, descriptor, lease)
        os.close(descriptor)
        exit_code = None
        try:
            self._send({"e": "forked", "pid": pid})
            exit_code, peak_bytes = self._wait_for_trial(pid, lease)
        finally:
            if exit_code != 0:
                _signal_group(pid, signal.SIGKILL)
            _end_descendants(pid, _CHILD_EXIT_SECONDS if exit_code == 0 else 0)
            lease.release()
        self._send(
            {
                "e": "exited",
                "code": exit_code,
                "is_revoked": lease.is_revoked,
                "peak_bytes": peak_bytes,
            }
        )

    def _enter_trial(
        self, command: ForkCommand, descriptor: int, lease: DirectoryLease
    ) -> NoReturn:
        """Run the trial in the forked process, which must never return to the server's loop."""
        try:
            os.setpgid(0, 0)
            die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in self._wakeup_descriptors:
                os.close(inherited)
            self._pipe.close()
            channel = SupervisorChannel(Connection(descriptor))
            self._signals.attach_trial(channel)
            files = TrialFiles(lease, channel)
            job = JobContext(self._run, self._config, self._task, channel, self._collectives, files)
            TrialRunner(job, command, self._preloader, self._signals, self._monitor).run()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _wait_for_trial(self, pid: int, lease: DirectoryLease) -> tuple[int, int]:
        """Return the exit code and peak bytes of process `pid`, enforcing its `lease` meanwhile."""
        check_time, is_suspended = time.monotonic() + CHECK_INTERVAL_SECONDS, False
        while True:
            sources, timeout = (
                [self._pipe.fileno(), self._wakeup_descriptors[0]],
                check_time - time.monotonic(),
            )
            ready = select.select(sources, [], [], max(0.0, timeout))[0]
            if sources[0] in ready:
                raise EOFError("the supervisor has exited")
            if ready:
                os.read(self._wakeup_descriptors[0], 4096)
                if trial_exit := _reap_children()[0].get(pid):
                    return trial_exit
            if time.monotonic() >= check_time:
                check_time = time.monotonic() + CHECK_INTERVAL_SECONDS
                lease.start_renewal()
                if lease.is_revoked:
                    _signal_group(pid, signal.SIGKILL)
                elif lease.has_expired or is_suspended:
                    is_suspended = lease.has_expired
                    _signal_group(pid, signal.SIGSTOP if is_suspended else signal.SIGCONT)


def main(job_path: str, *descriptors: str) -> None:
    """Serve the first of `descriptors`. The others are the connections of `Collectives`."""
    pipe, *peers = connections = [Connection(int(descriptor)) for descriptor in descriptors]
    for connection in connections:
        os.set_inheritable(connection.fileno(), False)
    faulthandler.enable()
    pkgutil.resolve_name("os:getpid")  # Its first call compiles a pattern.
    ForkServer(JobDirectory(Path(job_path)), pipe, peers).serve_commands()
    os._exit(0)  # A thread that a refused library has started must not delay the exit.


if __name__ == "__main__":
    main(*sys.argv[1:])
