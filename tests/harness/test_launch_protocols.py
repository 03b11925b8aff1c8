"""`--only`, `--redo`, `--reuse` and `run DIR` with commands, stage seeds and `params_from`."""

import shutil
import sys
from collections import Counter

import pytest

import sweep

SCRIPT = """
    import argparse, os

    parser = argparse.ArgumentParser()
    for name in ("out", "seed", "lr", "epochs", "decay"):
        parser.add_argument(f"--{name}", default="0")
    args = parser.parse_args()
    with open(os.environ["EXECUTION_LOG"], "a") as log:
        log.write(f'["epochs={args.epochs}", {args.seed}, {args.lr}]\\n')
    with open(f"{args.out}/weights", "w") as file:
        file.write(args.seed)
    print("step 1 val", abs(float(args.lr) - 2))
"""
ENSEMBLE = """
    def combine(trial):
        return {"total": sum(int((i.dir / "weights").read_text()) for i in trial.inputs["final"])}
"""
STUDY = r"""
    seeds: [1, 2]
    stages:
      tune:
        command: &command PYTHON train.py --out={dir} --seed={seed} {args}
        metrics: &metrics {pattern: 'step (?P<step>\d+) val (?P<val>\S+)'}
        seeds: [100, 101]
        params: {epochs: 1}
        space: {lr: {grid: [1, 2]}}
        select: {metric: val, mode: min, over: [seed]}
        stall: 10m
      final:
        command: *command
        metrics: *metrics
        params_from: tune
        params: {epochs: 9}
        resources: {memory: [1G, 2G], time: 2h}
      ensemble: {run: "ensemble:combine", needs: [final], gather: [seed]}
"""


def read_total(results):
    ((_, trial),) = results.choices("ensemble")
    return trial.metrics["total"]


@pytest.mark.chaos
def test_commands_and_protocols_run_each_trial_once(counted, tmp_path_factory, monkeypatch):
    workspace = counted.workspace
    workspace.write("train.py", SCRIPT)
    workspace.write("ensemble.py", ENSEMBLE)
    workspace.write("study.yaml", STUDY.replace("PYTHON", sys.executable))
    assert counted.run(out="base", only="final,seed=1").is_part_ok
    tuning = [("epochs=1", seed, lr) for seed in (100, 101) for lr in (1, 2)]
    assert counted.pop_executions() == Counter([*tuning, ("epochs=9", 1, 2)])

    backfill = "tune.decay=0", "tune.backfill={decay: 0}", "final.backfill={decay: 0}"
    assert read_total(counted.run(*backfill, reuse="base")) == 3
    assert counted.pop_executions() == {("epochs=9", 2, 2): 1}

    copy = tmp_path_factory.mktemp("elsewhere") / "copy"
    shutil.copytree("out", copy, symlinks=True)
    monkeypatch.chdir(copy.parent)
    shutil.rmtree(workspace.directory)
    study = sweep.load_stored_study(copy, ["seeds=[1,2,4]"])
    results = sweep.run(study, redo="final:seed=1")
    assert counted.pop_executions() == {("epochs=9", 1, 2): 1, ("epochs=9", 4, 2): 1}
    assert read_total(results) == 7
    assert sweep.history(copy)[-1]["changes"][0] == "seeds: [1, 2] -> [1, 2, 4]"
    assert not any("stages." in line for line in sweep.history(copy)[-1]["changes"])
