"""Which edits outdate a stage: those to what its trials imported, read or ran, and no others."""

import contextlib
import re
import textwrap

import h5py
import pytest

import sweep
from sweep.state.history import History
from sweep.state.usage_index import UsageIndex
from sweep.store.run_directory import RunDirectory
from tests.harness.workspace import Workspace

FILES = {
    "stages.py": '''
        """The stages."""
        import importlib, json, multiprocessing, os, pathlib, subprocess, sys

        LIMIT = 1

        class Model:
            def used(self): return 10
            def unused(self): return 11

        def plain(trial):
            return {"v": Model().used()}  # a comment

        def other(trial):
            return {"v": 20}

        def dynamic(trial):
            return {"v": importlib.import_module("models." + trial.params["name"]).V}

        def relative(trial):
            with open("config.json") as file:
                return json.load(file)

        def beside(trial):
            return {"v": int(pathlib.Path(__file__).with_name("beside.txt").read_text())}

        def listing(trial):
            return {"v": len(os.listdir("shards"))}

        def optional(trial):
            try:
                import local_settings
            except ImportError:
                return {"v": 0}
            return {"v": local_settings.V}

        def script(trial):
            return {"v": int(subprocess.check_output([sys.executable, "script.py"], env={}))}

        def module(trial):
            return {"v": int(subprocess.check_output([sys.executable, "-m", "tools.main"]))}

        def work(item):
            return 30

        def pool(trial):
            with multiprocessing.get_context("spawn").Pool(1) as workers:
                return {"v": workers.map(work, [0])[0]}

        def kernel():
            return 40

        def compiled(trial):
            return {"v": len(kernel.__code__.co_consts)}

        def native(trial):
            import h5py
            with h5py.File("table.h5") as file:
                return {"v": int(file["v"][()])}

        def ignored(trial):
            return {"v": int(pathlib.Path(".local/value").read_text())}

        def counter(trial):
            with open("calls", "a") as file:
                file.write("x")
            return {"v": len(pathlib.Path("calls").read_text())}

        if __name__ == "__main__":
            print("main")
    ''',
    "wrapper.py": """
        import subprocess
        def shell(trial):
            return {"v": int(subprocess.check_output("sh run.sh", shell=True))}
    """,
    "models/a.py": "V = 1",
    "models/b.py": "V = 2",
    "config.json": '{"v": 3}',
    "beside.txt": "4",
    "shards/1.txt": "",
    "script.py": "import helper\nif __name__ == '__main__':\n    print(helper.V + 0)",
    "helper.py": "V = 5",
    "tools/main.py": "print(6)",
    "run.sh": "cat number.txt",
    "number.txt": "7",
    ".local/value": "9",
    "notes.md": "text",
    "calls": "",
}
NAMES = "plain other dynamic relative beside listing optional script module pool compiled native"
STAGES = {name: {"run": f"stages:{name}"} for name in [*NAMES.split(), "ignored", "counter"]}
STAGES["dynamic"]["params"] = {"name": "a"}
OPAQUE_STAGES = {"shell": {"run": "wrapper:shell"}}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("usage"))
    for name, text in FILES.items():
        workspace.write(name, text)
    with h5py.File(workspace.directory / "table.h5", "w") as file:
        file["v"] = 8
    with contextlib.chdir(workspace.directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr("sweep.controller.control_loop.write_report", lambda *_, **__: "")
        results = sweep.run(sweep.Study(stages=STAGES | OPAQUE_STAGES), "out", quiet=True)
        assert results.ok, sweep.logs("out")
        assert list(results.trials.v) == [10, 20, 1, 3, 4, 1, 0, 5, 6, 30, 1, 8, 9, 1, 7]
    return workspace


@contextlib.contextmanager
def edit_file(workspace, name, old, new):
    """Within the block, replace `old` by `new` in a file; create it if `old` is None."""
    path = workspace.directory / name
    original = None if old is None else path.read_bytes()
    assert old is None or old.encode() in original
    path.write_bytes(new.encode() if old is None else original.replace(old.encode(), new.encode()))
    try:
        with contextlib.chdir(workspace.directory):
            yield
    finally:
        path.unlink() if original is None else path.write_bytes(original)


def list_outdated_stages(stages):
    notes = " ".join(sweep.plan(sweep.Study(stages=stages), "out").notes)
    return re.findall(r"--redo (\w+)", notes)


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("stages.py", "a comment", "another comment", []),
        ("stages.py", "The stages.", "Other words.", []),
        ("stages.py", "return 11", "return 12", []),
        ("stages.py", '"main"', '"script"', []),
        ("stages.py", "LIMIT = 1", "LIMIT = 1\ndef added(trial, n=1): ...", []),
        (
            "stages.py",
            "LIMIT = 1",
            "LIMIT = 1\ndef len(items): ...",
            ["listing", "compiled", "counter"],
        ),
        ("stages.py", "LIMIT = 1", "LIMIT = 2", list(STAGES)),
        ("stages.py", "return 10", "return 12", ["plain"]),
        ("stages.py", '"v": 20', '"v": 21', ["other"]),
        ("stages.py", "return 30", "return 31", ["pool"]),
        ("stages.py", "return 40", "return 41", ["compiled"]),
        ("models/a.py", "1", "3", ["dynamic"]),
        ("models/b.py", "2", "3", []),
        ("config.json", "3", "4", ["relative"]),
        ("beside.txt", "4", "5", ["beside"]),
        ("shards/2.txt", None, "", ["listing"]),
        ("local_settings.py", None, "V = 1", ["optional"]),
        ("unrelated.py", None, "V = 1", []),
        ("script.py", "+ 0", "+ 1", ["script"]),
        ("script.py", "+ 0)", "+ 0)  # a comment", []),
        ("helper.py", "5", "6", ["script"]),
        ("tools/main.py", "6", "7", ["module"]),
        ("table.h5", "\x08\0\0\0\0\0\0\0", "\x09\0\0\0\0\0\0\0", ["native"]),
        (".local/value", "9", "8", ["ignored"]),
        ("notes.md", "text", "words", []),
    ],
)
def test_edit_outdates_exactly_the_stages_that_used_it(finished, name, old, new, expected):
    with edit_file(finished, name, old, new):
        assert list_outdated_stages(STAGES) == expected


