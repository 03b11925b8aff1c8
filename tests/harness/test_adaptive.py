"""Schedulers and searchers, and the parts of Ray Tune that they depend on."""

import optuna
import pytest
from optuna.distributions import FloatDistribution
from ray import tune
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, PopulationBasedTraining
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch

import sweep
from sweep.journal import Journal
from sweep.planning import ray_tune
from sweep.planning.parameters import PointResolver
from sweep.study.schema import Select
from tests.harness.workspace import wait_until

LOSS = Select(metric="loss", mode="min")
ONE_AT_A_TIME = {"cpus": 999}

STAGES = """
    import os, time

    def fit(trial):
        step, x = trial.restored or 0, trial.params["x"]
        while step < 9 and not trial.should_stop:
            step += 1
            time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
            trial.report(step, loss=(x - 3.1) ** 2 + 1 / step + 100 * trial.seed)
            trial.checkpoint(lambda: step)
        return {"loss": (x - 3.1) ** 2 + 1 / step + 100 * trial.seed, "steps": step}
"""


def read_ledger(out, kind):
    return [entry for entry in Journal(out / "ledger.jsonl").read() if entry["e"] == kind]


def write_adaptive_study(workspace, seeds=(0,), **settings):
    workspace.write("stages.py", STAGES)
    fit = {"run": "stages:fit", "select": dict(LOSS), "resources": ONE_AT_A_TIME}
    workspace.write_study({"fit": fit | settings}, seeds=list(seeds), checkpoint_seconds=0)


def run_with_kills(workspace, kind, counts):
    for count in counts:
        run = workspace.start(env={"STEP_SECONDS": "0.03"})
        wait_until(lambda count=count: len(read_ledger(workspace.out, kind)) >= count)
        run.kill()
        wait_until(lambda: not workspace.list_processes())
    workspace.call("resume", workspace.out)


@pytest.mark.parametrize(
    "scheduler",
    [
        {"asha": {"grace_period": 1, "reduction_factor": 3}},
        pytest.param("median", marks=pytest.mark.chaos),
    ],
    ids=str,
)
def test_scheduler_compares_trials_only_within_a_seed(workspace, scheduler):
    write_adaptive_study(
        workspace, (0, 1), space={"x": {"grid": list(range(18))}}, scheduler=scheduler
    )
    workspace.run()
    trials = sweep.Results(workspace.out).trials
    assert list(trials.x[trials.selected]) == [3, 3]
    assert set(trials.status[trials.steps < 9]) == {"stopped"}
    # Seed 1's losses are all worse by 100. Were seeds compared, its trials would stop sooner.
    first, second = (list(trials.steps[trials.seed == seed]) for seed in (0, 1))
    assert first == second
    assert sum(first) < 0.7 * 18 * 9


@pytest.mark.chaos
def test_stop_decisions_are_equal_after_controller_kills(workspace):
    write_adaptive_study(
        workspace, space={"x": {"grid": list(range(12))}}, scheduler={"asha": {"brackets": 2}}
    )
    workspace.run()
    reference = read_ledger(workspace.out, "verdict")
    workspace.out = workspace.directory / "interrupted"
    run_with_kills(workspace, "verdict", [5, 22])
    assert read_ledger(workspace.out, "verdict") == reference


@pytest.mark.chaos
def test_proposals_match_optuna_after_controller_kills(workspace):
    write_adaptive_study(
        workspace, space={"x": {"uniform": [-50, 50]}}, search="optuna", samples=22
    )
    workspace.run()
    reference = sweep.Results(workspace.out).trials
    assert len(reference) == 22
    optuna_study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    for first in range(0, 22, 4):
        batch = [
            optuna_study.ask({"x": FloatDistribution(-50, 50)}) for _ in range(min(4, 22 - first))
        ]
        for trial in batch:
            optuna_study.tell(trial, reference.loss[trial.number])
    assert list(reference.x) == [trial.params["x"] for trial in optuna_study.trials]
    workspace.run("stages.fit.samples=25")
    assert len(read_ledger(workspace.out, "accept")) == 25
    workspace.out = workspace.directory / "interrupted"
    run_with_kills(workspace, "accept", [6, 14])
    assert list(sweep.Results(workspace.out).trials.x) == list(reference.x)


