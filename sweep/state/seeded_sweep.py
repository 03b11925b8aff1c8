"""The nodes of a `TrialGraph`: a trial, and the trials of one sweep at one seed."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from sweep.hashing import hash_values
from sweep.state.history import TrialHistory
from sweep.state.result_reader import Reading, ResultReader
from sweep.state.selection_group import SelectionGroup
from sweep.store.messages import Metrics, format_input_name
from sweep.store.study_plan import Point, StagePlan, Sweep
from sweep.study.schema import SEED

type TrialStatus = Literal[
    "done", "stopped", "diverged", "failed", "running", "waiting", "cancelled"
]


@dataclass(slots=True, eq=False)
class TrialNode:
    """One trial. Sweeps that require the same computation share a node."""

    id: str
    point: Point
    sweeps: list[SeededSweep]
    history: TrialHistory
    has_ended: bool = False
    """It has a result, or has failed permanently."""
    is_cancelled: bool = False
    """It counts as ended without a result, once no job has it."""
    result_status: TrialStatus | None = None
    """The cached status, once it has a result."""

    @property
    def sweep(self) -> SeededSweep:
        """The first sweep that required this trial."""
        return self.sweeps[0]

    def format_label(self) -> str:
        """Return the stage, seed, conditions and swept values on one line."""
        items = self.point.values.items()
        values = (f"{n}={v:.4g}" if isinstance(v, float) else f"{n}={v}" for n, v in items)
        return " ".join([self.sweep.format_label(), *values])


@dataclass(slots=True, eq=False)
class SeededSweep:
    """One `Sweep` at one seed, from whose trials one is selected."""

    stage: StagePlan
    plan: Sweep
    seed: int
    """The seed that its trials receive: 0 in a stage that runs once for all seeds."""
    parents: dict[str, SeededSweep]
    """By stage name, or by `format_input_name` for the items of a gathered stage."""
    reader: ResultReader | None
    """None if each of the stage's results counts as it is stored."""
    children: list[SeededSweep] = field(default_factory=list)
    state: Literal["waiting", "running", "done", "failed"] = "waiting"
    base_hash: str = ""
    """The hash of what its trials share: stage signature, seed, data and inputs."""
    other_base_hashes: tuple[str, ...] = ()
    """Its `base_hash` under each other `stop.patience` that the run has had."""
    scheduler_group_id: str = ""
    """The id of the set of trials that a scheduler compares; empty without scheduler or search."""
    trials: list[tuple[Point, TrialNode]] = field(default_factory=list)
    original_ids: set[str] = field(default_factory=set)
    """With a scheduler, the ids of its trials before any was replaced."""
    remaining_count: int = 0
    selected: TrialNode | None = None
    source: SeededSweep | None = None
    """The sweep of its `params_from` stage. Trial ids depend only on the values from it."""
    followers: tuple[SeededSweep, ...] = ()
    """The sweeps whose `source` it is."""
    point_offset: int = 0
    """The index of its first point in the stored `Sweep`, which has points for each choice."""
    group: SelectionGroup | None = None
    unscheduled_ids: frozenset[str] = frozenset()
    """Its trials that repeat a stopped one to its end, and that a scheduler must not stop."""

    @property
    def reported_seed(self) -> int | None:
        """The seed to show; None in a stage that runs once for all seeds."""
        return None if self.stage.seeds == [] else self.seed

    @property
    def members(self) -> list[SeededSweep]:
        """The sweeps that choose one setting together with it, itself included."""
        return self.group.members if self.group else [self]

    @property
    def is_complete(self) -> bool:
        """Whether it is done, and every trial that its parameters were chosen from has a result."""
        if self.state != "done" or (self.source and not self.source.is_complete):
            return False
        if self.group:
            return self.group.is_complete
        return all(node.history.result for _, node in self.trials)

    @property
    def search_id(self) -> str:
        """The id under which the ledger stores its searcher's proposals."""
        select = self.stage.select and dict(self.stage.select)
        if select and select["at"] != "best":
            del select["at"]
        if select and select.pop("over") and self.group:
            select["over"] = self.group.id
        return hash_values(self.scheduler_group_id, self.plan.search, select)

    @property
    def scheduler_group_ids(self) -> list[str]:
        """The ids of its scheduler group under each other `stop.patience`, and then its own."""
        other_ids = [hash_values(other, self.plan.conditions) for other in self.other_base_hashes]
        return [*other_ids, self.scheduler_group_id]

    def list_dependencies(self) -> list[SeededSweep]:
        """Return the sweeps that must run for it to end: its parents, source and fellow members."""
        others = (member for member in self.members if member is not self)
        return [*self.parents.values(), *filter(None, [self.source]), *others]

    def adopt_choice(self) -> None:
        """Narrow `plan` to the parameters that `source` has chosen."""
        source, plan = self.source, self.plan
        assert source is not None and source.selected is not None
        index = [node for _, node in source.trials].index(source.selected)
        changes: dict[str, Any]
        if plan.search:
            values = source.trials[index][0].values
            changes = {"inherited": values, "search": hash_values(plan.search, values)}
        else:
            index += source.point_offset
            self.point_offset, end = plan.block_offsets[index : index + 2]
            changes = {
                "points": plan.points[self.point_offset : end],
                "size": end - self.point_offset,
            }
        self.plan = plan.model_copy(update=changes)

    def _varies_in(self, names: Collection[str]) -> bool:
        """Return whether `names` has one of its conditions, or `seed` while it has one."""
        has_seed = SEED in names and self.reported_seed is not None
        return has_seed or any(name in self.plan.conditions for name in names)

    def get_ancestors(self) -> dict[str, SeededSweep]:
        """Return the sweep of each upstream stage, direct or indirect, that has a selection.

        A stage that varies in what was gathered on the way has several, under `format_input_name`.
        """
        ancestors: dict[str, SeededSweep] = {}
        pending, visited = [([self], self.stage.gather)], set[str]()
        for sweeps, gathered in pending:
            by_stage: dict[str, dict[SeededSweep, None]] = {}
            for parent in (parent for sweep in sweeps for parent in sweep.parents.values()):
                if parent.selected and parent.stage.name not in visited:
                    by_stage.setdefault(parent.stage.name, {})[parent] = None
            visited.update(by_stage)
            for name, (first, *others) in by_stage.items():
                parents = [first, *others]
                if others or name in sweeps[0].plan.gathered or first._varies_in(gathered):
                    ancestors |= {format_input_name(name, i): p for i, p in enumerate(parents)}
                else:
                    ancestors[name] = first
                pending.append((parents, gathered + first.stage.gather))
        return ancestors

    def get_inputs(self) -> dict[str, TrialNode]:
        """Return the selected trial of each upstream stage, direct or indirect."""
        ancestors = self.get_ancestors().items()
        return {name: sweep.selected for name, sweep in ancestors if sweep.selected}

    def get_selection_id(self) -> str | None:
        """Return what identifies the selected trial, and its metrics, in its dependents' ids."""
        if (node := self.selected) is None or (result := node.history.result) is None:
            return None
        metrics = self.get_metrics(node)
        return (
            hash_values(node.id, metrics) if metrics and metrics is not result.metrics else node.id
        )

    def _read_result(self, node: TrialNode) -> Reading | None:
        if (result := node.history.result) is None:
            return None
        if self.reader:
            return self.reader.read_result(result, self.stage)
        return Reading(result.metrics or {}, result.ending == "diverged")

    def get_metrics(self, node: TrialNode) -> Metrics:
        """Return the metrics of the result of `node` under this stage's `select.at`, if any."""
        reading = self._read_result(node)
        return reading.metrics if reading else {}

    def get_score(self, node: TrialNode) -> float | None:
        """Return the selected metric of `node`; None if the trial cannot be selected."""
        reading, select = self._read_result(node), self.stage.select
        if reading is None or reading.is_diverged:
            return None
        value = reading.metrics.get(select.metric) if select else 0
        if type(value) is float:
            return value if math.isfinite(value) else None
        is_finite = isinstance(value, int | float) and abs(value) <= sys.float_info.max
        return cast(float, value) if is_finite else None

    def get_setting_score(self, index: int) -> float | None:
        """Return the score of point `index`, which with `select.over` is a mean."""
        if self.group:
            return self.group.get_mean_score(index)
        return self.get_score(self.trials[index][1])

    def is_truncated(self, node: TrialNode) -> bool:
        """Return whether a scheduler stopped `node` before the scheduler's own `max_t`."""
        result, milestones = node.history.result, self.stage.milestones
        if result is None or result.ending != "stopped":
            return False
        return not milestones or result.last_rung_step < milestones[-1]

    def find_best(self) -> TrialNode | None:
        """Return the best trial so far; with `select.over`, that of the best setting.

        A tie goes to the earlier point, never to an id, which depends on the test data too.
        """
        if self.group:
            index = self.group.find_best_index()
            return None if index is None else self.trials[index][1]
        select = self.stage.select
        scores = [(self.get_score(node), node) for _, node in self.trials]
        losses = [(select.to_loss(s) if select else s, node) for s, node in scores if s is not None]
        return min(losses, key=lambda pair: pair[0])[1] if losses else None

    def get_plan_key(self, point: Point | None) -> str:
        """Return what identifies `point` before it has an id. None is the unproposed points."""
        point_key = point and point.key + point.key_order
        return hash_values(self.stage.name, self.seed, self.plan.conditions, point_key)

    def format_label(self) -> str:
        """Return the stage, seed and conditions on one line."""
        conditions = (f"{name}={value}" for name, value in self.plan.conditions.items())
        seed = [] if self.reported_seed is None else [f"seed={self.seed}"]
        return " ".join([self.stage.name, *seed, *conditions])
