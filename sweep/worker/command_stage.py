"""The built-in stage function that runs a stage's `command`."""

import functools
import json
import math
import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from slurm.task import STOP_SIGNALS, WARNING_SIGNALS
from sweep.journal import Journal
from sweep.planning.command_stages import get_search_path, resolve_program
from sweep.planning.command_template import CommandTemplate, Invocation
from sweep.store.study_plan import CommandPlan
from sweep.worker.command_metrics import CommandMetrics
from sweep.worker.command_process import CommandProcess
from sweep.worker.resume_reads import RESUME_VARIABLE
from sweep.worker.shared_checkpoints import COMMAND_VARIABLE
from sweep.worker.trial import Interrupted, Trial

_DEFAULT_GRACE_SECONDS = 30
_SIGNAL_DELAY_SECONDS = 0.5
"""The time in which the news of a stop reaches every process of a job."""
_READS_NAME = "reads.jsonl"


class CommandError(Exception):
    """A command has failed. `signal_number` is that of the signal that ended it, if any."""

    def __init__(self, message: str, signal_number: int | None = None) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def _locate_path(argument: str, live_directory: str, directory: str) -> str:
    """Return `argument` with a relative path made absolute if only `live_directory` has it.

    The frozen tree lacks hidden directories and what is outside the project, such as `../data`.
    """
    option, equals, path = argument.rpartition("=")
    live_path, frozen_path = Path(live_directory, path), Path(directory, path)
    if "/" in path and os.path.exists(live_path) and not os.path.exists(frozen_path):  # noqa: PTH110
        return option + equals + os.path.normpath(live_path) + ("/" if path[-1] == "/" else "")
    return argument


def _build_invocation(trial: Trial, command: CommandPlan, directory: str) -> Invocation:
    """Return the arguments with which `trial` runs `command` in the working `directory`."""
    properties: dict[str, Any] = {"dir": trial.dir, "seed": trial.seed, "id": trial.id}
    properties |= {"data": trial.data} if trial.data else {}
    for name, source in trial.inputs.items():
        paths = [item.dir for item in source] if isinstance(source, list) else source.dir
        properties[f"inputs.{name}"] = paths
    locate = functools.partial(_locate_path, live_directory=command.directory, directory=directory)
    return CommandTemplate(command.words, trial.params, properties).expand(locate)


