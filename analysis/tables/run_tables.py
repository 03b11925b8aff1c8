"""Text and tables about the run itself: status, gaps, failures, cost and provenance."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import get_args

from analysis.aggregate.failures import group_failures
from analysis.aggregate.groups import Group
from analysis.aggregate.main_results import MainResults
from analysis.aggregate.study_index import StudyIndex
from analysis.document import Block, CodeBlock, Row, Table, TableCell
from analysis.formatting import (
    format_count,
    format_duration,
    format_list,
    format_seed,
    format_seeds,
)
from analysis.records import Seed, Study, Trial, TrialStatus


def _deduplicate_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return one record per trial id. A trial that several sweeps share has run only once."""
    return list({trial.id: trial for trial in trials}.values())


def _format_status_counts(trials: Iterable[Trial]) -> str:
    counts = Counter(trial.status for trial in trials)
    return ", ".join(f"{counts[s]:,} {s}" for s in get_args(TrialStatus) if counts[s])


def format_status_line(results: MainResults) -> str:
    """Return the line that says whether the study has finished, with its seed and trial counts."""
    study, index = results.index.study, results.index
    seeds = study.seeds if index.runs_once(results.stage) else index.seeds[results.stage]
    trials = _deduplicate_trials(study.trials)
    counts = f"{format_count(len(seeds), 'seed')} · {format_count(len(trials), 'trial')}"
    if any(trial.status != "done" for trial in trials):
        counts += f": {_format_status_counts(trials)}"
    return f"{'Finished' if study.finished else 'Not finished'} · {counts}"


def iter_warnings(results: MainResults) -> Iterator[str]:
    """Yield warnings about an unfinished study, failures, versions and unknown metrics."""
    study, returned = results.index.study, results.index.metrics[results.stage]
    if not study.finished:
        yield "The study has not finished, so these numbers may change."
    if failed := _deduplicate_trials(trial for trial in study.trials if trial.status == "failed"):
        stages = list(dict.fromkeys(trial.stage for trial in failed))
        yield f"{format_count(len(failed), 'trial')} failed, in {format_list(stages)}."
    yield from study.warnings
    yield from results.versions.iter_warnings()
    all_returned = {metric for metrics in results.index.metrics.values() for metric in metrics}
    for key, names in [("digits", study.report.digits), ("percent", study.report.percent)]:
        if isinstance(names, dict | list) and returned and (unknown := [*{*names} - all_returned]):
            yield f"report.{key} names {format_list(sorted(unknown))}, which no trial has returned."
    if returned and (unknown := [metric for metric in results.metrics if metric not in returned]):
        yield (
            f"report.metrics names {format_list(unknown)}, which stage {results.stage} has not "
            f"returned as a number; it has returned {format_list(returned, 20)}."
        )


def build_gap_table(index: StudyIndex) -> Table:
    """Return the table of the seeds that lack a selected trial, a value or a complete sweep."""
    rows: list[Row] = []
    for stage, groups in index.groups.items():
        for group in groups:
            seeds_by_state: dict[str, list[str]] = defaultdict(list)
            metrics = list(filter(group.is_applicable, index.metrics[stage]))
            for seed in group.seeds:
                for state in _iter_gap_states(index, group, seed, metrics):
                    seeds_by_state[state].append(format_seed(seed))
            label = index.names.format_conditions(group.conditions)
            for state, seeds in seeds_by_state.items():
                rows.append([stage, label, TableCell(state, is_warning=True), ", ".join(seeds)])
    title, keys = "Seeds without a final result", ["Stage", "Conditions"]
    columns = ["State", "Which seeds"]
    return Table(title, keys, columns, rows, text_count=2, is_collapsed=len(rows) > 15)


def _iter_gap_states(
    index: StudyIndex, group: Group, seed: Seed, metrics: list[str]
) -> Iterator[str]:
    sweep = group.sweeps.get(seed)
    if sweep is None or sweep.selected is None:
        yield group.get_gap_reason(seed)
        return
    if not sweep.is_complete:
        yield "selected from an incomplete sweep"
    if names := [index.names(m) for m in metrics if seed in index.get_series(group, m).gaps]:
        yield f"no finite {format_list(names)}"


def build_error_table(study: Study) -> Table:
    """Return the table of every cause of failure, with its trial count and its first trial."""
    rows: list[Row] = []
    for group in group_failures(study):
        example = TableCell(group.trials[0].id, trial_id=group.trials[0].id)
        seeds = format_seeds(trial.seed for trial in group.trials).partition(" ")[2]
        rows.append([group.stage, f"{len(group.trials):,}", seeds, example, group.message])
    notes = [
        "A row holds the errors that differ only in numbers or, if there are many, in names, and "
        "shows its first trial's. trials.csv has every error in full."
    ]
    columns = ["Trials", "Which seeds", "First trial", "Error"]
    return Table("Errors", ["Stage"], columns, rows, notes, 3, is_collapsed=len(rows) > 50)


def build_cost_table(index: StudyIndex) -> Table:
    """Return the table of trial counts, attempts and time, for each stage and in total."""
    rows = []
    for name, records in [*index.trials.items(), ("All stages", index.study.trials)]:
        trials = _deduplicate_trials(records)
        counts = [f"{len(trials):,}", f"{sum(trial.attempts for trial in trials):,}"]
        trial_time = format_duration(sum(trial.seconds for trial in trials))
        device_time = format_duration(sum(trial.device_seconds for trial in trials))
        rows.append([name, *counts, trial_time, device_time, _format_status_counts(trials)])
    columns = ["Trials", "Attempts", "Trial time", "Device time", "Status"]
    notes = [
        "Times are summed over trials and exclude queue time. Device time is trial time "
        "multiplied by the device count. A shared trial counts once."
    ]
    return Table("Cost by stage", ["Stage"], columns, rows, notes, text_count=1)


def build_provenance_blocks(study: Study) -> list[Block]:
    """Return the blocks that show `study.provenance` and the environments of its trials."""
    multiline = {label: text for label, text in study.provenance.items() if "\n" in text.strip()}
    rows = [["Seeds", ", ".join(map(str, study.seeds))]]
    rows += [
        [f"Seeds of {stage.name}", ", ".join(map(format_seed, stage.seeds))]
        for stage in study.stages
        if stage.seeds and stage.seeds != study.seeds
    ]
    rows += [[label, text] for label, text in study.provenance.items() if label not in multiline]
    run_table = Table("What ran", ["Item"], ["Value"], rows, text_count=1)
    title, rows = "Hosts, code and libraries", _build_environment_rows(study)
    environment_table = Table(title, ["Item"], ["Value"], rows, text_count=1, is_collapsed=True)
    return [run_table, environment_table, *(CodeBlock(*item) for item in multiline.items())]


def _build_environment_rows(study: Study) -> list[list[str]]:
    """Return a row per environment label. If its value varies, each value has a trial count."""
    stage_counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for trial in _deduplicate_trials(study.trials):
        for label, value in {**trial.environment, **trial.libraries}.items():
            stage_counts[label][value][trial.stage] += 1
    rows = []
    for label, values in stage_counts.items():
        items = [
            f"{value} ({format_count(counts.total(), 'trial')} of {format_list(list(counts), 3)})"
            for value, counts in values.items()
        ]
        rows.append([label, format_list(items, 12) if len(values) > 1 else next(iter(values))])
    return rows
