"""`run DIR` and `resume DIR` on a copy of a run, and `history`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sweep
from tests.harness.counted_study import STAGES, count_once, read_values

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def elsewhere(tmp_path_factory):
    return tmp_path_factory.mktemp("elsewhere")


def delete_project(counted, elsewhere, monkeypatch):
    """Leave only a copy of the run, as `copy` in the new working directory."""
    shutil.copytree(counted.workspace.out, elsewhere / "copy", symlinks=True)
    monkeypatch.chdir(elsewhere)
    shutil.rmtree(counted.workspace.directory)


def test_copy_is_resumed_and_extended_without_its_project(counted, elsewhere, monkeypatch):
    counted.edit_source('["scale"]', '["scale"] * json.loads(Path("factor.json").read_text())')
    counted.edit_source('(trial.dir / "best").symlink_to(trial.dir / "weights")', "")
    counted.edit_source('"best"', '"weights"')
    counted.workspace.write("factor.json", "2")
    counted.write(seeds=[0, 1])
    counted.run("score.scale=3", only="seed=0")
    counted.pop_executions()
    delete_project(counted, elsewhere, monkeypatch)
    shutil.copytree("copy", "second", symlinks=True)

    assert read_values(sweep.resume("copy")) == {0: 0, 1: 6}
    assert {seed for _, seed, _ in counted.pop_executions()} == {1}
    results = sweep.run(sweep.load_stored_study("second", ["seeds=[0,2]"]))
    assert results.dir == elsewhere / "second"
    assert read_values(results) == {0: 0, 2: 12}
    assert counted.pop_executions() == count_once(
        ("train", 2, 1), ("train", 2, 2), ("score", 2, None)
    )

    Path("second").rename("third")
    assert sweep.run(sweep.load_stored_study("third")).ok
    assert not counted.pop_executions()
    Path("third/project/factor.json").write_text("5")
    with pytest.raises(sweep.StudyError, match=r"the code of score has changed.*factor\.json"):
        sweep.run(sweep.load_stored_study("third"))


@pytest.mark.chaos
def test_restored_project_requires_what_was_not_frozen(counted, elsewhere, monkeypatch):
    counted.workspace.write("shards/1.txt", "")
    counted.workspace.write("data.txt", "1")
    counted.write(grid=[2], code=["*.py"], data="data.txt")
    counted.run(only="train")
    delete_project(counted, elsewhere, monkeypatch)
    for command in (sweep.resume, sweep.load_stored_study):
        with pytest.raises(sweep.StudyError, match="holds no copy of shards; copy them there"):
            command("copy")
    Path("copy/project/shards").mkdir()
    with pytest.raises(sweep.StudyError, match="--data PATH"):
        sweep.resume("copy")
    Path("moved.txt").write_text("1")
    estimate = sweep.plan(sweep.load_stored_study("copy", data="moved.txt"))
    assert [stage.done for stage in estimate.stages] == [1, 0]


@pytest.mark.chaos
def test_stored_study_follows_a_copied_project_and_refuses_objects(counted, elsewhere):
    import numpy

    counted.write(grid=[2])
    counted.run(only="train")
    copy = shutil.copytree(counted.workspace.directory, elsewhere / "project", symlinks=True)
    assert sweep.load_stored_study(copy / "out")._working_directory == copy
    assert sweep.load_stored_study("out")._working_directory == counted.workspace.directory

    stage = sweep.Stage(run="stages:train", params={"x": numpy.int64(2)})
    sweep.run(sweep.Study(stages={"train": stage}), "out")
    with pytest.raises(sweep.StudyError, match="holds Python objects"):
        sweep.load_stored_study("out")


def test_format_1_run_has_a_history_and_a_stored_study(workspace):
    shutil.copytree(STORED / "format-1-search", workspace.out)
    (launch,) = sweep.history("out")
    assert launch["command"] is None
    assert launch["changes"] == ["first launch, on local: stages fit, score, seeds [0]"]
    estimate = sweep.plan(sweep.load_stored_study("out", ["fit.samples=14"]))
    assert estimate.stages[0].done == 2
    assert estimate.notes[1:] == ["since launch 1, stages.fit.samples: 12 -> 14"]


def test_history_names_each_change_and_no_secret(counted, monkeypatch):
    model = """
    from pydantic import BaseModel, SecretStr

    class Params(BaseModel):
        login: SecretStr
        size: int = 1

    def upload(trial, params: Params):
        return {"size": params.size}
    """
    counted.workspace.write("stages.py", STAGES + model)
    counted.workspace.write("study.yaml", "stages: {upload: {run: 'stages:upload'}}")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *arguments], check=True)

    def launch(*arguments, **options):
        monkeypatch.setattr(sys, "argv", ["/usr/bin/fsaug", "run", *arguments, "--api-key", "k3y"])
        counted.run(*arguments, **options)

    launch("upload.login=pw1")
    counted.edit_source("params.size}", "params.size + 1}")
    launch("stages.upload.params={login: pw2, size: 2}", "seeds=[0,1]", redo="upload")
    first, second = sweep.history("out")
    assert first["command"] == "fsaug run 'upload.login=**********' --api-key '**********'"
    assert second["commit"] == f"{first['commit']} (modified)"
    assert second["changes"] == [
        "seeds: [0] -> [0, 1]",
        "stages.upload.params.size: added 2",
        "files: stages.py",
        "redo: upload",
    ]
    output = counted.workspace.call("history", "out", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"commit {first['commit'][:10]} (modified)" in output
    assert not any(text in output for text in ("pw1", "pw2", "k3y", " torch\n", " ray\n"))
    Path("out/launches/1.json").write_text("")
    assert "1.json is damaged" in json.dumps(sweep.history("out")[0])
