"""A run's jobs, attempts and decisions, rebuilt from its journals and its ledger.

A controller learns even its own actions by reading them back, so its state equals the state that
its successor will load.

A trial has one directory, and a repeated training can give another model. Two rules keep a score
with the files that it belongs to: only a trial's latest start can be its result, and a result
counts only while the attempts that it was made from are still their trials' results.
"""

import contextlib
import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from sweep.journal import Journal
from sweep.state.job_state import Attempt, InputAttempts, Job, JobUpdates
from sweep.state.retry_policy import get_failure_reason
from sweep.store.job_config import read_job_config
from sweep.store.job_directory import JobDirectory, get_job_path, list_job_directories
from sweep.store.messages import LedgerRecord, ResetRecord, StopDecisionRecord
from sweep.store.run_directory import RunDirectory, list_numbered_entries
from sweep.store.study_plan import Point


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector, which takes a third of the time of loading a large run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(slots=True)
class TrialHistory:
    """One trial's attempts, and the ledger's decisions about them."""

    attempts: list[Attempt] = field(default_factory=list)
    job: Job | None = None
    """The job that it is assigned to."""
    accepted_attempt: str | None = None
    """The attempt whose result counts, if several are done."""
    ignored_attempts: frozenset[str] = frozenset()
    """Attempts that count neither as a failure nor as a result."""
    discarded_attempts: frozenset[str] = frozenset()
    """The ignored attempts whose files and checkpoints are not used either."""
    is_cleaned: bool = False
    """`clean` has deleted the result's files."""
    sequence: int = -1
    """The sequence number of its latest assignment; -1 before the first."""
    inputs: InputAttempts = ()
    """The inputs of its latest assignment."""
    has_outdated_inputs: bool = False
    """One of `inputs` is no longer its trial's result, so no attempt counts."""
    result: Attempt | None = None
    """The attempt whose metrics and files are the trial's result. `History` keeps it current."""

    @property
    def counted_attempts(self) -> list[Attempt]:
        """The attempts that are not ignored."""
        if self.has_outdated_inputs:
            return []
        ignored = self.ignored_attempts
        return [a for a in self.attempts if a.name not in ignored] if ignored else self.attempts

    def has_kept_checkpoint(self, attempt: Attempt) -> bool:
        """Return whether a checkpoint of the ignored `attempt` has outlasted its reset."""
        if not attempt.has_progressed or attempt.name in self.discarded_attempts:
            return False
        return all(a.outcome != "done" for a in self.attempts if a.name in self.ignored_attempts)

    def list_contributing_attempts(self) -> list[Attempt]:
        """Return the attempts whose work may be part of its result."""
        ignored = self.ignored_attempts
        return [a for a in self.attempts if a.name not in ignored or self.has_kept_checkpoint(a)]

    def find_result(self) -> Attempt | None:
        """Return the attempt that is the result, provided that the inputs are current."""
        result, accepted_name = None, self.accepted_attempt
        accepted_name = None if accepted_name in self.ignored_attempts else accepted_name
        for attempt in self.attempts:
            if attempt.outcome == "done" and (name := attempt.name) not in self.ignored_attempts:
                if attempt.sequence < self.sequence or attempt.is_overwritten:
                    accepted_name = None if name == accepted_name else accepted_name
                elif name == accepted_name:
                    return attempt
                else:
                    result = result or attempt
        return None if accepted_name else result

    @property
    def has_lost_result(self) -> bool:
        """Whether the ledger has accepted an attempt that no journal shows as done."""
        if self.accepted_attempt is None:
            return False
        done_names = (attempt.name for attempt in self.attempts if attempt.outcome == "done")
        return self.accepted_attempt not in done_names

    @property
    def has_discarded_files(self) -> bool:
        """Whether the last attempt in its directory is discarded, or was done and is reset."""
        if not self.ignored_attempts or not self.attempts:
            return False
        last = max(self.attempts, key=lambda attempt: (attempt.sequence, attempt.restart))
        is_done = last.outcome == "done"
        return last.name in (self.ignored_attempts if is_done else self.discarded_attempts)

    @property
    def busy_seconds(self) -> float:
        """The duration of the counted attempts, without process start and imports."""
        return sum(attempt.seconds - attempt.startup_seconds for attempt in self.counted_attempts)

    def get_failure_reason(self, retries: int) -> str | None:
        """Return why the trial has failed permanently; None if it has not."""
        if self.job or self.result:
            return None
        attempts = sorted(self.counted_attempts, key=lambda attempt: attempt.start_time)
        return get_failure_reason(attempts, retries)

    def build_reset_record(self, *, discard: bool = False) -> ResetRecord:
        """Return the ledger record that makes the trial run again. It must have an attempt.

        With `discard`, it starts with an empty directory.
        """
        trial_id, names = self.attempts[0].trial_id, [attempt.name for attempt in self.attempts]
        record: ResetRecord = {"e": "forgive", "trial": trial_id, "attempts": names}
        if discard:
            record["discard"] = True
        return record

    def is_reset_applied(self, record: ResetRecord) -> bool:
        """Return whether `record` would change nothing."""
        names = self.discarded_attempts if record.get("discard") else self.ignored_attempts
        return names.issuperset(record["attempts"])


