"""Which report a trial is selected by, and what a changed `select` or `stop` computes again."""

import contextlib
import json
import random
from collections import defaultdict
from types import SimpleNamespace

import pandas
import pytest

import sweep
from benchmarks import asha
from sweep.controller.adaptive_search import SweepScheduler
from sweep.planning import ray_tune
from sweep.state.history import TrialHistory
from sweep.state.report_summary import ReportSummary
from sweep.study.schema import Select
from sweep.worker.metric_state import MetricState

LOSS = Select(metric="loss", mode="min")
STAGES = """
    CURVES = {
        "fast": [0.5, 0.1, 0.4, 0.9, 0.05],
        "slow": [0.6, 0.5, 0.51, 0.3, 0.31],
        "long": [1 / (1 + step) for step in range(298)] + [1, 2],
    }

    def fit(trial):
        name = trial.params["curve"]
        with open("starts.log", "a") as log:
            log.write(f"{name} ")
        for step, loss in enumerate(CURVES[name]):
            trial.report(step, loss=loss, f1=float("nan") if loss == 0.1 else 1 - loss, index=step)
            if trial.should_stop:
                break

    def fit_and_return_last(trial):
        fit(trial)
        return {"loss": 0.9, "f1": 1 - 0.9, "index": 3}

    def fit_and_return_other(trial):
        fit(trial)
        return {"loss": 7}

    def continue_from_own_file(trial):
        path = trial.dir / "step"
        for step in range(int(path.read_text()) if path.exists() else 0, 4):
            trial.report(step, loss=CURVES["fast"][step])
            path.write_text(str(step + 1))
            if step == 2:
                raise RuntimeError("interrupted after the best step")

    def read_loss(trial):
        return {"seen": trial.inputs["fit"].metrics["loss"]}
"""


@pytest.fixture
def run(workspace, monkeypatch):
    """Run the stages `fit` and `read`; return the trials, and the curves that were computed."""
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda _: "")
    workspace.write("stages.py", STAGES)

    def run(curves=("fast", "slow"), function="fit", stop=None, **select):
        fit = {
            "run": f"stages:{function}",
            "space": {"curve": {"grid": list(curves)}},
            "select": dict(LOSS) | select,
            "stop": stop,
        }
        stages = {"fit": fit, "read": {"run": "stages:read_loss", "needs": ["fit"]}}
        log = workspace.write("starts.log", "")
        trials = sweep.run(sweep.Study(stages=stages), workspace.out, quiet=True).trials
        return trials, sorted(log.read_text().split())

    return run


def convert_to_format_1(out):
    """Remove from the run `out` what 0.1.0 did not store about reports."""
    for pattern, keys in [("jobs/*/*/*.0.jsonl", ["reports"]), ("jobs/*/*/*.curves", ["number"])]:
        for path in out.glob(pattern):
            records = map(json.loads, path.read_text().splitlines())
            lines = (json.dumps({k: v for k, v in r.items() if k not in keys}) for r in records)
            path.write_text("".join(f"{line}\n" for line in lines))


def test_patience_selects_best_report_and_raising_it_keeps_unstopped_trials(run, workspace):
    trials, _ = run(stop={"patience": 2})
    assert (list(trials.loss[:2]), list(trials["index"][:2])) == ([0.1, 0.3], [1, 3])
    assert (list(trials.selected), trials.seen[2]) == ([True, False, True], 0.1)
    assert sweep.Results(workspace.out).selected("fit", 0).metrics["loss"] == 0.1

    trials, started = run(stop={"patience": 2}, at="last")
    assert (list(trials.loss[:2]), trials.seen[2], started) == ([0.9, 0.31], 0.31, [])
    trials, started = run(stop={"patience": 3})
    assert (list(trials.loss[:2]), trials.seen[2], started) == ([0.05, 0.3], 0.05, ["fast"])
    trials, started = run(stop={"patience": 1})
    assert (list(trials.loss[:2]), started) == ([0.1, 0.5], ["fast", "slow"])


def test_new_metric_is_read_from_stored_reports(run):
    assert run(["slow"])[0].seen[1] == 0.31
    trials, started = run(["slow"], at="best")
    assert (trials.seen[1], started) == (0.3, [])
    run()
    trials, started = run(metric="f1", mode="max", at="best")
    assert (list(trials.status[:2]), started) == (["diverged", "done"], [])
    assert (trials.f1[1], trials.seen[2]) == (0.7, 0.3)


