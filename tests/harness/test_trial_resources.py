"""`budget`, a variant's `resources`, and a list in `resources.memory`."""

from types import SimpleNamespace

import pytest

import sweep
from slurm.resources import Resources
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from sweep.controller.trial_resources import ResourceChooser
from sweep.state.retry_policy import get_failure_reason
from sweep.store.study_plan import StudyPlan
from tests.harness.protocol_study import ProtocolStudy

RISING = Resources(memory=["1G", "2G", "8G"])


@pytest.fixture
def study(workspace, monkeypatch):
    return ProtocolStudy(workspace, monkeypatch)


def test_no_trial_starts_past_the_budget_until_it_is_raised(study):
    stages = {
        "fit": {"run": "sleep", "params": {"seconds": 0.1}},
        "score": {"run": "list_inputs", "needs": ["fit"]},
    }
    for _ in range(2):
        with pytest.raises(sweep.RunError, match=r"of its 1e-05 device-hours.*device_hours=HOURS"):
            study.run(stages, seeds=[0], budget={"device_hours": 1e-5})
        status = sweep.status(study.workspace.out)
        assert status["state"] == "stopped" and not status["failures"]
        assert [stage["done"] for stage in status["stages"]] == [1, 0]
    results, started = study.run(stages, seeds=[0], budget={"device_hours": 1})
    assert results.ok and [stage for stage, _, _ in started] == ["score"]


@pytest.mark.chaos
def test_budget_takes_back_assigned_trials_and_repeats_none(study):
    stages, seeds = {"fit": {"run": "sleep", "params": {"seconds": 0.05}}}, list(range(60))
    with pytest.raises(sweep.RunError, match="no new trial starts"):
        study.run(stages, seeds=seeds, budget={"device_hours": 2 / 3600})
    (counts,) = sweep.status(study.workspace.out)["stages"]
    assert counts["waiting"] > 0 and counts["done"] + counts["waiting"] == 60
    results, started = study.run(stages, seeds=seeds)
    assert results.ok and len(started) == counts["waiting"]


def test_variant_resources_override_those_of_the_stage_and_the_study(study):
    variants = {"small": {}, "large": {"resources": {"memory": "64G", "partition": "long"}}}
    fit = {"run": "train", "resources": {"cpus": 4}, "variants": {"model": variants}}
    plan = study.plan({"fit": fit}, resources={"memory": ["1G", "2G"], "time": "2h"})
    small, large = (
        StudyPlan.model_validate_json(plan.model_dump_json()).stages["fit"].list_resources()
    )
    assert small == Resources(cpus=4, time="2h", memory=["1G", "2G"]) and small.next_memory == (
        2048,
    )
    assert large == Resources(cpus=4, time="2h", memory="64G", partition="long")
    notes = sweep.load_study("study.yaml", ["fit.resources.memory=3G"])._override_notes
    assert "reaches fit's small, not large" in notes[0]
    assert (
        sweep.load_study("study.yaml", ["resources.partition=007"]).resources["partition"] == "007"
    )
    for resources, expected_message in [
        ({"memory": ["2G", "1G"]}, "large.resources: each size in memory must exceed"),
        ({"memory": ["2G", 8]}, "large.resources: 8 is not a size with a unit"),
        ({"partition": "a\n#SBATCH b"}, "large.resources.partition"),
    ]:
        variants["large"]["resources"] = resources
        with pytest.raises(sweep.StudyError, match=expected_message):
            study.plan({"fit": fit})


@pytest.mark.parametrize(
    ("outcome", "error", "expected_sizes"),
    [
        ("memory", "killed for using too much memory", [1024, 2048, 8192, 8192]),
        ("killed", "the process was killed", [1024, 2048, 8192, 8192]),
        (
            "error",
            "DataLoader worker (pid 1) is killed by signal: Killed.",
            [1024, 2048, 8192, 8192],
        ),
        ("error", "the command was ended by a signal (Killed): ", [1024, 2048, 8192, 8192]),
        ("memory", "OutOfMemoryError: CUDA out of memory", [1024, 1024]),
        ("error", "ValueError", [1024, 1024]),
    ],
)
def test_memory_rises_without_using_retries(outcome, error, expected_sizes):
    chooser, attempts = ResourceChooser(SlurmBackend(Site(), "")), []
    seeded = SimpleNamespace(plan=SimpleNamespace(resources=RISING))
    node = SimpleNamespace(sweep=seeded, history=SimpleNamespace(attempts=attempts))
    while not get_failure_reason(attempts, retries=1):
        config = SimpleNamespace(on="slurm", resources=chooser.choose_resources(node))
        job = SimpleNamespace(config=config)
        attempts.append(
            SimpleNamespace(outcome=outcome, error=error, has_progressed=False, job=job)
        )
    assert [attempt.job.config.resources.memory for attempt in attempts] == expected_sizes
