"""`run` on a study that is running."""

import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import sweep
from tests.harness.counted_study import count_once, read_values
from tests.harness.workspace import wait_until


@pytest.fixture
def executor(counted, monkeypatch):
    """A thread for the first controller, which has four cores. Held trials are released last."""
    monkeypatch.setattr("slurm.local_backend.count_usable_cores", lambda: 4)
    with ThreadPoolExecutor() as executor:
        yield executor
        for path in counted.log_path.parent.glob("*.hold-*"):
            path.unlink()


def wait_for_execution(counted, *execution):
    wait_until(lambda: execution in counted.read_executions())


def test_more_seeds_and_points_start_beside_running_trials(counted, executor, monkeypatch):
    monkeypatch.setenv("PROJECT_OUTPUT", "progress.txt")  # It changes while it would be frozen.
    hold = counted.hold_trials("score", 0)
    first = executor.submit(counted.run, quiet=True)
    wait_for_execution(counted, "score", 0, None)
    estimate = sweep.plan(counted.load(), "other", reuse="out")
    assert [stage.done for stage in estimate.stages] == [2, 0]
    for options, message in [
        ({"only": "train"}, "outside --only"),
        (
            {
                "reuse": shutil.copytree(
                    "out", "copy", symlinks=True, ignore=shutil.ignore_patterns(".part-*")
                )
            },
            "cannot take trials",
        ),
        ({"out": "copy"}, "was copied while"),
        ({"on": "slurm"}, "another backend"),
        ({"redo": "score:seed=0"}, "is running or queued"),
    ]:
        with pytest.raises(sweep.StudyError, match=message):
            counted.run(**options)

    # The running `score` leaves the graph until x=5 has lost.
    assert counted.run("seeds=[0,1]", "train.x={grid: [1, 2, 5]}").is_handed_over
    wait_for_execution(counted, "score", 1, None)
    hold.unlink()
    results = first.result(120)
    assert results.ok
    assert read_values(results) == {0: 0, 1: 10}
    trials = [("train", seed, x) for seed in (0, 1) for x in (1, 2, 5)]
    assert counted.pop_executions() == count_once(*trials, ("score", 0, None), ("score", 1, None))
    assert set(results.trials.attempts) == {1}


@pytest.mark.chaos
def test_changed_code_needs_a_decision_and_removed_trials_stop(counted, executor):
    counted.write(grid=[2], seeds=[0, 1])
    holds = [counted.hold_trials("train", seed) for seed in (0, 1)]
    first = executor.submit(counted.run, quiet=True)
    wait_until(lambda: len(counted.read_executions()) == 2)
    assert counted.run().is_handed_over
    assert len(sweep.history("out")) == 1
    assert counted.run("seeds=[0]").is_handed_over
    wait_until(lambda: sweep.status("out")["jobs"]["running"] == 1)

    # The controller could start `score` with the old code at any moment.
    counted.edit_source("OFFSET = 0", "OFFSET = 3")
    with pytest.raises(sweep.StudyError, match="the code of train, score has changed"):
        counted.run("seeds=[0]")
    assert counted.run("seeds=[0]", redo="train").is_handed_over
    wait_until(lambda: len(counted.read_executions()) == 3)
    holds[0].unlink()
    assert read_values(first.result(120)) == {0: 30}
    assert counted.pop_executions() == {
        ("train", 0, 2): 2,
        ("train", 1, 2): 1,
        ("score", 0, None): 1,
    }


def test_run_takes_over_from_a_controller_that_ends_without_the_plan(
    counted, executor, monkeypatch
):
    counted.write(grid=[2])
    stored_launch, reports = counted.workspace.out / "launches" / "2.json", []

    def fail_first_report(path):
        reports.append(path)
        if len(reports) == 1:
            wait_until(stored_launch.exists)
            raise sweep.RunError("simulated failure")
        return ""

    monkeypatch.setattr("sweep.controller.control_loop.write_report", fail_first_report)
    first = executor.submit(counted.run, quiet=True)
    wait_until(lambda: reports)
    results = counted.run("seeds=[0,1]")
    assert isinstance(first.exception(120), sweep.RunError)
    assert not results.is_handed_over
    assert read_values(results) == {0: 0, 1: 10}
    assert set(counted.pop_executions().values()) == {1}


@pytest.mark.chaos
@pytest.mark.parametrize("kills_both", [False, True])
def test_plan_survives_a_kill_during_the_handover(counted, kills_both):
    workspace = counted.workspace
    workspace.write_workload(steps=80)
    first = workspace.start()
    workspace.wait_for_steps()
    first.send_signal(signal.SIGSTOP)
    workspace.write_workload(steps=80, seeds=[0, 1])
    second = workspace.start()
    wait_until((workspace.out / "launches" / "2.json").exists)
    for process in [second, first] if kills_both else [first]:
        process.kill()
        process.wait()
    if kills_both:
        workspace.call("resume", workspace.out)
    else:
        assert "takes over" in workspace.finish(second)
    assert Counter(workspace.assert_matches_reference(1).trials.seed) == {0: 2, 1: 2}
