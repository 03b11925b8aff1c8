"""The process that runs a job's trials of one stage with `resources.shared_process`.

Each slot of the job is a thread with its own CUDA stream. Only one thread runs Python at a time, so
the trials cannot race on global settings, while the kernels that they have queued overlap.
"""

import contextlib
import faulthandler
import os
import pkgutil
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from slurm.process_group import use_new_stream
from slurm.task import STACK_DUMP_SIGNAL, STOP_SIGNALS, read_task_environment
from sweep.store.job_config import read_job_config
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import Assignment, AttemptResult, RunCommand, ServerMessage
from sweep.worker.collectives import Collectives
from sweep.worker.cooperative_lock import CooperativeLock, YieldingChannel
from sweep.worker.directory_lease import CHECK_INTERVAL_SECONDS, DirectoryLease
from sweep.worker.fork_server import receive_command
from sweep.worker.memory_usage import get_peak_bytes
from sweep.worker.process_control import die_with_parent
from sweep.worker.stage_call import create_arguments, describe_error, send_environment
from sweep.worker.trial import JobContext
from sweep.worker.trial_files import TrialFiles
from sweep.worker.trial_monitor import TrialMonitor


def _exit_as_interrupted() -> NoReturn:
    """End the process by a stop signal, after which its trials resume without using a retry."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(1)


class SharedServer:
    """Serves each slot that connects as a `ForkServer` does, but without a fork."""

    def __init__(self, directory: JobDirectory) -> None:
        config = read_job_config(directory)
        assert config is not None
        self._directory, self._config = directory, config
        self._run, self._task = directory.get_run_directory(), read_task_environment()
        self._monitor, self._lock = TrialMonitor(directory, config, self._task), CooperativeLock()
        self._leases: set[DirectoryLease] = set()
        self._leases_lock = threading.Lock()

    def serve_slots(self, control: socket.socket) -> None:
        """Start a thread for each slot that `control` announces, until it and all slots close."""
        threads: list[threading.Thread] = []
        control.settimeout(CHECK_INTERVAL_SECONDS)
        while True:
            self._enforce_leases()
            with contextlib.suppress(TimeoutError):
                if not (descriptors := socket.recv_fds(control, 1, 2)[1]):
                    break
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                threads.append(threading.Thread(target=self._serve_slot, args=descriptors))
                threads[-1].start()
        for thread in threads:
            while thread.is_alive():
                self._enforce_leases()
                thread.join(CHECK_INTERVAL_SECONDS)

    def _enforce_leases(self) -> None:
        """Renew the leases. A thread cannot be suspended, so a lost lease ends the process."""
        with self._leases_lock:
            for lease in self._leases:
                lease.start_renewal()
                if lease.is_revoked or lease.has_expired:
                    _exit_as_interrupted()

    def _serve_slot(self, pipe_descriptor: int, log_descriptor: int) -> None:
        try:
            with Connection(pipe_descriptor) as pipe, contextlib.suppress(EOFError):
                with self._lock.hold(log_descriptor):
                    use_new_stream(self._task, self._config.resources)
                while True:
                    command, descriptor = receive_command(pipe)
                    pipe.send({"e": "forked", "pid": os.getpid()})
                    with Connection(descriptor) as trial_pipe:
                        self._run_trial(command["assignment"], trial_pipe, log_descriptor)
                    peak_bytes = get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
                    exited: ServerMessage = {
                        "e": "exited",
                        "code": 0,
                        "is_revoked": False,
                        "peak_bytes": peak_bytes,
                    }
                    pipe.send(exited)
            os.close(log_descriptor)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _run_trial(self, assignment: Assignment, pipe: Connection, log_descriptor: int) -> None:
        command, task = assignment["command"], self._task
        attempt = self._directory.get_attempt_name(task.restart, assignment["index"])
        lease = DirectoryLease(self._run.get_trial_directory(command["trial"]), attempt, task.rank)
        channel = YieldingChannel(pipe, self._lock, log_descriptor)
        files, collectives = TrialFiles(lease, channel), Collectives(task.rank, [], [])
        job = JobContext(self._run, self._config, task, channel, collectives, files)
        with self._leases_lock:
            self._leases.add(lease)
        with self._lock.hold(log_descriptor):
            try:
                result = self._call_stage(command, job, attempt)
            except BaseException as error:
                result = describe_error(error, job)
            send_environment(job)
        with self._leases_lock:
            self._leases.remove(lease)
        lease.release()
        channel.send({"e": "end", "result": result, "has_finished": result["outcome"] == "done"})

    def _call_stage(self, command: RunCommand, job: JobContext, attempt: str) -> AttemptResult:
        monitor = self._monitor
        monitor.prepare(command, attempt)
        monitor.start()
        function = pkgutil.resolve_name(self._config.stages[command["stage"]].run)
        start_time = time.monotonic()
        trial, *arguments = create_arguments(function, command, job)
        result = trial._finish(function(trial, *arguments))
        monitor.finish(command, attempt)
        monitor.record_files(result, job.files)
        result["busy"] = round(time.monotonic() - start_time, 4)
        return result


def main(job_path: str, descriptor: str) -> None:
    """Serve the slots that the socket `descriptor` announces."""
    control = socket.socket(fileno=int(descriptor))
    control.set_inheritable(False)
    die_with_parent()
    faulthandler.enable()
    faulthandler.register(STACK_DUMP_SIGNAL)
    for number in STOP_SIGNALS:  # The supervisor receives them too, and tells each trial.
        signal.signal(number, lambda *_: None)
    SharedServer(JobDirectory(Path(job_path))).serve_slots(control)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
