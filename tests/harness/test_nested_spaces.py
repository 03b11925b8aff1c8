"""Samplers in every position in which Ray Tune takes them, with and without a searcher."""

import inspect
import random

import numpy as np
import pytest
from ray import tune
from ray.tune.search import sample
from ray.tune.search.variant_generator import generate_variants

import sweep
from sweep.commands.launch_checks import check_study
from sweep.planning import ray_tune
from sweep.planning.input_files import InputHasher
from sweep.study.key_paths import SAMPLERS

SELECT = {"metric": "loss", "mode": "min"}
WITH_AND_WITHOUT_SEARCHER = pytest.mark.parametrize("search", [None, "optuna"])


@pytest.fixture(autouse=True)
def stage_module(workspace):
    code = """
        def fit(trial):
            return {"loss": trial.params["width"] - 2 * trial.params["model"]["depth"]}

        def double_depth(config):
            return 2 * config["model"]["depth"]
    """
    workspace.write("stages.py", code)


def list_params(space, search=None, samples=24, **settings):
    stage = sweep.Stage(
        run="stages:fit", space=space, select=SELECT, search=search, samples=samples, **settings
    )
    (planned,) = check_study(sweep.Study(stages={"fit": stage})).plan.stages["fit"].sweeps
    if search is None:
        return [point.params for point in planned.points]
    searcher = ray_tune.SearcherAdapter(planned, "loss")
    proposals = (searcher.ask(index) for index in range(samples))
    return [
        searcher.resolver.resolve_point(None, p, InputHasher(), set()).params for p in proposals
    ]


def test_every_tune_sampler_has_a_spelling():
    functions = inspect.getmembers(sample, inspect.isfunction)
    names = {name for name, function in functions if getattr(tune, name, None) is function}
    assert names == set(SAMPLERS) - {"grid", "grid_search"}


@WITH_AND_WITHOUT_SEARCHER
def test_numeric_samplers_give_tunes_values(search):
    expected = {
        "quniform": ([0, 1, 0.5], {0.0, 0.5, 1.0}),
        "qloguniform": ([2, 6, 2], {2.0, 4.0, 6.0}),
        "lograndint": ([1, 4], {1, 2, 3}),
        "qrandint": ([1, 6, 2], {2, 4, 6}),
        "qlograndint": ([2, 6, 2], {2, 4, 6}),
    }
    space = {kind: {kind: arguments} for kind, (arguments, _) in expected.items()}
    space |= {"normal": {"randn": [50, 2]}, "rounded": {"qrandn": [50, 2, 2]}}
    points = list_params(space | {"unit": {"qrandint": [0, 2, 1]}}, search, samples=60)
    for kind, (_, values) in (expected | {"unit": (None, {0, 1})}).items():
        assert repr(sorted({point[kind] for point in points})) == repr(sorted(values))
    normal = [point["normal"] for point in points]
    assert (np.mean(normal), np.std(normal)) == pytest.approx((50, 2), abs=0.7)
    assert {point["rounded"] % 2 for point in points} == {0}


@WITH_AND_WITHOUT_SEARCHER
def test_samplers_nested_in_choices_lists_and_mappings_are_drawn(search):
    sgd = {"name": "sgd", "momentum": {"uniform": [0.5, 0.9]}}
    space = {
        "dropout": tune.choice([0.0, tune.uniform(0.1, 0.4)]),
        "optimiser": {"choice": [{"name": "adam"}, sgd, {"eval": "1 / 0"}]},
        "model": {"kind": "mlp", "widths": [{"randint": [1, 3]}, 10]},
        "betas": (tune.choice([tune.choice([1, 2]), 3]), 0.9),
    }
    points = list_params(space, search, samples=40)
    assert {point["dropout"] == 0 or 0.1 < point["dropout"] < 0.4 for point in points} == {True}
    assert 5 < len({point["dropout"] for point in points}) < 35
    optimisers = [point["optimiser"] for point in points]
    assert {tuple(each) for each in optimisers} == {("name",), ("name", "momentum"), ("eval",)}
    assert all(0.5 < each.get("momentum", 0.6) < 0.9 for each in optimisers)
    assert {repr(point["model"]) for point in points} == {
        repr({"kind": "mlp", "widths": [width, 10]}) for width in (1, 2)
    }
    assert {tuple(point["betas"]) for point in points} == {(1, 0.9), (2, 0.9), (3, 0.9)}


