import math
import random
import re

import pytest

from analysis.records import Stage, Study, SweepRecord, Trial
from analysis.settings import ReportSettings

VALUES = [0, 0.0, 1, 1.0, -3.5, 1e-30, 1e200, math.nan, math.inf, "text", True]
POINTS = [0.1, 2, None, "a", [1, 2], {"x": 1}, False]
STATUSES = ["done"] * 6 + ["stopped", "diverged", "failed", "running", "waiting"]


def draw_point(rng):
    return rng.randrange(9), rng.choice([value for value in VALUES if type(value) is float])


def make_random_study(rng, has_figures):
    """Return a valid study with random gaps, and values of every type and magnitude."""
    stages = [
        Stage(
            name=name,
            conditions=["c", "d"][: rng.randrange(3)],
            select_metric="m",
            select_mode="min",
        )
        for name in ["first", "second"]
    ]
    seeds, sweeps, trials = range(rng.choice([1, 2, 4, 25])), [], []
    for stage in stages:
        options = [dict(zip(stage.conditions, (c, d), strict=False)) for c in POINTS for d in "xy"]
        for conditions in {repr(o): o for o in rng.sample(options, 5)}.values():
            for seed in (seed for seed in seeds if rng.random() < 0.9):
                key = {"stage": stage.name, "seed": seed, "conditions": conditions}
                cell_trials = [
                    Trial(
                        id=f"t{len(trials) + i}",
                        status=rng.choice(STATUSES),
                        point={"p": rng.choice(POINTS)},
                        metrics={name: rng.choice(VALUES) for name in "mni" if rng.random() < 0.8},
                        curves={"m": [x for _ in range(4) for x in draw_point(rng)]},
                        **key,
                    )
                    for i in range(rng.randrange(4))
                ]
                selected = next((trial.id for trial in cell_trials if trial.status == "done"), None)
                state = rng.choice(["done", "running"] if selected else ["failed", "waiting"])
                sweeps.append(SweepRecord(state=state, selected=selected, **key))
                trials += cell_trials
    settings = ReportSettings(
        baseline=rng.choice([None, "x", 2]),
        measured_by=rng.choice([{}, {"m": "i"}]),
        relative=["m"],
        default_figures=has_figures,
    )
    return Study(
        name="s", seeds=seeds, stages=stages, sweeps=sweeps, trials=trials, report=settings
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_summary_counts_only_selected_finite_values(create_report, seed):
    study = make_random_study(random.Random(seed), has_figures=seed < 3)
    files = create_report(study)
    selected = {sweep.selected for sweep in study.sweeps}
    values = [v for t in study.trials if t.id in selected for v in t.metrics.values()]
    finite = [value for value in values if value != "text" and math.isfinite(value)]
    assert sum(int(row["n"]) for row in files.read_rows("summary.csv")) == len(finite)
    assert not re.search(r"\b(nan|inf|None)\b", files.read_text("report.md"))
