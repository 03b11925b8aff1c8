"""Damage each kind of file of a real, interrupted run in turn, and resume it.

The results must equal the undamaged run's, or a message must name the file and advise `run`,
which must then give those results. `pytest -s` prints the counts.
"""

import contextlib
import io
import random
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest

import sweep
from sweep.store.run_directory import RunDirectory
from sweep.store.user_modules import HARNESS_PACKAGES
from tests.harness.workspace import Workspace, wait_until

SELECT = {"metric": "loss", "mode": "min"}
SEARCH = {"search": "optuna", "samples": 2, "parallel": 2, "space": {"x": {"uniform": [0, 9]}}}
STAGES = {
    "fit": {"run": "damage_workload:fit", "select": SELECT, **SEARCH},
    "score": {"run": "damage_workload:score", "needs": ["fit"]},
}


def zero_middle_third(path):
    content = path.read_bytes()
    start, end = len(content) // 3, 2 * len(content) // 3 + 1
    path.write_bytes(content[:start] + bytes(end - start) + content[end:])


DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": zero_middle_third,
    "deleted": Path.unlink,
}


def get_file_kind(name):
    """Return the relative path `name` with its numbers, hashes and package files as `*`."""
    parts = list(name.parts)
    if "__pycache__" in parts:
        parts = ["__pycache__", "*"]
    elif parts[0] == "code" and parts[2] in HARNESS_PACKAGES:
        parts[2:] = ["harness"]
    elif parts[0] == "report":
        parts[1:] = ["*"]
    return re.sub(r"(?<![a-z])[0-9a-f]{2}(?=/)|[0-9a-f]{8,}|\d+", "*", "/".join(parts))


def list_files_by_kind(run_directory):
    """Return the files of the run, without those of snapshots that `resume` does not use."""
    run, files = RunDirectory(run_directory), defaultdict(list)
    snapshot = run.code / run.read_launch().code
    for path in sorted(run_directory.rglob("*")):
        is_used = path.is_relative_to(snapshot) or not path.is_relative_to(run.code)
        if is_used and path.is_file() and not path.is_symlink():
            files[get_file_kind(path.relative_to(run_directory))].append(path)
    return files


def read_losses(run_directory):
    """Return each trial's loss, having checked that every score belongs to the stored model."""
    results = sweep.Results(run_directory)
    assert results.ok, sweep.logs(run_directory)
    for seed in (0, 1):
        fit, score = results.selected("fit", seed), results.selected("score", seed)
        assert fit.metrics["token"] == score.metrics["token"] == (fit.dir / "model.txt").read_text()
    return results.trials[["stage", "seed", "selected", "loss"]].to_dict("records")


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    """A workspace, and a copy of its run in which seed 0 has finished and seed 1 was killed."""
    directory = tmp_path_factory.mktemp("damage")
    with contextlib.closing(Workspace(directory)) as workspace, contextlib.chdir(directory):
        shutil.copy(Path(__file__).with_name("damage_workload.py"), directory)
        workspace.write_study(STAGES, seeds=[0, 1], checkpoint_seconds=0)
        sweep.run(sweep.load_study("study.yaml", ["seeds=[0]"]), workspace.out, quiet=True)
        pause_file = tmp_path_factory.mktemp("pause") / "paused"
        controller = workspace.start(env={"PAUSE_FILE": str(pause_file)})
        wait_until(pause_file.exists)
        processes = [psutil.Process(controller.pid)]
        for process in processes + processes[0].children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        controller.wait()
        copy = shutil.copytree(workspace.out, tmp_path_factory.mktemp("copy") / "out", True)
        sweep.resume(workspace.out, quiet=True)
        yield workspace, copy, read_losses(workspace.out)


def restore_run(workspace, copy):
    shutil.rmtree(workspace.out)
    shutil.copytree(copy, workspace.out, symlinks=True)


def resume_damaged_run(workspace, path):
    """Resume the run, follow any advice about `path`, and return the kind of outcome."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as output:
            sweep.resume(workspace.out)
    except sweep.StudyError as error:
        message, outcome = str(error), "named in an error"
    else:
        message, outcome = output.getvalue(), "named in a note"
        if "--redo" not in message:
            return "equal"
    assert str(path) in message
    assert re.search("`(fsaug )?run", message)
    if "delete it" in message:
        path.unlink()
    redo = re.findall(r"--redo (\w+)", message)
    keep = path.name == "manifest.json"  # Without it, `run` cannot tell whether code has changed.
    sweep.run(sweep.load_study("study.yaml"), workspace.out, redo=redo, keep=keep, quiet=True)
    return outcome


@pytest.mark.parametrize(
    "damage_name", ["sample", *(pytest.param(name, marks=pytest.mark.chaos) for name in DAMAGES)]
)
def test_resume_gives_equal_results_or_names_the_file(interrupted_run, subtests, damage_name):
    workspace, copy, expected = interrupted_run
    restore_run(workspace, copy)
    rng, files, counts = random.Random(damage_name), list_files_by_kind(workspace.out), Counter()
    cases = [(kind, damage) for kind in files for damage in DAMAGES]
    sample = rng.sample(cases, 2) if damage_name == "sample" else []
    for kind, damage in sample or [case for case in cases if case[1] == damage_name]:
        path = rng.choice(files[kind])
        with subtests.test(path=str(path.relative_to(workspace.out)), damage=damage):
            restore_run(workspace, copy)
            DAMAGES[damage](path)
            outcome = resume_damaged_run(workspace, path)
            assert read_losses(workspace.out) == expected
            counts[outcome] += 1
            print(f"{kind} {damage}: {outcome}", flush=True)
    print(f"{damage_name}, {len(files)} kinds of file: {dict(counts)}")


@pytest.mark.chaos
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["ledger.jsonl", "jobs/1/0/orders.jsonl", "jobs/1/0/0.0.jsonl"])
def test_run_ends_with_equal_results_after_damage_under_its_controller(workspace, pattern, damage):
    workspace.write_workload(points=3, steps=20, resources={"cpus": 999})
    controller = workspace.start()
    workspace.wait_for_steps(30)
    DAMAGES[damage](workspace.out / pattern)
    if controller.wait(300):  # The controller had read the records before they were damaged.
        assert damage == "zeroed", controller.log.read_text()
        assert workspace.read_status()["state"] != "finished"
        workspace.call("resume", workspace.out)
    columns = ["trial", "selected", "value", "checksum"]
    actual = sweep.Results(workspace.out).trials[columns]
    assert actual.equals(workspace._run_reference()[columns])
