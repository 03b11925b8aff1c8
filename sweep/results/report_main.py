"""The program that `report_client` runs, and the only module that imports `analysis`."""

import dataclasses
import gc
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from analysis import records
from analysis.merging import choose_run_condition, merge_studies
from analysis.settings import ReportSettings, check_report
from sweep.errors import StudyError, StudyKeyError
from sweep.results.curve_samples import sample_curves
from sweep.results.log_tails import LogTailReader
from sweep.results.trial_rows import get_conditions, get_output_directory, iter_trial_rows
from sweep.state.history import History
from sweep.state.run_status import summarise_graph
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.trial_graph import TrialGraph
from sweep.state.usage_index import UsageIndex
from sweep.store.cancellations import read_cancelled_keys
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch
from sweep.study.loader import apply_overrides
from sweep.study.validation import validate_model

_SINGLE_RUN_KEYS = ("compare", "baseline", "contrasts", "figures", "published")
"""The settings that a comparison of runs does not take from the first run."""


def _convert_sweep(graph: TrialGraph, sweep: SeededSweep, settings: Any) -> records.SweepRecord:
    best = sweep.selected or sweep.find_best()
    return records.SweepRecord(
        stage=sweep.stage.name,
        seed=sweep.reported_seed,
        conditions=get_conditions(graph, sweep),
        state=sweep.state,
        selected=best.id if best else None,
        complete=sweep.is_complete,
        size=sweep.plan.size,
        stage_settings=settings,
    )


def _convert_trials(graph: TrialGraph, settings: ReportSettings | None) -> list[records.Trial]:
    """Return the record of each trial of each sweep. Without `settings`, read no curve or log."""
    curves = sample_curves(graph) if settings else {}
    logs = LogTailReader(settings.log_lines if settings else 0, graph.plan.secrets)
    trials, usage = [], UsageIndex(graph.history)
    for row in (row for sweep in graph.sweeps for row in iter_trial_rows(graph, sweep)):
        history = graph.nodes[row["id"]].history
        attempt = history.result or max(history.attempts, key=lambda a: a.start_time, default=None)
        if attempt and not row["dir"]:  # An unfinished or failed trial can have files too.
            row["dir"] = get_output_directory(graph, attempt)
        log = logs.read_tail(attempt) if attempt else ""
        libraries = usage.get_libraries(history.result)
        trials.append(
            records.Trial(**row, curves=curves.get(row["id"], {}), log=log, libraries=libraries)
        )
    return trials


def _collect_records(
    run: RunDirectory, launch: Launch, settings: ReportSettings | None
) -> records.Study:
    """Return `launch` of `run` as the input of the report."""
    plan, graph = launch.plan, TrialGraph(launch.plan, History.load(run), read_cancelled_keys(run))
    launched = time.strftime(f"%Y-%m-%d %H:%M UTC, {launch.on}", time.gmtime(launch.started))
    provenance = {"Launched": launched, "Code snapshot": launch.code}
    if launch.commit:
        provenance["Commit"] = launch.commit
    if plan.data:
        provenance["Data"] = f"{Path(plan.data.source).name} ({plan.data.digest})"
    stated = yaml.safe_load(plan.text)["stages"]
    return records.Study(
        name=plan.name,
        seeds=plan.seeds,
        stages=[
            records.Stage(
                name=stage.name,
                conditions=list({c: None for sweep in stage.sweeps for c in sweep.conditions}),
                select_metric=stage.select.metric if stage.select else None,
                select_mode=stage.select.mode if stage.select else None,
                select_over=stage.select.over if stage.select else (),
                params_from=stage.params_from,
                seeds=[None] if stage.seeds == [] else plan.get_seeds(stage),
            )
            for stage in plan.stages.values()
        ],
        sweeps=[_convert_sweep(graph, s, stated.get(s.stage.name, {})) for s in graph.sweeps],
        trials=_convert_trials(graph, settings),
        finished=summarise_graph(graph)["state"] in ("finished", "failed"),
        provenance=provenance | {"Study": plan.text},
    )