class CommandRunner:
    """Runs the command of `trial` in `directory`, as one rank, until it exits or is stopped."""

    def __init__(self, trial: Trial, directory: str) -> None:
        self._trial, self._job, self._config = trial, trial._job, trial._config
        assert self._config.command
        self._directory, self._environment = directory, self._config.command.environment
        self.invocation = _build_invocation(trial, self._config.command, directory)
        source, grace = self._config.command.metrics, self._config.command.grace
        self._grace_seconds = _DEFAULT_GRACE_SECONDS if grace is None else grace
        self._output_directory = trial.dir
        self._reads = Journal[dict[str, str]](trial.dir.parent / _READS_NAME)
        self._metrics = CommandMetrics(trial, source) if source and trial.rank == 0 else None
        self._is_stopped = False
        self._decision = threading.Event()
        """Rank 0 has told every rank whether the trial is stopped early. It does so once."""
        self._stop_time = self._signal_time = math.inf
        self._byte_count = 0

    def run(self) -> None:
        """Run the command.

        Raises:
            CommandError: It has failed.
            InvalidMetricsError: It has not given the stage's metrics.
            Interrupted: The job is being stopped.
        """
        self._wait_for_ranks()  # Rank 0 has repaired the metrics file.
        self._job.channel.send({"e": "handler"})
        print(self._format_invocation(), file=sys.stderr, flush=True)
        if self._trial.rank:
            threading.Thread(target=self._receive_decision, daemon=True).start()
        process = self._start_process()
        try:
            status = self._wait_for_exit(process)
            process.stdout.finish(is_complete=status == 0)
            process.stderr.finish(is_complete=status == 0)
        finally:
            process.close()
        self._poll_metrics(process, is_complete=status == 0)
        if status and not self._is_stopping:
            raise self._create_error(process, status)
        self._send_decision()
        self._decision.wait()
        self._wait_for_ranks()  # Any of them may have written the metrics file.
        if self._metrics:
            self._metrics.report_rows(is_complete=status == 0, is_final=True)
            self._metrics.check_result(process.get_last_line())

    def _format_invocation(self) -> str:
        arguments, variables = self.invocation
        assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return " ".join(["$", *assignments, shlex.join(arguments)])

    def _wait_for_ranks(self) -> None:
        """Wait for every rank, and raise Interrupted on all if the job of any is being stopped."""
        self._job.channel.receive()
        if any(self._job.collectives.merge_flags(self._job.channel.stop_request.is_set)):
            raise Interrupted

    def _start_process(self) -> CommandProcess:
        arguments, variables = self.invocation
        environment = {"PYTHONUNBUFFERED": "1", COMMAND_VARIABLE: "1", **os.environ, **variables}
        environment |= {"PATH": get_search_path(self._environment), "PWD": self._directory}
        environment.pop(RESUME_VARIABLE, None)
        if self._job.files.own_checkpoints.has_unread_files:
            self._reads.path.unlink(missing_ok=True)
            paths = [str(self._output_directory), str(self._reads.path)]
            environment[RESUME_VARIABLE] = json.dumps(paths)
        on_lines = self._metrics.match_lines if self._metrics else lambda _: None
        arguments = [resolve_program(arguments[0], self._environment), *arguments[1:]]
        try:
            return CommandProcess(arguments, self._directory, environment, on_lines)
        except (OSError, ValueError) as error:
            raise CommandError(f"cannot start {self.invocation.arguments[0]}: {error}") from None

    def _wait_for_exit(self, process: CommandProcess) -> int:
        """Return the exit status. In a stop, wait also for the processes that outlive a shell."""
        start_time = time.monotonic()
        while True:
            interval = min(1.0, max(0.05, (time.monotonic() - start_time) / 100))
            status = process.wait_for_exit(0.05 if self._is_stopping else interval)
            if status and not self._is_stopping and (self._job.task.node or self._trial.rank):
                time.sleep(_SIGNAL_DELAY_SECONDS)
            self._job.channel.receive()
            if status is not None:
                if not self._is_stopping or not process.list_processes():
                    return status
                time.sleep(0.05)
            self._poll_metrics(process)
            if self._is_stopping:
                self._continue_stop(process)

    @property
    def _is_stopping(self) -> bool:
        return self._is_stopped or self._job.channel.stop_request.is_set

    def _poll_metrics(self, process: CommandProcess, *, is_complete: bool = False) -> None:
        """Report new rows, pass on any sign of progress, and apply an early stop."""
        has_rows = self._metrics and self._metrics.report_rows(is_complete=is_complete)
        byte_count = process.stdout.byte_count + process.stderr.byte_count
        # A first heartbeat would start the default stall timeout, even if the script then is quiet.
        is_watched = self._config.stall or self._trial._has_reported
        if has_rows or (is_watched and byte_count > self._byte_count):
            self._trial._send_heartbeat()
        self._byte_count = byte_count
        own_checkpoints = self._job.files.own_checkpoints
        for record in self._reads.read() if own_checkpoints.has_unread_files else ():
            own_checkpoints.record_open(record["path"], is_read=True)
        if self._metrics and self._trial.should_stop and not self._decision.is_set():
            self._is_stopped = True
            self._send_decision()

    def _continue_stop(self, process: CommandProcess) -> None:
        """Send SIGTERM once that is safe, and in an early stop SIGKILL after the grace period."""
        now, request = time.monotonic(), self._job.channel.stop_request
        self._stop_time = min(self._stop_time, now)
        if self._signal_time <= now:
            if self._is_stopped and now - self._signal_time > self._grace_seconds:
                process.kill()
            return
        is_warning = request.is_set and not request.is_final
        if is_warning and now - self._stop_time < _SIGNAL_DELAY_SECONDS:
            return  # SLURM's own SIGTERM may follow.
        if now - self._stop_time < self._grace_seconds and (
            process.is_saving(self._output_directory)
            or (is_warning and process.handles_signal(*WARNING_SIGNALS))
        ):
            return
        # SLURM signals every process, and a second signal could enter a handler that is saving.
        process.terminate(skips_handlers=request.is_final and self._job.task.node is not None)
        self._signal_time = now

    def _send_decision(self) -> None:
        if self._trial.rank == 0 and not self._decision.is_set():
            self._job.collectives.send_integers([self._is_stopped])
            self._decision.set()

    def _receive_decision(self) -> None:
        try:
            self._is_stopped = bool(self._job.collectives.receive_integers()[0])
        except ConnectionError:
            self._job.channel.stop_request.set(is_final=False)
        self._decision.set()

    def _create_error(self, process: CommandProcess, status: int) -> CommandError:
        """Return the error for `status`. A shell gives 128 plus the number of a child's signal."""
        number = -status if status < 0 else status - 128
        if status < 0 or number in (*STOP_SIGNALS, signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT):
            cause = f"was ended by a signal ({signal.strsignal(number)})"
            return CommandError(f"the command {cause}: {process.get_error_line()}", number)
        return CommandError(f"the command exited with status {status}: {process.get_error_line()}")
