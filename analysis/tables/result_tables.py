"""Tables of metric values: means over seeds, single seeds and published results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from analysis.aggregate.choices import describe_choice, list_choices
from analysis.aggregate.comparisons import ComparisonSet
from analysis.aggregate.groups import Group
from analysis.aggregate.main_results import MainResults
from analysis.document import Row, Table, TableCell
from analysis.formatting import NO_VALUE, NumberFormat, format_list
from analysis.records import Stage
from analysis.settings import is_same_value
from analysis.tables.components import (
    VERSION_MARK,
    build_cell,
    describe_std,
    format_ci_label,
    get_seed_columns,
)

_MAX_SET_COLUMN_COUNT = 6


def build_main_tables(results: MainResults) -> list[Table]:
    """Return the tables of the main metrics' means.

    With 2 to 6 comparison sets, each metric has a table with a row per compared value and a column
    per set. Otherwise one table has a row per group and a column per metric.
    """
    if results.compare and 1 < len(results.sets) <= _MAX_SET_COLUMN_COUNT:
        return [_build_pivot_table(results, metric) for metric in results.metrics]
    names, metrics = results.index.names, results.metrics
    rows: list[Row] = []
    for group in results.groups:
        labels = names.format_values(group.conditions, results.conditions) or [results.stage]
        rows.append([*labels, *(_build_main_cell(results, group, metric) for metric in metrics)])
    keys = list(map(names, results.conditions)) or ["Stage"]
    title, notes = f"Results of stage {results.stage}", _list_main_notes(results, metrics)
    table = Table(title, keys, list(map(names, metrics)), rows, notes, name="results")
    return [table] if metrics else []


def _build_pivot_table(results: MainResults, metric: str) -> Table:
    names, sets = results.index.names, results.sets
    groups = {(results.format_group(group), s): group for s in sets for group in s.groups}
    rows: list[Row] = [
        [name, *(_build_main_cell(results, groups.get((name, s)), metric, s) for s in sets)]
        for name in dict.fromkeys(map(results.format_group, results.groups))
    ]
    keys, columns = [names(results.compare)], [names.format_conditions(s.conditions) for s in sets]
    notes = _list_main_notes(results, [metric])
    return Table(names(metric), keys, columns, rows, notes, name=f"results-{metric}")


def _build_main_cell(
    results: MainResults, group: Group | None, metric: str, scope: ComparisonSet | None = None
) -> TableCell:
    """Return the mean of `group`, in bold if it wins the set `scope`, or any set if None."""
    if group is None:
        return TableCell(NO_VALUE)
    cell = _build_mean_cell(results, group, metric, results.formats[metric])
    winners = results.winners[metric]
    is_winner = winners.get(scope) is group if scope else group in winners.values()
    return replace(cell, is_bold=is_winner)


def _list_main_notes(results: MainResults, metrics: Sequence[str]) -> list[str]:
    index = results.index
    notes = [describe_std(index, results.stage)]
    if any(index.get_series(group, metric).gaps for metric in metrics for group in results.groups):
        notes.append("(i of n) counts the seeds that have a result.")
    if any(results.winners[metric] for metric in metrics):
        notes.append("Bold: better than each alternative in tests corrected for all pairs.")
    select_metrics = {stage.select_metric for stage in index.study.stages}
    source = index.stages.get(index.stages[results.stage].params_from or "")
    if source and list_choices(index, source):
        notes.append(describe_choice(index, source))
    biased = [index.names(metric) for metric in metrics if metric in select_metrics]
    return notes + [f"Selection on {name} makes its values optimistic." for name in biased]


def _build_mean_cell(
    results: MainResults, group: Group, metric: str, number_format: NumberFormat
) -> TableCell:
    index = results.index
    if not group.is_applicable(metric):
        return TableCell(NO_VALUE)
    series = index.get_series(group, metric)
    summary = series.summary
    if summary.n == 0:
        return TableCell(", ".join(dict.fromkeys(series.gaps.values())), is_warning=True)
    text, detail = number_format.format_mean_std(summary.mean, summary.std), f"n = {summary.n}"
    if series.gaps:
        text += f" ({summary.n} of {len(group.seeds)})"
    if not math.isnan(summary.interval[0]):
        interval = number_format.widen_for(summary.mean).format_interval(summary.interval)
        detail += f", {format_ci_label(index)} {interval}"
    cell = build_cell(text, bool(series.provisional_seeds), series.is_mixed)
    marks = cell.marks + (VERSION_MARK if results.versions.describe_group(group) else "")
    return replace(cell, marks=marks, is_warning=bool(series.gaps), detail=detail)


def build_published_tables(results: MainResults) -> Iterator[Table]:
    """Yield a table per published metric, with a row for each group that has a published value."""
    index, names, published = results.index, results.index.names, results.index.settings.published
    if published is None:
        return
    matches: dict[str, list[tuple[Group, float, float | None]]] = {}
    for group, row in product(results.groups, published.rows):
        if all(is_same_value(group.conditions.get(name), value) for name, value in row.at.items()):
            for metric, (mean, std) in row.values.items():
                matches.setdefault(metric, []).append((group, mean, std))
    keys, columns = list(map(names, results.conditions)), ["This study", "Published", "Gap"]
    notes = [f"Source: {published.source}.", published.note]
    notes.append(f"This study: {describe_std(index, results.stage).lower()}")
    for metric, values in matches.items():
        number_format = index.create_number_format(metric, (mean for _, mean, _ in values))
        rows: list[Row] = []
        for group, mean, std in values:
            labels = names.format_values(group.conditions, results.conditions)
            cell = _build_mean_cell(results, group, metric, number_format)
            difference = index.get_series(group, metric).summary.mean - mean
            gap = number_format.format_number(difference, signed=True)
            rows.append([*labels, cell, number_format.format_mean_std(mean, std), gap])
        title = f"{names(metric)}: this study and the published numbers"
        yield Table(title, keys, columns, rows, notes, name=f"published-{metric}")


def build_seed_tables(results: MainResults) -> list[Table]:
    """Return a table per main metric with each seed's value, or the reason why it has none."""
    index = results.index
    if index.runs_once(results.stage):
        return []
    keys = list(map(index.names, results.conditions))
    columns = ["n", "Mean ± std", format_ci_label(index)]
    columns += get_seed_columns(index, results.stage).values()
    notes = ["The interval is Student's t interval of the mean."]
    tables: list[Table] = []
    for metric in results.metrics:
        groups = [group for group in results.groups if group.is_applicable(metric)]
        if rows := [list(_iter_seed_cells(results, group, metric)) for group in groups]:
            title = f"{index.names(metric)} by seed"
            table = Table(title, keys, columns, rows, notes, name=f"seeds-{metric}")
            tables.append(replace(table, is_collapsed=bool(tables)))
    return tables


