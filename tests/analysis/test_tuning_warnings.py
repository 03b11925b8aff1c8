"""Each warning about tuning appears when it should, with an override that the loader accepts."""

import dataclasses
import shlex

import pytest

from analysis.aggregate.main_results import MainResults
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.tuning_warnings import iter_tuning_warnings
from analysis.records import Stage, Trial
from sweep.study.loader import apply_overrides
from tests.analysis.studies import make_study


def list_warnings(settings, values_by_method, compute_loss, report=None, **trial_fields):
    """Return the warnings of 3 seeds' sweeps over `lr`, whose stage has the keys `settings`."""
    trials = [
        Trial(
            id=f"{method}{seed}{lr}",
            stage="fit",
            seed=seed,
            conditions={"method": method},
            point={"lr": lr} if len(values) > 1 else {},
            metrics={"loss": compute_loss(lr, seed)},
            **{"params": {"lr": lr}} | trial_fields,
        )
        for method, values in values_by_method.items()
        for seed in range(3)
        for lr in values
    ]
    trials.sort(key=lambda trial: trial.metrics["loss"])
    stage = Stage(name="fit", conditions=["method"], select_metric="loss", select_mode="min")
    study = make_study(trials, [stage], report)
    sweeps = [dataclasses.replace(sweep, stage_settings=settings) for sweep in study.sweeps]
    return list(
        iter_tuning_warnings(MainResults(StudyIndex(dataclasses.replace(study, sweeps=sweeps))))
    )


def apply_warning(settings, warning):
    """Return the stage's `settings` after the override that ends `warning`, as a shell reads it."""
    overrides = shlex.split(warning.rpartition(" with ")[2])
    return apply_overrides({"stages": {"fit": settings}}, overrides)["stages"]["fit"]


@pytest.mark.parametrize(
    ("sampler", "sign", "expected"),
    [
        ({"grid": [1e-4, 1e-3, 1e-2]}, 1, {"grid": [1e-5, 1e-4, 1e-3, 1e-2]}),
        ({"choice": [16, 32, 64]}, -1, {"choice": [16, 32, 64, 128]}),
        ({"grid": [0.1, 0.2, 0.3]}, -1, {"grid": [0.1, 0.2, 0.3, 0.4]}),
        ({"grid": [0.9, 0.99, 0.999]}, -1, {"grid": [0.9, 0.99, 0.999, 0.9999]}),
        ({"loguniform": [1e-4, 1e-2]}, -1, {"loguniform": [1e-4, 1e-1]}),
        ({"grid": [0, 0.1, 0.2]}, 1, None),
        ({"grid": [0.5, 0.75, 1.0]}, -1, None),
        ({"grid": [1, 2, 3]}, 1, None),
        ({"grid": [0.1, 0.2]}, 1, None),
        ({"grid": [0.1, 0.2, 0.3]}, 0, None),
    ],
)
def test_edge_warning_extends_space_unless_bound_is_natural(sampler, sign, expected):
    settings = {"variants": {"method": {"a": {"space": {"lr": sampler}}}}}
    values = [2e-4, 1e-3, 9e-3] if "loguniform" in sampler else next(iter(sampler.values()))
    warnings = list_warnings(settings, {"a": values}, lambda lr, seed: sign * lr)
    spaces = [apply_warning(settings, w)["variants"]["method"]["a"]["space"] for w in warnings]
    assert spaces == ([{"lr": expected}] if expected else [])


@pytest.mark.parametrize(("best_values", "is_expected"), [([3, 3, 2], True), ([3, 2, 1], False)])
def test_edge_warning_needs_majority_of_seeds(best_values, is_expected):
    arguments = {}, {"a": [1, 2, 3]}, lambda lr, seed: abs(lr - best_values[seed])
    assert (
        "upper edge of its grid on 2 of 3 seeds" in "".join(list_warnings(*arguments))
    ) is is_expected
    assert not list_warnings(*arguments, report={"tuning_warnings": False})


@pytest.mark.parametrize(
    ("params", "last_loss", "expected"),
    [
        ({"width": 3, "epochs": 10}, 0.1, {"width": 3, "epochs": 20}),
        ({"width": 64, "rounds": 3}, 0.1, {"width": 64, "rounds": 6}),
        ({"epochs": 10}, 0.5, None),
    ],
)
def test_last_step_warning_doubles_training_length(params, last_loss, expected):
    settings, curves = {"params": params}, {"loss": [0, 0.9, 1, 0.5, 2, last_loss]}
    warnings = list_warnings(settings, {"a": [1]}, lambda lr, seed: 0, params=params, curves=curves)
    assert [apply_warning(settings, w)["params"] for w in warnings] == (
        [expected] if expected else []
    )


@pytest.mark.parametrize(
    ("variant", "values", "expected"),
    [
        (
            {"space": {"lr": {"grid": [0.01, 1.0]}}},
            [0.01, 1.0],
            {"space": {"lr": {"grid": [0.01, 0.1, 1.0]}}},
        ),
        ({"space": {"lr": {"uniform": [0, 1]}}, "samples": 2}, [0.2, 0.7], {"samples": 3}),
    ],
)
def test_budget_warning_equalises_trial_counts(variant, values, expected):
    settings = {"variants": {"method": {"base": variant, "new": {}}}}
    methods = {"base": values, "new": [1, 2, 3]}
    (warning,) = list_warnings(settings, methods, lambda lr, seed: 0)
    assert f"{len(values)} for base" in warning
    assert (
        apply_warning(settings, warning)["variants"]["method"]["base"].items() >= expected.items()
    )
    assert not list_warnings(settings, methods | {"base": [4, 5, 6]}, lambda lr, seed: 0)


@pytest.mark.parametrize("variant", [{}, {"params": {"lr": 2}}])
def test_budget_warning_never_sweeps_a_parameter_that_the_method_fixes(variant):
    settings = {"variants": {"method": {"base": variant, "new": {}}}}
    (warning,) = list_warnings(settings, {"base": [2], "new": [1, 2, 3]}, lambda lr, seed: 0)
    assert "1 for base and 3 for new" in warning and "base.space.NAME=" in warning