def test_nested_grids_give_tunes_points():
    space = {
        "a": tune.grid_search([0, {"b": tune.grid_search([1, 2])}, tune.grid_search([3, 4])]),
        "c": [tune.grid_search([5, 6]), {"d": tune.grid_search([7, 8])}],
        "e": tune.choice([tune.grid_search([9, 10])]),
    }
    expected = [config for _, config in generate_variants(space)]
    assert sorted(map(repr, list_params(space, samples=1))) == sorted(map(repr, expected))
    assert ray_tune.count_points(ray_tune.read_space(space, "space"), 1) == len(expected) == 40


@WITH_AND_WITHOUT_SEARCHER
def test_sample_from_reads_nested_fixed_and_computed_values_and_is_repeatable(search):
    space = {
        "a": tune.sample_from(lambda config: config["width"] + config["model"]["base"]),
        "model": {"depth": tune.choice([tune.randint(1, 4)])},
        "width": tune.sample_from(lambda spec: 2 * spec.config.model.depth),
        "below": tune.sample_from(lambda config: tune.randint(0, config["model.depth"])),
        "noise": [tune.sample_from(lambda _: random.random() + np.random.rand())] * 2,
    }
    points = list_params(space, search, samples=8, params={"model": {"base": 100}})
    for point in points:
        assert (
            point["a"] - 100 == point["width"] == 2 * point["model"]["depth"] > 2 * point["below"]
        )
    assert len({noise for point in points for noise in point["noise"]}) == 16
    assert list_params(space, search, samples=8, params={"model": {"base": 100}}) == points


def test_controller_calls_sample_from_of_study_file(workspace, monkeypatch):
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda _: "")
    space = {
        "model": {"depth": {"randint": [1, 99]}},
        "width": {"sample_from": "stages:double_depth"},
    }
    search = {"optuna": {"points_to_evaluate": [{"model": {"depth": 7}}]}}
    fit = {"run": "stages:fit", "space": space, "select": SELECT, "search": search, "samples": 3}
    trials = sweep.run(sweep.load_study(workspace.write_study({"fit": fit})), quiet=True).trials
    assert (list(trials.loss), trials.width[0]) == ([0, 0, 0], 14)


@pytest.mark.parametrize(
    ("entry", "search", "message"),
    [
        ({"randint": [1.5, 3]}, None, "randint takes [lower, upper] as integers"),
        ({"quniform": [0, 1]}, None, "quniform takes [lower, upper, q]"),
        ({"quniform": [0, 1, 0.3]}, None, "not divisible"),
        ({"randn": [0, 0]}, None, "sd above zero"),
        ({"grid": [1], "samples": 3}, None, "grid has samples"),
        (
            {"a": {"grid": [1]}, "b": {"gird": [1]}},
            None,
            "x.b.gird: unknown key; did you mean grid",
        ),
        ({"a": {"grid": [1]}, "b": [1, 2]}, None, "x.b: give a sampler"),
        ({"min": 1, "max": 2}, None, "x: give a sampler"),
        ([{"grid": list(range(100))}] * 3, None, "the limit is 250,000"),
        ({"sample_from": "stages:absent"}, None, "space.x: sample_from raised AttributeError"),
        (tune.sample_from(lambda config: config["x"]), None, "depend on each other in a cycle"),
        ({"choice": [0, {"grid": [1, 2]}]}, "optuna", "a searcher takes no grid"),
        ({"randn": [0, 1]}, {"optuna": {"points_to_evaluate": [{"x": 0}]}}, "cannot be combined"),
    ],
)
def test_invalid_space_is_refused_by_key(entry, search, message):
    with pytest.raises(sweep.StudyError) as error:
        list_params({"x": entry}, search)
    assert message in str(error.value)
