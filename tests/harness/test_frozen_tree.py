"""A trial sees the project as it was at launch, or is refused. Snapshots are whole and private."""

import importlib
import json
import shutil
import subprocess
import sys
from importlib.util import spec_from_file_location
from pathlib import Path

import pytest

import sweep
from sweep.commands.launch_checks import check_study
from sweep.store.manifest import MAX_COPY_BYTES, PROJECT_TREE
from sweep.store.project_files import describe_commit
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import StoredSnapshot, import_from_snapshot, write_snapshot
from tests.harness.workspace import wait_until


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda *_, **__: "")


EDITED_STAGES = """
    import multiprocessing, os, pathlib, subprocess, sys, time

    VALUE = 1

    def get_value(_):
        return VALUE

    def wait(trial):
        pathlib.Path("began").touch()
        while not os.path.exists("edited"):
            time.sleep(0.01)

    def use_frozen(trial):
        def call(*command, **options):
            return int(subprocess.check_output(*command, **options))

        import lazy, outside
        sys.path.insert(0, "vendor")
        import vendored
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            values = {"worker": pool.map(get_value, [0])[0]}
        os.system(f"sh run.sh > '{trial.dir}/output'")
        return values | {
            "lazy": lazy.VALUE,
            "outside": outside.VALUE,
            "vendored": vendored.VALUE,
            "beside": int(pathlib.Path(__file__).with_name("config.json").read_text()),
            "script": call([sys.executable, "script.py"]),
            "module": call([sys.executable, "-m", "script"]),
            "shell": call(["./run.sh"]),
            "absolute": call(["sh", os.path.abspath("run.sh")]),
            "system": int((trial.dir / "output").read_text()),
        }

    def read_live(trial):
        try:
            return {"v": int(open("config.json").read())}
        except Exception:
            return {"v": -1}

    def read_in_child(trial):
        subprocess.run([sys.executable, "-c", "open('config.json')"])
"""


def test_edits_during_a_run_reach_no_result(workspace, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    paths = [
        workspace.write("stages.py", EDITED_STAGES),
        workspace.write("lazy.py", "VALUE = 1"),
        workspace.write("vendor/vendored.py", "VALUE = 1"),
        workspace.write("script.py", "import lazy\nVALUE = 1\nprint(VALUE * lazy.VALUE)"),
        workspace.write("run.sh", "#!/bin/sh\n. ./settings.sh\necho $((VALUE * 1))"),
        workspace.write("settings.sh", "VALUE=1"),
        workspace.write(library / "outside.py", "VALUE = 1"),
    ]
    paths[4].chmod(0o755)
    config = workspace.write("config.json", "1")
    names = ("use_frozen", "read_live", "read_in_child")
    stages = {name: {"run": f"stages:{name}", "needs": ["wait"]} for name in names}
    workspace.write_study({"wait": {"run": "stages:wait"}} | stages, retries=0)
    workspace.out = workspace.directory / "runs" / "12:30 a.m"
    process = workspace.start(env={"PYTHONPATH": str(library)})
    wait_until((workspace.directory / "began").exists)
    for path in paths:
        path.write_text(path.read_text().replace("= 1", "= 2").replace("=1", "=2"))
    paths[1].unlink()
    config.write_text("2")
    workspace.write("edited", "")
    workspace.finish(process, status=1)
    metrics = sweep.Results(workspace.out).selected("use_frozen", 0).metrics
    assert metrics == dict.fromkeys(metrics, 1)
    failures = {f["stage"]: f["cause"] for f in sweep.status(workspace.out)["failures"]}
    assert failures.keys() == {"read_live", "read_in_child"}
    assert all("config.json has changed since the launch" in c for c in failures.values())


def test_setting_edited_under_a_running_shell_script_fails_the_trial(workspace):
    stages = """
        import subprocess
        def fit(trial):
            subprocess.run(["sh", "run.sh"])
    """
    workspace.write("stages.py", stages)
    workspace.write("run.sh", "sed -i s/1/2/ config.yaml")
    workspace.write("config.yaml", "1")
    sweep.run(sweep.Study(stages={"fit": {"run": "stages:fit"}}, retries=0), "out", quiet=True)
    (failure,) = sweep.status("out")["failures"]
    assert "config.yaml has changed since the launch" in failure["cause"]


def test_editable_install_with_its_own_finder_is_frozen(workspace, monkeypatch):
    source = workspace.write("src/mypackage/__init__.py", "def fit(trial): return 1")

    class EditableFinder:
        """Maps one name to its source, as the finders that setuptools installs do."""

        def find_spec(self, name, path, target=None):
            return spec_from_file_location(name, source) if name == "mypackage" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder()])
    manifest = check_study(sweep.Study(stages={"fit": {"run": "mypackage:fit"}})).manifest
    del sys.modules["mypackage"]
    snapshot = workspace.out / write_snapshot(workspace.out, manifest)
    source.write_text("def fit(trial): return 2")
    with import_from_snapshot(snapshot):
        assert importlib.import_module("mypackage").fit(None) == 1
    del sys.modules["mypackage"]


