"""`fsaug try`, which runs one trial in the foreground."""

import subprocess
import sys

import pytest

import sweep

STAGES = """
    import os, random, sys
    from pydantic import BaseModel

    class Params(BaseModel):
        x: int
        scale: float = 1

    def fit(trial, params: Params):
        import numpy.random
        noise = random.random() + numpy.random.random()
        (trial.dir / "weights").write_text(str(params.x))
        for step in range(5):
            trial.report(step, val=abs(step - 1) + params.x * params.scale, noise=noise)
            if trial.should_stop:
                break

    def score(trial):
        sources = trial.inputs["fit"]
        total = sum(int((source.dir / "weights").read_text()) for source in sources)
        return {"total": total, "seeds": str([source.seed for source in sources])}

    def fail(trial):
        answer = 6 * 7
        raise KeyError("lr")
"""
FIT = {
    "run": "stages:fit",
    "across": {"x": [3, 5]},
    "select": {"metric": "val", "mode": "min"},
    "stop": {"patience": 2},
}
SCORE = {"run": "stages:score", "needs": "fit", "gather": ["seed"]}


def try_study(workspace, *filters, **options):
    return sweep.try_trial(sweep.load_study("study.yaml"), filters, workspace.out, **options)


def test_try_gives_the_results_of_a_run_and_changes_nothing(workspace, capfd):
    workspace.write("stages.py", STAGES)
    workspace.write_study({"fit": FIT, "score": SCORE}, seeds=[0, 1])
    metrics = try_study(workspace, "seed=1", "x=5", directory="kept")
    assert [path.read_text() for path in workspace.directory.glob("kept/**/weights")] == ["5"]
    assert try_study(workspace, "score", "x=5") == {"total": 10, "seeds": "[0, 1]"}
    assert capfd.readouterr().err.count("Trying fit") == 3
    assert not workspace.out.exists()
    with pytest.raises(sweep.StudyError, match=r"no trial matches x=4\n.*stages.STAGE.params"):
        try_study(workspace, "x=4")

    workspace.run()
    trials = sweep.Results(workspace.out).trials.query("stage == 'fit' and seed == 1 and x == 5")
    assert trials[["val", "noise"]].to_dict("records") == [metrics]
    files = {path: path.stat().st_mtime_ns for path in workspace.out.rglob("*")}
    workspace.write("stages.py", STAGES.replace('"total": total', '"total": -total'))
    output = workspace.call("try", workspace.out, "score", "x=3")
    assert (output.count("Using the stored result"), output.count("Trying")) == (2, 1)
    assert "Result: total=-6" in output and "predates" not in output
    workspace.write("stages.py", STAGES.replace("str(params.x)", "str(2 * params.x)"))
    output = workspace.call("try", workspace.out, "score", "x=3")
    assert output.count("which predates the changes to stages.py") == 2
    assert {path: path.stat().st_mtime_ns for path in workspace.out.rglob("*")} == files


@pytest.mark.parametrize(
    "stage",
    [
        {"run": "stages:fail"},
        pytest.param({"command": "python stages.py | cat"}, marks=pytest.mark.chaos),
    ],
)
def test_pdb_opens_in_the_frame_that_raised(workspace, stage):
    workspace.write("stages.py", f"{STAGES}\n    if __name__ == '__main__': fail(None)")
    workspace.write_study({"fit": stage})
    command = [sys.executable, "-P", "-m", "fsaug", "try", "study.yaml", "--pdb"]
    process = subprocess.run(command, input="p answer\nc\n", capture_output=True, text=True)
    assert "(Pdb) 42" in process.stdout
    assert process.returncode == 1
    assert process.stderr.endswith("KeyError: 'lr'\n")
    assert "foreground.py" not in process.stderr


@pytest.mark.chaos
def test_try_proposes_a_point_and_runs_a_distributed_stage_on_one_rank(workspace):
    source = """
        import torch.distributed as dist
        def fit(trial):
            return {"val": trial.params["x"], "size": dist.get_world_size()}
    """
    workspace.write("stages.py", source)
    stage = {
        "run": "stages:fit",
        "space": {"x": {"uniform": [2, 3]}},
        "search": "optuna",
        "samples": 4,
        "select": {"metric": "val", "mode": "min"},
        "resources": {"ranks": 2},
    }
    script = "import torch.distributed as d; d.init_process_group('gloo'); print('n', d.get_rank())"
    command = {"command": ["python", "-c", script], "metrics": {"pattern": r"n (?P<rank>\d)"}}
    workspace.write_study(
        {"fit": stage, "script": command | {"needs": "fit", "resources": {"ranks": 2}}}
    )
    output = workspace.call("try", "study.yaml", "script", "stages.fit.space.x={uniform: [4, 5]}")
    assert "Result: val=4." in output
    assert " size=1\n" in output
    assert output.endswith("Result: rank=0\n")
