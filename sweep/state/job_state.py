"""The state of a job and its attempts, rebuilt from its commands and journals."""

import sys
import time
from dataclasses import dataclass, field
from typing import Any, cast

from slurm.backend import JobKey
from sweep.journal import Journal
from sweep.store.job_config import JobConfig
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import (
    AttemptUpdate,
    Command,
    EndRecord,
    JournalRecord,
    Metrics,
    Outcome,
    ReportsRecord,
    RunCommand,
)
from sweep.terminal_text import escape_control_characters

type InputAttempts = tuple[tuple[str, str], ...]
"""The trial id and attempt name of each input of a trial, direct or indirect, in sorted order."""


def get_input_attempts(command: RunCommand) -> InputAttempts:
    """Return the results that the trial of `command` is made from."""
    return tuple(sorted((source["id"], source["attempt"]) for source in command["inputs"].values()))


@dataclass(slots=True, eq=False)
class Attempt:
    """One start of one trial. The times are Unix times from its job's journal."""

    job: Job
    restart: int
    assignment_index: int
    trial_id: str
    stage: str
    start_time: float
    last_message_time: float
    sequence: int
    """The number of the trial's assignments before this one's."""
    outcome: Outcome | None = None
    error: str | None = None
    ending: str = "done"
    """How a `done` attempt ended: `done`, `diverged`, or `stopped` by a scheduler."""
    has_progressed: bool = False
    """It saved a checkpoint that differs from the previous one."""
    restored_report_count: int | None = None
    """The number of reports behind the checkpoint that it loaded. Format 1 does not record it."""
    has_files: bool = False
    startup_seconds: float = 0.0
    """The time spent on process start and imports, which the process's next trial saves."""
    step: float | None = None
    metrics: Metrics | None = None
    """Its last reported or its returned values. `SeededSweep.get_metrics` applies `select.at`."""
    last_rung_step: float = 0
    """The step of its latest report to a scheduler."""
    reports: ReportsRecord | None = None
    environment: dict[str, str] | None = None
    damaged_input: str | None = None
    """With the outcome `input`, the id of the upstream trial."""
    is_overwritten: bool = False
    """Its job was requeued and started the trial again, in the same directory."""
    node: str | None = None
    """SLURM's name for the node of the rank that ended it."""
    peak_megabytes: int = 0
    """The peak memory of its largest rank; 0 if that was not recorded."""

    @property
    def name(self) -> str:
        """The name that identifies it in the ledger."""
        return self.job.directory.get_attempt_name(self.restart, self.assignment_index)

    @property
    def directory_name(self) -> str:
        """The name of its `trial.dir`, in its trial's directory."""
        return self.job.config.output_name or self.name

    @property
    def code(self) -> str:
        """The fingerprint of the stage code that it ran."""
        return self.job.config.stages[self.stage].code

    @property
    def seconds(self) -> float:
        """Its duration so far."""
        seconds = self.last_message_time - self.start_time
        return seconds if seconds > 0 else 0.0

    @property
    def device_seconds(self) -> float:
        """Its GPU time if the job has GPUs, and otherwise its core time."""
        return self.seconds * self.job.devices_per_trial


@dataclass
class JobUpdates:
    """The changes found by one read of the jobs' files."""

    started: list[Attempt] = field(default_factory=list)
    ended: list[Attempt] = field(default_factory=list)
    reassigned: list[str] = field(default_factory=list)
    """The ids of the trials that a job was assigned or has released."""
    assigned: list[tuple[str, int, InputAttempts]] = field(default_factory=list)
    """The trial id, sequence number and inputs of each new assignment."""
    rungs: list[tuple[Attempt, float, float]] = field(default_factory=list)
    """The attempt, step and value of each report to a scheduler."""