def test_files_written_beside_the_module_reach_the_project(workspace):
    stages = """
        import os, pathlib
        ROOT = pathlib.Path(__file__).parent
        def fit(trial):
            with open(ROOT / "history.txt", "a") as file:
                file.write("b")
            os.makedirs(ROOT / "outputs")
            for name in ("partial", "lock", "moved"):
                (ROOT / "outputs" / name).write_text(name)
            os.replace(ROOT / "outputs/partial", ROOT / "outputs/result")
            os.replace(ROOT / "outputs/moved", trial.dir / "moved")
            os.remove(ROOT / "outputs/lock")
            paths = ["outputs/result", ROOT / "outputs/result", trial.dir / "moved"]
            return {"text": " ".join(pathlib.Path(path).read_text() for path in paths)}
    """
    workspace.write("stages.py", stages)
    history = workspace.write("history.txt", "a")
    study = sweep.Study(stages={"fit": {"run": "stages:fit"}}, retries=0)
    result = sweep.run(study, "out", quiet=True).selected("fit", 0)
    assert result.metrics == {"text": "partial partial moved"}
    assert [path.name for path in Path("outputs").iterdir()] == ["result"]
    assert sweep.resume("out", quiet=True).ok
    assert (history.read_text(), sweep.plan(study, "out").notes) == ("ab", [])


def scan_project(workspace, **settings):
    workspace.write("stages.py", "def fit(trial): ...")
    study = sweep.Study(stages={"fit": {"run": "stages:fit"}}, **settings)
    return check_study(study, RunDirectory(workspace.out)).manifest


def test_small_files_are_copied_and_the_rest_linked_or_left_out(workspace):
    for name in ["configs/a.yaml", "job.log", ".env", ".ssh/key", "env/pyvenv.cfg", "table.csv"]:
        workspace.write(name, "text")
    workspace.write("weights.bin", "x" * (MAX_COPY_BYTES + 1))
    workspace.write("runs/old/run.json", "{}")
    workspace.write("runs/old/launches/1.json", "{}")
    workspace.write("vendor/lib-1.0.dist-info/RECORD", "")
    for index in range(1001):
        workspace.write(f"images/{index % 3}/{index}.png", "")
    (workspace.directory / "configs" / "cycle").symlink_to(workspace.directory)
    tree = scan_project(workspace, data="table.csv").trees[PROJECT_TREE]
    assert tree.files.keys() == {"stages.py", "configs/a.yaml"}
    links = {".env", "configs/cycle", "images", "job.log", "table.csv", "vendor", "weights.bin"}
    assert tree.links.keys() == links


