"""What `clean` keeps and asks, the commands on a full disk, and a failed trial's message."""

import contextlib
import os
import pty
import shutil
import subprocess
import sys

import pytest

import sweep
from sweep.state import status_cache
from sweep.state.run_status import summarise_graph
from sweep.state.trial_graph import load_graph
from sweep.store.run_directory import RunDirectory
from tests.harness.workspace import Workspace

STAGES = r"""
    def fit(trial):
        (trial.dir / "model").write_text(f"{trial.seed} {trial.params['x']} " + " " * 50_000)
        trial.checkpoint(lambda: 1)
        if trial.params["x"] == 3:
            print("10%\r\x1b[32m100%\x1b[0m")
            raise ValueError("\x1b[2J\x1b]0;title\a\x9b \u202e\udc80")
        return {"loss": trial.params["x"]}
"""


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    """A run of two seeds that was launched again with one. The trial with x=3 fails."""
    workspace = Workspace(tmp_path_factory.mktemp("clean"))
    workspace.write("clean_stages.py", STAGES)
    space, select = {"x": {"grid": [1, 2, 3]}}, {"metric": "loss", "mode": "min"}
    stage = {"run": "clean_stages:fit", "space": space, "select": select}
    workspace.write_study({"fit": stage}, retries=0, checkpoint_seconds=0)
    with contextlib.chdir(workspace.directory):
        for seeds in ([0, 1], [0]):
            sweep.run(sweep.load_study("study.yaml", [f"seeds={seeds}"]), "out", quiet=True)
    return workspace.out


@pytest.fixture
def run_copy(workspace, original_run):
    return shutil.copytree(original_run, workspace.out, symlinks=True)


def list_models(run_directory):
    return sorted(path.read_text().strip() for path in run_directory.glob("trials/*/*/*/model"))


def test_stored_summary_equals_replay(original_run):
    run = RunDirectory(original_run)
    assert status_cache.read_summary(run, has_controller=False) == summarise_graph(load_graph(run))


def test_control_characters_are_escaped(original_run, capsys):
    sweep.show_status(original_run)
    sweep.show_status(original_run, as_json=True)
    logs = sweep.logs(original_run)
    assert "\n100%\n" in logs
    for text in (capsys.readouterr().out, logs):
        assert r"ValueError: \x1b[2J\x1b]0;title\x07\x9b \u202e\udc80" in text
        assert text.replace("\n", "").isprintable()


def test_clean_keeps_failed_trial_and_foreign_files(run_copy):
    notes = run_copy / "trials/ab/notes/todo.txt"
    notes.parent.mkdir(parents=True)
    notes.touch()
    assert sweep.clean(run_copy)[0] == 1
    assert list_models(run_copy) == ["0 1", "0 3", "1 1", "1 2", "1 3"]
    assert sweep.clean(run_copy, outdated=True)[0] == 3
    assert list_models(run_copy) == ["0 1", "0 3"]
    assert list(run_copy.glob("trials/*/*/checkpoint*"))
    assert notes.exists()


@pytest.mark.parametrize(("answer", "status", "count"), [(None, 2, 6), ("", 1, 6), ("y", 0, 2)])
def test_clean_outdated_lists_trials_and_needs_confirmation(run_copy, answer, status, count):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    command = [sys.executable, "-P", "-m", "fsaug", "clean", run_copy, "--outdated"]
    stdin = subprocess.DEVNULL if answer is None else terminal
    process = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    os.close(keyboard)
    os.close(terminal)
    assert "fit seed=1: 3 trials, 2 finished, 0.2 MB" in process.stdout
    assert ("--yes" in process.stderr) == (answer is None)
    assert (process.returncode, len(list_models(run_copy))) == (status, count)


@pytest.mark.parametrize("fill", ["cat /dev/zero > filler", "seq 9999 | xargs touch"])
def test_full_disk_is_named_and_clean_frees_it(workspace, run_copy, fill):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a small file system needs root and unshare")
    commands = workspace.write(
        "commands.py",
        """
        import sweep

        assert sweep.status("disk/out")["state"] == "failed"
        assert "ValueError" in sweep.logs("disk/out")
        assert sweep.cancel("disk/out") == 0
        try:
            sweep.resume("disk/out", retry_failed=True)
        except OSError as error:
            print(error)
        print(sweep.clean("disk/out")[0], "cleaned")
        """,
    )
    mount = "mkdir disk && mount -t tmpfs -o size=8m,nr_inodes=999 none disk && cp -a out disk"
    script = f'{mount} && (cd disk; {fill}) 2> /dev/null; exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, commands]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    error, outcome = process.stdout.splitlines()
    assert "No space left on device" in error
    assert "disk/out" in error
    assert outcome == "1 cleaned"