def test_stage_accepts_ray_tune_searcher_and_scheduler(workspace):
    workspace.write("stages.py", STAGES)
    stage = sweep.Stage(
        run="stages:fit",
        space={"x": tune.uniform(-9, 9)},
        select=LOSS,
        search=OptunaSearch(metric="loss", mode="min", seed=1, points_to_evaluate=[{"x": 3.0}]),
        scheduler=ASHAScheduler(metric="loss", mode="min", max_t=5),
        samples=8,
        resources=sweep.Resources(**ONE_AT_A_TIME),
    )
    study = sweep.Study(stages={"fit": stage})
    trials = sweep.run(study, workspace.out, quiet=True).trials
    assert list(trials.x[trials.selected]) == [3]
    assert (trials.steps.min(), trials.steps.max()) == (1, 5)
    assert sweep.plan(study, workspace.out).stages[0].to_run == 0


@pytest.mark.parametrize(
    ("scheduler", "expected_message"),
    [
        (PopulationBasedTraining(hyperparam_mutations={"x": [1, 2]}), "not paused"),
        (MedianStoppingRule(hard_stop=False), "not paused"),
        (ASHAScheduler(metric="accuracy", mode="max"), "select has loss"),
        ({"asha": {"grace": 1}}, "did you mean grace_period"),
        ("hyperband", "choose from asha, median"),
    ],
    ids=["pbt", "soft", "metric", "typo", "unknown"],
)
def test_read_scheduler_rejects_unsupported_scheduler(scheduler, expected_message):
    with pytest.raises(sweep.StudyError, match=expected_message):
        ray_tune.read_scheduler(scheduler, LOSS, "scheduler")


def test_read_searcher_rejects_grid():
    space = ray_tune.read_space({"x": {"grid": [1, 2]}}, "space")
    with pytest.raises(sweep.StudyError, match="sweep x with choice"):
        ray_tune.read_searcher("optuna", space, LOSS, "search")


def test_expand_space_samples_within_bounds():
    raw_space = {
        "a": {"choice": ["p", "q"]},
        "b": {"uniform": [2, 3]},
        "model": {"c": {"loguniform": [1e-6, 1]}, "d": {"randint": [1, 4]}},
    }
    resolver = PointResolver({}, {}, None, "stages.fit", {})
    points = list(ray_tune.expand_space(ray_tune.read_space(raw_space, "space"), 200, resolver))
    assert {point["a"] for point in points} == {"p", "q"}
    assert all(2 <= point["b"] <= 3 for point in points)
    assert 70 < sum(point["model.c"] < 1e-3 for point in points) < 130
    assert {point["model.d"] for point in points} == {1, 2, 3}


def test_scheduler_ignores_trials_of_earlier_study(workspace):
    write_adaptive_study(workspace, space={"x": {"grid": [2, 3, 4]}}, scheduler="asha")
    workspace.run()
    workspace.run("stages.fit.space.x={grid: [20, 30]}")
    assert sweep.Results(workspace.out).selected("fit", 0).metrics["steps"] == 9


def run_search(workspace, searcher, samples, **settings):
    workspace.write("stages.py", STAGES)
    settings |= {"space": {"x": tune.uniform(-9, 9)}, "search": searcher, "samples": samples}
    study = sweep.Study(stages={"fit": sweep.Stage(run="stages:fit", select=LOSS, **settings)})
    return list(sweep.run(study, workspace.out, quiet=True).trials.x)


def test_limited_searcher_proposes_the_points_of_a_smaller_batch(workspace):
    """Optuna's first 10 points are random, and the later ones depend on the results."""
    expected = run_search(workspace, OptunaSearch(), 13, parallel=3)
    assert len(expected) == 13
    assert run_search(workspace, ConcurrencyLimiter(OptunaSearch(), 3), 5) == expected[:5]
    assert run_search(workspace, ConcurrencyLimiter(OptunaSearch(), 3), 13) == expected


@pytest.mark.parametrize("last_value", [None, Searcher.FINISHED])
def test_search_ends_when_searcher_has_no_more_points(workspace, last_value):
    class ThreePointSearcher(Searcher):
        def set_search_properties(self, metric, mode, config):
            return True

        def suggest(self, trial_id):  # fixed name
            return {"x": int(trial_id)} if int(trial_id) < 3 else last_value

        def on_trial_complete(self, trial_id, result, error):  # fixed name
            pass

    assert run_search(workspace, ThreePointSearcher(), 9, parallel=2) == [0, 1, 2]
