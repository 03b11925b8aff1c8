"""Command stages in whole runs: inputs, staleness, interruptions, schedulers and ranks."""

import json
import re
import signal
import subprocess
import sys

import pytest

import sweep
from tests.harness.workspace import wait_until

PATTERN = {"pattern": r"step (?P<step>\d+) val (?P<val>\S+)"}
SELECT = {"metric": "val", "mode": "min"}


def get_outdated_stages(workspace):
    """Return the stages that `run` would refuse to reuse without --keep or --redo."""
    plan = sweep.plan(sweep.load_study(workspace.directory / "study.yaml"), workspace.out)
    notes = [note for note in plan.notes if "--keep" in note]
    return {name for note in notes for name in re.findall(r"--redo (\w+)", note)}


def get_failure_causes(workspace):
    return [failure["cause"] for failure in sweep.status(workspace.out)["failures"]]


def test_commands_get_inputs_and_are_outdated_by_what_they_used(workspace):
    files = {
        "train.py": """
            import json, sys
            import model
            factor = json.load(open("config.json"))["factor"]
            open(sys.argv[1] + "/weights", "w").write(str(factor * model.SIZE))
            print("step 1 val", factor * model.SIZE)
        """,
        "model.py": "SIZE = 2\n",
        "config.json": '{"factor": 3}',
        "unused.py": "X = 1\n",
        "run.sh": 'echo step 1 val "$(cat "$1")"\n',
        "score.py": "import sys\nprint('step 1 val', open(sys.argv[1]).read() + '0')\n",
    }
    for name, text in files.items():
        workspace.write(name, text)
    workspace.write(".hidden/value", "5")
    commands = {
        "train": "python train.py {dir}",
        "shell": "test -e .hidden/value && bash run.sh .hidden/value",
        "score": "python score.py {inputs.train}/weights",
        "silent": "python unused_print.py",
    }
    workspace.write("unused_print.py", "print('loss: 3')")
    stages = {name: {"command": text, "metrics": PATTERN} for name, text in commands.items()}
    stages["score"]["needs"] = "train"
    workspace.write_study(stages)
    workspace.run(status=1)
    trials = sweep.Results(workspace.out).trials.set_index("stage")
    assert trials.val.dropna().to_dict() == {"train": 6, "shell": 5, "score": 60}
    assert (trials.status["silent"], trials.attempts["silent"]) == ("failed", 1)
    assert "matched no line of output, such as 'loss: 3'" in get_failure_causes(workspace)[0]
    assert get_outdated_stages(workspace) == set()
    for name, old, new, expected in [
        ("train.py", "print(", "print(1, ", {"train", "shell"}),
        ("train.py", "import model", "import model  # A comment.", set()),
        ("model.py", "2", "4", {"train", "shell"}),
        ("config.json", "3", "4", {"train", "shell"}),
        ("unused.py", "1", "2", {"shell"}),
        ("run.sh", "step 1", "step 2", {"shell"}),
    ]:
        workspace.write(name, files[name].replace(old, new))
        assert get_outdated_stages(workspace) == expected, name
        workspace.write(name, files[name])


@pytest.mark.chaos
def test_checkpoint_in_the_working_directory_is_never_shared(workspace):
    script = """
        import os, sys
        if not os.path.exists("checkpoint.txt"):
            open("checkpoint.txt", "w").write(sys.argv[1])
        print("step 1 val", open("checkpoint.txt").read())
    """
    workspace.write("train.py", script)
    commands = {"shared": "python train.py {x}", "own": 'cd {dir} && python "$OLDPWD/train.py" {x}'}
    settings = {"metrics": PATTERN, "across": {"x": [1, 2]}}
    workspace.write_study({n: settings | {"command": c} for n, c in commands.items()}, retries=0)
    workspace.run(status=1)
    trials = sweep.Results(workspace.out).trials
    assert list(trials.status) == ["failed", "failed", "done", "done"]
    assert list(trials.val[2:]) == [1, 2]
    assert "checkpoint.txt may be another trial's" in get_failure_causes(workspace)[0]


@pytest.mark.chaos
def test_repeatedly_saved_file_is_refused_and_a_download_is_not(workspace):
    script = """
        import sys
        from pathlib import Path
        data, progress = Path("downloaded.txt"), Path(sys.argv[1])
        if not data.exists():
            data.write_text("7")
        for step in range(int(progress.read_text()) if progress.exists() else 0, 3):
            progress.write_text(str(step + 1))
        print("step 1 val", data.read_text())
    """
    workspace.write("train.py", script)
    first = {"command": "python train.py progress.txt", "metrics": PATTERN}
    other = {"command": "python train.py {dir}/progress.txt", "metrics": PATTERN}
    later = {"same": first | {"needs": ["first"]}, "other": other | {"needs": ["first"]}}
    workspace.write_study({"first": first, **later}, retries=0)
    workspace.run(status=1)
    trials = sweep.Results(workspace.out).trials.set_index("stage")
    assert trials.status.to_dict() == {"first": "done", "same": "failed", "other": "done"}
    assert "progress.txt may be another trial's" in get_failure_causes(workspace)[0]


