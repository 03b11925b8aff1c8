"""Preemption, cancellation and failure of running jobs."""

import contextlib
import random
import time
from collections import Counter

import psutil
import pytest

import sweep
from tests.harness.workspace import wait_until


def test_preemption_with_warning_signal_repeats_no_step(cluster):
    workspace = cluster(SlurmctldParameters="preempt_send_user_signal")
    workspace.write_workload(steps=100)
    run = workspace.start()
    before = workspace.wait_for_steps()
    workspace.cluster.preempt()
    workspace.finish(run)
    assert workspace.read_steps()[-1].pid != before.pid
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_preemption_with_sigterm_repeats_no_step(cluster):
    workspace = cluster()
    workspace.write_workload(steps=100)
    run = workspace.start()
    before = workspace.wait_for_steps()
    workspace.cluster.preempt()
    workspace.finish(run)
    after = workspace.read_steps()[-1]
    assert (after.job, after.pid != before.pid) == (before.job, True)
    workspace.assert_matches_reference(repeated_intervals=0)


def test_preemption_with_sigkill_repeats_one_interval(cluster):
    workspace = cluster()
    workspace.write_workload(steps=100)
    run = workspace.start()
    before = workspace.wait_for_steps()
    # With srun suspended, the job stays in the queue although its tasks received only SIGKILL.
    for srun in workspace.list_processes("srun"):
        srun.suspend()
    for task in [*workspace.list_processes("run_entry_point"), psutil.Process(before.pid)]:
        if task.name() != "srun":
            task.kill()
    workspace.cluster.call("scontrol", "update", "PartitionName=work", "State=DOWN")
    workspace.cluster.preempt()
    wait_until(lambda: sweep.status(workspace.out)["jobs"] == {"queued": 1, "running": 0})
    workspace.cluster.call("scontrol", "update", "PartitionName=work", "State=UP")
    workspace.finish(run)
    assert workspace.read_steps()[-1].pid != before.pid
    workspace.assert_matches_reference(repeated_intervals=1)


@pytest.mark.chaos
def test_preemptions_do_not_count_against_retries(cluster):
    workspace = cluster()
    workspace.write_workload(steps=400, retries=0)
    run = workspace.start()
    for _ in range(5):
        workspace.wait_for_steps()
        workspace.cluster.preempt()
    workspace.finish(run)
    assert workspace.assert_matches_reference(repeated_intervals=0).trials.attempts[0] == 6


@pytest.mark.chaos
def test_trial_longer_than_time_limit_spans_jobs(cluster):
    workspace = cluster()
    workspace.write_workload(steps=2200, retries=0, resources={"time": "1m"})
    workspace.run()
    assert len({step.job for step in workspace.read_steps()}) >= 2
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_scancel_restarts_only_that_jobs_trial(cluster):
    workspace = cluster()
    workspace.write_workload(points=2, steps=100)
    run = workspace.start()
    step_to_interrupt = workspace.wait_for_steps(30)
    workspace.cluster.call("scancel", step_to_interrupt.job)
    workspace.finish(run)
    processes = Counter(
        trial for trial, _ in {(step.trial, step.pid) for step in workspace.read_steps()}
    )
    assert processes.pop(step_to_interrupt.trial) == 2
    assert list(processes.values()) == [1]
    workspace.assert_matches_reference(repeated_intervals=0)


def test_two_node_trial_resumes_after_rank_kill(cluster):
    workspace = cluster()
    workspace.write_workload(steps=100, resources={"nodes": 2, "ranks": 2})
    run = workspace.start()
    step_to_interrupt = workspace.wait_for_steps(rank=1)
    assert workspace.cluster.read_queue("%D", "-j", step_to_interrupt.job) == ["2"]
    psutil.Process(step_to_interrupt.pid).kill()
    workspace.finish(run)
    assert "rank 1: the process was killed" in workspace.call("logs", workspace.out, "train")
    workspace.assert_matches_reference(repeated_intervals=1)


@pytest.mark.chaos
def test_trial_resumes_when_old_task_survives_node_failure(cluster):
    workspace = cluster()
    workspace.write_workload(steps=1600)
    run = workspace.start()
    old = workspace.wait_for_steps()
    (node,) = workspace.cluster.read_queue("%N", "-j", old.job)
    workspace.cluster.stop(node, kill=True)
    assert workspace.wait_for_steps().pid == old.pid
    wait_until(lambda: workspace.read_steps()[-1].pid != old.pid)
    workspace.finish(run)
    workspace.cluster.start(node, "slurmd", "-D", "-N", node)
    workspace.assert_matches_reference(repeated_intervals=1)


def test_packed_trials_share_gpu_and_crash_independently(cluster):
    workspace = cluster()
    workspace.write_site(gpu_type="fake", max_jobs=1)
    workspace.write_workload(points=3, steps=120, resources={"gpus": 1, "pack": 3})
    run = workspace.start()
    wait_until(lambda: len({step.pid for step in workspace.read_steps()}) == 3)
    step_to_interrupt = workspace.wait_for_steps()
    processes = [psutil.Process(pid) for pid in {step.pid for step in workspace.read_steps()}]
    assert {process.environ()["CUDA_VISIBLE_DEVICES"] for process in processes} == {"0"}
    psutil.Process(step_to_interrupt.pid).kill()
    workspace.finish(run)
    assert {step.job for step in workspace.read_steps()} == {step_to_interrupt.job}
    assert sorted(workspace.assert_matches_reference(repeated_intervals=1).trials.attempts) == [
        1,
        1,
        1,
        2,
    ]


@pytest.mark.chaos
def test_results_are_equal_after_200_random_kills(cluster):
    workspace = cluster()
    workspace.write_site(max_jobs=4)
    workspace.write_workload(points=12, steps=1600, retries=20)
    rng, run, kill_count, lost_interval_count = random.Random(0), workspace.start(), 0, 0
    while kill_count < 200:
        time.sleep(rng.uniform(0.2, 1.4))
        assert run.poll() is None, f"ended after {kill_count} kills: {run.log.read_text()}"
        kind = rng.choices(
            ["sweep.worker.fork_server", "run_entry_point", "scancel", "controller"], [5, 2, 2, 1]
        )[0]
        if kind == "controller":
            run.kill()
            run.wait()
            launched = any(workspace.out.glob("launches/1.json"))
            run = workspace.start("resume", workspace.out) if launched else workspace.start()
        elif kind == "scancel":
            if not (jobs := workspace.cluster.read_queue()):
                continue
            workspace.cluster.call("scancel", rng.choice(jobs), check=False)
        else:
            if not (candidates := workspace.list_processes(kind)):
                continue
            with contextlib.suppress(psutil.Error):
                rng.choice(candidates).kill()
            lost_interval_count += 1
        kill_count += 1
    workspace.finish(run, timeout=900)
    workspace.assert_matches_reference(repeated_intervals=lost_interval_count)
