"""A two-stage run with finished, failed, running and waiting trials, for commands that read."""

import sweep
from benchmarks.synthetic_run import write_launch, write_trials

STUDY = """
name: daily
seeds: [0, 1]
retries: 0
stages:
  train:
    run: daily_stages:run_stage
    across: {method: [sgd, adam]}
    params: {model: {layers: [1, 2], bias: true}, note: "a cat, a dog"}
    space: {lr: {grid: [0.1, 0.0123456, 1]}}
    select: {metric: val, mode: max}
  score:
    run: daily_stages:run_stage
    needs: [train]
    params: {shots: 5}
"""


def simulate_trial(node):
    """Seed 0 finishes with one failure. In seed 1, adam has a running and a waiting trial."""
    if node.sweep.stage.name == "score":
        return {"metrics": {"test": 0.5}, "output": "scored\n", "seconds": 2.0}
    lr, method = node.point.values["lr"], node.sweep.plan.conditions["method"]
    keys = {"metrics": {"val": 1 - lr, "lr": 0.0}, "output": f"{method} {lr}\n", "seconds": 60.0}
    special_cases = {
        (0, "sgd", 1): keys | {"outcome": "error", "error": "ValueError: lr is too large"},
        (1, "adam", 0.1): keys | {"outcome": None, "metrics": {"val": 0.25}, "seconds": 20.0},
        (1, "adam", 1): None,
    }
    return special_cases.get((node.sweep.seed, method, lr), keys)


def create_run(directory, simulate=simulate_trial, study=STUDY):
    (directory / "daily_stages.py").write_text("def run_stage(trial): ...\n")
    (directory / "study.yaml").write_text(study)
    run = write_launch(sweep.load_study(directory / "study.yaml"), directory / "out")
    write_trials(run, simulate)
    return run
