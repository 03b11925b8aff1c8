"""Warnings about compared methods that were tuned with different numbers of trials."""

from collections.abc import Iterator
from typing import Any

from analysis.aggregate.comparisons import split_groups
from analysis.aggregate.groups import Group, Sweep, list_sweeps
from analysis.aggregate.main_results import MainResults
from analysis.aggregate.overrides import (
    format_override,
    get_sampler,
    iter_scopes,
    list_numbers,
    refine_values,
)
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import merge_names
from analysis.formatting import format_list
from analysis.records import Stage

_MAX_PROPOSED_GRID_SIZE = 24


def iter_budget_warnings(results: MainResults, stage: Stage) -> Iterator[str]:
    """Yield a warning if the compared values, or the variants, of `stage` have unequal budgets."""
    index, groups = results.index, results.index.groups[stage.name]
    variants = (sweep.record.stage_settings.get("variants") or () for sweep in list_sweeps(groups))
    texts = []
    for condition in merge_names([[results.compare] if results.compare else [], *variants]):
        for comparison_set in split_groups(groups, condition):
            compared = [g for g in comparison_set.groups if condition in g.conditions]
            budgets = {group: size for group in compared if (size := _get_budget(group))}
            if len(set(budgets.values())) > 1:
                texts.append(_describe_budgets(index, stage, condition, budgets))
    yield from dict.fromkeys(texts)


def _get_budget(group: Group) -> int:
    return max(sweep.record.size or len(sweep.trials) for sweep in group.sweeps.values())


def _describe_budgets(
    index: StudyIndex, stage: Stage, condition: str, budgets: dict[Group, int]
) -> str:
    names = {g: index.names.format_condition(condition, g.conditions[condition]) for g in budgets}
    counts = format_list([f"{budget} for {names[group]}" for group, budget in budgets.items()])
    smallest = min(budgets, key=budgets.__getitem__)
    override = _propose_budget(smallest, max(budgets.values()) / budgets[smallest])
    return (
        f"In stage {stage.name}, the tuning budgets are unequal, which favours the larger: trials "
        f"per seed are {counts}. Tune {names[smallest]} as much with {override}"
    )


def _list_values(sweep: Sweep, name: str) -> list[Any]:
    return list({repr(t.point.get(name)): t.point.get(name) for t in sweep.trials}.values())


def _propose_budget(group: Group, factor: float) -> str:
    """Return an override that gives each sweep of `group` about `factor` times its trials."""
    sweep = max(group.sweeps.values(), key=lambda sweep: len(sweep.trials))
    scopes = dict(iter_scopes(sweep))
    key, names = next(iter(scopes)), merge_names(trial.point for trial in sweep.trials)
    if any(get_sampler(sweep, name).kind != "grid" for name in names):
        samples = next((s["samples"] for s in scopes.values() if s.get("samples")), 1)
        return format_override(f"{key}.samples", round(samples * factor))
    for name in names:
        values = list_numbers([sweep], name)
        count = round(len(values) * factor)
        is_refinable = 1 < len(_list_values(sweep, name)) == len(values) < count
        if is_refinable and count <= _MAX_PROPOSED_GRID_SIZE:
            grid = refine_values(values, count)
            if len(grid) == count:
                return format_override(f"{key}.space.{name}", {"grid": grid})
    # A parameter that it fixes may be what sets it apart from a method that sweeps it.
    return (
        f"'{key}.space.NAME={{grid: [...]}}', where NAME is a parameter that does not define the "
        "method, such as its learning rate."
    )
