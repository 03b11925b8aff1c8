"""Factories of small synthetic studies."""

from analysis.records import Stage, Study, SweepRecord, Trial
from analysis.settings import ReportSettings


def make_score_study(scores_by_method, report=None, metric="score", **study_fields):
    """Return a study with a trial per method and seed.

    A string instead of a score is the state of that sweep, and None omits the sweep.
    """
    sweeps, trials = [], []
    for method, values in scores_by_method.items():
        for seed, value in enumerate(values):
            key = {"stage": "fit", "seed": seed, "conditions": {"method": method}}
            trial_id = f"t{len(trials)}"
            if isinstance(value, str):
                sweeps.append(SweepRecord(**key, state=value, complete=False))
                error = "Traceback\nValueError: boom" if value == "failed" else None
                trials.append(Trial(id=trial_id, **key, status=value, error=error))
            elif value is not None:
                sweeps.append(SweepRecord(**key, selected=trial_id))
                trials.append(Trial(id=trial_id, **key, metrics={metric: value}, attempts=1))
    return Study(
        name=study_fields.pop("name", "scores"),
        seeds=range(max(map(len, scores_by_method.values()))),
        stages=[Stage(name="fit", conditions=["method"])],
        sweeps=sweeps,
        trials=trials,
        report=ReportSettings.model_validate({"default_figures": False, **(report or {})}),
        **study_fields,
    )


def make_study(trials, stages, report=None, incomplete_ids=(), **study_fields):
    """Return a study with a sweep per stage, seed and conditions, which selects its first trial."""
    sweeps = {}
    for trial in trials:
        key = {"stage": trial.stage, "seed": trial.seed, "conditions": trial.conditions}
        sweeps.setdefault(
            repr(key),
            SweepRecord(**key, selected=trial.id, complete=trial.id not in incomplete_ids),
        )
    return Study(
        name=study_fields.pop("name", "synthetic"),
        seeds=sorted({trial.seed for trial in trials}),
        stages=stages,
        sweeps=list(sweeps.values()),
        trials=trials,
        report=ReportSettings.model_validate({"default_figures": False, **(report or {})}),
        **study_fields,
    )


SPECIAL_TEXTS = [
    "<b>bold</b>",
    "_a_b_",
    "50% & more",
    "=1+1",
    "</script><script>window.ran=1</script>",
    r"\input{x} $x^{$ #1 ~",
    "[link](x) *star* | `tick`",
    "naïve α 中\nline",
    "{{ 7*7 }}--@x",
]


def make_special_text_study():
    """Return a study with markup in every field that holds a user's text."""
    stage, condition, metric, param = "=<b>s_%&", "=<b>c_%&", "=<b>m_%&$^{$", "=<b>p_%&"
    trials = [
        Trial(
            id=f"t{row}-{seed}-{point}",
            stage=stage,
            seed=seed,
            conditions={condition: name},
            point={param: SPECIAL_TEXTS[point]},
            metrics={metric: -row - seed * (1 + row / 7) - point, "note": name},
            status="failed" if point == 4 else "done",
            error=name if point == 4 else None,
            environment={name: name},
            libraries={name: SPECIAL_TEXTS[seed + 4]},
        )
        for row, name in enumerate(SPECIAL_TEXTS)
        for seed in range(2)
        for point in (3, 0, 4)
    ]
    figure = {"stage": stage, "metrics": [metric], "x": param, "hue": condition, "trials": "all"}
    report = {
        "baseline": SPECIAL_TEXTS[0],
        "figures": {"f": figure | {"title": SPECIAL_TEXTS[0], "caption": SPECIAL_TEXTS[4]}},
        "published": {"source": SPECIAL_TEXTS[5], "rows": [{"values": {metric: [1, None]}}]},
    }
    stages = [Stage(name=stage, conditions=[condition], select_metric=metric, select_mode="min")]
    provenance = {SPECIAL_TEXTS[0]: SPECIAL_TEXTS[4], "Study file": "\n".join(SPECIAL_TEXTS)}
    return make_study(trials, stages, report, name=SPECIAL_TEXTS[0], provenance=provenance)
