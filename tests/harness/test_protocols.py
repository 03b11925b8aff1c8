"""Stage `seeds`, `select.over`, `params_from`, `gather` and `exclude`."""

import json

import pytest

import sweep
from tests.harness.protocol_study import SELECT, ProtocolStudy

OVER_SEEDS = SELECT | {"over": ["seed"]}
FINAL = {"run": "train", "params_from": "tune"}


@pytest.fixture
def study(workspace, monkeypatch):
    return ProtocolStudy(workspace, monkeypatch)


def make_tuning_stage(*grid, **keys):
    space = {"lr": {"grid": list(grid)}}
    return {"run": "train", "seeds": [100, 101], "space": space, "select": OVER_SEEDS} | keys


def test_one_setting_is_chosen_by_its_complete_mean_and_run_on_fresh_seeds(study):
    tune = make_tuning_stage(1, 2, 3, 4, 5, params={"epochs": 2, "width": 8})
    final = FINAL | {"params": {"epochs": 20}}
    results, started = study.run({"tune": tune, "final": final})
    chosen = {"lr": 3, "epochs": 20, "width": 8}
    assert [s for s in started if s[0] == "final"] == [["final", 0, chosen], ["final", 1, chosen]]
    assert [choice.params["lr"] for _, choice in results.choices("tune")] == [3, 3]
    report = study.report()
    assert "Results of stage final" in report.table and "3.050 ± 0.071†" in report.table
    assert "Setting chosen by stage tune" in report.table and "tune   3†" in report.table
    summary = report.summary.set_index("stage")
    assert list(summary.seeds) == [2, 2] and "missing" not in "".join(summary.note)

    _, started = study.run({"tune": make_tuning_stage(3, 1, params=tune["params"]), "final": final})
    assert started == []
    tune = make_tuning_stage(3, 6, params=tune["params"])
    results, started = study.run({"tune": tune, "final": final})
    assert [(stage, params["lr"]) for stage, _, params in started] == [
        *[("final", 6)] * 2,
        *[("tune", 6)] * 2,
    ]
    assert results.ok and results.selected("final", 1).metrics == {"loss": 6.1}


def test_choice_table_lists_a_condition_with_one_point_and_plan_lists_study_changes(study):
    tune = make_tuning_stage(3, 6, across={"k": [10, 20]}, exclude=[{"k": 20, "lr": 6}])
    study.run({"tune": tune, "final": FINAL}, seeds=[0])
    table = study.report().table.partition("Setting chosen by stage tune")[2]
    assert table.split()[4:8] == ["10", "6", "20", "3"]

    estimate = sweep.plan(sweep.load_study("study.yaml", ["seeds=[0,1]"]), study.workspace.out)
    assert estimate.notes == ["since launch 1, seeds: [0] -> [0, 1]"]


def test_override_of_seeds_that_no_stage_uses_is_refused(study):
    stages = {
        "shards": {"run": "prepare", "seeds": "none"},
        "tune": make_tuning_stage(1, 2),
        "final": FINAL | {"seeds": [2, 3]},
        "ensemble": {"run": "list_inputs", "needs": ["final"], "gather": ["seed"]},
    }
    study.build(stages)
    with pytest.raises(
        sweep.StudyError, match=r"no stage.*stages.tune.seeds or stages.final.seeds$"
    ):
        sweep.load_study("study.yaml", ["seeds=[2,3,4]"])
    assert sweep.load_study("study.yaml", ["seeds=[4]", "final.seeds=null"]).seeds == [4]


@pytest.mark.chaos
def test_each_seed_retrains_its_own_choice_and_the_report_warns(study):
    stages = {
        "tune": make_tuning_stage(1, 2, select=SELECT),
        "final": FINAL | {"params": {"epochs": 9}},
    }
    _, started = study.run(stages, seeds=[100, 101])
    assert [(s[1], s[2]["lr"]) for s in started if s[0] == "final"] == [(100, 1), (101, 2)]
    table = study.report().table
    assert "stages.tune.seeds=[102,103]" in table and "Setting chosen" not in table


