"""The trials that a study requires. A sweep's trials get their ids once its inputs are selected."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from sweep.hashing import get_key_order, hash_values
from sweep.state.history import History, TrialHistory
from sweep.state.result_reader import ResultReader, get_patience
from sweep.state.seeded_sweep import SeededSweep, TrialNode, TrialStatus
from sweep.state.selection_group import SelectionGroup
from sweep.state.sweep_links import SweepLinker
from sweep.store.cancellations import read_cancelled_keys
from sweep.store.job_directory import JobDirectory
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Point, StagePlan, StudyPlan
from sweep.study.schema import Stop


class _StoredCommand(NamedTuple):
    """The parts of a stored `RunCommand` that its trial's base id omits."""

    stage: str
    key_order: dict[str, Any]


class TrialGraph:
    """The sweeps and trials of a `StudyPlan`, expanded as far as a `History` allows."""

    def __init__(
        self, plan: StudyPlan, history: History, cancelled_keys: frozenset[str] = frozenset()
    ) -> None:
        self.plan, self.history, self.cancelled_keys = plan, history, cancelled_keys
        self.nodes: dict[str, TrialNode] = {}
        self.sweeps: list[SeededSweep] = []
        self.blocked: dict[SeededSweep, TrialNode | None] = {}
        """Sweeps that wait for the ledger: to reset their best trial, whose files were deleted,
        or (None) for their searcher's next points."""
        self._new_nodes: list[TrialNode] = []
        self._stops: dict[str, tuple[str, int]] = {}
        """By trial id, the scheduler group that stopped it and the index of that decision."""
        self._indexed_counts: Counter[str] = Counter()
        self._pending: deque[SeededSweep] = deque()
        linker, reader = SweepLinker(plan), ResultReader(history)
        self._other_signatures: dict[str, list[str]] = {}
        """By stage, its signature under each other `stop.patience` that a job has had."""
        for stage in plan.stages.values():
            self.sweeps += linker.create_sweeps(
                stage, reader if self._compare_settings(stage) else None
            )
        self.advance(*(sweep for sweep in self.sweeps if not sweep.parents))

    def _compare_settings(self, stage: StagePlan) -> bool:
        """Record the other signatures of `stage`, and return whether its results need a reader."""
        run, select = stage.version.run, stage.select
        jobs = self.history.jobs.values()
        stored = [c for job in jobs for c in job.config.stages.values() if c.run == run]
        limits = dict.fromkeys(map(get_patience, stored)) if stage.stop or stage.scheduler else {}
        self._other_signatures[stage.name] = [
            stage.model_copy(update={"stop": Stop(patience=limit)}).signature
            for limit in limits
            if limit != get_patience(stage)
        ]
        if select is None:
            return False
        selects = [config.select for config in stored]
        selects += [other.select for other in self.plan.stages.values() if other.version.run == run]
        has_other_metric = any(other is None or other.metric != select.metric for other in selects)
        return select.at == "best" or has_other_metric or bool(self._other_signatures[stage.name])

    @property
    def has_ended(self) -> bool:
        """Whether every sweep is done or has failed."""
        return all(sweep.state in ("done", "failed") for sweep in self.sweeps)

    def get_failure_reason(self, node: TrialNode) -> str | None:
        """Return why `node` has failed permanently under the plan's `retries`, or None."""
        return node.history.get_failure_reason(self.plan.retries)

    def get_status(self, node: TrialNode, sweep: SeededSweep | None = None) -> TrialStatus:
        """Return the status of `node` that the user sees in `sweep`, by default its first."""
        if result := node.history.result:
            status: TrialStatus = "stopped" if result.ending == "stopped" else "done"
            status = "diverged" if (sweep or node.sweep).get_score(node) is None else status
            node.result_status = node.result_status if sweep else status
            return status
        if node.history.job and any(attempt.outcome is None for attempt in node.history.attempts):
            return "running"
        if self.get_failure_reason(node):
            return "failed"
        return "cancelled" if node.is_cancelled else "waiting"

    def is_cancelled(self, sweep: SeededSweep, point: Point | None) -> bool:
        """Return whether `point` of `sweep` was cancelled before it had an id."""
        return bool(self.cancelled_keys) and sweep.get_plan_key(point) in self.cancelled_keys

    def pop_new_nodes(self) -> list[TrialNode]:
        """Return the unfinished trials that were created or reopened since the last call."""
        nodes, self._new_nodes = self._new_nodes, []
        return nodes

    def pop_blocked(self) -> list[SeededSweep]:
        """Empty `blocked` and return its sweeps, to `advance` once the ledger has been read."""
        sweeps, self.blocked = list(self.blocked), {}
        return sweeps

    def _has_final_outcome(self, node: TrialNode) -> bool:
        trial = node.history
        if node.is_cancelled and not trial.job:
            return True
        return bool(trial.attempts and (trial.result or self.get_failure_reason(node)))

    def update_node(self, node: TrialNode) -> None:
        """Apply a change in the history of `node`. If it has ended, advance its sweeps."""
        if not node.has_ended and self._has_final_outcome(node):
            node.has_ended, sweeps = True, list(node.sweeps)
            for sweep in sweeps:
                sweep.remaining_count -= 1
                if self._get_rerun_id(sweep, node):
                    index = [other for _, other in sweep.trials].index(node)
                    self._replace_truncated_trial(sweep, index)
            self.advance(*sweeps)

    def advance(self, *sweeps: SeededSweep) -> None:
        """Start, expand and finish `sweeps` and their descendants, as far as the history allows."""
        self._pending += sweeps
        while self._pending:
            sweep = self._pending.popleft()
            if sweep.state == "waiting":
                self._start_sweep(sweep)
            if sweep.state == "running" and not (sweep.group and sweep.plan.search):
                self._add_nodes(sweep)
            if sweep.group:
                self._advance_group(sweep.group)
            elif sweep.state == "running" and not sweep.remaining_count:
                self._finish_sweep(sweep)

    def _start_sweep(self, sweep: SeededSweep) -> None:
        states = {parent.state for parent in sweep.parents.values()}
        if sweep.source:
            states.add(sweep.source.state)
        if "failed" in states:
            self._end_sweep(sweep, None)
        elif states <= {"done"}:
            if sweep.source:
                sweep.adopt_choice()
            data_hash = self.plan.data and self.plan.data.digest
            inputs = {name: parent.get_selection_id() for name, parent in sweep.parents.items()}
            sweep.base_hash = hash_values(sweep.stage.signature, sweep.seed, data_hash, inputs)
            sweep.other_base_hashes = tuple(
                hash_values(signature, sweep.seed, data_hash, inputs)
                for signature in self._other_signatures[sweep.stage.name]
            )
            if sweep.stage.scheduler or sweep.plan.search:
                sweep.scheduler_group_id = hash_values(sweep.base_hash, sweep.plan.conditions)
            sweep.state = "running"

    def _add_nodes(self, sweep: SeededSweep) -> None:
        points = self.history.proposals[sweep.search_id] if sweep.plan.search else sweep.plan.points
        first = len(sweep.trials)
        for point in points[first : sweep.plan.size]:
            trial_id = self._compute_trial_id(sweep, point)
            if sweep.other_base_hashes:
                trial_id = self._find_equivalent_trial(sweep, point, trial_id)
            if point.former_keys:
                trial_id = self._find_backfilled_trial(sweep, point, trial_id)
            sweep.trials.append((point, self._attach_node(sweep, point, trial_id)))
        if sweep.stage.scheduler:
            sweep.original_ids.update(node.id for _, node in sweep.trials[first:])
        for index, (_, node) in enumerate(sweep.trials[first:], first):
            for attempt in node.history.attempts:
                if attempt.ending != "done" or sweep.reader:
                    self._replace_truncated_trial(sweep, index)
                    break

    def _find_equivalent_trial(self, sweep: SeededSweep, point: Point, own_id: str) -> str:
        """Return `own_id`, or if that is unused, a trial that its other patience never stopped."""
        trials = self.history.trials
        if sweep.reader and not ((own := trials.get(own_id)) and (own.attempts or own.job)):
            for base_hash in sweep.other_base_hashes:
                other = trials.get(trial_id := self._compute_trial_id(sweep, point, base_hash))
                result = other.result if other else None
                if result and sweep.reader.holds_for_patience(result, sweep.stage):
                    return trial_id
        return own_id

    def _find_backfilled_trial(self, sweep: SeededSweep, point: Point, own_id: str) -> str:
        """Return `own_id`, or the id of a stored trial that lacks backfilled parameters.

        Once `own_id` has been assigned, only a result of an earlier launch replaces it. The choice
        therefore stays the same while both run, as when one variant lacks the parameter.
        """
        former_ids = []
        for key, key_order in point.former_keys:
            former = point.model_copy(update={"key": key, "key_order": key_order})
            former_id = self._compute_trial_id(sweep, former)
            former_ids.append(self._find_equivalent_trial(sweep, former, former_id))
        trials = self.history.trials
        stored = {
            i: t for i in [own_id, *former_ids] if (t := trials.get(i)) and (t.attempts or t.job)
        }
        own = stored.get(own_id, TrialHistory())
        own_jobs = filter(None, [own.job, *(attempt.job for attempt in own.attempts)])
        own_launch = min((job.config.launch for job in own_jobs), default=math.inf)
        end_times = {
            trial_id: result.last_message_time
            for trial_id, trial in stored.items()
            if (result := trial.result) and result.job.config.launch < own_launch
        }
        return min(end_times, key=end_times.__getitem__, default=next(iter(stored), own_id))

    def _compute_trial_id(self, sweep: SeededSweep, point: Point, base_hash: str = "") -> str:
        """Return the id of `point` in `sweep`, or under another `base_hash`.

        The base id omits the order of keys and the stage's name, as every id in format 1 does. A
        trial that is stored under its base id keeps it if its command shows the same computation.
        """
        base_id = hash_values((base_hash or sweep.base_hash) + point.key)
        name = sweep.stage.name if sweep.stage.reads_name else ""
        if not point.key_order and not name:
            return base_id
        command = self._stored_commands.get(base_id) if base_id in self.history.trials else None
        if (
            command
            and name in ("", command.stage)
            and (not point.key_order or command.key_order == get_key_order(point.command_params))
        ):
            return base_id
        return hash_values(f"{base_id} {point.key_order} {name}")

    @cached_property
    def _stored_commands(self) -> dict[str, _StoredCommand]:
        """By trial id, the parts of its latest command that the base id omits."""
        return {
            command["trial"]: _StoredCommand(command["stage"], get_key_order(command["params"]))
            for job in self.history.jobs.values()
            for command in JobDirectory(job.directory.path).commands.read()
            if command["e"] == "run"
        }

    def _attach_node(self, sweep: SeededSweep, point: Point, trial_id: str) -> TrialNode:
        """Return the node of `trial_id`, created if new, and make `sweep` one of its sweeps."""
        if (node := self.nodes.get(trial_id)) is None:
            node = TrialNode(trial_id, point, [], self.history.trials[trial_id])
            node.is_cancelled = trial_id in self.cancelled_keys or self.is_cancelled(sweep, point)
            self.nodes[trial_id], node.has_ended = node, self._has_final_outcome(node)
            if not node.has_ended:
                self._new_nodes.append(node)
        node.sweeps.append(sweep)
        sweep.remaining_count += not node.has_ended
        return node

    def _replace_truncated_trial(self, sweep: SeededSweep, index: int) -> None:
        """Give `sweep` its own trial at `index`, if that one's result does not hold there."""
        while (rerun_id := self._get_rerun_id(sweep, sweep.trials[index][1])) is not None:
            self._replace_trial(sweep, index, rerun_id)

    def _replace_trial(self, sweep: SeededSweep, index: int, trial_id: str) -> None:
        """Give the point `index` of `sweep`, whose trial has ended, the trial `trial_id`."""
        point, node = sweep.trials[index]
        node.sweeps.remove(sweep)
        if not node.sweeps:
            del self.nodes[node.id]
        sweep.trials[index] = point, self._attach_node(sweep, point, trial_id)

    def _get_rerun_id(self, sweep: SeededSweep, node: TrialNode) -> str | None:
        """Return the id under which `sweep` repeats `node`; None if its result holds there."""
        result = node.history.result
        if result and result.ending == "diverged":
            selects = result.job.config.stages[result.stage].select, sweep.stage.select
            old_metric, metric = (select and select.metric for select in selects)
            if old_metric != metric:
                return hash_values(node.id, metric)
        elif result and result.ending == "stopped" and self._is_stopped_by_others(sweep, node):
            return hash_values(node.id, sweep.scheduler_group_id)
        if result and (reader := sweep.reader) and (select := sweep.stage.select):
            if not reader.holds_for_patience(result, sweep.stage):
                return hash_values(node.id, get_patience(sweep.stage))
            if reader.read_result(result, sweep.stage) is None:
                return hash_values(node.id, select.metric, select.mode)
        return None

    def _is_stopped_by_others(self, sweep: SeededSweep, node: TrialNode) -> bool:
        """Return whether `node` was stopped in a comparison with trials that `sweep` lacks.

        The sweep's own decisions outlast a change of its space, unless one point remains.
        """
        decisions = self.history.stop_decisions
        self._index_stops([sweep.scheduler_group_id])
        if node.id not in self._stops:
            self._index_stops(decisions)
        if node.id not in self._stops:  # A reader can see the result before the decision.
            return False
        group_id, position = self._stops[node.id]
        is_own_decision = group_id in sweep.scheduler_group_ids and sweep.plan.size > 1
        if is_own_decision or node.id not in sweep.original_ids:
            return False
        compared_ids = (decisions[group_id][index]["trial"] for index in range(position))
        return not sweep.original_ids.issuperset(compared_ids)

    def _index_stops(self, group_ids: Iterable[str]) -> None:
        """Add the new decisions of the scheduler groups `group_ids` to `_stops`."""
        for group_id in group_ids:
            records = self.history.stop_decisions[group_id]
            for position in range(self._indexed_counts[group_id], len(records)):
                if records[position]["stop"]:
                    self._stops.setdefault(records[position]["trial"], (group_id, position))
            self._indexed_counts[group_id] = len(records)

    def _lacks_points(self, sweep: SeededSweep) -> bool:
        is_incomplete = len(sweep.trials) < sweep.plan.size and not self.is_cancelled(sweep, None)
        return is_incomplete and sweep.search_id not in self.history.exhausted_searches

    def _finish_sweep(self, sweep: SeededSweep) -> None:
        if self._lacks_points(sweep):
            self.blocked[sweep] = None
        elif (best := sweep.find_best()) and best.history.is_cleaned:
            self.blocked[sweep] = best
        else:
            self._end_sweep(sweep, best)

    def _end_sweep(self, sweep: SeededSweep, selected: TrialNode | None) -> None:
        sweep.selected, sweep.state = selected, "done" if selected else "failed"
        self._pending += [*sweep.children, *sweep.followers]

    def _advance_group(self, group: SelectionGroup) -> None:
        """Once no member of `group` has work left, find it more, or make the choice."""
        if group.has_ended or group.is_busy:
            return
        members = group.members
        if all(member.state == "running" for member in members):
            group.id = group.id or hash_values([member.scheduler_group_id for member in members])
            for member in members:
                self._add_nodes(member)
            if not group.is_busy and (lacking := list(filter(self._lacks_points, members))):
                self.blocked[lacking[0]] = None
                return
            self._finish_rivals(group)
            if group.is_busy:
                return
        selections = {member: member.find_best() for member in members}
        if cleaned := {
            m: best for m, best in selections.items() if best and best.history.is_cleaned
        }:
            self.blocked |= cleaned
            return
        group.has_ended = True
        group.is_complete = all(node.history.result for m in members for _, node in m.trials)
        for member, best in selections.items():
            self._end_sweep(member, best)

    def _finish_rivals(self, group: SelectionGroup) -> None:
        """Repeat, without the scheduler, each stopped trial that could change the choice."""
        while not group.is_busy and (rivals := group.list_unfinished_rivals()):
            for member, index in rivals:
                trial_id = hash_values(member.trials[index][1].id, "unscheduled")
                member.unscheduled_ids |= {trial_id}
                self._replace_trial(member, index, trial_id)
                self._replace_truncated_trial(member, index)


def load_graph(run: RunDirectory) -> TrialGraph:
    """Return the graph of the latest launch of `run`."""
    return TrialGraph(run.read_launch().plan, History.load(run), read_cancelled_keys(run))