def test_file_that_trials_write_is_no_edit(finished):
    with contextlib.chdir(finished.directory):
        assert list_outdated_stages(STAGES) == []


def test_whole_tree_counts_for_a_shell_script(finished):
    for name, old, new, expected in [
        ("number.txt", "7", "8", ["shell"]),
        ("run.sh", "cat", "tail", ["shell"]),
        ("helper.py", "5", "5  # a comment", []),
        ("new.log", None, "output", []),
    ]:
        with edit_file(finished, name, old, new):
            assert list_outdated_stages(OPAQUE_STAGES) == expected


def test_trials_that_the_study_no_longer_has_do_not_count(finished):
    with edit_file(finished, "models/a.py", "1", "3"):
        assert not list_outdated_stages({"dynamic": STAGES["dynamic"] | {"params": {"name": "b"}}})


def test_error_names_the_file_and_plan_shows_the_diff(finished):
    with edit_file(finished, "models/a.py", "1", "3"):
        study = sweep.Study(stages=STAGES)
        with pytest.raises(sweep.StudyError, match=r"code of dynamic .*: models/a\.py; add --keep"):
            sweep.run(study, "out")
        expected = """\
            --- a/models/a.py
            +++ b/models/a.py
            @@ -1 +1 @@
            -V = 1
            +V = 3"""
        assert sweep.plan(study, "out", diff=True).diff == textwrap.dedent(expected)
        assert sweep.plan(study, "out").diff == ""


def test_libraries_are_those_that_the_trial_imported(finished):
    history = History.load(RunDirectory(finished.out))
    usage = UsageIndex(history)
    libraries = {t.result.stage: usage.get_libraries(t.result) for t in history.trials.values()}
    assert list(libraries["plain"]) == ["python"]
    assert libraries["native"]["h5py"] == h5py.__version__
