import math

import numpy as np
import pytest

from analysis.aggregate.effects import compute_effects
from analysis.aggregate.study_index import StudyIndex
from analysis.records import Stage, Trial
from tests.analysis.studies import make_study

FIT = [Stage(name="fit", select_metric="loss", select_mode="min")]
EFFECTS = "Effect of each parameter of stage fit"


def make_trial(seed, point, loss, status="done", **metrics):
    metrics = {"loss": loss, **metrics}
    return Trial(
        id=f"{seed}{point}", stage="fit", seed=seed, point=point, metrics=metrics, status=status
    )


def test_selection_table_counts_values(create_report):
    selected_values = zip([15, 5, 5, 10, 20], [0.6, 0.2, 0.8, 0.6, 0.8], "aabab", strict=True)
    trials = [
        make_trial(seed, {"n_s": n_s, "min_scale": scale, "mode": mode}, 1.0)
        for seed, (n_s, scale, mode) in enumerate(selected_values)
    ]
    rows = create_report(make_study(trials, FIT)).read_table(
        "Selected hyperparameters of stage fit"
    )
    assert [rows[0][f"Seed {seed}"] for seed in range(5)] == ["15", "5", "5", "10", "20"]
    assert [row["Over seeds"] for row in rows] == [
        "5 (2 of 5), 15 (1 of 5), 10 (1 of 5), 20 (1 of 5)",
        "0.6 (2 of 5), 0.8 (2 of 5), 0.2 (1 of 5)",
        "a (3 of 5), b (2 of 5)",
    ]


def test_effects_remove_seed_offset_and_count_failed_trials(create_report):
    trials = []
    for seed, level in enumerate([10, 50]):
        trials += [make_trial(seed, {"lr": 0.1}, level), make_trial(seed, {"lr": 0.01}, level + 4)]
        trials += [make_trial(seed, {"lr": 1}, math.nan, "diverged")]
    rows = create_report(make_study(trials, FIT)).read_table(EFFECTS)
    assert [(r["Value"], r["Selected"], r["Failed or diverged"], r["Effect"]) for r in rows] == [
        ("0.01", "0", "0", "+2.00 ± 0.00"),
        ("0.1", "2", "0", "−2.00 ± 0.00"),
        ("1", "0", "2", "–"),
    ]


def test_effects_on_relative_metric_are_in_percent(create_report):
    trials = [
        make_trial(seed, {"lr": lr}, scale * loss, by=f"c{seed}")
        for seed, scale in enumerate([1, 1024])
        for lr, loss in [(1, 3), (2, 5)]
    ]
    settings = {"measured_by": {"loss": "by"}, "relative": ["loss"]}
    rows = create_report(make_study(trials, FIT, settings)).read_table(EFFECTS)
    assert [row["Effect (%)"] for row in rows] == ["−25.0 ± 0.0", "+25.0 ± 0.0"]


def test_continuous_parameter_is_binned_into_ordered_ranges(create_report):
    rates = np.random.default_rng(0).uniform(1, 2, 40).tolist()
    rows = create_report(
        make_study([make_trial(0, {"lr": lr}, lr) for lr in rates], FIT)
    ).read_table(EFFECTS)
    assert [row["Trials"] for row in rows] == ["10"] * 4
    effects = [float(row["Effect"].replace("−", "-")) for row in rows]
    assert effects == sorted(effects)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.999] * 21, "0.999 (21 of 21)"),
        ([0.99999999, 1.0], "0.99999999 (1 of 2), 1 (1 of 2)"),
        ([7, 7, 1, 2, 30, 4, 5], "7 (2 of 7), 1 to 30 (5 of 7)"),
    ],
)
def test_selected_values_are_not_rounded(create_report, values, expected):
    trials = [make_trial(seed, {"beta": value}, 1.0) for seed, value in enumerate(values)]
    files = create_report(make_study(trials, FIT))
    assert files.read_table("Selected hyperparameters of stage fit")[0]["Over seeds"] == expected


def make_random_search(rng, compute_loss):
    """Return 3 seeds' trials at the same 40 random points."""
    points = [
        {"lr": 10 ** rng.uniform(-6, -1), "a": rng.uniform(0, 0.5), "b": "xyz"[rng.integers(3)]}
        for _ in range(40)
    ]
    return [
        make_trial(seed, point, compute_loss(point) + rng.normal(0, 0.005))
        for seed in range(3)
        for point in points
    ]


def compute_lr_loss(point):
    return 0.3 + 0.1 * (math.log10(point["lr"]) + 3.5) ** 2


def test_random_search_shows_effects_only_of_used_parameters(create_report):
    trials = make_random_search(
        np.random.default_rng(0), lambda point: compute_lr_loss(point) + 0.2 * (point["b"] == "x")
    )
    rows = create_report(make_study(trials, FIT)).read_table(EFFECTS)
    outcomes = {row["Parameter"]: row["Verdict"] for row in rows}
    assert outcomes == {"lr": "matters", "a": "no detectable effect", "b": "matters"}
    assert {row["Effect"] for row in rows if row["Parameter"] == "a"} == {"–"}
    effects = {
        r["Value"]: float(r["Effect"].replace("−", "-")) for r in rows if r["Parameter"] == "b"
    }
    assert effects["x"] - effects["y"] == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("compute_loss", [compute_lr_loss, lambda point: 1e4 * point["lr"] ** 2])
def test_unused_parameters_matter_in_at_most_5_percent_of_searches(compute_loss):
    rng, counts = np.random.default_rng(1), {"used": 0, "unused": 0}
    for _ in range(60):
        index = StudyIndex(make_study(make_random_search(rng, compute_loss), FIT))
        effects = compute_effects(index, [*index.groups["fit"][0].sweeps.values()], "loss", False)
        counts["used"] += effects["lr"].p_value < 0.05
        counts["unused"] += min(effects["a"].p_value, effects["b"].p_value) < 0.05
    assert counts["used"] == 60
    assert counts["unused"] <= 7  # the 99th percentile at a rate of 5%


def test_unused_grid_parameter_has_zero_effect_despite_failed_trial(create_report):
    trials = [
        make_trial(seed, {"lr": lr, "a": a}, math.nan if (lr, a) == (9, 1) else lr + seed)
        for seed in range(3)
        for lr in (1, 2, 9)
        for a in (0, 1)
    ]
    rows = create_report(make_study(trials, FIT)).read_table(EFFECTS)
    assert [(row["Effect"], row["Verdict"]) for row in rows if row["Parameter"] == "a"] == [
        ("0.000 ± 0.000", "no detectable effect")
    ] * 2


def test_failed_trial_on_one_seed_does_not_bias_grid_effects(create_report):
    trials = [
        make_trial(
            seed, {"lr": lr}, math.nan if (seed, lr) == (0, 9) else lr + seed * (1 + lr / 1e3)
        )
        for seed in range(4)
        for lr in (1, 2, 9)
    ]
    rows = create_report(make_study(trials, FIT, {"digits": 1})).read_table(EFFECTS)
    assert [(row["Effect"], row["Verdict"]) for row in rows] == [
        (f"{effect} ± 0.0", "matters") for effect in ("−3.0", "−2.0", "+5.0")
    ]
