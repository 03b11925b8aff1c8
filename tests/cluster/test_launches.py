"""A new plan for a controller on SLURM, and a run that moves to SLURM."""

import shutil

import pytest

import sweep
from tests.cluster.site_study import wait_for_report
from tests.harness.counted_study import CountedStudy, read_values
from tests.harness.workspace import wait_until


@pytest.fixture
def log_path(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("executions") / "executions.log"
    monkeypatch.setenv("EXECUTION_LOG", str(path))
    return path


@pytest.mark.chaos
@pytest.mark.parametrize("accounting", [False])
def test_detached_controller_takes_plans_while_queued_and_running(cluster, log_path):
    workspace = cluster()
    counted = CountedStudy(workspace, log_path)
    counted.write(grid=[2], report={"default_figures": False}, resources={"memory": "300M"})
    hold = counted.hold_trials("train", 0)
    workspace.cluster.call("scontrol", "update", "PartitionName=work", "State=DOWN")
    workspace.run("--detach")
    assert "is queued" in workspace.call("run", workspace.out, "seeds=[0,1]")
    workspace.cluster.call("scontrol", "update", "PartitionName=work", "State=UP")
    wait_until(lambda: {("train", 0, 2), ("score", 1, None)} <= set(counted.read_executions()), 300)
    assert "has launch 3" in workspace.call("run", workspace.out, "seeds=[0,1,2]")
    wait_until(lambda: ("score", 2, None) in counted.read_executions(), 300)
    hold.unlink()
    wait_for_report(workspace)
    assert list(counted.pop_executions().values()) == [1] * 6
    assert read_values(sweep.Results(workspace.out)) == {0: 0, 1: 10, 2: 20}
    assert len(list(workspace.out.glob("controllers/*.json"))) == 2


@pytest.mark.chaos
@pytest.mark.parametrize("accounting", [False])
def test_copy_resumes_on_slurm_and_its_attached_controller_takes_a_plan(cluster, log_path):
    workspace = cluster()
    counted = CountedStudy(workspace, log_path)
    counted.write(grid=[2], report={"default_figures": False}, resources={"memory": "300M"})
    project = workspace.directory / "project"
    project.mkdir()
    for name in ("stages.py", "study.yaml"):
        (workspace.directory / name).rename(project / name)
    arguments = ("run", "study.yaml", "seeds=[0,1]", "--only", "seed=0", "--out", "out")
    assert "--only are done" in workspace.call(*arguments, prefix=["env", "-C", project])
    shutil.copytree(project / "out", workspace.out, symlinks=True)
    shutil.rmtree(project)

    hold = counted.hold_trials("train", 1)
    resumed = workspace.start("resume", workspace.out, "--site", "site.yaml")
    wait_until(lambda: ("train", 1, 2) in counted.read_executions(), 300)
    assert "has launch 3" in workspace.call("run", workspace.out, "seeds=[0,1,2]")
    wait_until(lambda: ("score", 2, None) in counted.read_executions(), 300)
    hold.unlink()
    workspace.finish(resumed)
    assert list(counted.pop_executions().values()) == [1] * 6
    assert read_values(sweep.Results(workspace.out)) == {0: 0, 1: 10, 2: 20}
    assert "on: local -> slurm" in workspace.call("history", workspace.out)
