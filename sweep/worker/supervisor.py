"""The task of every job. It imports no user code, so it survives a trial's crash and records it."""

import contextlib
import itertools
import os
import signal
import time
from collections import deque
from collections.abc import Hashable
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from slurm.process_group import get_slot_variables
from slurm.task import StopRequest, read_task_environment
from sweep.store.job_config import JobConfig, read_job_config
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import Assignment, AttemptRecord, EndMessage, TrialMessage
from sweep.worker.child_signals import SENDERS_VARIABLE
from sweep.worker.journal_writer import JournalWriter, get_timestamp
from sweep.worker.own_checkpoints import REPORT_LOG_NAME
from sweep.worker.process_handle import ProcessHandle, RunningTrial
from sweep.worker.rendezvous import connect_ranks
from sweep.worker.shared_handle import SharedProcess, SharedProcessHandle

_LOCAL_GRACE_SECONDS = 30
"""The time that a cancelled or a stopped local trial has to save. SLURM's own is the site's."""
_MAX_READ_INTERVAL_SECONDS = 10
_SUSPENSION_SECONDS = 2
"""A loop iteration that is late by this much counts as time in which the job was suspended."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def _wait_for_config(directory: JobDirectory) -> JobConfig:
    for _ in range(600):
        if config := read_job_config(directory):
            return config
        time.sleep(0.5)
    raise FileNotFoundError(f"{directory.path}: does this node share the run's file system?")


def _build_record(assignment_index: int) -> AttemptRecord:
    return {"t": get_timestamp(), "ticket": assignment_index}


class JobSupervisor:
    """Executes a job's commands on one rank, and writes that rank's journal.

    Rank 0 takes the assignments from the commands, and sends each to the other ranks' supervisors.
    """

    def __init__(self, directory: JobDirectory, stop_request: StopRequest) -> None:
        self._directory, self._stop_request = directory, stop_request
        self._start_time = self._last_end_time = self._last_read_time = time.monotonic()
        self._last_command_time = self._last_poll_time = self._start_time
        self._task = task = read_task_environment()
        self._config = _wait_for_config(directory)
        self._writer = JournalWriter(directory, task, stop_request)
        self._processes: list[ProcessHandle] = []
        self._peers: list[Connection] = []
        self._environment: dict[str, str] = {}
        self._queue: deque[Assignment] = deque()
        self._indices = itertools.count()
        self._finished_indices: set[int] = set()
        self._cancelled_indices: set[int] = set()
        self._stop_time: float | None = None
        self._is_quitting = self._is_superseded = self._has_started_trial = False
        self._has_rank_failed = False

    def run(self) -> int:
        """Run until the job should exit, and return the task's exit status."""
        self._writer.add_task_record("hello")
        self._writer.flush()
        if self._task.restart:
            self._read_finished_indices()
        self._create_processes()
        self._read_commands()
        while not self._is_superseded:
            self._discount_suspended_time()
            for process in self._processes:
                self._poll_process(process)
            self._handle_stop_request()
            if self._task.rank:
                self._receive_assignment()
            else:
                self._dispatch_assignments()
            self._writer.flush()
            if self._should_exit():
                break
            pipes = [pipe for process in self._processes for pipe in process.list_pipes()]
            wait(pipes or (self._peers if self._task.rank else []), self._config.tick)
            if time.monotonic() - self._last_read_time >= self._get_read_interval():
                self._read_commands()
        self._writer.add_task_record("bye")
        self._writer.flush(durable=True)
        if self._has_rank_failed:
            time.sleep(1)  # This exit ends the job, so let the failed rank record its cause first.
        for process in self._processes:
            process.close()
        return int(self._has_rank_failed)

    def _create_processes(self) -> None:
        directory, task, resources = self._directory, self._task, self._config.resources
        connections = connect_ranks(directory, self._config, task, self._stop_request)
        self._peers, trial_peers = connections[0], connections.collectives + connections.stream
        variables = dict.fromkeys(_THREAD_VARIABLES, str(resources.cpus)) | {"FSAUG_IN_JOB": "1"}
        # A set of strings then has the same order in each attempt and on each rank.
        variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
        if task.node:  # In a container's pid namespace, a signal from outside has the pid 0.
            pids = [0, *(process.pid for process in psutil.Process().parents() if process.pid > 1)]
            variables[SENDERS_VARIABLE] = " ".join(map(str, pids))
        servers: dict[Hashable, SharedProcess] = {}
        for index in range(resources.pack):
            log_path = directory.get_log_path(task.restart, task.rank, index)
            slot = directory.path, log_path, variables | get_slot_variables(index, resources)
            self._processes.append(
                SharedProcessHandle(*slot, servers)
                if resources.shared_process
                else ProcessHandle(*slot, trial_peers)
            )

    def _discount_suspended_time(self) -> None:
        """Exclude time in which the job was suspended from the stall, idle and job timeouts."""
        gap = time.monotonic() - self._last_poll_time
        self._last_poll_time += gap
        if gap > self._config.tick + _SUSPENSION_SECONDS:
            self._start_time += gap
            self._last_end_time += gap
            for trial in filter(None, (process.trial for process in self._processes)):
                trial.shift_times(gap)

    def _get_read_interval(self) -> float:
        """Return the seconds between reads of the commands. It grows while nothing changes."""
        trials, tick = [process.trial for process in self._processes], self._config.tick
        if any(trial and trial.stage.scheduled for trial in trials):
            return tick
        unchanged_seconds = time.monotonic() - max(self._last_command_time, self._last_end_time)
        backoff = min(unchanged_seconds / 20, _MAX_READ_INTERVAL_SECONDS) if self._task.node else 0
        return max(backoff, tick * (5 if all(trials) else 1))

    def _read_finished_indices(self) -> None:
        """Find the assignments that earlier starts have finished, once the last one has exited."""
        time.sleep(10 * self._config.tick)
        for restart, rank in self._directory.list_journals():
            unfinished = ("interrupted", "done") if rank else ("interrupted",)
            for record in self._directory.open_journal(restart, rank).read():
                if record["e"] == "end" and record["outcome"] not in unfinished:
                    self._finished_indices.add(record["ticket"])

    def _should_exit(self) -> bool:
        """Return whether to exit. The idle timeout covers a controller that has died."""
        if self._has_rank_failed or any(process.trial for process in self._processes):
            return self._has_rank_failed
        if self._task.rank:
            return self._peers[0].closed
        idle_timeout = 2 * (self._config.idle_timeout + self._config.file_delay)
        is_idle = time.monotonic() - self._last_end_time > idle_timeout
        return self._is_quitting or self._stop_request.is_set or is_idle

    def _read_commands(self) -> None:
        self._last_read_time = time.monotonic()
        for command in self._directory.commands.read():
            self._last_command_time = self._last_read_time
            if command["e"] == "run" and self._task.rank == 0:
                if (index := next(self._indices)) not in self._finished_indices:
                    self._queue.append({"e": "assignment", "index": index, "command": command})
            elif command["e"] == "cancel":
                self._cancelled_indices.update(command["indices"])
                self._release_queue(self._cancelled_indices)
            elif command["e"] == "verdict":
                for process in self._processes:
                    if process.trial and process.trial.id == command["trial"]:
                        process.send(command)
            self._is_quitting |= command["e"] == "quit"
            self._is_superseded |= command["e"] == "closed"
        self._is_superseded |= self._directory.commands.is_truncated
        # On a node whose slurmd has died, this task keeps running beside the job's next start.
        next_journal = self._directory.open_journal(self._task.restart + 1, 0)
        self._is_superseded |= self._task.node is not None and next_journal.path.exists()

    def _handle_stop_request(self) -> None:
        if not self._stop_request.is_set:
            return
        if self._stop_time is None:
            self._stop_time = time.monotonic()
            self._writer.add_task_record("leaving")
            for process in self._processes:
                process.send({"e": "interrupt"})
                if self._task.node is None and self._stop_request.is_final:
                    process.signal_trial(signal.SIGTERM)  # As SLURM does, for its own handler.
        if self._stop_request.is_final and self._task.node is None:
            is_overdue = time.monotonic() - self._stop_time > _LOCAL_GRACE_SECONDS
            for process in self._processes:
                if process.trial and (is_overdue or not process.trial.is_resumable):
                    process.kill("interrupted", "stopped on request")

    def _dispatch_assignments(self) -> None:
        """Start queued trials, or release them to other jobs if they would wait or be cut off."""
        if self._queue and not all(process.trial for process in self._processes):
            if time.monotonic() - self._last_read_time > 1:
                self._read_commands()
            if self._is_superseded:
                return
        is_stopping = self._stop_request.is_set or self._is_quitting or self._has_rank_failed
        for process in self._processes:
            if self._queue and not process.trial and not is_stopping:
                if self._has_started_trial and not self._has_time_for(self._queue[0]):
                    self._start_quitting()
                    return self._release_queue()
                for peer in self._peers:
                    with contextlib.suppress(ConnectionError):  # The trial will find it gone.
                        peer.send(self._queue[0])
                self._start_trial(process, self._queue.popleft())
        cutoff = time.monotonic() - 2 * self._config.prefetch_seconds
        if all(process.trial and process.trial.start_time < cutoff for process in self._processes):
            self._release_queue()

    def _receive_assignment(self) -> None:
        """On a rank above 0, start rank 0's next assignment, or detect that it has exited."""
        process, peer = self._processes[0], self._peers[0]
        if process.trial or self._has_rank_failed or not peer.poll():
            return
        try:
            assignment = peer.recv()
        except EOFError, ConnectionError:
            return peer.close()
        self._start_trial(process, assignment)

    def _has_time_for(self, assignment: Assignment) -> bool:
        """Return whether the trial is expected to end before the job's time limit."""
        limit = self._config.resources.time
        required = min(1.5 * (assignment["command"]["longest"] or limit), 0.9 * limit)
        return self._task.node is None or time.monotonic() - self._start_time + required < limit

    def _start_quitting(self) -> None:
        self._is_quitting = True
        self._writer.add_task_record("leaving")

    def _release_queue(self, indices: set[int] | None = None) -> None:
        """Release the queued assignments with `indices`, by default all."""
        assignments, self._queue = self._queue, deque()
        for assignment in assignments:
            if indices is None or assignment["index"] in indices:
                record = _build_record(assignment["index"])
                self._writer.records.append({"e": "end", **record, "outcome": "returned"})
            else:
                self._queue.append(assignment)

    def _start_trial(self, process: ProcessHandle, assignment: Assignment) -> None:
        trial = process.start_trial(assignment, self._config.stages[assignment["command"]["stage"]])
        self._has_started_trial, record = True, _build_record(assignment["index"])
        slot = self._processes.index(process)
        self._writer.records.append(
            {"e": "start", **record, "slot": slot, "log": trial.log_offset, "trial": trial.id}
        )

    def _end_trial(self, process: ProcessHandle, trial: RunningTrial, end: EndMessage) -> None:
        """Record `end`. After a stop request, only a trial known to have finished keeps its own."""
        result = end["result"]
        is_agreed = result["outcome"] == "done" or result.get("error") == "Interrupted"
        if self._peers and result["outcome"] != "done":
            self._read_commands()  # Another rank may have read a `cancel` first.
        if trial.assignment["index"] in self._cancelled_indices and not end["has_finished"]:
            result = {"outcome": "cancelled"}
        elif self._stop_request.is_set and not end["has_finished"]:
            error = result.get("error", "it returned after its job was told to stop")
            result = {"outcome": "interrupted", "error": error}
        record, offset = _build_record(trial.assignment["index"]), process.measure_log()
        self._writer.records.append(
            {
                "e": "end",
                **record,
                "log": offset,
                "megabytes": trial.memory.peak_megabytes,
                **result,
            }
        )
        self._last_end_time = time.monotonic()
        if result.get("files") and trial.has_reported and self._task.rank == 0:
            self._writer.flush()
            directory = self._directory.get_run_directory().get_trial_directory(trial.id)
            with contextlib.suppress(OSError):
                (directory / REPORT_LOG_NAME).unlink()
        if result["outcome"] == "interrupted":
            self._stop_request.set(is_final=False)
        if self._peers and result["outcome"] != "done":
            self._has_rank_failed |= not is_agreed
            self._start_quitting()

    def _poll_process(self, process: ProcessHandle) -> None:
        if (trial := process.trial) is None:
            return
        for message in process.read_messages():
            self._handle_trial_message(trial, message)
        if end := process.pop_end():
            self._end_trial(process, trial, end)
        elif trial.assignment["index"] in self._cancelled_indices:
            process.cancel_trial(trial, _LOCAL_GRACE_SECONDS)
        elif seconds := trial.get_stalled_seconds():
            is_watched = self._task.rank == 0 or trial.has_reported  # Rank 0 may report alone.
            if is_watched:
                process.kill("stalled", f"no report or checkpoint for {seconds:.0f} s")

    def _handle_trial_message(self, trial: RunningTrial, message: TrialMessage) -> None:
        if message["e"] not in ("restored", "resumed", "handler"):  # These start no stall timeout.
            trial.record_message()
        records, points = self._writer.records, self._writer.points
        record = _build_record(trial.assignment["index"])
        if message["e"] in ("saved", "resumed"):
            records.append({"e": "saved", **record})
        elif message["e"] == "handler":
            trial.is_resumable = True
        elif message["e"] == "environment" and message["values"] != self._environment:
            self._environment = message["values"]
            records.append(message)
        elif message["e"] == "restored":
            records.append({"e": "restored", **record, "reports": message["reports"]})
        elif message["e"] == "report":
            step = message["step"]
            points.append(
                {
                    "trial": trial.id,
                    "ticket": trial.assignment["index"],
                    "number": message["number"],
                    "t": int(time.time()),
                    "step": step,
                    "metrics": message["metrics"],
                }
            )
            if "value" in message:
                records.append({"e": "rung", **record, "step": step, "value": message["value"]})
        elif message["e"] == "heartbeat":
            trial.is_resumable |= message["saves"]
            trial.has_reported |= message["step"] is not None
            if self._task.rank == 0 and trial.should_record_progress():
                last_step, metrics = message["step"], message["metrics"]
                records.append(
                    {
                        "e": "progress",
                        **record,
                        "step": last_step,
                        "metrics": metrics,
                        "megabytes": trial.memory.peak_megabytes,
                    }
                )


def run_job(job_path: str) -> int:
    """Supervise the job whose directory is `job_path`, and return the task's exit status."""
    return JobSupervisor(JobDirectory(Path(job_path)), StopRequest().register_handlers()).run()
