"""The supervisor's handle on one fork server, and on the trial that it runs."""

import contextlib
import math
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from slurm.processes import kill_process_tree
from slurm.task import STACK_DUMP_SIGNAL, STOP_SIGNALS
from sweep.file_system import retry_on_transient_error
from sweep.store import messages
from sweep.store.job_config import StageConfig
from sweep.store.messages import Assignment, AttemptResult, Outcome
from sweep.worker.memory_usage import MemorySampler
from sweep.worker.preload_list import PreloadList

_DEFAULT_STALL_SECONDS = 3600


def _count_out_of_memory_kills() -> int:
    """Return the OOM kill count of this process's control group; 0 if it is not available."""
    with contextlib.suppress(OSError, IndexError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        events = Path(f"/sys/fs/cgroup{group}/memory.events").read_text()
        return int(events.partition("oom_kill ")[2].split()[0])
    return 0


@dataclass
class RunningTrial:
    """The trial that a process is running. The times come from `time.monotonic`."""

    assignment: Assignment
    stage: StageConfig
    log_offset: int
    start_time: float = field(default_factory=time.monotonic)
    last_message_time: float | None = None
    max_message_gap: float = 0.0
    last_progress_age: float = 0.0
    """Its age in seconds when its progress was last written to the journal."""
    is_resumable: bool = False
    """It calls `checkpoint` or handles a stop signal, so it needs time to stop."""
    has_reported: bool = False
    kill_reason: AttemptResult | None = None
    end: messages.EndMessage | None = None
    restart: messages.RestartMessage | None = None
    cancel_time: float | None = None
    memory: MemorySampler = field(default_factory=MemorySampler)

    @property
    def id(self) -> str:
        """The trial's id."""
        return self.assignment["command"]["trial"]

    def record_message(self) -> None:
        """Record that the trial has sent a message."""
        now = time.monotonic()
        gap = now - (self.last_message_time or self.start_time)
        self.last_message_time, self.max_message_gap = now, max(self.max_message_gap, gap)

    def shift_times(self, seconds: float) -> None:
        """Make the trial, and its last message, `seconds` younger."""
        self.start_time += seconds
        if self.last_message_time:
            self.last_message_time += seconds

    def get_stalled_seconds(self) -> float | None:
        """Return the seconds since its last message if they exceed the stall timeout, else None.

        The default timeout applies only after a first message.
        """
        timeout = self.stage.stall or max(_DEFAULT_STALL_SECONDS, 10 * self.max_message_gap)
        gap = time.monotonic() - (self.last_message_time or self.start_time)
        return gap if gap > timeout and (self.stage.stall or self.last_message_time) else None

    def should_record_progress(self) -> bool:
        """Return True once per interval, which grows from 1 s to 60 s to keep the journal short."""
        age = time.monotonic() - self.start_time
        if is_due := age - self.last_progress_age >= min(60, max(1, age / 100)):
            self.last_progress_age = age
        return is_due


def _receive_messages(pipe: Connection, max_count: float) -> Iterator[Any]:
    """Yield up to `max_count` available messages without blocking, and close `pipe` at its end."""
    try:
        while max_count > 0 and not pipe.closed and select.select([pipe], [], [], 0)[0]:
            max_count -= 1
            yield pipe.recv()
    except EOFError, OSError:
        pipe.close()


class ProcessHandle:
    """Runs one trial at a time in a process that a fork server makes for it.

    Args:
        job_path: The job's directory.
        log_path: The file that the trials' output is appended to.
        variables: The environment variables to set for the trials.
        peers: The connections for `Collectives`, if the job has several ranks.
    """

    def __init__(
        self,
        job_path: Path,
        log_path: Path,
        variables: Mapping[str, str],
        peers: Sequence[Connection],
    ) -> None:
        self._job_path, self.log_path = job_path, log_path
        self._variables, self._peers = variables, peers
        self._server: subprocess.Popen[bytes] | None = None
        self._server_pipe: Connection
        self._trial_pipe: Connection
        self._trial_pid: int | None = None
        self._preloads, self._preloaded_count = PreloadList(), 0
        self._kill_count = _count_out_of_memory_kills()
        self._exit: messages.ExitedMessage | None = None
        self._is_interrupted = False
        self.trial: RunningTrial | None = None

    def list_pipes(self) -> list[Connection]:
        """Return the pipes on which a message about the running trial can arrive."""
        pipes = [self._server_pipe, self._trial_pipe] if self.trial else []
        return [pipe for pipe in pipes if not pipe.closed]

    def measure_log(self) -> int:
        """Return the size of the log in bytes."""
        return retry_on_transient_error(self.log_path.stat).st_size

    def start_trial(self, assignment: Assignment, stage: StageConfig) -> RunningTrial:
        """Start the trial of `assignment`, and return it."""
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        self.trial = RunningTrial(assignment, stage, self.measure_log())
        self._fork_trial(self.trial)
        return self.trial

    def _start_server(self) -> None:
        self.close()
        self._server_pipe, child_pipe = multiprocessing.Pipe()
        descriptors = [connection.fileno() for connection in (child_pipe, *self._peers)]
        with child_pipe:
            self._server = self._start_process("fork_server", descriptors)
        self._preloaded_count = 0

    def _open_log(self) -> IO[bytes]:
        return retry_on_transient_error(lambda: self.log_path.open("ab"))

    def _start_process(self, module: str, descriptors: list[int]) -> subprocess.Popen[bytes]:
        """Start the server `module` of this package, which inherits `descriptors`."""
        arguments = map(str, [self._job_path, *descriptors])
        with self._open_log() as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"sweep.worker.{module}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                env={**os.environ, **self._variables},
            )

    def _fork_trial(self, trial: RunningTrial) -> None:
        self._trial_pipe, child_pipe = multiprocessing.Pipe()
        self._exit = self._trial_pid = trial.restart = None
        command: messages.ForkCommand = {
            "assignment": trial.assignment,
            "requests": self._preloads.requests[self._preloaded_count :],
            "refused": self._preloads.refused,
        }
        self._preloaded_count = len(self._preloads.requests)
        with child_pipe, contextlib.suppress(OSError):  # `read_messages` detects a dead server.
            self._server_pipe.send(command)
            # `multiprocessing.reduction` would wait for the server, which may still be starting.
            with socket.socket(fileno=os.dup(self._server_pipe.fileno())) as server:
                socket.send_fds(server, [b"."], [child_pipe.fileno()])
        if self._is_interrupted:
            self.send({"e": "interrupt"})

    def send(self, message: messages.SupervisorMessage) -> None:
        """Send `message` to the trial. An error is ignored, because its exit is detected anyway."""
        self._is_interrupted |= message["e"] == "interrupt"
        with contextlib.suppress(OSError):
            if self.trial:
                self._trial_pipe.send(message)

    def read_messages(self) -> Iterator[messages.TrialMessage]:
        """Yield the trial's available messages without blocking, and restart it if it asks to."""
        if (trial := self.trial) is None:
            return
        self._read_server_messages(trial)
        if self._trial_pid:
            trial.memory.sample_if_due(self._trial_pid)
        message: messages.RunnerMessage
        for message in _receive_messages(self._trial_pipe, math.inf if self._exit else 1000):
            if message["e"] == "end":
                trial.end = message
            elif message["e"] == "restart":
                trial.restart = message
            elif message["e"] == "imports":
                self._preloads.add_requests(message["requests"])
            else:
                yield message
        if self._exit and trial.restart and not trial.kill_reason:
            self._restart_trial(trial, trial.restart)

    def _read_server_messages(self, trial: RunningTrial) -> None:
        message: messages.ServerMessage
        for message in _receive_messages(self._server_pipe, math.inf):
            if message["e"] == "forked":
                self._trial_pid = message["pid"]
            elif message["e"] == "exited":
                self._exit, self._trial_pid = message, None
            elif not trial.kill_reason:
                self._preloads.refuse_module(message["module"])
                self._start_server()
                return self._fork_trial(trial)
        if self._server_pipe.closed and not self._exit:
            assert self._server is not None
            self._exit = {"e": "exited", "code": self._server.wait(), "is_revoked": False}
            self.close()

    def _restart_trial(self, trial: RunningTrial, restart: messages.RestartMessage) -> None:
        if restart["has_begun"] and self._peers:  # The other ranks cannot go back.
            error = f"{restart['conflict']} must be imported again, in a new job"
            trial.kill_reason = {"outcome": "interrupted", "error": error}
            return
        self._preloads.add_requests(restart["requests"])
        if restart["conflict"]:
            self._preloads.record_conflict(restart["conflict"])
            self._start_server()
        retry_on_transient_error(lambda: os.truncate(self.log_path, trial.log_offset))
        self._fork_trial(trial)

    def pop_end(self) -> messages.EndMessage | None:
        """Return the trial's end once all of its processes have exited, and then forget it."""
        if not self.trial or not self._exit:
            return None
        trial, self.trial = self.trial, None
        self._trial_pipe.close()
        self._is_interrupted &= trial.cancel_time is None
        trial.memory.peak_bytes = max(trial.memory.peak_bytes, self._exit.get("peak_bytes", 0))
        if trial.end and not self._exit["is_revoked"]:
            return trial.end
        result = trial.kill_reason or self._describe_exit(self._exit)
        return {"e": "end", "result": result, "has_finished": False}

    def _describe_exit(self, message: messages.ExitedMessage) -> AttemptResult:
        if message["is_revoked"]:
            return {"outcome": "interrupted", "error": "another attempt has taken over the trial"}
        if (code := message["code"]) >= 0:
            return {"outcome": "crashed", "error": f"the process exited with status {code}"}
        if code == -signal.SIGKILL:
            cause = "for using too much memory"
            previous_count, self._kill_count = self._kill_count, _count_out_of_memory_kills()
            if self._kill_count > previous_count:
                return {"outcome": "memory", "error": f"killed {cause}; raise resources.memory"}
            return {"outcome": "killed", "error": f"the process was killed, perhaps {cause}"}
        if -code in STOP_SIGNALS:
            return {"outcome": "interrupted", "error": str(signal.strsignal(-code))}
        return {"outcome": "crashed", "error": f"the process crashed: {signal.strsignal(-code)}"}

    def signal_trial(self, number: int) -> None:
        """Send the signal `number` to the trial's own process, and not to its children."""
        with contextlib.suppress(ProcessLookupError):
            if self._trial_pid:
                os.kill(self._trial_pid, number)

    def cancel_trial(self, trial: RunningTrial, grace_seconds: float) -> None:
        """Tell `trial` to save and exit. A later call kills it after `grace_seconds`."""
        if trial.cancel_time is None:
            trial.cancel_time = time.monotonic()
            self.send({"e": "interrupt"})
            if not trial.stage.command:  # A command would assume that SLURM signalled its script.
                self.signal_trial(signal.SIGTERM)
        if not trial.is_resumable or time.monotonic() - trial.cancel_time > grace_seconds:
            self.kill("cancelled", "cancelled")

    def kill(self, outcome: Outcome, error: str) -> None:
        """Kill the running trial, so that it ends with `outcome` and `error`."""
        if self._server and self.trial and not self.trial.kill_reason:
            self.trial.kill_reason = {"outcome": outcome, "error": error}
            if outcome == "stalled":
                self.signal_trial(STACK_DUMP_SIGNAL)
                time.sleep(0.2)
            kill_process_tree(self._trial_pid or self._server.pid)

    def close(self) -> None:
        """End the server and its trial. The server releases the trial's lease, if it still can."""
        if self._server:
            self._server_pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(2 if self._trial_pid else 0)
            if self._server.returncode is None:
                kill_process_tree(self._server.pid)
                self._server.wait()
            with contextlib.suppress(ProcessLookupError):
                if self._trial_pid:
                    os.killpg(self._trial_pid, signal.SIGKILL)
        self._server = self._trial_pid = None