def _iter_seed_cells(results: MainResults, group: Group, metric: str) -> Iterator[TableCell | str]:
    series, number_format = results.index.get_series(group, metric), results.formats[metric]
    summary = series.summary
    number_format = number_format.widen_for(summary.mean)
    yield from results.index.names.format_values(group.conditions, results.conditions)
    yield str(summary.n)
    mean_std = number_format.format_mean_std(summary.mean, summary.std)
    yield build_cell(mean_std, is_mixed=series.is_mixed)
    yield number_format.format_interval(summary.interval)
    for seed, value in zip(
        get_seed_columns(results.index, results.stage), series.values, strict=False
    ):
        if seed in series.gaps:
            cell = TableCell(series.gaps[seed], is_warning=True)
        else:
            cell = build_cell(number_format.format_number(value), seed in series.provisional_seeds)
        trial = group.sweeps[seed].selected if seed in group.sweeps else None
        yield replace(cell, trial_id=trial.id if trial else "")


def build_gathered_tables(results: MainResults) -> list[Table]:
    """Return the table of each stage after the main one that runs once, such as an ensemble."""
    stages = results.index.study.stages
    later = stages[[stage.name for stage in stages].index(results.stage) + 1 :]
    return [
        replace(build_stage_table(results, stage), is_collapsed=False, name="")
        for stage in later
        if results.index.runs_once(stage.name)
    ]


def build_stage_table(results: MainResults, stage: Stage) -> Table:
    """Return the table of the mean of every numeric metric of `stage`, as in summary.csv."""
    index = results.index
    formats = {m: index.choose_number_format(stage.name, m) for m in index.metrics[stage.name]}
    rows: list[Row] = []
    for group in index.groups[stage.name]:
        if cells := [
            _build_mean_cell(results, group, metric, formats[metric]) for metric in formats
        ]:
            rows.append([*index.names.format_values(group.conditions, stage.conditions), *cells])
    keys, columns = list(map(index.names, stage.conditions)), list(map(index.names, formats))
    title, notes = f"Stage {stage.name}", [describe_std(index, stage.name)]
    if followers := [other.name for other in index.study.stages if other.params_from == stage.name]:
        title += " (tuning)"
        notes.append(
            f"These trials made the choice, so they are optimistic: see {format_list(followers)}."
        )
    return Table(
        title,
        keys,
        columns,
        rows,
        notes,
        is_collapsed=True,
        name=f"stage-{stage.name}",
    )