@pytest.mark.chaos
def test_follower_does_not_run_without_a_complete_setting(study):
    results, started = study.run({"tune": make_tuning_stage(4, 5), "final": FINAL})
    assert {stage for stage, _, _ in started} == {"tune"} and not results.choices("tune")
    status = sweep.status(results.dir)
    assert (status["state"], status["stages"][1]["blocked"]) == ("failed", 2)
    assert "no setting has a finite loss for every seed" in status["problems"][0]
    assert "No selected trial of stage final" in study.report().table


@pytest.mark.chaos
def test_cleaned_setting_runs_again_on_every_seed_once_it_wins(study):
    study.run({"tune": make_tuning_stage(1, 2, run="prepare")})
    assert sweep.clean(study.workspace.out)[0] == 2
    tune = make_tuning_stage(1, 2, run="prepare", select=OVER_SEEDS | {"mode": "max"})
    results, started = study.run({"tune": tune})
    assert started == [["tune", seed, {"lr": 2}] for seed in (100, 101)]
    assert all((choice.dir / "data").exists() for _, choice in results.choices("tune"))


def test_choice_over_conditions_passes_through_a_second_tuning_stage(study):
    tune = make_tuning_stage(0, 1, 2, 3, run="train_smooth", seeds=[100], across={"k": [0, 4]})
    tune["select"] = SELECT | {"over": ["k"]}
    refine = make_tuning_stage(run="train", space={"shift": {"grid": [1, 0]}}, params_from="tune")
    final = FINAL | {"params_from": "refine"}
    _, started = study.run(
        {"tune": tune, "refine": refine | {"across": {"k": [7]}}, "final": final}
    )
    assert [s[2] for s in started if s[0] == "final"] == [{"k": 7, "lr": 2, "shift": 0}] * 2


def test_searcher_proposes_one_sequence_for_all_seeds_and_conditions(study):
    search = {"space": {"lr": {"uniform": [0, 3]}}, "search": "optuna", "samples": 3, "parallel": 2}
    tune = make_tuning_stage(run="train_smooth", across={"k": [0, 1]}, **search)
    tune["select"] = SELECT | {"over": ["seed", "k"]}
    stages = {"tune": tune, "final": FINAL | {"run": "train_smooth", "seeds": [0]}}
    results, started = study.run(stages)
    trials = results.trials[results.trials.stage == "tune"].groupby("lr").loss
    assert list(trials.count()) == [4, 4, 4]
    best = trials.mean().idxmin()
    assert [s[2] for s in started if s[0] == "final"] == [{"k": k, "lr": best} for k in (0, 1)]
    assert study.run(stages)[1] == []


def test_setting_that_is_stopped_on_one_seed_is_finished_before_it_can_win(study):
    scheduler = {"asha": {"grace_period": 2, "reduction_factor": 2, "max_t": 4}}
    tune = make_tuning_stage(run="train_in_steps", scheduler=scheduler)
    study.run({"tune": tune | {"space": {"curve": {"grid": ["first"]}}}})
    stages = {"tune": tune | {"space": {"curve": {"grid": ["first", "noisy", "poor"]}}}}
    results, started = study.run(stages)
    counts = [(seed, params["curve"]) for _, seed, params in started]
    assert counts == [(100, "noisy"), (100, "poor"), (101, "noisy"), (101, "noisy"), (101, "poor")]
    assert [choice.metrics for _, choice in results.choices("tune")] == [{"loss": 1}] * 2
    assert study.run(stages)[1] == []


