"""`resources.shared_process`, with a stage that declares support as the built-in ones do."""

import os
import signal

import pytest

import sweep
from slurm.job_request import JobRequest
from slurm.resources import Resources
from slurm.site import Site
from tests.harness.workspace import wait_until

SHARED = {"pack": 3, "shared_process": True}
STAGES = """
    import time
    from typing import ClassVar

    import pydantic

    import workload

    class Params(pydantic.BaseModel):
        supports_shared_process: ClassVar[bool] = True
        x: int
        steps: int

    def train(trial, params: Params):
        result = workload.train(trial)
        print(f"end of x={params.x}")
        if params.x < 0:
            raise ValueError("x is negative")
        return result | {"end_time": time.time()}
"""


def write_shared_study(workspace, values, steps, **settings):
    workspace.write_workload()
    workspace.write("stages.py", STAGES)
    train = {"run": "stages:train", "params": {"steps": steps}, "across": {"x": values}}
    workspace.write_study({"train": train | {"resources": SHARED}}, **settings)


def compute_expected_value(x, steps):
    for step in range(steps):
        x = (x * 31 + step) % 100_003
    return x


def test_trials_interleave_in_one_process_and_fail_separately(workspace):
    write_shared_study(workspace, [-1, 1, 2], steps=6, retries=0)
    workspace.run(status=1)

    steps, trials = workspace.read_steps(), sweep.Results(workspace.out).trials.set_index("x")
    assert len({step.pid for step in steps}) == 1
    assert [step.step for step in steps] != [*range(1, 7)] * 3
    assert list(trials.status) == ["failed", "done", "done"]
    for x in (1, 2):
        assert trials.value[x] == compute_expected_value(x, 6)
        log = workspace.call("logs", workspace.out, trials.trial[x])
        assert log.count("end of x=") == 1 and f"end of x={x}" in log
        assert "x is negative" not in log
    assert wait_until(lambda: not workspace.list_processes(), 30)


@pytest.mark.chaos
def test_killed_process_resumes_every_trial_and_edit_outdates_them(workspace):
    write_shared_study(workspace, [0, 1, 2, 3], steps=30, checkpoint_seconds=0)
    run = workspace.start()
    os.kill(workspace.wait_for_steps(20).pid, signal.SIGKILL)
    workspace.finish(run)
    trials = sweep.Results(workspace.out).trials
    assert list(trials.value) == [compute_expected_value(x, 30) for x in range(4)]
    assert 4 * 30 <= len(workspace.read_steps()) <= 4 * 30 + SHARED["pack"]

    workload = workspace.directory / "workload.py"
    workload.write_text(workload.read_text().replace("FACTOR = 31", "FACTOR = 1"))
    with pytest.raises(sweep.StudyError, match=r"code of train has changed.*workload\.py"):
        sweep.run(sweep.load_study("study.yaml"), workspace.out)


@pytest.mark.chaos
def test_interrupt_and_cancel_repeat_no_step(workspace):
    write_shared_study(workspace, [0, 1, 2], steps=60)
    run = workspace.start()
    workspace.wait_for_steps()
    run.send_signal(signal.SIGINT)
    run.wait(60)
    run = workspace.start()
    workspace.wait_for_steps()
    workspace.call("cancel", workspace.out, "x=1")
    run.wait(120)
    assert list(sweep.Results(workspace.out).trials.status == "done") == [True, False, True]
    workspace.call("resume", workspace.out)
    expected = [compute_expected_value(x, 60) for x in range(3)]
    assert list(sweep.Results(workspace.out).trials.value) == expected
    assert len(workspace.read_steps()) == 3 * 60


def test_other_stages_are_refused(workspace):
    workspace.write_workload(resources=SHARED)
    with pytest.raises(sweep.StudyError, match="only the built-in finetune and head"):
        sweep.plan(sweep.load_study("study.yaml"))


def test_job_requests_cpus_and_memory_of_one_process():
    resources = Resources(gpus=1, cpus=4, memory="16G", **SHARED)
    flags = JobRequest(Site(), resources).build_sbatch_flags()
    assert (flags["cpus-per-task"], flags["mem"]) == ("4", "16384M")