def _read_settings(stored: dict[str, Any], overrides: Sequence[str]) -> ReportSettings:
    settings = apply_overrides({"report": stored}, overrides).get("report") or {}
    return validate_model(ReportSettings, settings, "report")


def _choose_comparison_defaults(studies: Mapping[str, records.Study]) -> dict[str, Any]:
    """Return the settings that compare the runs `studies` with the first, in a common stage."""
    first, *others = studies.values()
    names = [
        s.name for s in first.stages if all(s.name in {o.name for o in x.stages} for x in others)
    ]
    if not names:
        stages = "; ".join(
            f"{run} has {', '.join(s.name for s in x.stages)}" for run, x in studies.items()
        )
        raise StudyError(f"the runs have no stage of the same name to compare: {stages}")
    scored = {
        t.stage for t in first.trials if any(not isinstance(v, str) for v in t.metrics.values())
    }
    seeded = {s.name for s in first.stages if s.seeds != [None]}
    tuning = {s.params_from for s in first.stages if s.name in names}
    stage = max(reversed(names), key=lambda n: (n not in tuning, n in scored, n in seeded))
    return {
        "stage": stage,
        "compare": choose_run_condition(studies),
        "baseline": next(iter(studies)),
    }


def _load_study(
    paths: Mapping[str, str], overrides: Sequence[str], has_details: bool
) -> records.Study:
    """Return the records of the one or more runs at `paths`, by name, with `overrides` applied."""
    runs = {name: RunDirectory.open(path) for name, path in paths.items()}
    launches = {name: run.read_launch() for name, run in runs.items()}
    stored = next(iter(launches.values())).plan.report
    if len(runs) > 1:
        stored = {key: value for key, value in stored.items() if key not in _SINGLE_RUN_KEYS}
    settings = _read_settings(stored, overrides)
    studies = {
        n: _collect_records(runs[n], launches[n], settings if has_details else None) for n in runs
    }
    if len(runs) == 1:
        study = dataclasses.replace(next(iter(studies.values())), report=settings)
    else:
        settings = _read_settings(_choose_comparison_defaults(studies) | stored, overrides)
        study = merge_studies(studies, settings)
        if len({launch.plan.data and launch.plan.data.digest for launch in launches.values()}) > 1:
            study = dataclasses.replace(study, warnings=["The runs have different data."])
    if overrides:
        conditions: dict[str, dict[str, list[Any]]] = {stage.name: {} for stage in study.stages}
        for sweep in study.sweeps:
            for name, value in sweep.conditions.items():
                conditions[sweep.stage].setdefault(name, []).append(value)
        if error := _find_settings_error(settings.model_dump(), conditions, None):
            raise StudyKeyError(*error)
        study = dataclasses.replace(
            study, provenance={**study.provenance, "Overrides": " ".join(overrides)}
        )
    return study


def _find_settings_error(settings: Any, conditions: Any, parameters: Any) -> list[str] | None:
    """Return the key and message of the first error in the report's `settings`, if any."""
    try:
        check_report(validate_model(ReportSettings, settings, "report"), conditions, parameters)
    except StudyKeyError as error:
        return [error.key, error.message]
    except ValueError as error:
        return str(error).split(": ", 1)
    return None


def _run_command(command: str, *arguments: Any) -> Any:
    if command == "check":
        return _find_settings_error(*arguments)
    paths, overrides, directory = arguments
    study = _load_study(paths, overrides, has_details=command == "write")
    from analysis.report import summarise_study, write_report

    return write_report(study, Path(directory)) if command == "write" else summarise_study(study)


def main(command: str) -> None:
    """Run `check`, `write` or `summarise` on the JSON arguments on stdin, and print JSON."""
    gc.disable()  # The records live until the exit, so collections would only scan them repeatedly.
    try:
        print(json.dumps({"result": _run_command(command, *json.load(sys.stdin))}))
    except StudyError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
