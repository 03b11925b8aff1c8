"""The allocation of ready trials to jobs, as a pure function from state to actions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slurm.backend import BackendTiming, ResourceVector
from slurm.resources import Resources

INITIAL_JOB_COUNT = 8
"""The jobs that a stage starts with while its trial duration is unknown."""
MAX_PREFETCH_COUNT = 1000


class Demand(NamedTuple):
    """A stage's trials that are ready and not assigned to a job."""

    stage: str
    resources: Resources
    ready_count: int
    trial_seconds: float | None
    """The expected duration of one trial."""
    age: float = 0.0
    """The seconds since the stage's first assignment."""


class JobLoad(NamedTuple):
    """An open job, and the trials that are assigned to it."""

    label: str
    resources: Resources
    accepts_trials: bool
    trial_count: int = 0
    stages: frozenset[str] = frozenset()
    is_pending: bool = False
    """It waits in SLURM's queue."""
    idle_seconds: float = 0.0


@dataclass(frozen=True)
class AssignTrials:
    """Assign `count` trials of `stage` to an open job."""

    job: str
    stage: str
    count: int


@dataclass(frozen=True)
class SubmitJobs:
    """Submit one job for each of `counts`, with that many trials of `stage`."""

    stage: str
    resources: Resources
    counts: tuple[int, ...]


@dataclass(frozen=True)
class StopIdleJob:
    """Tell a job without trials to exit."""

    job: str


@dataclass(frozen=True)
class CancelPendingJob:
    """Cancel a pending job, so that an idle job can run its trials."""

    job: str


type Action = AssignTrials | SubmitJobs | StopIdleJob | CancelPendingJob


def count_fitting_jobs(capacity: ResourceVector, cost: ResourceVector) -> int:
    """Return how many jobs of `cost` fit into `capacity`."""
    count = min(free / each for free, each in zip(capacity, cost, strict=True) if each)
    return max(0, int(min(count, 10**9)))


def count_required_jobs(demand: Demand, trial_count: int, timing: BackendTiming) -> int:
    """Return the job count for `trial_count` trials: one for each `timing.prefetch` of work."""
    max_count = math.ceil(trial_count / demand.resources.pack)
    if demand.trial_seconds is not None:
        return min(max_count, max(1, math.ceil(max_count * demand.trial_seconds / timing.prefetch)))
    if timing.doubling_time:
        doubling_count = int(min(20, demand.age / timing.doubling_time))
        return min(max_count, INITIAL_JOB_COUNT * 2**doubling_count)
    return max_count


def _get_prefetch_count(demand: Demand, timing: BackendTiming) -> int:
    """Return how many trials a job needs at a time, so that it does not wait for the next ones."""
    count = 1 if demand.trial_seconds is None else timing.prefetch / max(demand.trial_seconds, 1e-6)
    return demand.resources.pack * int(min(MAX_PREFETCH_COUNT, max(1, count)))


class _Allocation:
    """The actions that one call of `allocate_jobs` has chosen, and the state after them."""

    def __init__(self, loads: Sequence[JobLoad], capacity: ResourceVector) -> None:
        self.loads = {load.label: load for load in loads if load.accepts_trials}
        self.free_resources = capacity
        self.actions: list[Action] = []

    def use_resources(self, cost: ResourceVector, job_count: int) -> None:
        """Subtract `job_count` times `cost` from the free resources."""
        pairs = zip(self.free_resources, cost, strict=True)
        self.free_resources = ResourceVector(*(free - each * job_count for free, each in pairs))

    def _list_loads(self, resources: Resources) -> list[JobLoad]:
        return [load for load in self.loads.values() if load.resources == resources]

    def _assign_trials(self, load: JobLoad, stage: str, max_count: int, target_count: int) -> int:
        """Fill `load` to `target_count` with at most `max_count` trials; return their number."""
        if (count := min(max_count, target_count - load.trial_count)) <= 0:
            return 0
        total, stages = load.trial_count + count, load.stages | {stage}
        self.loads[load.label] = load._replace(trial_count=total, stages=stages, idle_seconds=0.0)
        self.actions.append(AssignTrials(load.label, stage, count))
        return count

    def add_demand(
        self, demand: Demand, cost: ResourceVector, submit_limit: int, timing: BackendTiming
    ) -> tuple[int, bool]:
        """Allocate `demand`. Return the new job count, and whether the capacity limited it."""
        stage, remaining, pack = demand.stage, demand.ready_count, demand.resources.pack
        for load in sorted(self._list_loads(demand.resources), key=lambda load: load.is_pending):
            remaining -= self._assign_trials(load, stage, remaining, pack)
        busy = [load for load in self._list_loads(demand.resources) if load.stages == {stage}]
        trial_count = remaining + sum(load.trial_count for load in busy)
        required_count = count_required_jobs(demand, trial_count, timing) - len(busy)
        required_count = min(required_count, math.ceil(remaining / pack))
        fitting_count = count_fitting_jobs(self.free_resources, cost)
        if new_count := max(0, min(required_count, fitting_count, submit_limit)):
            counts = tuple(min(pack, remaining - pack * index) for index in range(new_count))
            self.actions.append(SubmitJobs(stage, demand.resources, counts))
            self.use_resources(cost, new_count)
            remaining -= sum(counts)
        fair_share = math.ceil(trial_count / max(1, len(busy) + new_count))
        target_count = min(fair_share, _get_prefetch_count(demand, timing))
        for load in busy:
            if not load.is_pending:
                remaining -= self._assign_trials(load, stage, remaining, target_count)
        return new_count, required_count > fitting_count and remaining > 0


def allocate_jobs(
    demands: Sequence[Demand],
    loads: Sequence[JobLoad],
    capacity: ResourceVector,
    get_cost: Callable[[Resources], ResourceVector],
    submit_limit: int,
    timing: BackendTiming,
) -> list[Action]:
    """Return the actions that serve `demands` in order, with at most `submit_limit` new jobs."""
    allocation, is_full = _Allocation(loads, capacity), False
    for load in loads:
        allocation.use_resources(get_cost(load.resources), 1)
    for demand in demands:
        if demand.ready_count:
            cost = get_cost(demand.resources)
            new_count, is_limited = allocation.add_demand(demand, cost, submit_limit, timing)
            submit_limit, is_full = submit_limit - new_count, is_full or is_limited
    pending = [load for load in allocation.loads.values() if load.is_pending]
    for load in allocation.loads.values():
        if not load.trial_count:
            if equal := next((job for job in pending if job.resources == load.resources), None):
                pending.remove(equal)
                allocation.actions.append(CancelPendingJob(equal.label))
            elif is_full or load.idle_seconds > timing.idle_timeout:
                allocation.actions.append(StopIdleJob(load.label))
    return allocation.actions