class Job:
    """One job's assignments and attempts. Its times come from `time.monotonic`."""

    def __init__(self, directory: JobDirectory, config: JobConfig) -> None:
        self.directory, self.config = directory, config
        directory.commands.waits_at_holes = False
        self.key: JobKey = (config.name, int(directory.path.name))
        self.id: str | None = None
        self.final_state: str | None = None
        """The backend's state in which it ended, once a controller has closed it."""
        self.restart = -1
        """The number of its latest start; -1 before the first."""
        self.is_queued = self.has_new_commands = True
        self.has_quit_command = self.is_stopping = self.has_exited = False
        self.is_damaged = False
        """Its file of commands has lost records, so the index of a later assignment is unknown."""
        self.nodes: dict[tuple[int, int], str] = {}
        """By restart and rank."""
        self.assignments: list[tuple[str, str]] = []
        """The trial id and stage of each assignment, by assignment index."""
        self.assigned_indices: set[int] = set()
        """The assignments that it has not released."""
        self.cancelled_indices: set[int] = set()
        self.running: dict[int, Attempt] = {}
        self.attempts: dict[tuple[int, int], Attempt] = {}
        """By restart and assignment index."""
        self._sequences: list[int] = []
        self._foreign_attempts: set[tuple[int, int]] = set()
        """The attempts that started another trial than the assignment with their index names."""
        self._closing_state: str | None = None
        self._requeued_restart: int | None = None
        self._last_message_time = self._last_read_time = time.monotonic()
        self._journals: dict[tuple[int, int], Journal[JournalRecord]] = {}
        self._libraries: dict[str, str] = {}
        self._environments: dict[str, dict[str, str]] = {}
        """By stage, and shared between attempts to save memory."""

    @property
    def devices_per_trial(self) -> float:
        """The GPUs that each trial uses if it has GPUs, and otherwise the cores."""
        request = self.config.resources
        gpus = request.gpu_count * self.config.gpu_group_count / request.pack
        return request.ranks * (gpus or request.cpus / request.trials_per_process)

    @property
    def device_seconds(self) -> float:
        """The sum of its attempts' `device_seconds`; 0 if it ran in another run."""
        if self.config.reused_from:
            return 0.0
        return self.devices_per_trial * sum(attempt.seconds for attempt in self.attempts.values())

    def list_assignments(self) -> list[tuple[str, str]]:
        """Return the trial id and stage of each assignment that it has not released."""
        return [self.assignments[index] for index in self.assigned_indices]

    def send(self, *commands: Command) -> None:
        """Append `commands` to the job's file. They change this object at the next `read`."""
        self.has_new_commands = True
        self.directory.commands.append(commands)

    def is_read_due(self) -> bool:
        """Return whether to read the journals. An inactive job's are read less often."""
        now = time.monotonic()
        interval = min((now - self._last_message_time) / 20, 10 * self.config.tick)
        return now - self._last_read_time >= interval

    def list_open_files(self) -> list[Journal[Any]]:
        """Return its commands, and the journals that it has read."""
        return [self.directory.commands, *self._journals.values()]

    def read(self, updates: JobUpdates, *, journals: bool = True) -> None:
        """Apply the new commands and, with `journals`, the new records; add to `updates`."""
        self._read_commands(updates)
        final_state = self._closing_state
        if journals or final_state:
            self._read_journals(updates, is_final=final_state is not None)
        if self._requeued_restart == self.restart:
            self.is_queued = True
            self._end_running_attempts("REQUEUED", updates)
        self._requeued_restart = None
        self.has_new_commands = self._closing_state != final_state
        if final_state:
            self.final_state = final_state
            self._end_running_attempts(final_state, updates)
            for index in sorted(self.assigned_indices):
                self._release_assignment(index, updates)

    def _read_commands(self, updates: JobUpdates) -> None:
        commands, now = self.directory.commands, time.monotonic()
        for command in commands.read():
            self._last_message_time = now
            if command["e"] == "run":
                if not commands.damaged_line_count:
                    self._add_assignment(command, updates)
            elif command["e"] == "id":
                self.id = command["id"]
            elif command["e"] == "quit":
                self.has_quit_command = True
            elif command["e"] == "cancel":
                self.cancelled_indices.update(command["indices"])
            elif command["e"] == "requeued":
                self._requeued_restart = command["restart"]
            elif command["e"] == "closed":
                self._closing_state = command["state"]
        self.is_damaged |= commands.damaged_line_count > 0

    def _add_assignment(self, command: RunCommand, updates: JobUpdates) -> None:
        trial_id, sequence = command["trial"], command.get("sequence", 0)
        self.assigned_indices.add(len(self.assignments))
        self.assignments.append((trial_id, sys.intern(command["stage"])))
        self._sequences.append(sequence)
        updates.reassigned.append(trial_id)
        inputs = get_input_attempts(command) if command["inputs"] else ()
        updates.assigned.append((trial_id, sequence, inputs))

    def _read_journals(self, updates: JobUpdates, *, is_final: bool) -> None:
        self._last_read_time = time.monotonic()
        for restart, rank in self.directory.list_journals():
            if (journal := self._journals.get((restart, rank))) is None:
                journal = self._journals[restart, rank] = self.directory.open_journal(restart, rank)
            journal.waits_at_holes = not is_final
            for record in journal.read():
                if record["e"] != "progress":
                    self._last_message_time = self._last_read_time
                if restart > self.restart:
                    self._end_running_attempts("REQUEUED", updates)
                    self.restart = restart
                    self.is_queued = self.is_stopping = self.has_exited = False
                if "ticket" in record:
                    self._apply_attempt_record(record, restart, rank, updates)  # type: ignore[arg-type]
                else:
                    self._apply_task_record(record, restart, rank)

    def _apply_task_record(self, record: JournalRecord, restart: int, rank: int) -> None:
        if record["e"] == "hello":
            if node := cast(str | None, record.get("node")):
                self.nodes[restart, rank] = node
        elif record["e"] in ("leaving", "bye") and restart == self.restart:
            self.is_stopping = True
            self.has_exited |= record["e"] == "bye" and rank == 0
        elif record["e"] == "environment":
            self._libraries, self._environments = record["values"], {}

    def _apply_attempt_record(
        self, record: AttemptUpdate, restart: int, rank: int, updates: JobUpdates
    ) -> None:
        if record["e"] == "end" and record["outcome"] == "returned":
            return self._release_assignment(record["ticket"], updates)
        attempt = self.attempts.get((restart, record["ticket"]))
        if not (attempt := attempt or self._add_attempt(record, restart, updates)):
            return
        if "megabytes" in record and record["megabytes"] > attempt.peak_megabytes:  # type: ignore[typeddict-item]
            attempt.peak_megabytes = record["megabytes"]  # type: ignore[typeddict-item]
        if record["e"] == "end":
            self._end_attempt(attempt, record, rank, updates)
        elif rank == 0 and attempt.outcome != "done":
            attempt.last_message_time = record["t"]
            attempt.has_progressed |= record["e"] == "saved"
            if record["e"] == "progress":
                attempt.step, attempt.metrics = record["step"], record["metrics"]
            elif record["e"] == "restored":
                attempt.restored_report_count = record["reports"]
            elif record["e"] == "rung":
                attempt.last_rung_step = record["step"]
                updates.rungs.append((attempt, record["step"], record["value"]))

    def _add_attempt(
        self, record: AttemptUpdate, restart: int, updates: JobUpdates
    ) -> Attempt | None:
        """Create and return the attempt of `record`; None if its command is lost."""
        index, timestamp = record["ticket"], record["t"]
        if index >= len(self.assignments):  # The command may have been written during this read.
            self._read_commands(updates)
        trial_id, stage = self.assignments[index] if index < len(self.assignments) else ("", "")
        if not trial_id or record.get("trial", trial_id) != trial_id:
            self._foreign_attempts.add((restart, index))
            self.is_damaged = True
        if self.is_damaged and (restart, index) in self._foreign_attempts:
            return None
        sequence = self._sequences[index]
        attempt = Attempt(self, restart, index, trial_id, stage, timestamp, timestamp, sequence)
        self.attempts[restart, index] = attempt
        updates.started.append(attempt)
        if restart == self.restart:
            self.running[index] = attempt
        else:
            attempt.outcome = "interrupted"
        if self.restart and "trial" in record:  # In format 1, each attempt has its own directory.
            self._mark_overwritten_attempts(index, updates)
        return attempt

    def _mark_overwritten_attempts(self, index: int, updates: JobUpdates) -> None:
        """Make the last start of assignment `index` the only one that can give a result."""
        attempts = (self.attempts.get((restart, index)) for restart in range(self.restart + 1))
        *earlier_attempts, _ = filter(None, attempts)
        for attempt in earlier_attempts:
            attempt.is_overwritten = True
        if index in self.running:
            self.assigned_indices.add(index)
        updates.reassigned.append(self.assignments[index][0])

    def _end_attempt(
        self, attempt: Attempt, end: EndRecord, rank: int, updates: JobUpdates
    ) -> None:
        """Apply `end`. One rank's failure overrides the interruption that the others record."""
        outcome, index = end["outcome"], attempt.assignment_index
        if attempt.outcome not in (None, "interrupted") or attempt.outcome == outcome:
            return
        if outcome == "done" and rank:
            return
        if attempt.stage not in self._environments:
            self._environments[attempt.stage] = self._libraries | {"code": attempt.code}
        attempt.outcome, attempt.last_message_time = outcome, end["t"]
        attempt.environment = self._environments[attempt.stage]
        attempt.node = self.nodes.get((attempt.restart, rank))
        attempt.error = escape_control_characters(end["error"]) if "error" in end else None
        attempt.damaged_input = end.get("input")
        if outcome == "done":
            attempt.metrics, attempt.ending = end["metrics"], end["ending"]
            attempt.has_files, attempt.reports = end["files"], end.get("reports")
            attempt.startup_seconds = max(0.0, attempt.seconds - end["busy"])
        elif outcome != "interrupted" and rank and attempt.error:
            attempt.error = f"rank {rank}: {attempt.error}"
        updates.ended.append(attempt)
        if self.running.get(index) is attempt:
            del self.running[index]
        # An interrupted trial stays assigned, because SLURM may requeue its job.
        if outcome != "interrupted" and index not in self.running:
            self._release_assignment(index, updates)
        self.is_stopping |= outcome != "done" and self.config.resources.ranks > 1

    def _end_running_attempts(self, state: str, updates: JobUpdates) -> None:
        for attempt in self.running.values():
            attempt.outcome, attempt.error = "interrupted", f"its job ended as {state}"
            if state == "OUT_OF_MEMORY":
                attempt.outcome = "memory"
                attempt.error = "its job ran out of memory; raise resources.memory"
            updates.ended.append(attempt)
        self.running.clear()

    def _release_assignment(self, index: int, updates: JobUpdates) -> None:
        if index in self.assigned_indices:
            self.assigned_indices.remove(index)
            updates.reassigned.append(self.assignments[index][0])
