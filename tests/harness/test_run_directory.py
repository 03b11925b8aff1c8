"""Which results a run directory keeps, and which directories the commands refuse."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sweep
from tests.harness.workspace import wait_until


def test_repeated_redo_recomputes_stage_that_finished_before_the_interruption(workspace):
    workspace.write(
        "stages.py",
        """
        import os, time
        from pathlib import Path

        def read(trial):
            return {"value": int(os.environ["VALUE"])}

        def copy(trial):
            if os.environ["VALUE"] == "2":
                Path("started").touch()
                time.sleep(600)
            return trial.inputs["read"].metrics
        """,
    )
    workspace.write_study(
        {"read": {"run": "stages:read"}, "copy": {"run": "stages:copy", "needs": ["read"]}}
    )
    workspace.run(env={"VALUE": "1"})
    run = workspace.start(*workspace.get_run_arguments("--redo", "read"), env={"VALUE": "2"})
    wait_until((workspace.directory / "started").exists)
    run.terminate()
    workspace.finish(run, status=130)
    workspace.run("--redo", "read", env={"VALUE": "3"})
    assert list(sweep.Results(workspace.out).trials.value) == [3, 3]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", '{"status": "COMPLETED"}'),
        ("run.json", '{"format": "onnx", "id": "0123abcd"}'),
        ("run.json", '{"format": 1, "id": "experiment"}'),
        ("run.json", "[1]"),
        ("run.json", ""),
        ("run.json/log", ""),
        ("launches/1.json", "{}"),
    ],
)
def test_directory_of_another_tool_is_refused_and_unchanged(workspace, name, content):
    path = workspace.write(f"out/{name}", content)
    paths = set(workspace.out.rglob("*"))
    with pytest.raises(sweep.StudyError, match="out"):
        sweep.run(sweep.Study(stages={"fit": sweep.Stage(run="stages:fit")}), workspace.out)
    for command in (sweep.status, sweep.resume, sweep.report, sweep.clean):
        with pytest.raises(sweep.StudyError, match="out"):
            command(workspace.out)
    assert set(workspace.out.rglob("*")) == paths
    assert path.read_text() == content


def write_project(workspace, name, module):
    workspace.write(f"{name}/{module}.py", f"def fit(trial): return {{'{name}': 1}}")
    study = f"{{stages: {{fit: {{run: '{module}:fit'}}}}, report: {{default_figures: false}}}}"
    workspace.write(f"{name}/study.yaml", study)


def test_default_directory_of_another_study_is_refused_until_it_is_named(workspace):
    write_project(workspace, "a", "model")
    write_project(workspace, "b", "model")
    workspace.call("run", "a/study.yaml")
    for command in ("run", "plan"):
        output = workspace.call(command, "b/study.yaml", status=2)
        assert f"another study named study, from {workspace.directory / 'a'};" in output
    assert sweep.Results("runs/study").selected("fit", 0).metrics == {"a": 1}
    workspace.call("run", "b/study.yaml", "--out", "runs/study", "--redo", "fit")
    assert sweep.plan(sweep.load_study("b/study.yaml")).stages[0].done == 1


def test_default_directory_is_accepted_after_move_and_without_origin(workspace, monkeypatch):
    write_project(workspace, "a", "first_model")
    write_project(workspace, "b", "second_model")
    workspace.call("run", "a/study.yaml")
    moved = workspace.directory / "moved"
    moved.mkdir()
    for name in ("a", "b", "runs"):
        (workspace.directory / name).rename(moved / name)
    monkeypatch.chdir(moved)
    assert sweep.plan(sweep.load_study("a/study.yaml")).stages[0].done == 1
    (moved / "runs/study/run.json").write_text(json.dumps({"format": 1, "id": "0123abcd"}))
    assert sweep.plan(sweep.load_study("a/study.yaml")).stages[0].done == 1
    with pytest.raises(sweep.StudyError, match="with the modules first_model"):
        sweep.plan(sweep.load_study("b/study.yaml"))


def test_scripts_with_unnamed_studies_do_not_share_default_directory(workspace):
    workspace.write("stages.py", "def fit(trial): ...")
    script = "import sweep; sweep.run(sweep.Study(stages={'fit': {'run': 'stages:fit'}}))"
    first, second = (
        subprocess.run([sys.executable, workspace.write(name, script)], capture_output=True)
        for name in ("first.py", "second.py")
    )
    assert first.returncode == 0, first.stderr
    assert b"holds another study" in second.stderr


@pytest.fixture
def stored_run(workspace):
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", workspace.out)
    return workspace


@pytest.mark.parametrize(
    ("name", "status", "expected_message"),
    [("report", 1, "could not be written: File exists"), ("launches/9.json", 2, "is damaged")],
)
def test_report_error_is_one_line(stored_run, name, status, expected_message):
    stored_run.write(f"out/{name}", "")
    (line,) = stored_run.call("report", stored_run.out, status=status).splitlines()
    assert expected_message in line


def test_commands_on_read_only_directory_print_no_traceback(stored_run):
    mount = 'mount --bind out out && mount -o remount,ro,bind out && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("a read-only mount needs root and unshare")
    stored_run.call("status", "out", prefix=prefix)
    output = stored_run.call(
        "report", "out", prefix=prefix, env={"TMPDIR": str(stored_run.directory)}
    )
    assert Path(output.rpartition("Report: ")[2].strip()).is_file()
    for command in ("curves", "clean", "cancel"):
        output = stored_run.call(command, "out", status=1, prefix=prefix)
        assert "Read-only file system" in output
        assert "Traceback" not in output
