"""Tables of the selected hyperparameters, and of the effect of each swept parameter."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from analysis.aggregate.choices import describe_choice, has_one_setting, list_choices
from analysis.aggregate.effects import ParameterEffect, compute_effects
from analysis.aggregate.groups import Group, Sweep
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import merge_names, to_finite_float
from analysis.document import Row, Table, TableCell
from analysis.formatting import NO_VALUE, NumberFormat, format_value
from analysis.records import Seed, Stage
from analysis.statistics import compute_mean, summarise_values
from analysis.tables.components import build_cell, get_seed_columns

_MAX_LISTED_COUNT = 5


def build_choice_table(index: StudyIndex, stage: Stage) -> Table:
    """Return the table of the one setting that `stage` has chosen over all of its seeds."""
    names = index.names
    conditions = [name for name in stage.conditions if name not in stage.select_over]
    choices = list_choices(index, stage)
    parameters = merge_names(choice.point for choice in choices)
    rows: list[Row] = []
    for choice in choices:
        texts = (
            format_value(choice.point[n]) if n in choice.point else NO_VALUE for n in parameters
        )
        labels = names.format_values(choice.conditions, conditions) or [stage.name]
        rows.append([*labels, *(build_cell(text, choice.is_provisional) for text in texts)])
    notes = [describe_choice(index, stage)]
    keys, title = list(map(names, conditions)) or ["Stage"], f"Setting chosen by stage {stage.name}"
    columns, name = list(map(names, parameters)), f"chosen-{stage.name}"
    return Table(title, keys, columns, rows if parameters else [], notes, name=name)


def build_selection_table(index: StudyIndex, stage: Stage) -> Table:
    """Return the table of the parameter values that each seed of `stage` selected."""
    names, seeds = index.names, get_seed_columns(index, stage.name)
    rows: list[Row] = []
    for group in index.groups[stage.name] if not has_one_setting(index, stage) else ():
        points = {seed: s.selected.point for seed, s in group.sweeps.items() if s.selected}
        conditions = names.format_values(group.conditions, stage.conditions)
        for name in _list_swept_parameters(group.sweeps.values()) if points else []:
            values = {seed: point[name] for seed, point in points.items() if name in point}
            cells = [_build_selection_cell(group, seed, name) for seed in seeds]
            rows.append([*conditions, names(name), *cells, _count_values(list(values.values()))])
    keys = [*map(names, stage.conditions), "Parameter"]
    columns = [*seeds.values(), "Over seeds"]
    notes = ["Over seeds: each selected value, with the number of seeds that selected it."]
    if stage.select_metric:
        extreme = "lowest" if stage.select_mode == "min" else "highest"
        notes.insert(0, f"Selected for the {extreme} {names(stage.select_metric)}.")
    title, name = f"Selected hyperparameters of stage {stage.name}", f"selected-{stage.name}"
    return Table(title, keys, columns, rows, notes, text_count=1, name=name)


def _build_selection_cell(group: Group, seed: Seed, name: str) -> TableCell:
    sweep = group.sweeps.get(seed)
    if sweep is None or sweep.selected is None:
        return TableCell(group.get_gap_reason(seed), is_warning=seed in group.seeds)
    point = sweep.selected.point
    cell = build_cell(
        format_value(point[name]) if name in point else NO_VALUE, sweep.is_provisional
    )
    return replace(cell, trial_id=sweep.selected.id)


def _list_swept_parameters(sweeps: Iterable[Sweep]) -> list[str]:
    return merge_names(trial.point for sweep in sweeps for trial in sweep.trials)


def _count_values(values: Sequence[Any]) -> str:
    """Format the distinct `values` with their counts, the most frequent first.

    Of more than 5 distinct numbers, the rare ones are given as one range.
    """
    counts = Counter(map(format_value, values))
    if len(counts) > _MAX_LISTED_COUNT and not any(math.isnan(to_finite_float(v)) for v in values):
        ordered = dict.fromkeys(map(format_value, sorted(values)))
        frequent = [text for text, count in counts.most_common(_MAX_LISTED_COUNT - 1) if count > 1]
        others = [text for text in ordered if text not in frequent]
        items = [(text, counts[text]) for text in frequent]
        items.append((f"{others[0]} to {others[-1]}", sum(counts[text] for text in others)))
    else:
        items = counts.most_common()
    return ", ".join(f"{text} ({count} of {len(values)})" for text, count in items) or NO_VALUE


def build_effect_table(index: StudyIndex, stage: Stage, compare: str | None) -> Table:
    """Return the table of each swept parameter's effect on the selection metric of `stage`.

    Each value of the condition `compare` has its own rows, since its search space may differ.
    """
    names, metric, trials = index.names, stage.select_metric or "", index.trials[stage.name]
    key_conditions = [
        name for name in stage.conditions if name in (compare, index.study.run_condition)
    ]
    partitions: dict[tuple[str, ...], list[Sweep]] = defaultdict(list)
    for group in index.groups[stage.name]:
        key = tuple(names.format_values(group.conditions, key_conditions))
        partitions[key] += group.sweeps.values()
    instruments = {index.get_instrument(trial, metric) for trial in trials} - {None}
    in_percent = metric in index.settings.relative and len(instruments) > 1
    values = (to_finite_float(trial.metrics.get(metric)) for trial in trials)
    number_format = NumberFormat(1) if in_percent else index.create_number_format(metric, values)
    rows: list[Row] = []
    for key, sweeps in partitions.items():
        for name, effect in compute_effects(index, sweeps, metric, in_percent).items():
            rows += (
                [*key, names(name), *r] for r in _iter_effect_rows(index, effect, number_format)
            )
    keys = [*map(names, key_conditions), "Parameter", "Value"]
    columns = ["Trials", "Failed or diverged", "Selected", "Effect (%)" if in_percent else "Effect"]
    columns.append("Verdict")
    notes = [
        f"Effect: {names(metric)} of the trials with this value, minus the mean of their own sweep "
        f"and the other parameters' effects{', in percent of that mean' if in_percent else ''}. "
        "On a complete grid, ± is the standard deviation over seeds. Otherwise only the effects "
        "of parameters that matter are shown. The verdicts are Holm-corrected F-tests."
    ]
    if any(trial.status == "stopped" for trial in trials):
        notes.append("Early-stopped trials use their value when stopped, which is pessimistic.")
    title = f"Effect of each parameter of stage {stage.name}"
    name = f"effects-{stage.name}"
    return Table(title, keys, columns, rows, notes, text_count=1, is_collapsed=True, name=name)


def _iter_effect_rows(
    index: StudyIndex, effect: ParameterEffect, number_format: NumberFormat
) -> Iterator[Row]:
    """Yield the cells of each level of `effect`, from its label to the verdict."""
    does_matter = effect.p_value < 1 - index.settings.confidence
    outcome = "matters" if does_matter else "no detectable effect"
    outcome = "too few trials to test" if math.isnan(effect.p_value) else outcome
    for label, level in effect.levels.items():
        summary = summarise_values(
            list(map(compute_mean, level.offsets.values())), index.settings.ddof
        )
        failures = [trial for trial in level.trials if trial.status in ("failed", "diverged")]
        counts = len(level.trials), len(failures), sum(map(index.is_selected, level.trials))
        mean = summary.mean if effect.is_grid or does_matter else math.nan
        if abs(mean) < 1e-6 * 10.0**-number_format.decimals:  # the fit's rounding error
            mean = 0.0
        text = number_format.format_mean_std(mean, summary.std if effect.is_grid else None, True)
        yield [label, *map(str, counts), text, outcome]
