"""Draw the points of a space."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Categorical, Function
from ray.tune.search.variant_generator import generate_variants

from sweep.errors import StudyKeyError
from sweep.hashing import hash_values
from sweep.planning.nested_values import remove_parameters
from sweep.planning.parameters import PointResolver
from sweep.planning.ray_tune.algorithms import describe_settings, seed_global_generators
from sweep.planning.ray_tune.spaces import (
    Space,
    get_grid,
    has_sampler,
    iter_parts,
    list_children,
    map_children,
)


@dataclass
class _Deferred:
    """Hides from Tune a `sample_from` domain, or a dict `{"eval": ...}` that it would execute."""

    value: Any


class _UnresolvedError(Exception):
    """A `sample_from` function has read a value that another one has not yet computed."""


class _Config(dict[Any, Any]):
    """The argument of a `sample_from` function. As in Tune, it also takes `spec.config.name`."""

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, dict):
            return _Config(value)
        if _list_deferred_functions(value):
            raise _UnresolvedError
        return value

    def __getattr__(self, name: str) -> Any:
        if name not in self and name != "config":
            raise AttributeError(name)
        return self.get(name, self)

    def get(self, key: Any, default: Any = None) -> Any:  # fixed name
        """Return the value of `key`, or `default` if it is absent."""
        return self[key] if key in self else default


def _defer_values(value: Any) -> Any:
    if isinstance(value, Function) or (isinstance(value, dict) and list(value) == ["eval"]):
        return _Deferred(value)
    if isinstance(value, Categorical):
        return tune.choice(_defer_values(value.categories))
    return map_children(value, lambda _, item: _defer_values(item))


def _list_deferred_functions(value: Any) -> list[_Deferred]:
    deferred = (part for part in iter_parts(value) if isinstance(part, _Deferred))
    return [part for part in deferred if isinstance(part.value, Function)]


def _replace_part(value: Any, part: Any, replacement: Any) -> Any:
    if value is part:
        return replacement
    return map_children(value, lambda _, item: _replace_part(item, part, replacement))


def _unwrap_values(value: Any) -> Any:
    """Return `value` with Python's numbers in place of NumPy's, and nothing deferred."""
    if isinstance(value, _Deferred):
        return value.value
    if isinstance(value, np.generic):
        return value.item()
    return map_children(value, lambda _, item: _unwrap_values(item))


def _call_next_function(values: Space, resolver: PointResolver, seed: int) -> Space:
    """Return `values` with the result of the first function whose dependencies are resolved."""
    config = _Config(resolver.nest_params(values) | values)
    for name, value in values.items():
        functions = _list_deferred_functions(value)
        for index, deferred in enumerate(functions):
            key = f"{resolver.origins[name]}.{name}"
            try:
                with seed_global_generators(
                    int(hash_values(seed, name, index, len(functions)), 16)
                ):
                    result = deferred.value.sample(config)
            except _UnresolvedError:
                continue
            except Exception as error:
                message = f"sample_from raised {type(error).__name__}: {error}"
                raise StudyKeyError(key, message) from None
            return values | {name: _replace_part(value, deferred, _defer_values(result))}
    raise StudyKeyError(key, "sample_from functions depend on each other in a cycle")


def _draw_deferred(
    values: Space, resolver: PointResolver, rng: np.random.Generator, seed: int
) -> Iterator[Space]:
    # In a list, Tune cannot take `values` itself for a grid or an expression.
    for _, drawn in generate_variants({"values": list(values.values())}, random_state=rng):
        point = dict(zip(values, drawn["values"], strict=True))
        if _list_deferred_functions(point):
            yield from _draw_deferred(
                _call_next_function(point, resolver, seed), resolver, rng, seed
            )
        else:
            yield _unwrap_values(point)


def draw_values(
    values: Space, resolver: PointResolver, rng: np.random.Generator, seed: int
) -> Iterator[Space]:
    """Yield one draw of the domains in `values`, or several if it leads to a grid.

    A `sample_from` function is called once the values that it reads are drawn. It receives all
    parameters, nested by `resolver`, and the global generators are seeded from `seed`.
    """
    ordered = {name: _defer_values(values[name]) for name in sorted(values)}
    for point in _draw_deferred(ordered, resolver, rng, seed):
        yield {name: point[name] for name in values}


def _count_grid_points(value: Any) -> int:
    if (grid := get_grid(value)) is not None:
        return sum(map(_count_grid_points, grid))
    if isinstance(value, Categorical):
        return max(map(_count_grid_points, value.categories), default=1)
    return math.prod(_count_grid_points(item) for _, item in list_children(value))


def count_points(space: Space, samples: int) -> int:
    """Return the number of points that `expand_space` yields; a bound if samplers are nested."""
    entries = list(space.values())
    is_random = has_sampler([get_grid(entry) or entry for entry in entries])
    return _count_grid_points(entries) * (samples if is_random else 1)


def expand_space(space: Space, samples: int, resolver: PointResolver) -> Iterator[Space]:
    """Yield `samples` draws of the random domains for each grid point.

    Adding grid values or raising `samples` keeps the earlier points.
    """
    grids = {name: grid for name, entry in space.items() if (grid := get_grid(entry))}
    # Tune copies its input for every variant, so it gets ranges and not the long lists.
    indices = {name: tune.grid_search(range(len(values))) for name, values in grids.items()}
    is_random = has_sampler([grids.get(name, entry) for name, entry in space.items()])
    for _, selected in generate_variants(indices):
        grid_point = {name: _unwrap_values(grids[name][index]) for name, index in selected.items()}
        if not is_random or not has_sampler(list((space | grid_point).values())):
            yield space | grid_point
            continue
        # A new grid keeps the earlier draws at the value that `backfill` gives.
        seeding = remove_parameters(grid_point, resolver.list_backfilled(grid_point))
        seed = int(hash_values({n: describe_settings(v) for n, v in seeding.items()}), 16)
        rng = np.random.default_rng(seed)
        for index in range(samples):
            yield from draw_values(space | grid_point, resolver, rng, seed + index)
