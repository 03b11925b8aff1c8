"""`backfill` keeps the trials that were stored before a parameter existed."""

import pytest

from tests.harness.protocol_study import SELECT, STAGES, ProtocolStudy


@pytest.fixture
def study(workspace, monkeypatch):
    return ProtocolStudy(workspace, monkeypatch)


def test_backfill_keeps_trials_and_their_descendants(study):
    space = {"lr": {"uniform": [0, 1]}}
    tune = {"run": "train_smooth", "space": space, "samples": 2, "select": SELECT}
    others = {
        "score": {"run": "list_inputs", "needs": ["tune"]},
        "final": {"run": "train_smooth", "params_from": "tune", "params": {"epochs": 9}},
    }
    assert len(study.run({"tune": tune} | others, seeds=[0])[1]) == 4

    tune |= {"params": {"optimiser": {"decay": 0.0}}, "backfill": {"optimiser.decay": 0}}
    results, started = study.run({"tune": tune} | others, seeds=[0])
    assert started == [] and list(results.trials["optimiser.decay"].dropna()) == [0, 0, 0]

    # This trial is stored with one of the three backfilled parameters.
    assert len(study.run({"tune": tune} | others)[1]) == 4
    tune |= {"across": {"k": [0, 1]}, "space": space | {"depth": {"grid": [3]}}}
    tune["backfill"] |= {"k": 0, "depth": 3}
    results, started = study.run({"tune": tune} | others)
    assert results.ok and [params["k"] for _, _, params in started] == [1] * 8
    assert study.run({"tune": tune} | others)[1] == []


@pytest.mark.chaos
def test_backfill_does_not_replace_a_trial_by_a_variant_that_lacks_the_parameter(study):
    variants = {"method": {"old": {}, "new": {"params": {"optimiser.momentum": 0.9}}}}
    fit = {"run": "train", "params": {"lr": 1, "method": None}, "variants": variants}
    stages = {
        "fit": fit | {"backfill": {"optimiser.momentum": 0.9}},
        "score": {"run": "list_inputs", "needs": ["fit"]},
    }
    results, started = study.run(stages, seeds=[0])
    assert results.ok and len(started) == results.trials.trial.nunique() == 4


@pytest.mark.chaos
def test_backfill_covers_new_fields_of_a_model_only_at_the_stated_value(study):
    fit = {"run": "train_typed", "params": {"lr": 1}}
    score = {"run": "list_inputs", "needs": ["fit"]}
    assert len(study.run({"fit": fit, "score": score}, seeds=[0])[1]) == 2
    source = STAGES.replace("= 0.9\n", "= 0.9\n        decay: float = 0\n")
    study.workspace.write(
        "protocol_stages.py",
        source.replace("lr: float", "lr: float\n        clip: float | None = None"),
    )
    fit["backfill"] = {"optimiser": {"decay": 0}, "clip": None}
    assert study.run({"fit": fit, "score": score}, keep=True, seeds=[0])[1] == []
    fit["params"]["clip"] = 1
    assert len(study.run({"fit": fit, "score": score}, keep=True, seeds=[0])[1]) == 2
