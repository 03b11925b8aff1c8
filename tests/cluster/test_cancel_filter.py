"""`cancel DIR FILTER`, job names and peak memory, on the test cluster."""

import pytest

import sweep
from tests.harness.workspace import wait_until


@pytest.mark.chaos
@pytest.mark.parametrize("resources", [{"gpus": 1, "pack": 2}, {"ranks": 2}], ids=["pack", "ranks"])
def test_cancelled_trial_resumes_from_its_checkpoint(cluster, resources):
    workspace = cluster()
    workspace.write_workload(points=2, steps=200, resources=resources, name="my study")
    controller = workspace.start()
    step = workspace.wait_for_steps()
    assert "my-study-fsaug-" in workspace.cluster.call("squeue", "-h", "-o", "%j")
    assert "Cancelled 1 trials" in workspace.call("cancel", workspace.out, step.trial)
    wait_until(lambda: sweep.list_trials(workspace.out, [step.trial, "status=cancelled"]))
    workspace.finish(controller, status=1)
    rows = sweep.list_trials(workspace.out, ["attempts=1"])
    assert sorted(row["status"] for row in rows) == ["cancelled", "done", "done"]
    assert all(row["peak_megabytes"] for row in rows)
    workspace.call("resume", workspace.out)
    assert len({s[:2] for s in workspace.read_steps()}) == len(workspace.read_steps()) == 400
    assert sweep.Results(workspace.out).ok
