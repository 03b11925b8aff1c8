"""The best setting across seeds, and how the commands show a stage that waits for a choice."""

import statistics

import pytest

import sweep
from tests.harness.synthetic_study import create_run

STUDY = """
seeds: [0, 1]
stages:
  prepare: {run: daily_stages:run_stage, seeds: none}
  tune:
    run: daily_stages:run_stage
    across: {method: [sgd, adam]}
    space: {lr: {grid: [1, 2, 3]}}
    select: {metric: val, mode: max}
  final: {run: daily_stages:run_stage, params_from: tune, params: {epochs: 9}}
"""
SCORES = {1: [0.9, 0.1], 2: [0.7, 0.8], 3: [0.2, 0.9]}
"""By `lr` and seed. The best mean is neither seed's best."""


def simulate_trial(node):
    lr, method = node.point.values.get("lr"), node.sweep.plan.conditions.get("method")
    if node.sweep.stage.name != "tune":
        return {"files": True}
    is_waiting = (method, lr, node.sweep.seed) == ("adam", 2, 1)
    return None if is_waiting else {"metrics": {"val": SCORES[lr][node.sweep.seed]}}


@pytest.mark.parametrize("over", ["", ", over: [seed]"])
def test_best_setting_has_best_mean(tmp_path, over):
    run = create_run(tmp_path, simulate_trial, STUDY.replace("mode: max", f"mode: max{over}"))
    results = sweep.Results(run.path)
    best = results.find_best_setting("tune", method="sgd")
    assert best[:4] == ({"lr": 2}, {"method": "sgd", "lr": 2}, 0.75, statistics.stdev([0.7, 0.8]))
    assert best.is_complete
    assert (results.selected("tune", 0, method="sgd").id == best.trials[0]) == bool(over)
    provisional = results.find_best_setting("tune", method="adam")
    assert (provisional.values, provisional.is_complete) == ({"lr": 3}, False)
    for stage, expected_message in [("tune", "one set of conditions"), ("prepare", "no `select`")]:
        with pytest.raises(KeyError, match=expected_message):
            results.find_best_setting(stage)


def test_undecided_stage_is_one_trial_and_seedless_stage_has_no_seed(tmp_path):
    run = create_run(tmp_path, simulate_trial, STUDY)
    (row,) = sweep.list_trials(run.path, ["final", "status=waiting"])
    assert (row["trial"], row["seed"], row["params"]) == (None, 1, {})
    assert sweep.cancel_trials(run.path, ["final"]) == 1
    assert len(sweep.list_trials(run.path, ["status=cancelled"])) == 1
    assert sweep.status(run.path)["stages"][-1]["cancelled"] == 1
    (row,) = sweep.list_trials(run.path, ["seed=none"])
    assert sweep.Results(run.path).selected("prepare").id == row["trial"]
