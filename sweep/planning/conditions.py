"""Sort a study's stages, and expand each stage's conditions into sweeps."""

import graphlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from sweep.errors import StudyKeyError, suggest_name
from sweep.planning.exclusions import Exclusions
from sweep.planning.nested_values import ParameterPath, format_path
from sweep.planning.stage_seeds import check_needed_seeds, check_stage_seeds, list_stage_seeds
from sweep.planning.stated_parameters import (
    collect_parameters,
    find_literal_paths,
    iter_parameters,
    merge_parameters,
)
from sweep.study.key_paths import is_within
from sweep.study.schema import MAX_TRIALS, SEED, Stage, Study, Variant

MAX_BACKFILL_COUNT = 8
"""A trial is looked up without each subset of its backfilled parameters."""
_SOURCE = ""
"""Stands for the `params_from` stage among the needed stages."""

type Row = tuple[dict[str, Any], dict[str, tuple[int, ...]]]
"""A sweep's conditions, and the indices of the matching sweeps of each needed stage."""
type MergedSweep = tuple[dict[str, Any], tuple[int, ...]]
"""The remaining conditions and the indices of sweeps that differ only in dropped conditions."""
type SweepIndex = dict[tuple[str, ...], dict[tuple[Any, ...], list[int]]]
"""Sweep indices by condition names, and then by the values of those conditions."""


class UnexpandedSweep(NamedTuple):
    """A sweep before its space is expanded."""

    conditions: dict[str, Any]
    parents: dict[str, tuple[int, ...]]
    fixed: dict[str, Any]
    space: dict[str, Any]
    samples: int
    origins: dict[str, str]
    paths: dict[str, ParameterPath]
    exclusions: Exclusions
    variant_key: str
    """The dotted key of its variant, or of its stage if that has none."""
    backfill: dict[str, Any]
    gathered: Collection[str]
    """The stages of which, if it needs them, it receives a list of trials."""
    source: int | None = None
    """The index of the matching sweep of the `params_from` stage."""
    inherited: tuple[str, ...] = ()
    """The names in `fixed` whose values `source` chooses."""

    @property
    def size(self) -> int:
        """The number of points, computed without expanding the space."""
        if not self.space:
            return 1
        from sweep.planning import ray_tune

        return ray_tune.count_points(self.space, self.samples)


type StageSweeps = dict[str, list[UnexpandedSweep]]


def iter_variants(stage: Stage, key: str) -> Iterator[tuple[dict[str, Any], Variant, str]]:
    """Yield each variant's condition, settings and dotted key; an empty one if there is none."""
    if not stage.variants:
        yield {}, Variant(), key
    for condition, variants in stage.variants.items():
        for label, variant in variants.items():
            yield {condition: label}, variant, f"{key}.variants.{condition}.{label}"


def _check_stage_exists(study: Study, name: str, key: str) -> None:
    if name not in study.stages:
        raise StudyKeyError(key, f"there is no stage {name}; {suggest_name(name, study.stages)}")


def _sort_stages(study: Study) -> list[str]:
    """Return the stage names in topological order, and otherwise in the study's order."""
    needs: dict[str, list[str]] = {}
    for name, stage in study.stages.items():
        needs[name], key = [], f"stages.{name}"
        if (source := stage.params_from) is not None:
            _check_stage_exists(study, source, f"{key}.params_from")
            needs[name].append(source)
        for _, part, part_key in [({}, stage, key), *iter_variants(stage, key)]:
            needs[name] += part.needs
            for need in part.needs:
                _check_stage_exists(study, need, f"{part_key}.needs")
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        message = f"stages need each other in a cycle: {' -> '.join(cycle)}"
        field = "params_from" if study.stages[cycle[0]].params_from == cycle[1] else "needs"
        raise StudyKeyError(f"stages.{cycle[0]}.{field}", message) from None
    positions = {name: index for index, name in enumerate(study.stages)}
    order: list[str] = []
    ready: list[str] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=positions.__getitem__, reverse=True)
        order.append(ready.pop())
        sorter.done(order[-1])
    return order


def _create_limit_error(key: str, count: int) -> StudyKeyError:
    return StudyKeyError(
        key,
        f"this expands to at least {count:,} trials, and the limit is {MAX_TRIALS:,}; "
        "narrow the space, or draw a sample of it with choice and samples",
    )


