"""Unmodified scripts on SLURM: preempted, resumed, tuned on two seeds and rerun on three others."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import sweep
from tests.harness.workspace import wait_until

pytestmark = [pytest.mark.chaos, pytest.mark.parametrize("accounting", [False], ids=["bare"])]

SCRIPTS = Path(__file__).parents[1] / "users" / "scripts" / "commands"
STEP_COUNT = 50
PATTERN = {"pattern": r"step (?P<step>\d+) val (?P<val>\S+)"}
HYDRA_STAGE = {
    "command": "python hydra_script.py hydra.run.dir={dir} seed={seed} {overrides}",
    "metrics": {"file": "metrics.csv"},
}
STAGES = {
    "argparse": {
        "command": "python argparse_script.py --out={dir} --seed={seed} {args}",
        "metrics": PATTERN,
    },
    "hydra": HYDRA_STAGE,
    "hydra-in-shell": HYDRA_STAGE | {"command": f"{HYDRA_STAGE['command']} && echo finished"},
    "two-ranks": {
        "command": "python distributed_script.py --out={dir} --seed={seed} {args}",
        "metrics": {"file": "metrics.jsonl"},
        "resources": {"ranks": 2},
    },
}


def start_run(workspace, stages, **settings):
    """Start the study, and return the process and a function that lists the finished steps."""
    shutil.copytree(SCRIPTS, workspace.directory, dirs_exist_ok=True)
    workspace.write_study(stages, retries=0, **settings)
    path = workspace.write("audit.log", "")
    return workspace.start(env={"AUDIT_LOG": str(path)}), lambda: path.read_text().splitlines()


def assert_curves_are_whole(results):
    curves = results.curves
    for trial in results.trials.itertuples():
        curve = curves[curves.trial == trial.trial]
        steps = list(range(STEP_COUNT))
        expected = [((1 + trial.seed) * (1 - 2 * trial.lr) ** (step + 1)) ** 2 for step in steps]
        assert list(curve.step) == steps
        assert list(curve.val) == pytest.approx(expected, rel=1e-9)
        assert trial.val == pytest.approx(expected[-1], rel=1e-9)


@pytest.mark.parametrize("kind", STAGES)
def test_preempted_script_is_tuned_and_rerun_without_repeating_a_step(cluster, kind):
    workspace = cluster()
    tune = STAGES[kind] | {
        "seeds": [100, 101],
        "params": {"steps": STEP_COUNT},
        "space": {"lr": {"grid": [0.01, 0.02]}},
        "select": {"metric": "val", "mode": "min", "over": ["seed"]},
    }
    stages = {"tune": tune, "final": STAGES[kind] | {"params_from": "tune"}}
    run, read_steps = start_run(workspace, stages, seeds=[0, 1, 2])
    wait_until(lambda: read_steps()[5:], 300)
    workspace.cluster.preempt()
    workspace.finish(run, timeout=900)
    results = sweep.Results(workspace.out)
    trials = results.trials
    assert list(trials[trials.stage == "final"][["seed", "lr"]].itertuples(index=False)) == [
        (seed, 0.02) for seed in range(3)
    ]
    assert (len(trials), trials.attempts.max()) == (7, 2)
    assert max(Counter(read_steps()).values()) == 1
    assert_curves_are_whole(results)


@pytest.mark.parametrize("kind", ["argparse", "hydra-in-shell"])
def test_script_continues_after_time_limit_warning(cluster, kind):
    workspace = cluster()
    stage = STAGES[kind] | {"params": {"steps": STEP_COUNT, "lr": 0.01}}
    run, read_steps = start_run(workspace, {"fit": stage})
    wait_until(lambda: read_steps()[2:], 300)
    workspace.cluster.call("scancel", "--signal=USR2", *workspace.cluster.read_queue())
    workspace.finish(run)
    results = sweep.Results(workspace.out)
    assert list(results.trials.attempts) == [2]
    assert max(Counter(read_steps()).values()) == 1
    assert_curves_are_whole(results)


def test_cancelled_script_saves_in_its_handler(cluster):
    workspace = cluster()
    stage = HYDRA_STAGE | {"params": {"steps": 100_000, "lr": 0.01}}
    run, read_steps = start_run(workspace, {"fit": stage})
    wait_until(lambda: read_steps()[2:], 300)
    workspace.call("cancel", workspace.out, "fit")
    run.wait(200)
    (path,) = workspace.out.glob("trials/*/*/files/last.json")
    assert json.loads(path.read_text())[0] == len(read_steps())