@pytest.mark.chaos
def test_format_1_results_are_read_from_curves_unless_thinned(run, workspace):
    curves = ["fast", "slow", "long"]
    run(curves, stop={"patience": 2}, at="last")
    convert_to_format_1(workspace.out)
    trials, started = run(curves, stop={"patience": 2})
    assert (list(trials.loss[:3]), trials.seen[3]) == ([0.1, 0.3, 1 / 298], 1 / 298)
    assert started == ["long"]
    assert run(["slow"], stop={"patience": 9})[1] == []


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("function", "loss", "expected_starts"),
    [("fit_and_return_other", 7, []), ("fit_and_return_last", 0.9, ["fast"])],
)
def test_format_1_returned_dict_is_never_replaced(run, workspace, function, loss, expected_starts):
    run(["fast"], function, stop={"patience": 2}, at="last")
    convert_to_format_1(workspace.out)
    trials, started = run(["fast"], function, stop={"patience": 2})
    assert (trials.loss[0], started) == (loss, expected_starts)


@pytest.mark.chaos
def test_best_report_of_earlier_attempt_counts(run):
    trials, _ = run(["fast"], "continue_from_own_file", at="best")
    assert (trials.attempts[0], trials.loss[0]) == (2, 0.1)


def test_best_step_has_metrics_of_separate_reports_and_of_the_end():
    summary = ReportSummary()
    for step, loss in enumerate([3, 1, 2]):
        for metrics in [{"before": step}, {"loss": loss}, {"after": step}]:
            summary.add_values(step, metrics, LOSS)
    summary.add_values(2, {"test": 9}, LOSS)
    best = summary.latest | summary.find_best_changes(summary.latest)
    assert best == {"before": 1, "loss": 1, "after": 1, "test": 9}


def test_summary_after_format_1_checkpoint_is_marked_partial():
    state = MetricState.from_checkpoint({"reports": 5, "best": 0.1, "waited": 1})
    assert state.build_record(has_returned_dict=False) == {"best": {}, "partial": True}
    assert not MetricState.from_checkpoint(vars(MetricState())).is_partial


@pytest.fixture
def create_scheduler(monkeypatch):
    """Create the `SweepScheduler` of a sweep that has only trial ids."""
    target = "sweep.controller.adaptive_search.import_from_snapshot"
    monkeypatch.setattr(target, contextlib.nullcontext)

    def create_scheduler(settings, trial_ids, history):
        seeded = SimpleNamespace(
            stage=SimpleNamespace(packed_scheduler=ray_tune.read_scheduler(settings, LOSS, "")),
            trials=[(None, SimpleNamespace(id=trial_id)) for trial_id in trial_ids],
            unscheduled_ids=(),
            scheduler_group_id="group",
            scheduler_group_ids=["group"],
        )
        return SweepScheduler(seeded, history, None)

    return create_scheduler


@pytest.mark.parametrize(
    "settings",
    [{"median": {"min_samples_required": 1}}, {"asha": {"grace_period": 1, "brackets": 2}}],
    ids=str,
)
def test_replay_repeats_stored_decisions_after_random_changes_of_space(create_scheduler, settings):
    rng, ledger, decisions = random.Random(0), [], {}
    history = SimpleNamespace(stop_decisions={"group": ledger})
    for _ in range(25):
        trial_ids = rng.sample("abcdefghijklmnopqrstuvwxyz", rng.randint(2, 8))
        scheduler = create_scheduler(settings, trial_ids, history)
        for trial_id in trial_ids:
            for step in range(1, rng.randint(2, 20)):
                is_stopped = scheduler.decide(trial_id, step, rng.random(), ledger)["stop"]
                assert decisions.setdefault((trial_id, step), is_stopped) == is_stopped
                if is_stopped:
                    break
    assert {record["stop"] for record in ledger} == {True, False}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("asha", [None, None, 200]), ({"asha": {"max_t": 2000}}, [None, 400, 400])],
)
def test_default_asha_grace_is_a_share_of_trial_length(create_scheduler, settings, expected):
    """Each trial is worse than the one before, and the first ends after the second."""
    ledger, trials, stop_steps = [], defaultdict(TrialHistory), []
    history = SimpleNamespace(stop_decisions={"group": ledger}, trials=trials)
    for index, trial_id in enumerate("abc"):
        scheduler = create_scheduler(settings, "abc", history)
        steps = range(100, 1001, 100)
        stops = (step for step in steps if scheduler.decide(trial_id, step, index, ledger)["stop"])
        stop_steps.append(next(stops, None))
        if trial_id == "b":
            trials["a"].result = SimpleNamespace(ending="done", last_rung_step=1000)
    assert stop_steps == expected


def test_default_asha_picks_within_5_percent_at_half_the_steps_on_recorded_curves():
    table = pandas.read_csv(asha.RECORDED_CURVES)
    replays = [asha.replay_sweep(asha.list_curves(rows), {}) for _, rows in table.groupby("k")]
    shares, excesses = zip(*replays, strict=True)
    assert sum(excess <= 0.05 for excess in excesses) >= 9
    assert sum(shares) / len(shares) <= 0.5