def _merge_sweeps(sweeps: list[UnexpandedSweep], dropped: Collection[str]) -> list[MergedSweep]:
    """Merge the `sweeps` that differ only in the conditions `dropped`."""
    if not dropped:
        return [(sweep.conditions, (index,)) for index, sweep in enumerate(sweeps)]
    merged: dict[frozenset[Any], tuple[dict[str, Any], list[int]]] = {}
    for index, sweep in enumerate(sweeps):
        conditions = {name: v for name, v in sweep.conditions.items() if name not in dropped}
        merged.setdefault(frozenset(conditions.items()), (conditions, []))[1].append(index)
    return [(conditions, tuple(indices)) for conditions, indices in merged.values()]


def _index_sweeps(sweeps: list[MergedSweep], names: tuple[str, ...]) -> SweepIndex:
    """Group the indices of `sweeps` by which conditions of `names` they have, then by value."""
    groups: SweepIndex = defaultdict(lambda: defaultdict(list))
    for index, (conditions, _) in enumerate(sweeps):
        shared = tuple(name for name in names if name in conditions)
        groups[shared][tuple(conditions[name] for name in shared)].append(index)
    return groups


def _join_sweeps(rows: list[Row], need: str, sweeps: list[MergedSweep], key: str) -> list[Row]:
    """Pair each of `rows` with the `sweeps` of stage `need` whose shared conditions are equal.

    Variants can inherit different conditions, so the shared names differ from pair to pair.
    """
    indexes: dict[tuple[str, ...], SweepIndex] = {}
    joined: list[Row] = []
    for conditions, parents in rows:
        if (names := tuple(conditions)) not in indexes:
            indexes[names] = _index_sweeps(sweeps, names)
        matches = sorted(
            index
            for shared, group in indexes[names].items()
            for index in group.get(tuple(conditions[name] for name in shared), ())
        )
        joined += [(sweeps[i][0] | conditions, parents | {need: sweeps[i][1]}) for i in matches]
        if len(joined) > MAX_TRIALS:
            raise _create_limit_error(key, len(joined))
    return joined


def _list_gathered_stages(study: Study, name: str, upstream: StageSweeps) -> set[str]:
    """Return the stages that the stage `name` needs and that vary in what it gathers."""
    stage, key = study.stages[name], f"stages.{name}.gather"
    if not stage.gather:
        return set()
    variant_needs = (need for _, variant, _ in iter_variants(stage, "") for need in variant.needs)
    dimensions = {
        need: {condition for sweep in upstream[need] for condition in sweep.conditions}
        | ({SEED} if list_stage_seeds(study, need) else set())
        for need in [*stage.needs, *variant_needs]
    }
    names = sorted(set().union(*dimensions.values()))
    for condition in stage.gather:
        if condition in stage.across or condition in stage.variants:
            raise StudyKeyError(key, f"{condition} is a condition of this stage as well")
        if condition not in names:
            hint = suggest_name(condition, names)
            raise StudyKeyError(key, f"no stage under needs varies in {condition}; {hint}")
    return {need for need in dimensions if not dimensions[need].isdisjoint(stage.gather)}


def _inherit_parameters(
    sweep: UnexpandedSweep, source: UnexpandedSweep, key: str
) -> UnexpandedSweep:
    """Return `sweep` with the parameters of its `params_from` sweep that it does not replace."""
    own_names = [*sweep.fixed, *sweep.space]
    own_names += [n for n, v in sweep.conditions.items() if (n, v) not in source.conditions.items()]
    parameters = {
        name: value
        for name, value in (source.fixed | dict.fromkeys(source.space)).items()
        if not any(is_within(name, own_name) for own_name in own_names)
    }
    return sweep._replace(
        fixed=parameters | sweep.fixed,
        inherited=tuple(name for name in [*source.inherited, *source.space] if name in parameters),
        origins=dict.fromkeys(parameters, key) | sweep.origins,
        paths=source.paths | sweep.paths,
        backfill=source.backfill | sweep.backfill,
    )


def _inherit_backfill(sweep: UnexpandedSweep, upstream: StageSweeps, key: str) -> UnexpandedSweep:
    """Return `sweep` with the `backfill` of the conditions that it inherits as parameters."""
    for need, indices in sweep.parents.items():
        if backfill := upstream[need][indices[0]].backfill:
            inherited = {name: v for name, v in backfill.items() if name in sweep.conditions}
            sweep = sweep._replace(backfill=inherited | sweep.backfill)
    if len(sweep.backfill) > MAX_BACKFILL_COUNT:
        message = f"it has {len(sweep.backfill)} parameters, inherited ones included"
        raise StudyKeyError(key, f"{message}; the limit is {MAX_BACKFILL_COUNT}")
    return sweep


