"""Combination of several runs into one study, in which the run is a condition."""

from collections.abc import Mapping
from dataclasses import replace

from analysis.records import Stage, Study, Trial
from analysis.settings import ReportSettings


def choose_run_condition(studies: Mapping[str, Study]) -> str:
    """Return the name of the condition whose values are the runs: `run`, unless that is used."""
    used = {name for s in studies.values() for stage in s.stages for name in stage.conditions}
    name = "run"
    while name in used:
        name += "_directory"
    return name


def merge_studies(studies: Mapping[str, Study], settings: ReportSettings) -> Study:
    """Return the `studies`, by run name, as one study with the report `settings`.

    Stages with the same name are merged. A trial's id gets its run's name as a prefix, because two
    runs can have different results under one id.
    """
    condition = choose_run_condition(studies)
    stages: dict[str, Stage] = {}
    for stage in (stage for study in studies.values() for stage in study.stages):
        first = stages.get(stage.name, stage)
        names = [name for name in [*first.conditions, *stage.conditions] if name != condition]
        seeds = first.seeds and list(dict.fromkeys([*first.seeds, *(stage.seeds or ())]))
        conditions = [*dict.fromkeys(names), condition]
        stages[stage.name] = replace(first, conditions=conditions, seeds=seeds)

    def convert_trial(run: str, trial: Trial) -> Trial:
        inputs = {stage: f"{run}/{trial_id}" for stage, trial_id in trial.inputs.items()}
        conditions = {**trial.conditions, condition: run}
        return replace(trial, id=f"{run}/{trial.id}", inputs=inputs, conditions=conditions)

    items = studies.items()
    return Study(
        name=" vs ".join(studies),
        seeds=list(dict.fromkeys(seed for study in studies.values() for seed in study.seeds)),
        stages=list(stages.values()),
        sweeps=[
            replace(
                sweep,
                conditions={**sweep.conditions, condition: run},
                selected=sweep.selected and f"{run}/{sweep.selected}",
            )
            for run, study in items
            for sweep in study.sweeps
        ],
        trials=[convert_trial(run, trial) for run, study in items for trial in study.trials],
        finished=all(study.finished for study in studies.values()),
        report=settings,
        provenance={f"{run}: {k}": text for run, s in items for k, text in s.provenance.items()},
        run_condition=condition,
        run_seeds={run: study.seeds for run, study in items},
    )