class History:
    """The state of a run's jobs and trials, as far as `refresh` has read."""

    def __init__(self, run: RunDirectory) -> None:
        self.run, self.ledger = run, run.open_ledger()
        self.trials: defaultdict[str, TrialHistory] = defaultdict(TrialHistory)
        self.jobs: dict[str, Job] = {}
        self.open_jobs: dict[str, Job] = {}
        self.proposals: defaultdict[str, list[Point]] = defaultdict(list)
        self.exhausted_searches: set[str] = set()
        self.stop_decisions: defaultdict[str, list[StopDecisionRecord]] = defaultdict(list)
        """By scheduler group id."""
        self.last_batch_number = 0
        self.is_consistent = True
        """False once an exception, such as KeyboardInterrupt, has cut `refresh` short."""
        self.revision = 0
        """Increases when a result is withdrawn, which outdates a graph of this history."""
        self._input_sets: dict[InputAttempts, InputAttempts] = {}
        """Each distinct value, which its trials share to save memory."""
        self._missing_inputs: set[tuple[str, str]] = set()
        """The inputs that were not results when last checked. A journal may show them later."""

    @classmethod
    def load(cls, run: RunDirectory) -> Self:
        """Return the complete history of `run`."""
        history = cls(run)
        with pause_garbage_collection():
            history.discover_jobs()
            history.refresh()
        return history

    def discover_jobs(self) -> None:
        """Add the jobs that are in the run directory."""
        self.last_batch_number = max(
            [self.last_batch_number, *list_numbered_entries(self.run.jobs)]
        )
        for directory in list_job_directories(self.run):
            self.add_job(directory)

    def add_job(self, directory: JobDirectory) -> None:
        """Add the job in `directory`, if it is new and its configuration has been written."""
        if directory.label not in self.jobs and (config := read_job_config(directory)):
            self.jobs[directory.label] = self.open_jobs[directory.label] = Job(directory, config)

    def refresh(self, *, journals: bool = True) -> tuple[JobUpdates, list[LedgerRecord]]:
        """Read the ledger, the commands and, with `journals`, the journals; return what is new."""
        updates, trials = JobUpdates(), self.trials
        was_consistent, self.is_consistent = self.is_consistent, False
        records = self._read_ledger()
        for label, job in list(self.open_jobs.items()):
            offset = len(updates.reassigned)
            if (is_due := journals and job.is_read_due()) or job.has_new_commands:
                job.read(updates, journals=is_due)
            if trial_ids := dict.fromkeys(updates.reassigned[offset:]):
                assigned_ids = {trial_id for trial_id, _ in job.list_assignments()}
                for trial_id in trial_ids:
                    if trial_id in assigned_ids:
                        trials[trial_id].job = job
                    elif (trial := trials[trial_id]).job is job:
                        trial.job = None
            if job.final_state:
                del self.open_jobs[label]
        for attempt in updates.started:
            trials[attempt.trial_id].attempts.append(attempt)
        changed_ids = [*updates.reassigned, *(attempt.trial_id for attempt in updates.ended)]
        changed_ids += (r["trial"] for r in records if r["e"] in ("accept", "forgive"))
        self._apply_assignments(updates)
        self._update_results(
            dict.fromkeys(changed_ids)
        )  # A set's order would miss the CPU's cache.
        self.is_consistent = was_consistent
        return updates, records

    def find_lost_results(self) -> dict[str, str]:
        """Return the name of each accepted attempt that no journal shows as done, by trial id."""
        lost = ((key, t) for key, t in self.trials.items() if not t.result and t.has_lost_result)
        return {trial_id: trial.accepted_attempt or "" for trial_id, trial in lost}

    def describe_lost_results(self) -> list[str]:
        """Return a line for each job whose files lack an accepted result."""
        counts = Counter(get_job_path(self.run, name) for name in self.find_lost_results().values())
        return [f"{path} has lost the results of {count} trials" for path, count in counts.items()]

    def reset_trials(self, records: Iterable[ResetRecord]) -> None:
        """Append to the ledger those of `records` that it lacks, and apply them."""
        if new := [r for r in records if not self.trials[r["trial"]].is_reset_applied(r)]:
            self.ledger.append(new)
            self._read_ledger()
            self._update_results(record["trial"] for record in new)

    def assume_resets(self, records: Iterable[ResetRecord]) -> None:
        """Apply `records` to this object only. It must not write to the ledger afterwards."""
        new = [r for r in records if not self.trials[r["trial"]].is_reset_applied(r)]
        self._apply_records(new)
        self._update_results(record["trial"] for record in new)

    def _read_ledger(self) -> list[LedgerRecord]:
        self._apply_records(records := list(self.ledger.read()))
        return records

    def _apply_records(self, records: Sequence[LedgerRecord]) -> None:
        """Apply `records`, without the stop decisions on a trial from before it was discarded."""
        discard_indices = {
            record["trial"]: index
            for index, record in enumerate(records)
            if record["e"] == "forgive" and record.get("discard")
        }
        for decisions in self.stop_decisions.values() if discard_indices else ():
            decisions[:] = [
                record for record in decisions if record["trial"] not in discard_indices
            ]
        for index, record in enumerate(records):
            if record["e"] != "verdict" or index > discard_indices.get(record["trial"], -1):
                self._apply_record(record)

    def list_open_files(self) -> list[Journal[Any]]:
        """Return the ledger, and the commands and journals of each open job."""
        jobs = self.open_jobs.values()
        return [self.ledger, *(journal for job in jobs for journal in job.list_open_files())]

    def _apply_assignments(self, updates: JobUpdates) -> None:
        for trial_id, sequence, inputs in updates.assigned:
            if sequence >= (trial := self.trials[trial_id]).sequence:
                trial.sequence, trial.inputs = sequence, self._input_sets.setdefault(inputs, inputs)

    def _update_results(self, changed_ids: Iterable[str]) -> None:
        """Find the result of each trial in `changed_ids`, and of the trials made from them."""
        is_current: dict[InputAttempts, bool] = {}
        affects_descendants = False
        for trial_id in changed_ids:
            previous = (trial := self.trials[trial_id]).result
            self._update_result(trial, is_current)
            if previous:
                affects_descendants |= trial.result is not previous
            elif trial.result and self._missing_inputs:
                affects_descendants |= (trial_id, trial.result.name) in self._missing_inputs
        if affects_descendants:
            self.revision += 1
            for trial in [trial for trial in self.trials.values() if trial.inputs]:
                self._update_result(trial, is_current)

    def _update_result(self, trial: TrialHistory, is_current: dict[InputAttempts, bool]) -> None:
        if trial.inputs and trial.inputs not in is_current:
            is_current[trial.inputs] = True
            for trial_id, name in trial.inputs:
                if (result := self.trials[trial_id].find_result()) is None or result.name != name:
                    is_current[trial.inputs] = False
                    self._missing_inputs.add((trial_id, name))
        trial.has_outdated_inputs = not is_current.get(trial.inputs, True)
        trial.result = None if trial.has_outdated_inputs else trial.find_result()

    def reserve_batch_numbers(self) -> None:
        """Raise `last_batch_number` past deleted jobs, so that no attempt's name is used twice."""
        names = {name for inputs in self._input_sets for _, name in inputs}
        for trial in self.trials.values():
            names.update(trial.ignored_attempts)
            if trial.accepted_attempt and not trial.result:
                names.add(trial.accepted_attempt)
        numbers = (int(name.partition("-")[0]) for name in names)
        self.last_batch_number = max(self.last_batch_number, max(numbers, default=0))

    def _apply_record(self, record: LedgerRecord) -> None:
        if record["e"] == "accept":
            self.trials[record["trial"]].accepted_attempt = record["attempt"]
        elif record["e"] == "drop":
            self.trials[record["trial"]].is_cleaned = True
        elif record["e"] == "forgive":
            trial = self.trials[record["trial"]]
            trial.ignored_attempts |= frozenset(record["attempts"])
            if record.get("discard"):
                trial.discarded_attempts |= frozenset(record["attempts"])
            trial.accepted_attempt, trial.is_cleaned = None, False
        elif record["e"] == "propose":
            points = map(Point.model_validate, record["points"])
            self.proposals[record["search"]][record["first"] :] = points
            if record["last"]:
                self.exhausted_searches.add(record["search"])
        elif record["e"] == "verdict":
            self.stop_decisions[record["contest"]].append(record)