def _join_upstream(
    study: Study, name: str, variant: Variant, rows: list[Row], upstream: StageSweeps
) -> list[Row]:
    """Pair `rows` with the sweeps of each stage that `variant` of the stage `name` uses."""
    stage, key = study.stages[name], f"stages.{name}"
    if stage.params_from:
        # One choice holds for any value of a condition in `over`, so the stage may state others.
        source = study.stages[stage.params_from]
        over = set(source.select.over if source.select else ()) - source.variants.keys()
        stated = {*stage.across, *stage.params, *variant.params}
        rows = _join_sweeps(
            rows, _SOURCE, _merge_sweeps(upstream[stage.params_from], over & stated), key
        )
    for need in dict.fromkeys([*stage.needs, *variant.needs]):
        check_needed_seeds(study, name, need, f"{key}.needs")
        rows = _join_sweeps(rows, need, _merge_sweeps(upstream[need], stage.gather), key)
    return rows


def _expand_stage(study: Study, name: str, upstream: StageSweeps) -> Iterator[UnexpandedSweep]:
    stage, key = study.stages[name], f"stages.{name}"
    check_stage_seeds(study, name)
    gathered = _list_gathered_stages(study, name, upstream)
    exclusions = Exclusions(stage.exclude, f"{key}.exclude")
    backfill = {format_path(path): value for path, value in iter_parameters(stage.backfill)}
    if (count := math.prod(map(len, stage.across.values()))) > MAX_TRIALS:
        raise _create_limit_error(f"{key}.across", count)
    common = collect_parameters(stage, stage.across, key)
    for label, variant, variant_key in iter_variants(stage, key):
        overrides = collect_parameters(variant, {}, variant_key)
        if duplicates := sorted((overrides | label).keys() & stage.across.keys()):
            raise StudyKeyError(variant_key, f"{duplicates[0]} is under the stage's across as well")
        paths = find_literal_paths(stage, key) | find_literal_paths(variant, variant_key)
        origins = {n: f"{key}.{section}" for n, (section, _) in common.items()}
        origins |= {n: f"{variant_key}.{section}" for n, (section, _) in overrides.items()}
        parameters = merge_parameters(common, overrides, paths, origins)
        fixed = {n: entry for n, (section, entry) in parameters.items() if section == "params"}
        space = {n: entry for n, (section, entry) in parameters.items() if section == "space"}
        rows: list[Row] = [
            (dict(zip(stage.across, values, strict=True)) | label, {})
            for values in itertools.product(*stage.across.values())
        ]
        if not (rows := _join_upstream(study, name, variant, rows, upstream)):
            raise StudyKeyError(f"{variant_key}.needs", "no needed sweep has these conditions")
        for axis, values in stage.across.items():
            if unused := set(values) - {conditions[axis] for conditions, _ in rows}:
                message = f"no needed stage has the value {unused.pop()}"
                raise StudyKeyError(f"{key}.across.{axis}", message)
        if duplicates := sorted(rows[0][0].keys() & (fixed | space).keys() - label.keys()):
            message = "a needed stage has a condition of this name"
            raise StudyKeyError(f"{origins[duplicates[0]]}.{duplicates[0]}", message)
        samples = variant.samples or stage.samples or 1
        for conditions, parents in rows:
            if exclusions.is_excluded(conditions):
                continue
            across = {condition: conditions[condition] for condition in stage.across}
            source = parents.pop(_SOURCE, [None])[0]
            sweep = UnexpandedSweep(
                conditions=conditions,
                parents=parents,
                fixed=fixed | across,
                space=space,
                samples=samples,
                origins=origins,
                paths=paths,
                exclusions=exclusions,
                variant_key=variant_key,
                backfill=backfill,
                gathered=gathered,
                source=source,
            )
            if stage.params_from and source is not None:
                source_sweep = upstream[stage.params_from][source]
                sweep = _inherit_parameters(sweep, source_sweep, f"{key}.params_from")
            yield _inherit_backfill(sweep, upstream, f"{key}.backfill")


def expand_conditions(study: Study) -> StageSweeps:
    """Return each stage's sweeps in topological order. Raise StudyKeyError above `MAX_TRIALS`."""
    stages: StageSweeps = {}
    trial_count = 0
    for name in _sort_stages(study):
        stages[name], seed_count = [], len(list_stage_seeds(study, name)) or 1
        for sweep in _expand_stage(study, name, stages):
            stages[name].append(sweep)
            if (trial_count := trial_count + sweep.size * seed_count) > MAX_TRIALS:
                raise _create_limit_error(f"stages.{name}", trial_count)
        if not stages[name]:
            raise StudyKeyError(f"stages.{name}.exclude", "it excludes every trial of the stage")
    return stages
