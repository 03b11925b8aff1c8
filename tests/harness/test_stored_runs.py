"""Run directories as releases have stored them. A new format is added beside the old ones.

Paths and host names in them are replaced, and their snapshots lack the copy of the harness.
"""

import base64
import json
import shutil
from pathlib import Path

import pytest

import sweep
from sweep.commands.launch_checks import check_study
from sweep.planning import ray_tune
from sweep.store.run_directory import FORMAT_VERSION
from sweep.store.study_plan import StudyPlan

STORED = Path(__file__).with_name("stored")
INTERRUPTED_TRIAL = "83451d4f597ce3cd"


@pytest.fixture
def search_run(workspace):
    """A 0.1.0 run with Optuna and ASHA: of 12 trials, 2 are done and 1 has a step 2 checkpoint."""
    shutil.copytree(STORED / "format-1-search", workspace.out)
    return workspace


def test_format_1_run_opens_and_continues_with_run_keep(workspace):
    """It has seed 0 finished, and seed 1 interrupted with a checkpoint."""
    shutil.copytree(STORED / "format-1", workspace.out)
    assert [stage["done"] for stage in workspace.read_status()["stages"]] == [1, 1]
    finished = sweep.Results(workspace.out).selected("train", 0)
    assert (finished.dir / "weights").read_text() == str(finished.metrics["value"])
    assert len(sweep.Results(workspace.out).curves) > 20
    workspace.write_workload(steps=20, seeds=[0, 1])
    workspace.run("--keep")
    assert len({step.trial for step in workspace.read_steps()}) == 1
    assert workspace.read_steps()[0].step > 1
    workspace.assert_matches_reference(repeated_intervals=0)


def test_format_1_search_resumes_from_checkpoint_and_matches_new_run(search_run):
    out = search_run.out
    (stage_file,) = out.glob("code/*/stage-code/stages.py")
    search_run.call("resume", out)
    # The launch's working directory is absent, so the stage runs in the restored project.
    steps = [line.split() for line in (out / "project" / "steps.log").read_text().splitlines()]
    assert steps[0] == [INTERRUPTED_TRIAL, "3"]
    assert len({trial for trial, _ in steps}) == 10
    assert (out / "report" / "report.html").exists()
    assert json.loads((out / "run.json").read_text())["format"] == FORMAT_VERSION
    assert len(list(out.glob("code/*/sweep/worker/supervisor.py"))) == 1
    search_run.call("resume", out)
    assert sorted(path.name for path in out.glob("launches/*")) == ["1.json", "2.json"]

    shutil.copy(stage_file, search_run.directory)
    study_text = json.loads((out / "launches" / "1.json").read_text())["blueprint"]["text"]
    search_run.write("study.yaml", study_text)
    search_run.call("run", "study.yaml", "--out", "reference")
    columns = ["trial", "status", "selected", "x", "loss", "last_step", "score"]
    actual, expected = (sweep.Results(path).trials[columns] for path in (out, "reference"))
    assert actual.equals(expected)
    assert set(actual.status) == {"done", "stopped"}


def test_read_commands_on_format_1_search_unpickle_and_change_nothing(search_run):
    launch_path, marker_path = search_run.out / "launches" / "1.json", search_run.out / "run.json"
    launch, marker = json.loads(launch_path.read_text()), marker_path.read_text()
    stage = launch["blueprint"]["stages"]["fit"]
    stage["packed_scheduler"] = stage["sweeps"][0]["packed"] = "not a pickle"
    launch_path.write_text(json.dumps(launch))
    assert search_run.read_status()["stages"][0].items() >= {"done": 2, "waiting": 10}.items()
    assert "report.html" in search_run.call("report", search_run.out)
    assert "Interrupted" in search_run.call("logs", search_run.out, INTERRUPTED_TRIAL)
    assert len(sweep.Results(search_run.out).trials) == 4
    assert marker_path.read_text() == marker


def test_resume_without_snapshot_names_the_missing_file(search_run):
    shutil.rmtree(search_run.out / "code")
    assert "manifest.json is missing" in search_run.call("resume", search_run.out, status=2)


def test_search_round_trips_without_pickling_harness_classes(workspace):
    workspace.write("stages.py", "def fit(trial): ...")
    params = {"name": "a", "limit": float("inf"), "sizes": (1, 2), "path": Path("x")}
    select, space = {"metric": "loss", "mode": "min"}, {"x": {"uniform": [0, 1]}}
    stage = sweep.Stage(
        run="stages:fit", params=params, space=space, select=select, search="optuna", samples=2
    )
    plan = check_study(sweep.Study(stages={"fit": stage}, data="stages.py")).plan
    stored_plan = StudyPlan.model_validate(json.loads(json.dumps(plan.model_dump())))
    assert stored_plan == plan
    (stored,) = stored_plan.stages["fit"].sweeps
    assert b"sweep" not in base64.b64decode(stored.packed)
    _, _, resolver = ray_tune.unpack_search(stored)
    assert resolver.fixed == params
    assert resolver.context == sweep.Context(Path("stages.py").resolve(), (0,), 1, {}, None)
