"""Copy finished trials from another run: their records, files, logs and code.

The copies are jobs that have ended, so every reader treats them as the run's own. They are built
beside the run's files, and one rename to `incoming/` commits them.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweep.atomic_write import rename_path, sync_path, write_file
from sweep.errors import StudyError
from sweep.file_system import list_directory, path_exists
from sweep.hashing import hash_values
from sweep.journal import Journal
from sweep.state.history import History
from sweep.state.job_state import Attempt, Job
from sweep.state.usage_index import UsageIndex
from sweep.store.job_config import OUTPUT_NAME
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import LedgerRecord, StopDecisionRecord
from sweep.store.result_files import ResultChecker
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import StoredSnapshot
from sweep.store.usage import UsageFile, UsageRecord

_BATCH_RECORD_COUNT = 10_000


def _append_records(journal: Journal[Any], records: Iterable[Any]) -> None:
    for batch in itertools.batched(records, _BATCH_RECORD_COUNT):
        journal.append(batch, durable=False)


def _copy_entry(source: Path, target: Path, directory: Path, run_path: Path) -> None:
    """Copy `source`, which is in a trial's `directory`, as a writable entry.

    A link within `directory` becomes relative, and one to the rest of `run_path` a copy.
    """
    real_path = Path(os.path.realpath(source))
    if source.is_symlink() and real_path.is_relative_to(directory):
        target.symlink_to(os.path.relpath(real_path, source.parent))
    elif source.is_symlink() and (
        not real_path.is_relative_to(run_path) or directory.is_relative_to(real_path)
    ):
        target.symlink_to(real_path)
    elif real_path.is_dir():
        target.mkdir(stat.S_IMODE(real_path.stat().st_mode) | stat.S_IRWXU)
        for name in list_directory(real_path):
            root = real_path if source.is_symlink() else directory
            _copy_entry(real_path / name, target / name, root, run_path)
    elif real_path.is_file():
        shutil.copy2(real_path, target)
        target.chmod(target.stat().st_mode | stat.S_IWUSR)


def complete_import(run: RunDirectory) -> None:
    """Move a committed import into `run`, whose lease the caller holds. It can be repeated."""
    incoming = RunDirectory(run.incoming)
    if records := list((ledger := incoming.open_ledger()).read()):
        run.open_ledger().append(records)
        ledger.path.unlink()
    for path in sorted(incoming.trials.glob("*/*")):
        run.set_trial_aside(path.name)
        (target := run.get_trial_directory(path.name)).parent.mkdir(parents=True, exist_ok=True)
        rename_path(path, target)
    for name in list_directory(incoming.jobs):
        run.jobs.mkdir(exist_ok=True)
        rename_path(incoming.jobs / name, run.jobs / name)
    shutil.rmtree(incoming.path)


class TrialImport:
    """The copy of the finished trials `trial_ids` from the run of `source` to that of `target`.

    `decisions` are the stop decisions that go with them.
    """

    def __init__(
        self,
        source: History,
        target: History,
        trial_ids: Iterable[str],
        decisions: list[StopDecisionRecord],
    ) -> None:
        self._source, self._target, self._decisions = source, target, decisions
        self._staging = RunDirectory(target.run.path / ".part-incoming")
        self._results = {key: result for key in trial_ids if (result := source.trials[key].result)}
        self._attempts: defaultdict[Job, list[Attempt]] = defaultdict(list)
        for trial_id, result in self._results.items():
            for attempt in source.trials[trial_id].list_contributing_attempts():
                if attempt is result or attempt.outcome != "done":
                    self._attempts[attempt.job].append(attempt)
        target.reserve_batch_numbers()
        batch = self._staging.jobs / str(target.last_batch_number + 1)
        self._directories = {j: JobDirectory(batch / str(i)) for i, j in enumerate(self._attempts)}
        self._indices: dict[Job, dict[int, int]] = {}
        """The new assignment index of each old one."""
        for job, attempts in self._attempts.items():
            indices = sorted({attempt.assignment_index for attempt in attempts})
            self._indices[job] = {old: new for new, old in enumerate(indices)}
        self._shared_usage: defaultdict[Job, dict[UsageRecord, None]] = defaultdict(dict)
        self._shared_sets: dict[int, str] = {}

    def _get_name(self, attempt: Attempt) -> str:
        """Return the name of the copy of `attempt`."""
        index = self._indices[attempt.job][attempt.assignment_index]
        return self._directories[attempt.job].get_attempt_name(attempt.restart, index)

    def add_shared_usage(self, result: Attempt, builders: list[Attempt], usage: UsageIndex) -> None:
        """Count what `builders` have used as used by `result`, since they may not be copied."""
        if id(builders) not in self._shared_sets:
            entries = frozenset[Any]().union(*{usage.get_entries(a) or () for a in builders})
            self._shared_sets[id(builders)] = json.dumps(sorted(entries))
        value = self._shared_sets[id(builders)]
        key, records = hash_values(value), self._shared_usage[result.job]
        records[UsageRecord("", result.code, "set", key, value)] = None
        records[UsageRecord(self._get_name(result), result.code, "end", key, "")] = None

    def assume(self) -> None:
        """Add the trials to the target's history in memory only, for an estimate."""
        target = self._target
        target.trials.update({key: self._source.trials[key] for key in self._results})
        target.jobs.update({str(job.directory.path): job for job in self._attempts})
        for record in self._decisions:
            target.stop_decisions[record["contest"]].append(record)
        for key, points in self._source.proposals.items():
            target.proposals[key] = target.proposals[key] or points

    def commit(self) -> None:
        """Copy the trials. The caller holds the target's lease, and must load its history again.

        Raises:
            StudyError: The source has changed one of the trials meanwhile. No trial was added.
        """
        shutil.rmtree(self._staging.path, ignore_errors=True)
        try:
            for job, directory in self._directories.items():
                directory.path.mkdir(parents=True)
                _append_records(directory.commands, self._iter_commands(job))
                self._copy_journals(job)
                self._copy_usage(job)
            for name in {job.config.code for job in self._directories}:
                self._copy_snapshot(name)
            self._copy_files()
            _append_records(self._staging.open_ledger(), self._iter_ledger_records())
            for path in [*self._staging.path.rglob("*"), self._staging.path]:
                if not path.is_symlink():
                    sync_path(path)
            rename_path(self._staging.path, self._target.run.incoming)
        finally:
            shutil.rmtree(self._staging.path, ignore_errors=True)
        complete_import(self._target.run)

    def _iter_ledger_records(self) -> Iterator[LedgerRecord]:
        for trial_id, result in self._results.items():
            if (own := self._target.trials[trial_id]).attempts:
                yield own.build_reset_record(discard=True)
            if self._source.trials[trial_id].is_cleaned:
                yield {"e": "drop", "trial": trial_id, "attempt": self._get_name(result)}
        yield from self._decisions

    def _build_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return a command's `inputs` with the names that their results have in the target."""
        renamed = {}
        for name, source in inputs.items():
            if result := self._results.get(source["id"]):
                renamed[name] = source | {"attempt": self._get_name(result)}
            elif own := self._target.trials[source["id"]].result:
                renamed[name] = source | {"attempt": own.name}
        return renamed

    def _iter_commands(self, job: Job) -> Iterator[dict[str, Any]]:
        stage_names = {attempt.stage for attempt in self._attempts[job]}
        changes = {
            "name": self._target.run.format_job_name("reused", self._directories[job].label),
            "launch": 0,
            "stages": {name: s for name, s in job.config.stages.items() if name in stage_names},
            "output_name": OUTPUT_NAME,
            "reused_from": job.config.reused_from or str(self._source.run.path),
        }
        indices = itertools.count()
        for command in JobDirectory(job.directory.path).commands.read():
            if command["e"] == "job":
                yield {**command, "brief": job.config.model_copy(update=changes).model_dump()}
            elif command["e"] == "id":
                yield {**command}
            elif command["e"] == "run" and next(indices) in self._indices[job]:
                own_count = self._target.trials[command["trial"]].sequence + 1
                sequence = own_count + command.get("sequence", 0)
                inputs = self._build_inputs(command["inputs"])
                yield {**command, "inputs": inputs, "sequence": sequence}
        yield {"e": "closed", "state": "COMPLETED"}

    def _move_paths(self, value: Any) -> Any:
        """Return the JSON-like `value` with the paths of the source's trials as the target's."""
        if isinstance(value, dict):
            return {key: self._move_paths(item) for key, item in value.items()}
        if not isinstance(value, str) or (root := str(self._source.run.trials)) not in value:
            return value
        pattern = re.escape(root) + r"(/\w\w/\w{16}/)(?:files|\d+-\d+\.\d+\.\d+)"
        return re.sub(pattern, lambda m: f"{self._target.run.trials}{m[1]}{OUTPUT_NAME}", value)

    def _copy_journals(self, job: Job) -> None:
        """Copy the records, curves and logs of the attempts in `job`."""
        source, target, indices = job.directory, self._directories[job], self._indices[job]
        keys = {(attempt.restart, attempt.assignment_index) for attempt in self._attempts[job]}
        trial_ids = {attempt.trial_id for attempt in self._attempts[job]}

        def renumber(journal: Journal[Any], restart: int) -> Iterator[Any]:
            journal.waits_at_holes = False
            for record in journal.read():
                if (restart, record.get("ticket")) in keys:
                    yield record | {"ticket": indices[record["ticket"]]}
                elif "ticket" not in record and ("e" in record or record.get("trial") in trial_ids):
                    yield record

        for restart, rank in source.list_journals():
            records = list(renumber(source.open_journal(restart, rank), restart))
            _append_records(target.open_journal(restart, rank), map(self._move_paths, records))
            for slot in {record["slot"] for record in records if record["e"] == "start"}:
                with contextlib.suppress(FileNotFoundError):
                    paths = (d.get_log_path(restart, rank, int(slot)) for d in (source, target))
                    shutil.copyfile(*paths)
            if rank == 0:
                points = renumber(source.open_curves(restart), restart)
                _append_records(target.open_curves(restart), points)

    def _copy_usage(self, job: Job) -> None:
        names = {attempt.name: self._get_name(attempt) for attempt in self._attempts[job]}
        records, is_damaged = list(self._shared_usage[job]), False
        for path in job.directory.path.glob("*.usage"):
            for record in (file := UsageFile(str(path))).read():
                if record.attempt in names or record.kind not in ("end", "files"):
                    records.append(record._replace(attempt=names.get(record.attempt, "")))
            is_damaged |= file.is_damaged
        if records and not is_damaged:  # Without records, the whole snapshot counts as used.
            UsageFile(str(self._directories[job].path / "0.0.0.usage")).append(*records)

    def _copy_snapshot(self, name: str) -> None:
        """Copy the user's files of a snapshot, to compare them with later versions."""
        if not re.fullmatch("[0-9a-f]{16}", name):
            raise StudyError(f"--reuse: a job of {self._source.run.path} names no snapshot")
        snapshot = StoredSnapshot(self._source.run.code / name)
        directory = self._target.run.code / name
        for path in snapshot.list_own_files():
            target = Path(os.path.normpath(directory / path.relative_to(snapshot.path)))
            is_intact = path.is_file() and not path.is_symlink()
            if is_intact and target.is_relative_to(directory) and not path_exists(target):
                write_file(target, path.read_bytes())
                target.chmod(0o600)

    def _copy_files(self) -> None:
        """Copy each result's `trial.dir`, and check that the source has not changed it since."""
        run, checker, changed_ids = self._source.run, ResultChecker(self._source.run), []
        for trial_id, result in self._results.items():
            if result.has_files and not self._source.trials[trial_id].is_cleaned:
                source = (run.get_trial_directory(trial_id) / result.directory_name).resolve()
                target = self._staging.get_trial_directory(trial_id) / OUTPUT_NAME
                target.parent.mkdir(parents=True)
                _copy_entry(source, target, source, run.path)
                changed_ids += [trial_id] if checker.find_changed_file(target, result.name) else []
        trials = History.load(run).trials
        for trial_id, result in self._results.items():
            trial, is_cleaned = trials[trial_id], self._source.trials[trial_id].is_cleaned
            if (trial.result and trial.result.name, trial.is_cleaned) != (result.name, is_cleaned):
                changed_ids.append(trial_id)
        if changed_ids:
            raise StudyError(
                f"--reuse: trial {changed_ids[0]} of {run.path} changed while it was copied; "
                "repeat the command"
            )
