"""A trial runs only with whole, unchanged inputs, and `plan` says why a trial is not done."""

import os
import shutil

import pytest

import sweep
from sweep.hashing import hash_content

STAGES = """
    import os, pathlib

    def log_call(trial):
        with open("calls.log", "a") as log:
            print(trial.stage, file=log)

    def fit(trial):
        log_call(trial)
        (trial.data / "cache").mkdir(exist_ok=True)
        (trial.data / "cache" / "labels").write_text(str(trial.seed))
        (trial.dir / "model").write_text(model := os.urandom(8).hex() + "w")
        return {"model": model, "version": 1}

    def score(trial):
        log_call(trial)
        return {"model": (trial.inputs["fit"].dir / "model").read_text()}

    def overwrite(trial):
        (trial.data / "x").write_text("2")

    def resume_own(trial):
        import helper
        (trial.dir / "progress").write_text("1")
        trial.checkpoint(lambda: 1)
        assert trial.seed == 0
"""


@pytest.fixture(autouse=True)
def project(workspace, monkeypatch):
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda *_, **__: "")
    workspace.write("stages.py", STAGES)
    workspace.write("data/x", "1")


def create_study(params=None, score_params=None, **settings):
    fit = {"run": "stages:fit", "params": params or {"lr": 1, "depth": 2}}
    score = {"run": "stages:score", "needs": ["fit"], "params": score_params or {}}
    return sweep.Study(stages={"fit": fit, "score": score}, data="data", **settings)


def run_and_list_calls(workspace, study):
    log = workspace.write("calls.log", "")
    results = sweep.run(study, "out", quiet=True)
    assert len({results.selected(stage, 0).metrics["model"] for stage in ("fit", "score")}) == 1
    return log.read_text().split()


def list_reasons(study, **options):
    return [stage.reasons for stage in sweep.plan(study, "out", **options).stages]


def test_cache_in_the_data_is_no_change_and_plan_gives_each_reason(workspace):
    study, ancestor = create_study(), {"changed ancestor": 1}
    assert list_reasons(study) == [{"new": 1}, {"new": 1}]
    assert run_and_list_calls(workspace, study) == ["fit", "score"]
    os.utime("data/x", (0, 0))
    assert list_reasons(study) == [{}, {}]
    assert list_reasons(create_study(seeds=[0, 1])) == [{"new": 1}, {"new": 1}]
    changed = create_study({"lr": 2, "depth": 2})
    assert list_reasons(changed) == [{"changed parameter lr": 1}, ancestor]
    assert "fit: 1 changed parameter lr" in str(sweep.plan(changed, "out"))
    assert list_reasons(study, redo=["fit"]) == [{"--redo": 1}, ancestor]
    workspace.write("stages.py", STAGES.replace('"version": 1', '"version": 2'))
    assert list_reasons(study, redo=["fit"]) == [{"changed code": 1}, ancestor]
    workspace.write("data/y", "1")
    assert list_reasons(study) == [{"changed data": 1}, ancestor]


def test_missing_or_changed_upstream_files_rerun_the_trial_and_its_dependents(workspace):
    run_and_list_calls(workspace, create_study())
    shutil.rmtree(sweep.Results("out").selected("fit", 0).dir)
    assert run_and_list_calls(workspace, create_study()) == ["fit", "score"]
    model = sweep.Results("out").selected("fit", 0).dir / "model"
    model.write_text("x" * model.stat().st_size)
    assert run_and_list_calls(workspace, create_study(score_params={"a": 1})) == ["fit", "score"]


def test_data_that_changes_during_a_trial_fails_it_and_the_next(workspace):
    study = sweep.Study(stages={"fit": {"run": "stages:overwrite"}}, data="data", retries=1)
    assert not sweep.run(study, "out", quiet=True).ok
    (failure,) = sweep.status("out")["failures"]
    assert "data has changed since the launch" in failure["cause"]


def test_checkpoint_of_an_unfinished_redo_counts_for_changed_code(workspace):
    workspace.write("helper.py", "A = 1")
    stages = {"fit": {"run": "stages:resume_own"}}
    study = sweep.Study(stages=stages, seeds=[1], retries=0, checkpoint_seconds=0)
    sweep.run(study, "out", quiet=True, redo=["fit"])
    workspace.write("helper.py", "A = 2")
    with pytest.raises(sweep.StudyError, match=r"helper\.py; add --keep"):
        sweep.run(study, "out")
    assert list_reasons(study, redo=["fit"]) == [{"new": 1}]
    sweep.run(study, "out", quiet=True, keep=True)
    assert not sweep.plan(study, "out").notes
    workspace.write("helper.py", "A = 3")
    assert "helper.py" in sweep.plan(study, "out").notes[0]


def test_link_cycle_in_the_data_is_not_followed(workspace):
    expected = hash_content(workspace.directory / "data")
    (workspace.directory / "data" / "self").symlink_to(".")
    (workspace.directory / "data" / "parent").symlink_to("..")
    assert hash_content(workspace.directory / "data") == expected