RESUMING_SCRIPT = """
    import os, random, sys, time
    from pathlib import Path
    checkpoint = Path(sys.argv[1], "step")
    for step in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, 8):
        if step == 4:
            checkpoint.write_text("4")
        value = [9, 1, 9, 9, 9, 9, 9, 9][step] + random.random()
        if step == 6 and not os.environ.get("IS_RESUMED"):
            print("step 6 val 0.5\\nstep 7 val 0", end="")
            Path(os.environ["MARKER"]).touch()
            time.sleep(600)
        print("step", step, "val", value)
"""


@pytest.mark.chaos
def test_interrupted_shell_script_resumes_frozen_and_keeps_its_best_step(workspace):
    workspace.write("train.py", RESUMING_SCRIPT)
    workspace.write("run.sh", 'python train.py "$1"\n')
    stage = {"command": "bash run.sh {dir}", "metrics": PATTERN, "select": SELECT | {"at": "best"}}
    workspace.write_study({"fit": stage}, retries=0)
    marker = workspace.out / "marker"
    run = workspace.start(env={"MARKER": str(marker)})
    wait_until(marker.exists)
    run.send_signal(signal.SIGINT)
    run.wait(100)
    workspace.write("run.sh", "exit 1")
    workspace.write("train.py", "raise SystemExit(1)")
    workspace.call("resume", workspace.out, env={"IS_RESUMED": "1"})
    results = sweep.Results(workspace.out)
    assert list(results.curves.step) == list(range(8))
    assert [int(value) for value in results.curves.val] == [9, 1, 9, 9, 9, 9, 9, 9]
    assert (results.trials.attempts[0], int(results.trials.val[0])) == (2, 1)


@pytest.mark.chaos
def test_reading_a_newer_checkpoint_counts_as_progress(workspace):
    script = """
        import os, signal, sys
        from pathlib import Path
        path = Path(sys.argv[1], "step")
        step = int(path.read_text()) if path.exists() and sys.argv[2] == "resumes" else 0
        path.write_text(str(step + 1))
        if step < 4:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    workspace.write("train.py", script)
    stage = {"command": "python train.py {dir} {kind}", "across": {"kind": ["resumes", "restarts"]}}
    workspace.write_study({"fit": stage}, retries=1)
    workspace.run(status=1)
    trials = sweep.Results(workspace.out).trials
    assert list(zip(trials.status, trials.attempts, strict=True)) == [("done", 5), ("failed", 2)]
    assert "perhaps for using too much memory" in get_failure_causes(workspace)[0]


@pytest.mark.chaos
@pytest.mark.parametrize("search", [None, "optuna"])
def test_asha_stops_commands_at_its_milestones(workspace, search):
    workspace.write("run.sh", "for step in $(seq 9); do echo step $step val $1; sleep 0.05; done")
    stage = {
        "command": "bash run.sh {x}",
        "metrics": PATTERN,
        "space": {"x": {"uniform": [0, 1]} if search else {"grid": list(range(8))}},
        "samples": 8 if search else 1,
        "search": search,
        "select": SELECT,
        "scheduler": {"asha": {"grace_period": 1, "reduction_factor": 3, "max_t": 10}},
    }
    workspace.write_study({"fit": stage})
    workspace.run()
    results = sweep.Results(workspace.out)
    trials = results.trials.set_index("trial")
    last_steps = results.curves.groupby("trial").step.max()
    assert set(trials.status) == {"done", "stopped"}
    assert set(last_steps[trials.status == "stopped"]) <= {1, 3, 9}
    assert list(trials.x[trials.selected]) == [trials.x.min()]


@pytest.mark.chaos
def test_early_stop_reaches_every_rank(workspace):
    script = """
        trap 'echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR > $1/$RANK; exit 1' TERM
        touch $1/started-$RANK
        until [ -e $1/started-1 ]; do sleep 0.05; done
        for step in 1 2 3; do echo step $step val $((step * $2 + RANK * 100)); done
        sleep 600 & wait
    """
    workspace.write("run.sh", script)
    stage = {
        "command": "bash run.sh {dir} {x}",
        "metrics": PATTERN,
        "across": {"x": [1, 2]},
        "select": SELECT,
        "stop": {"patience": 1},
        "resources": {"ranks": 2},
    }
    workspace.write_study({"fit": stage}, retries=0)
    workspace.run()
    results = sweep.Results(workspace.out)
    assert (list(results.trials.val), sorted(results.curves.val)) == ([1, 2], [1, 2, 2, 4])
    for rank in (0, 1):
        texts = [path.read_text() for path in workspace.out.glob(f"trials/*/*/files/{rank}")]
        assert texts == [f"{rank} {rank} 2 127.0.0.1\n"] * 2


@pytest.mark.chaos
def test_python_is_that_of_the_environment_activated_at_launch(workspace):
    environment = workspace.directory / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    script = "import json, sys\njson.dump({'prefix': sys.prefix}, open(sys.argv[1], 'w'))\n"
    workspace.write("train.py", script)
    stage = {"command": "python train.py {dir}/a.json", "metrics": {"file": "a.json"}}
    workspace.write_study({"fit": stage})
    workspace.run(env={"VIRTUAL_ENV": str(environment)})
    (path,) = workspace.out.glob("trials/*/*/files/a.json")
    assert json.loads(path.read_text()) == {"prefix": str(environment)}
    assert get_outdated_stages(workspace) == set()
    workspace.write("train.py", script + "print()\n")
    assert get_outdated_stages(workspace) == {"fit"}