def test_stages_that_run_once_serve_and_gather_all_seeds(study):
    stages = {
        "data": {"run": "prepare", "seeds": "none"},
        "fit": {"run": "train", "needs": ["data"], "across": {"lr": [1, 2]}},
        "per_seed": {"run": "list_inputs", "needs": ["fit"], "gather": ["lr"]},
        "ensemble": {"run": "list_inputs", "needs": ["fit"], "gather": ["seed"]},
        "export": {"run": "list_inputs", "needs": ["ensemble"], "seeds": "none"},
    }
    results, started = study.run(stages)
    assert [s[0] for s in started].count("data") == 1 and len(started) == 11

    def list_seeds(stage):
        return [json.loads(choice.metrics["seeds"]) for _, choice in results.choices(stage)]

    assert list_seeds("per_seed") == [{"fit": [seed, seed], "data": None} for seed in (0, 1)]
    assert list_seeds("ensemble") == [{"fit": [0, 1], "data": None}] * 2
    assert list_seeds("export") == [{"ensemble": None, "fit": [0, 1], "data": None}] * 2
    results, started = study.run(stages, seeds=[0, 1, 2])
    assert {s[0] for s in started} == stages.keys() - {"data"} and len(started) == 7
    assert results.selected("data", 2).seed is None
    assert results.trials.seed[results.trials.stage == "ensemble"].isna().all()
    report = study.report()
    assert "Results of stage per_seed" in report.table and "over 3 seeds" in report.table
    gathered = report.table.partition("Stage ensemble")[2].partition("\n\n")[0]
    assert "2.000" in gathered and "±" not in gathered
    rows = report.summary[report.summary.stage == "ensemble"]
    assert list(rows.n) == [1, 1] and rows["std"].isna().all() and not "".join(rows.note)


def test_exclude_drops_conditions_for_later_stages_and_single_points(study):
    exclude = [{"method": "sgd", "dataset": "hard"}, {"method": "adam", "lr": [1, 2.0]}]
    across = {"method": ["sgd", "adam"], "dataset": ["easy", "hard"]}
    plan = study.plan(
        {"tune": make_tuning_stage(1, 2, 3, across=across, exclude=exclude), "final": FINAL}
    )
    sweeps = [(*s.conditions.values(), s.size) for s in plan.stages["tune"].sweeps]
    assert sweeps == [("sgd", "easy", 3), ("adam", "easy", 1), ("adam", "hard", 1)]
    assert len(plan.stages["final"].sweeps) == 3


VARIANTS = {"method": {"a": {}, "b": {"space": {"lr": {"grid": [7, 8]}}}}}


@pytest.mark.parametrize(
    ("tune", "other", "expected_message"),
    [
        ({}, {"needs": ["tune"]}, "other has seed 0, which tune lacks.*params_from: tune"),
        ({}, {"needs": ["tune"], "seeds": "none"}, r"add gather: \[seed\] to other"),
        ({"select": SELECT}, FINAL, r"add over: \[seed\] to the select of tune"),
        ({}, {"params_from": "tunes"}, "no stage tunes; did you mean tune"),
        ({"params_from": "other"}, FINAL, "in a cycle"),
        ({}, {"seeds": 3}, "give a list like"),
        ({}, {"seeds": [1, 1]}, "listed twice"),
        ({}, {"seeds": [-1]}, "greater than or equal to 0"),
        ({"seeds": "none"}, {}, "tune runs once, so it has no seeds"),
        ({"select": SELECT | {"over": "seeds"}}, {}, "did you mean seed"),
        ({"select": SELECT | {"over": "method"}, "variants": VARIANTS}, {}, "same points"),
        ({}, {"gather": ["seed"]}, "no stage under needs varies in seed"),
        ({}, {"needs": ["tune"], "gather": ["seed"], "seeds": [1]}, "remove seeds"),
        ({}, FINAL | {"run": "train_typed", "params": {"lr": "x"}}, "other.params.lr"),
        ({"params": {"k": 1}}, FINAL | {"run": "train_typed"}, "other.params_from.k: unknown"),
        ({"exclude": [{"lrr": 1}]}, {}, "lrr is neither a condition nor a swept parameter"),
        ({"variants": VARIANTS, "exclude": [{"method": "c"}]}, {}, "method is never c"),
        ({"variants": VARIANTS, "exclude": [{"method": ["a", "b"]}]}, {}, "excludes every trial"),
        ({"exclude": [{"lr": [1, 2]}]}, {}, "leaves no point"),
        ({"backfill": {"lrr": 1}}, {}, "no trial has this parameter; did you mean lr"),
    ],
)
def test_invalid_protocol_is_refused_when_planning(study, tune, other, expected_message):
    stages = {"tune": make_tuning_stage(1, 2, **tune), "other": {"run": "train"} | other}
    with pytest.raises(sweep.StudyError, match=f"study.yaml:.*{expected_message}"):
        study.plan(stages)
