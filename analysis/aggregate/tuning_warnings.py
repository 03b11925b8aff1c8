"""Warnings about weak tuning, each with the override that would correct it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from analysis.aggregate.budget_warnings import iter_budget_warnings
from analysis.aggregate.groups import Group, Sweep
from analysis.aggregate.main_results import MainResults
from analysis.aggregate.overrides import (
    extend_values,
    find_parameter,
    format_override,
    get_sampler,
    is_number,
    list_numbers,
    widen_range,
)
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import merge_names, to_curve_rows
from analysis.formatting import format_count
from analysis.records import Stage, Trial

_MIN_GRID_SIZE = _MIN_CURVE_LENGTH = 3
_LENGTH_NAME = re.compile(
    r"(?:.*\.)?(?:(?:n|num|max|total|train|training)_)*(?:steps|epochs|iter|iters|iterations)"
)

type _Finding = tuple[tuple[str, str], Group, int]
"""A warning's claim and advice, a group to which it applies, and on how many seeds."""


def iter_tuning_warnings(results: MainResults) -> Iterator[str]:
    """Yield the warnings about each stage's budgets, grid edges and training lengths."""
    index = results.index
    for stage in index.study.stages if index.settings.tuning_warnings else ():
        yield from iter_budget_warnings(results, stage)
        groups = index.groups[stage.name]
        findings = [finding for group in groups for finding in _find_edges(index, stage, group)]
        findings += [found for group in groups for found in _find_last_steps(index, stage, group)]
        yield from _merge_findings(index, stage, findings)


def _merge_findings(index: StudyIndex, stage: Stage, findings: list[_Finding]) -> Iterator[str]:
    scopes_by_text: dict[tuple[str, str], list[str]] = defaultdict(list)
    for texts, group, seed_count in findings:
        scope = f"{seed_count} of {format_count(len(group.seeds), 'seed')}"
        label = index.names.format_conditions(group.conditions)
        scopes_by_text[texts].append(f"{scope} for {label}" if label else scope)
    for (claim, advice), scopes in scopes_by_text.items():
        if len(scopes) > 3:
            scopes[2:] = [f"most seeds of {len(scopes) - 2} more conditions"]
        yield f"In stage {stage.name}, {claim} on {'; '.join(scopes)}. {advice}"


def _find_edges(index: StudyIndex, stage: Stage, group: Group) -> Iterator[_Finding]:
    """Find the parameters whose smallest or largest value is strictly best on most seeds."""
    sweeps = [s for s in group.sweeps.values() if s.selected and s.record.state == "done"]
    for name in merge_names(sweep.trials[0].point for sweep in sweeps):
        edges = Counter(_get_edge(sweep, name, stage.select_metric or "") for sweep in sweeps)
        for edge, count in edges.items():
            is_frequent = edge is not None and 2 * count > len(group.seeds)
            if is_frequent and (override := _propose_extension(sweeps, name, edge == "upper")):
                space = "grid" if get_sampler(sweeps[0], name).is_discrete else "range"
                claim = f"the selected {index.names(name)} is at the {edge} edge of its {space}"
                yield (claim, f"Extend it with {override}"), group, count


def _get_edge(sweep: Sweep, name: str, metric: str) -> Literal["lower", "upper"] | None:
    """Return the edge at which `sweep` selected `name`. A tie with another value is no edge."""
    values, best = list_numbers([sweep], name), sweep.selected
    if best is None or len(values) < _MIN_GRID_SIZE:
        return None
    value = best.point.get(name)
    rivals = (trial for trial in sweep.trials if trial.point.get(name) != value)
    if any(trial.metrics.get(metric) == best.metrics.get(metric) for trial in rivals):
        return None
    return "lower" if value == values[0] else "upper" if value == values[-1] else None


def _propose_extension(sweeps: Sequence[Sweep], name: str, is_upper: bool) -> str | None:
    key, kind, arguments = sampler = get_sampler(sweeps[0], name)
    if not sampler.is_discrete:
        bounds = widen_range(kind, arguments, is_upper)
        return format_override(key, {kind: bounds}) if bounds else None
    values = sorted({*filter(is_number, arguments), *list_numbers(sweeps, name)})
    if (value := extend_values(values, is_upper)) is None:
        return None
    return format_override(key, {kind: [*arguments, value] if is_upper else [value, *arguments]})


def _find_last_steps(index: StudyIndex, stage: Stage, group: Group) -> Iterator[_Finding]:
    """Find whether the selected trials were still improving at their last step on most seeds."""
    selections = [(sweep, sweep.selected) for sweep in group.sweeps.values() if sweep.selected]
    reported = merge_names(trial.curves for _, trial in selections)
    names = [stage.select_metric or "", *index.settings.metrics, *reported]
    metrics = [name for name in names if name in reported and index.get_direction(stage.name, name)]
    if not metrics:
        return
    direction, improving = index.get_direction(stage.name, metrics[0]), []
    for sweep, trial in selections:
        rows = to_curve_rows(trial.curves.get(metrics[0], ()))
        gains = np.nan_to_num(direction * rows[:, 1], nan=-math.inf)
        is_complete = trial.status == "done" and len(rows) >= _MIN_CURVE_LENGTH
        if is_complete and gains[-1] > gains[:-1].max():
            improving.append((sweep, trial, float(rows[-1, 0])))
    if 2 * len(improving) > len(group.seeds):
        claim = f"the best {index.names(metrics[0])} is at the last step"
        yield (claim, _propose_length(index, *improving[0])), group, len(improving)


def _propose_length(index: StudyIndex, sweep: Sweep, trial: Trial, last_step: float) -> str:
    """Propose to double the parameter that, by its name or else its value, sets the length."""
    lengths = {n: v for n, v in index.get_params(trial).items() if type(v) is int and v > 0}
    ranks = {
        name: (bool(_LENGTH_NAME.fullmatch(name)), value > 2 and 0 <= value - last_step <= 1)
        for name, value in lengths.items()
    }
    name = max(ranks, key=ranks.__getitem__, default="")
    if not any(ranks.get(name, ())):
        key = f"stages.{trial.stage}.params.NAME=VALUE"
        return f"Train for longer with {key}, where NAME is the parameter that sets the length."
    if name in trial.conditions:
        key, values = find_parameter(sweep, "across", name)
        value: Any = [*(values or [lengths[name]]), 2 * max(values or [lengths[name]])]
    elif name in trial.point:
        key, values = get_sampler(sweep, name).key, list_numbers([sweep], name)
        value = {"grid": [*values, 2 * values[-1]]}
    else:
        key, value = find_parameter(sweep, "params", name)[0], 2 * lengths[name]
    return f"Train for longer with {format_override(key, value)}"