def test_git_and_the_code_key_choose_the_files(workspace):
    for name in ["tracked.txt", "new.txt", "ignored.txt", "configs/a.yaml"]:
        workspace.write(name, "text")
    workspace.write(".gitignore", "ignored.txt")
    author = "-c user.name=A -c user.email=a@example.org"
    subprocess.run(f"git init -q; git add tracked.txt; git {author} commit -qm A", shell=True)
    tree = scan_project(workspace).trees[PROJECT_TREE]
    expected = {".gitignore", "configs/a.yaml", "new.txt", "stages.py", "tracked.txt"}
    assert (tree.files.keys(), tree.links.keys()) == (expected, {"ignored.txt"})
    tree = scan_project(workspace, code=["configs", "ig*.txt"]).trees[PROJECT_TREE]
    assert tree.files.keys() == {"configs/a.yaml", "ignored.txt", "stages.py"}
    with pytest.raises(sweep.StudyError, match="code: scr matches no file"):
        scan_project(workspace, code=["scr"])
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert describe_commit(workspace.directory) == commit
    workspace.write("tracked.txt", "edited")
    assert describe_commit(workspace.directory) == f"{commit} (modified)"


def test_snapshot_keeps_permissions_and_is_repaired_or_named(workspace):
    workspace.write("private/token.py", "A = 1").chmod(0o640)
    (workspace.directory / "private").chmod(0o710)
    manifest, parent = scan_project(workspace), workspace.out / "code"
    snapshot = parent / write_snapshot(parent, manifest)
    copy, harness = snapshot / PROJECT_TREE / "private/token.py", snapshot / "sweep/errors.py"
    assert [path.stat().st_mode & 0o777 for path in (copy, copy.parent)] == [0o640, 0o710]
    for source in (None, StoredSnapshot(snapshot)):
        copy.write_bytes(b"\0" * 5)
        harness.unlink()
        assert write_snapshot(parent, manifest, source) == snapshot.name
        assert (copy.read_text(), harness.exists()) == ("A = 1", True)
    copy.unlink()
    workspace.write("private/token.py", "A = 2")
    with pytest.raises(sweep.StudyError, match=r"token\.py is missing or damaged"):
        write_snapshot(parent, manifest, StoredSnapshot(snapshot))


def test_resume_follows_a_renamed_project(workspace, monkeypatch):
    stages = """
        import os, pathlib, pydantic
        class Params(pydantic.BaseModel):
            table: pydantic.FilePath
        def fit(trial, params: Params):
            assert "FAIL" not in os.environ
            ignored = pathlib.Path(__file__).with_name(".value")
            paths = [trial.data, params.table, pathlib.Path("relative.txt"), ignored]
            return {"text": "".join(path.read_text() for path in paths)}
    """
    workspace.write("old/stages.py", stages)
    for name, text in {"data.txt": "a", "table": "b", "relative.txt": "c", ".value": "d"}.items():
        workspace.write(f"old/{name}", text)
    stage = {"run": "stages:fit", "params": {"table": "table"}}
    study = sweep.Study(stages={"fit": stage}, data="data.txt", retries=0)
    with monkeypatch.context() as patch:
        patch.chdir("old")
        patch.setenv("FAIL", "1")
        assert not sweep.run(study, "runs/a", quiet=True).ok
    shutil.move("old", "new")
    shutil.copytree("new/runs/a", "elsewhere/a", symlinks=True)
    with pytest.raises(sweep.StudyError, match=r"no file or directory data\.txt.*--data PATH"):
        sweep.resume("elsewhere/a")
    results = sweep.resume("new/runs/a", retry_failed=True, quiet=True)
    assert results.selected("fit", 0).metrics == {"text": "abcd"}
    monkeypatch.chdir("new")
    estimate = sweep.plan(study, "runs/a")
    assert (estimate.stages[0].done, estimate.notes) == (1, [])


def test_edit_since_format_1_launch_is_noticed(workspace):
    shutil.copytree(Path(__file__).with_name("stored") / "format-1-search", workspace.out)
    (copy,) = workspace.out.glob("code/*/stage-code/stages.py")
    launch = json.loads((workspace.out / "launches/1.json").read_text())
    workspace.write("study.yaml", launch["blueprint"]["text"])
    for text, is_changed in [("# a comment", False), ("LIMIT = 1", True)]:
        workspace.write("stages.py", f"{copy.read_text()}\n{text}")
        notes = sweep.plan(sweep.load_study("study.yaml"), workspace.out).notes
        assert any("stages.py; add --keep" in note for note in notes) == is_changed
