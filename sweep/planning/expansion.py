"""Expand the space of each sweep of a stage into its validated points."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sweep.errors import StudyKeyError, suggest_name
from sweep.hashing import hash_values
from sweep.planning.conditions import UnexpandedSweep
from sweep.planning.nested_values import convert_to_json
from sweep.planning.parameters import PointResolver
from sweep.store.study_plan import Point, Sweep
from sweep.study.schema import MAX_TRIALS, SEED, Stage

_PROBE_COUNT = 8

type Values = dict[str, Any]
"""Swept parameters by dotted name, before any conversion to JSON."""
type PointFactory = Callable[[PointResolver, Values], Point]

_NO_VALUES: tuple[Values] = ({},)


class ExpandedSweep(NamedTuple):
    """A `Sweep`, with the points that were validated: all of them, or samples of a search."""

    plan: Sweep
    points: Sequence[Point]
    values: Sequence[Values]
    """The inherited and own values of each of `points`."""
    own_values: Sequence[Values]
    """The values that it sweeps itself, under the first choice of its `params_from` stage."""


class _Block(NamedTuple):
    """A sweep's distinct trials under one choice of its `params_from` stage."""

    values: Sequence[Values]
    points: tuple[Point, ...]


def _resolve_space(
    sweep: UnexpandedSweep, samples: int, resolver: PointResolver, resolve: PointFactory
) -> _Block:
    """Return the values and the point of each distinct trial in the space of `sweep`."""
    if not sweep.space:
        return _Block(_NO_VALUES, (resolve(resolver, {}),))
    from sweep.planning import ray_tune

    points: dict[str, tuple[Values, Point]] = {}
    for values in ray_tune.expand_space(sweep.space, samples, resolver):
        if not sweep.exclusions.is_excluded(sweep.conditions | values):
            point = resolve(resolver, values)
            points.setdefault(point.key + point.key_order, (values, point))
    if not points:
        message = f"it leaves no point for {sweep.conditions}; exclude those conditions themselves"
        raise StudyKeyError(sweep.exclusions.key, message)
    return _Block(*zip(*points.values(), strict=True))


def _pack_search(
    sweep: UnexpandedSweep, stage: Stage, resolver: PointResolver, resolve: PointFactory
) -> dict[str, Any]:
    """Return the fields of a `Sweep` whose points the searcher of `stage` proposes."""
    from sweep.planning import ray_tune

    assert stage.select is not None
    key = f"{resolver.key}.search"
    searcher = ray_tune.read_searcher(stage.search, sweep.space, stage.select, key)
    if sweep.samples == 1:
        raise StudyKeyError(key, "set the number of points to propose, like samples: 20")
    if name := sweep.exclusions.find_name(sweep.space):
        raise StudyKeyError(sweep.exclusions.key, f"a searcher proposes {name}; narrow its sampler")
    probes = ray_tune.expand_space(sweep.space, _PROBE_COUNT, resolver)
    keys = [point.key + point.key_order for point in (resolve(resolver, v) for v in probes)]
    settings = ray_tune.describe_settings([stage.search, sweep.space])
    search = hash_values(settings, ray_tune.get_batch_size(searcher, stage.parallel), keys)
    packed = ray_tune.pack_search(searcher, sweep.space, resolver)
    return packed | {"search": search, "size": sweep.samples}


def _pack_blocks(
    blocks: list[_Block], points: tuple[Point, ...], resolver: PointResolver, is_sampled: bool
) -> dict[str, Any]:
    """Return the fields of a `Sweep` with `params_from`; `is_sampled` if that stage searches."""
    if not is_sampled:
        offsets = itertools.accumulate((len(block.points) for block in blocks), initial=0)
        return {"points": points, "block_offsets": tuple(offsets)}
    from sweep.planning import ray_tune

    if any(block.values != blocks[0].values for block in blocks):
        message = "its points cannot depend on values that a searcher chooses"
        raise StudyKeyError(f"{resolver.key}.space", f"{message}; use sample_from in that stage")
    search = hash_values([point.key + point.key_order for point in points])
    return ray_tune.pack_search(list(blocks[0].values), {}, resolver) | {"search": search}


def expand_sweep(
    sweep: UnexpandedSweep,
    stage: Stage,
    resolver: PointResolver,
    resolve: PointFactory,
    source: ExpandedSweep | None,
) -> ExpandedSweep:
    """Expand `sweep` once for each point that its `params_from` sweep `source` may choose.

    If a searcher proposes its points or those of `source`, only samples can be validated, and the
    controller resolves the real ones.
    """
    has_searcher = stage.search is not None and bool(sweep.space)
    resolvers, samples = [resolver], _PROBE_COUNT if has_searcher else sweep.samples
    if source:
        if (count := len(source.values) * sweep._replace(samples=samples).size) > MAX_TRIALS:
            message = f"its points and this stage's give {count:,} combinations to validate"
            raise StudyKeyError(
                f"{resolver.key}.params_from", f"{message}; the limit is {MAX_TRIALS:,}"
            )
        resolvers = list(map(resolver.inherit_values, source.values))
    fields = _pack_search(sweep, stage, resolvers[0], resolve) if has_searcher else {}
    blocks = [_resolve_space(sweep, samples, each, resolve) for each in resolvers]
    (own_values, points), size = blocks[0], max(len(block.points) for block in blocks)
    if size > 1 and stage.select is None:
        raise StudyKeyError(
            f"{resolver.key}.space",
            "several points need select: {metric: NAME, mode: min}; "
            "or use across, to report each value separately",
        )
    values = own_values
    if source:
        pairs = zip(resolvers, blocks, strict=True)
        values = [{**each.inherited, **own} for each, block in pairs for own in block.values]
        points = tuple(point for block in blocks for point in block.points)
        fields = fields or _pack_blocks(blocks, points, resolvers[0], bool(source.plan.search))
    fields = {"size": size} | (fields or {"points": points})
    plan = Sweep(
        conditions=sweep.conditions,
        parents={name: indices[0] for name, indices in sweep.parents.items()},
        gathered={n: indices for n, indices in sweep.parents.items() if n in sweep.gathered},
        source=sweep.source,
        **fields,
    )
    return ExpandedSweep(plan, points, values, own_values)


def check_common_points(sweeps: list[ExpandedSweep], over: Sequence[str], key: str) -> None:
    """Raise StudyKeyError unless the `sweeps` that differ only in `over` have the same values."""
    names = dict.fromkeys([SEED, *(name for sweep in sweeps for name in sweep.plan.conditions)])
    if unknown := [name for name in over if name not in names]:
        hint = suggest_name(unknown[0], names)
        raise StudyKeyError(key, f"{unknown[0]} is neither seed nor a condition; {hint}")
    first_sweeps: dict[str, ExpandedSweep] = {}
    for sweep in sweeps:
        first = first_sweeps.setdefault(sweep.plan.get_group_key(over), sweep)
        if first is not sweep and _describe_space(first) != _describe_space(sweep):
            raise StudyKeyError(
                key,
                f"one choice needs the same points everywhere, but those of "
                f"{first.plan.conditions} and {sweep.plan.conditions} differ",
            )


def _describe_space(sweep: ExpandedSweep) -> str:
    return hash_values(sweep.plan.size, convert_to_json(sweep.own_values))
