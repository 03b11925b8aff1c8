"""Property tests of job allocation, loss detection, the retry policy and journals."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm.backend import BackendTiming, ResourceVector
from slurm.local_backend import LocalBackend
from slurm.resources import Resources
from sweep.controller.job_allocation import (
    AssignTrials,
    CancelPendingJob,
    Demand,
    JobLoad,
    StopIdleJob,
    SubmitJobs,
    allocate_jobs,
)
from sweep.controller.job_monitor import is_lost
from sweep.controller.job_pool import JobPool
from sweep.journal import Journal
from sweep.state.retry_policy import get_failure_reason

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)

TIMING = BackendTiming(
    tick=0.2, poll=10, file_delay=60, prefetch=20, idle_timeout=20, doubling_time=10
)
RESOURCES = [Resources(), Resources(cpus=2), Resources(gpus=1, pack=3)]
STAGES = {"a": RESOURCES[0], "b": RESOURCES[0], "c": RESOURCES[1], "d": RESOURCES[2]}
get_cost = LocalBackend(core_count=64, gpus=[]).get_cost

durations = st.none() | st.floats(1e-4, 1e5)
demand_lists = st.tuples(
    *(
        st.builds(
            Demand, st.just(s), st.just(resources), st.integers(0, 300), durations, st.floats(0, 99)
        )
        for s, resources in STAGES.items()
    )
)
capacities = st.builds(ResourceVector, st.integers(3, 40), st.integers(1, 4), st.integers(1, 30))


@st.composite
def draw_loads(draw):
    loads = []
    for number in range(draw(st.integers(0, 8))):
        stage, assigned = draw(st.sampled_from(sorted(STAGES))), draw(st.integers(0, 4))
        flags = {"accepts_trials": draw(st.booleans()), "is_pending": draw(st.booleans())}
        stages, idle = (
            frozenset([stage] if assigned else []),
            0 if assigned else draw(st.floats(0, 60)),
        )
        loads.append(
            JobLoad(
                str(number),
                STAGES[stage],
                trial_count=assigned,
                stages=stages,
                idle_seconds=idle,
                **flags,
            )
        )
    return loads


def compute_usage(requests):
    return [sum(get_cost(resources)[axis] for resources in requests) for axis in range(3)]


@seeded
@given(demand_lists, draw_loads(), capacities, st.integers(0, 12))
def test_allocation_respects_demand_capacity_and_submit_limit(
    demands, loads, capacity, submit_limit
):
    by_label = {load.label: load for load in loads}
    allocated, new, assigned_jobs = Counter(), [], set()
    actions = allocate_jobs(demands, loads, capacity, get_cost, submit_limit, TIMING)
    for action in actions:
        match action:
            case AssignTrials(job, stage, count):
                assert count > 0
                assert by_label[job].accepts_trials
                assert by_label[job].resources == STAGES[stage]
                allocated[stage] += count
                assigned_jobs.add(job)
            case SubmitJobs(stage, resources, counts):
                assert min(counts) > 0
                allocated[stage] += sum(counts)
                new += [resources] * len(counts)
            case StopIdleJob(job):
                assert not by_label[job].trial_count
                assert job not in assigned_jobs
            case CancelPendingJob(job):
                assert by_label[job].is_pending
    assert all(allocated[demand.stage] <= demand.ready_count for demand in demands)
    assert len(new) <= submit_limit
    before, added = compute_usage([load.resources for load in loads]), compute_usage(new)
    assert all(
        not extra or old + extra <= limit
        for old, extra, limit in zip(before, added, capacity, strict=True)
    )


@settings(seeded, max_examples=60)
@given(demand_lists, capacities, st.randoms(use_true_random=False, note_method_calls=False))
def test_allocation_completes_all_trials_when_jobs_fail(demands, capacity, rng):
    ready = {demand.stage: min(demand.ready_count, 25) for demand in demands}
    expected, done, jobs = +Counter(ready), Counter(), {}
    for iteration in range(400):
        now = [
            Demand(d.stage, d.resources, ready[d.stage], d.trial_seconds, iteration)
            for d in demands
        ]
        loads = [
            JobLoad(n, resources, True, len(assigned), frozenset(assigned))
            for n, (resources, assigned) in jobs.items()
        ]
        for action in allocate_jobs(now, loads, capacity, get_cost, 5, TIMING):
            match action:
                case AssignTrials(job, stage, count):
                    jobs[job][1].extend([stage] * count)
                    ready[stage] -= count
                case SubmitJobs(stage, resources, counts):
                    jobs |= {
                        f"{iteration}{stage}{i}": (resources, [stage] * n)
                        for i, n in enumerate(counts)
                    }
                    ready[stage] -= sum(counts)
                case StopIdleJob(job):
                    del jobs[job]
        if iteration < 20 and jobs and rng.random() < 0.5:
            for stage in jobs.pop(rng.choice(sorted(jobs)))[1]:
                ready[stage] += 1
        done.update(assigned.pop() for _, assigned in jobs.values() if assigned)
    assert done == expected


def test_job_count_grows_with_trial_duration():
    def count_jobs(seconds):
        demand = Demand("a", RESOURCES[0], 1000, seconds)
        (action,) = allocate_jobs(
            [demand], [], ResourceVector(math.inf, math.inf, 100), get_cost, 1000, TIMING
        )
        return len(action.counts)

    assert [count_jobs(seconds) for seconds in (0.001, 1, 3600, None)] == [1, 50, 100, 8]


def test_pending_job_is_cancelled_when_equal_job_is_idle():
    loads = [
        JobLoad("idle", RESOURCES[0], True),
        JobLoad("queued", RESOURCES[0], True, 1, frozenset("a"), True),
    ]
    assert allocate_jobs([], loads, ResourceVector(9, 9, 9), get_cost, 9, TIMING) == [
        CancelPendingJob("queued")
    ]


@seeded
@given(
    st.sampled_from([None, "pending", "running", "ending", "ended"]),
    st.floats(0, 1e4),
    st.booleans(),
    st.booleans(),
)
def test_job_is_not_lost_while_results_may_appear(phase, absent, has_id, exited):
    lost = is_lost(phase, absent, TIMING, has_id=has_id, exited=exited)
    if phase in ("pending", "running") or (not exited and absent < TIMING.file_delay):
        assert not lost
    elif absent > 1000:
        assert lost


@dataclass
class FakeAttempt:
    """The fields of an `Attempt` that the retry policy reads."""

    outcome: str
    has_progressed: bool
    error: str = "why"
    job = SimpleNamespace(config=SimpleNamespace(resources=Resources()))


@seeded
@given(st.lists(st.sampled_from(["interrupted", "killed", "stalled", "disk"]), max_size=60))
def test_interrupted_trial_with_progress_is_always_retried(outcomes):
    assert (
        get_failure_reason([FakeAttempt(outcome, True) for outcome in outcomes], retries=0) is None
    )


@seeded
@given(
    st.sampled_from(["error", "memory", "crashed"]),
    st.lists(st.booleans(), max_size=8),
    st.integers(0, 5),
)
def test_trial_faults_are_limited_by_retries(outcome, progress, retries):
    reason = get_failure_reason(
        [FakeAttempt(outcome, has_progressed) for has_progressed in progress], retries
    )
    assert bool(reason) == (len(progress) > retries)


def test_interruptions_without_progress_fail_with_advice():
    assert "call trial.checkpoint" in get_failure_reason(
        [FakeAttempt("interrupted", False)] * 11, retries=2
    )


@seeded
@given(st.lists(st.tuples(st.text(max_size=5), st.integers(0, 30)), max_size=8))
def test_journal_yields_complete_records_once_and_skips_truncated(tmp_path_factory, writes):
    path = tmp_path_factory.mktemp("journal") / "journal.jsonl"
    reader, complete, seen = Journal(path), [], []
    for text, truncated_bytes in writes:
        before = path.stat().st_size if path.exists() else 0
        Journal(path).append([{"e": text}], durable=False)
        if truncated_bytes % 2:
            with path.open("r+b") as file:
                file.truncate(max(before, path.stat().st_size - truncated_bytes))
        else:
            complete.append({"e": text})
        seen += reader.read()
    assert seen == complete == list(Journal(path).read())


@pytest.mark.parametrize(
    ("timing", "idle_seconds", "expected"),
    [
        (LocalBackend.timing, 0, 0.02),
        (LocalBackend.timing, 1, 0.05),
        (LocalBackend.timing, 600, 0.1),
        (TIMING, 0, 0.2),
        (TIMING, 60, 3),
        (TIMING, 600, 7),
    ],
)
def test_step_delay_grows_while_idle_up_to_a_limit(timing, idle_seconds, expected, monkeypatch):
    monitor = SimpleNamespace(get_poll_delay=lambda: min(7, timing.poll))
    pool = SimpleNamespace(backend=SimpleNamespace(timing=timing), monitor=monitor, _update_time=0)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: idle_seconds)
        assert JobPool.get_step_delay(pool) == pytest.approx(expected)
