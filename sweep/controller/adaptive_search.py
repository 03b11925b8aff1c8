"""Schedulers and searchers, rebuilt from the ledger so that every controller decides the same."""

import pkgutil
from pathlib import Path
from typing import Any

from sweep.errors import RunError, StudyKeyError
from sweep.planning import ray_tune
from sweep.planning.input_files import InputHasher
from sweep.planning.parameters import get_parameter_model
from sweep.state.history import History
from sweep.state.seeded_sweep import SeededSweep
from sweep.store.messages import LedgerRecord, ProposalRecord, StopDecision
from sweep.store.snapshot import import_from_snapshot


class SweepScheduler:
    """The scheduler of one `SeededSweep`."""

    def __init__(self, sweep: SeededSweep, history: History, snapshot: Path) -> None:
        self._sweep, self._history, self._snapshot = sweep, history, snapshot
        # The ledger may also have trials of an earlier study, which are not comparable.
        trial_ids = {node.id for _, node in sweep.trials}
        stored = (r for key in sweep.scheduler_group_ids for r in history.stop_decisions[key])
        self._records = [record for record in stored if record["trial"] in trial_ids]
        self._latest = {r["trial"]: (r["step"], r["stop"]) for r in self._records}
        self._unfinished_ids = set(self._latest)
        self._scheduler = self._replay_records(trial_length=0)

    def _replay_records(self, trial_length: float) -> ray_tune.SchedulerAdapter:
        """Return a scheduler that has seen every report. The stored decisions stand."""
        assert self._sweep.stage.packed_scheduler is not None
        with import_from_snapshot(self._snapshot):
            scheduler = ray_tune.SchedulerAdapter(self._sweep.stage.packed_scheduler, trial_length)
        for record in self._records:
            scheduler.should_stop(record["trial"], record["step"], record["value"])
        return scheduler

    def _update_trial_length(self) -> None:
        """Give the scheduler the last step of the longest finished trial."""
        length = self._scheduler.trial_length
        for trial_id in list(self._unfinished_ids):
            if result := self._history.trials[trial_id].result:
                self._unfinished_ids.remove(trial_id)
                length = max(length, result.last_rung_step if result.ending == "done" else 0)
        if length > self._scheduler.trial_length:
            self._scheduler = self._replay_records(length)

    def decide(
        self, trial_id: str, step: float, value: float, records: list[LedgerRecord]
    ) -> StopDecision:
        """Decide whether the trial stops at `step`, and append a new decision to `records`.

        A step that a resumed trial repeats is not passed to the scheduler again.
        """
        last_step, is_stopped = self._latest.get(trial_id, (None, False))
        decision: StopDecision = {"e": "verdict", "trial": trial_id, "step": step, "stop": False}
        if trial_id in self._sweep.unscheduled_ids:
            return decision
        if last_step is not None and (is_stopped or step <= last_step):
            return decision | {"stop": is_stopped and step >= last_step}
        if self._scheduler.needs_length:
            self._unfinished_ids.add(trial_id)
            self._update_trial_length()
        decision["stop"] = self._scheduler.should_stop(trial_id, step, value)
        self._latest[trial_id] = step, decision["stop"]
        group_id = self._sweep.scheduler_group_id
        self._records.append({**decision, "contest": group_id, "value": value})
        records.append(self._records[-1])
        return decision


class SweepSearcher:
    """The searcher of one `SeededSweep`, and of those that choose together with it.

    It proposes a batch of up to `parallel` points, and receives all of their results, in order,
    before it proposes more. Its proposals therefore do not depend on which trial ends first.
    """

    def __init__(self, sweep: SeededSweep, snapshot: Path) -> None:
        select, members = sweep.stage.select, (m for m in sweep.members if m.plan.search)
        with import_from_snapshot(snapshot):
            self._searcher = ray_tune.SearcherAdapter(sweep.plan, select.metric if select else None)
            self._resolvers = {member: ray_tune.unpack_search(member.plan)[2] for member in members}
            function = (
                None if sweep.stage.command else pkgutil.resolve_name(sweep.stage.version.run)
            )
            self._model = get_parameter_model(function) if function else None
        self._sweep, self._snapshot, self._hasher = sweep, snapshot, InputHasher()
        self._proposals: list[dict[str, Any]] = []
        self._reported_count = 0

    def propose_points(self) -> list[ProposalRecord]:
        """Return the ledger records of the next points. All earlier trials must have ended.

        The search is exhausted if the searcher has every result and proposes nothing.
        """
        proposals, first = self._proposals, min(len(sweep.trials) for sweep in self._resolvers)
        while len(proposals) <= first:
            self._report_results()
            if not self._ask_batch():
                break
        records: list[ProposalRecord] = []
        for sweep in self._resolvers:
            points = [self._resolve_point(values, sweep) for values in proposals[first:]]
            search, last = sweep.search_id, not points
            records.append(
                {"e": "propose", "search": search, "first": first, "points": points, "last": last}
            )
        return records

    def _report_results(self) -> None:
        for index in range(self._reported_count, len(self._proposals)):
            point, _ = self._sweep.trials[index]
            # A proposal differs from the ledger's only if a failed trial has since succeeded.
            is_same = self._resolve_point(self._proposals[index], self._sweep)["key"] == point.key
            self._searcher.tell(index, self._sweep.get_setting_score(index) if is_same else None)
            self._reported_count += 1

    def _ask_batch(self) -> bool:
        """Add the searcher's next batch to the proposals, and return whether it has a point."""
        start, size = len(self._proposals), self._sweep.plan.size
        count = self._sweep.stage.parallel if self._searcher.is_adaptive else size
        for index in range(start, min(start + count, size)):
            try:
                with import_from_snapshot(self._snapshot):  # for a `sample_from` function
                    values = self._searcher.ask(index)
            except StudyKeyError as error:
                raise RunError(f"point {index} of the search is not valid: {error}") from None
            if values is None:
                break
            self._proposals.append(values)
        return len(self._proposals) > start

    def _resolve_point(self, values: dict[str, Any], sweep: SeededSweep) -> dict[str, Any]:
        try:
            return (
                self._resolvers[sweep]
                .resolve_point(self._model, values, self._hasher, set())
                .model_dump()
            )
        except StudyKeyError as error:
            raise RunError(f"the searcher proposed {values}, which is not valid: {error}") from None
