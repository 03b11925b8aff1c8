"""`--only FILTER` and `--redo STAGE:FILTER`."""

import pytest

import sweep
from tests.harness.counted_study import count_once, read_values


def interrupt_controller(*arguments, **options):
    raise KeyboardInterrupt


def test_only_runs_matches_and_ancestors_and_selects_from_whole_sweeps(counted, monkeypatch):
    counted.write(seeds=[0, 1, 2])
    for text, message in [("trian", "did you mean train"), ("seed=7", "no trial")]:
        with pytest.raises(sweep.StudyError, match=message):
            counted.run(only=[text])
    assert not counted.workspace.out.exists()

    results = counted.run(only=["x=1", "seed=0"])
    assert counted.pop_executions() == count_once(("train", 0, 1))
    assert results.is_part_ok
    assert not results.ok
    assert not results.choices("train")
    assert not results.trials.selected.any()
    status = sweep.status("out")
    assert (status["state"], [stage["total"] for stage in status["stages"]]) == ("stopped", [6, 3])

    estimate = sweep.plan(counted.load(), "out", only="score,seed=1")
    assert [stage.to_run for stage in estimate.stages] == [2, 1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sweep.commands.launch.run_attached", interrupt_controller)
        counted.run(only="score,seed=1")
    assert read_values(sweep.resume("out")) == {1: 10}
    expected = count_once(("train", 1, 1), ("train", 1, 2), ("score", 1, None))
    assert counted.pop_executions() == expected

    results = sweep.resume("out")
    assert results.ok
    assert results.is_part_ok is None
    assert read_values(results) == {0: 0, 1: 10, 2: 20}
    assert counted.pop_executions().total() == 5


@pytest.mark.chaos
def test_only_limits_the_failed_trials_that_are_retried(counted, monkeypatch):
    counted.write(grid=[2], seeds=[0, 1])
    monkeypatch.setenv("FAILING_X", "2")
    assert counted.run(only="train").is_part_ok is False
    counted.pop_executions()
    monkeypatch.delenv("FAILING_X")
    assert counted.run(only=["status=failed", "seed=1"], retry_failed=True).is_part_ok
    assert counted.pop_executions() == count_once(("train", 1, 2))
    assert sweep.status("out")["stages"][0]["failed"] == 1


def test_redo_filter_repeats_matches_and_their_dependents(counted, monkeypatch):
    counted.write(seeds=[0, 1])
    ids = list(counted.run().trials.trial)
    counted.pop_executions()
    for text, message in [("trian:x=1", "no such stage"), ("train:loss>9", "no trial")]:
        with pytest.raises(sweep.StudyError, match=f"--redo {text}: .*{message}"):
            counted.run(redo=[text])
    counted.run(redo=["train:x=1,seed=0"])
    assert counted.pop_executions() == count_once(("train", 0, 1))

    counted.edit_source("+ OFFSET", "+ OFFSET + 0.5")
    with pytest.raises(sweep.StudyError, match="the code of train has changed"):
        counted.run(redo=["train:seed=1"])
    counted.run(redo=["train:seed=1"], keep=True, only="x=1")
    assert counted.pop_executions() == count_once(("train", 1, 1))
    # The same --redo continues the unfinished one.
    results = counted.run(redo=["train:seed=1"])
    assert counted.pop_executions() == count_once(("train", 1, 2), ("score", 1, None))
    assert read_values(results) == {0: 0, 1: 15}
    assert list(results.trials.trial) == ids
    assert len(list(counted.workspace.out.glob("trials/*/*.replaced-1"))) == 3


@pytest.mark.chaos
def test_scheduler_decisions_follow_reuse_and_are_dropped_by_redo(counted, monkeypatch):
    monkeypatch.setattr("slurm.local_backend.count_usable_cores", lambda: 1)
    scheduler = {"asha": {"grace_period": 1, "max_t": 3, "reduction_factor": 2}}
    counted.write(grid=[2, 9], train={"scheduler": scheduler})
    counted.run(only="x=2")
    assert list(counted.run(only="train").trials.status[:2]) == ["done", "stopped"]
    counted.pop_executions()
    reused = counted.run(out="reused", reuse="out", only="train")
    assert list(reused.trials.status[:2]) == ["done", "stopped"]
    assert not counted.pop_executions()
    # Without the trial that it lost to, the stopped one must run to its end.
    assert counted.run("train.x={grid: [9]}", out="reused").ok
    assert counted.pop_executions() == count_once(("train", 0, 9), ("score", 0, None))
    counted.edit_source("OFFSET = 0", "OFFSET = -100")
    results = counted.run(redo=["train:status=stopped"], keep=True)
    assert list(results.trials.status) == ["done"] * 3
    assert read_values(results) == {0: -930}
