"""Validate and store a stage's searcher, and ask it for points."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python
from ray.tune.search import ConcurrencyLimiter, Searcher

from sweep.errors import StudyKeyError
from sweep.planning.parameters import PointResolver
from sweep.planning.ray_tune.algorithms import (
    STEP,
    build_from_settings,
    get_missing_objective,
    pack_object,
    unpack_object,
)
from sweep.planning.ray_tune.sampling import draw_values
from sweep.planning.ray_tune.search_spaces import SearchSpace
from sweep.planning.ray_tune.spaces import Space, get_grid, iter_parts
from sweep.store.study_plan import Sweep
from sweep.study.schema import Context, Select


def pack_search(
    searcher: Searcher | list[Space], space: Space, resolver: PointResolver
) -> dict[str, Any]:
    """Return the fields `resolver` and `packed` of a `Sweep` that has a searcher.

    In place of `searcher`, a list gives the values of a sweep that waits for another's searcher.
    Fixed parameters that JSON would change, such as a tuple from Python, are pickled as well.
    """
    fields = to_jsonable_python(resolver._asdict(), serialize_unknown=True)
    objects = {n: v for n, v in resolver.fixed.items() if repr(v) != repr(fields["fixed"][n])}
    return {"resolver": fields, "packed": pack_object((searcher, objects, space))}


def unpack_search(sweep: Sweep) -> tuple[Searcher | list[Space], Space, PointResolver]:
    """Return what `pack_search`, or format 1, stored in `sweep`."""
    searcher, objects, *rest = unpack_object(sweep.packed or "")
    space = rest[0] if rest else {}
    if sweep.resolver is None:
        context = Context(**vars(objects.context))
        fields = objects.fixed, objects.offered, context, objects.key, objects.origins
        return searcher, space, PointResolver(*fields)
    resolver, stored = PointResolver(**sweep.resolver), sweep.resolver["context"]
    data, seeds = stored["data"] and Path(stored["data"]), tuple(stored["seeds"])
    context = Context(**stored | {"data": data, "seeds": seeds})
    resolver = resolver._replace(fixed=resolver.fixed | objects, context=context)
    return searcher, space, resolver.inherit_values(sweep.inherited or {})


def _flatten_point(point: dict[Any, Any], names: Container[str], prefix: str = "") -> Space:
    """Return `point`, which is nested or has Tune's names such as `a/b`, with dotted `names`."""
    flat: Space = {}
    for key, value in point.items():
        name = f"{prefix}{key}".replace("/", ".")
        is_group = isinstance(value, dict) and name not in names
        flat |= _flatten_point(value, names, f"{name}.") if is_group else {name: value}
    return flat


def _read_initial_points(points: Any, space: SearchSpace, key: str) -> list[Space]:
    """Validate Optuna's `points_to_evaluate`, and return them with the names of `space`."""
    if not isinstance(points, list) or not all(isinstance(point, dict) for point in points):
        raise StudyKeyError(key, "points_to_evaluate is a list of mappings")
    if points and space.conversions:
        message = (
            f"points_to_evaluate cannot be combined with the sampler of {min(space.conversions)}"
        )
        raise StudyKeyError(key, message)
    flat_points = [_flatten_point(point, space.domains) for point in points]
    for point in flat_points:
        if point.keys() != space.domains.keys():
            expected = ", ".join(space.domains)
            raise StudyKeyError(key, f"each of points_to_evaluate must set exactly {expected}")
    return flat_points


def read_searcher(raw_value: Any, space: Space, select: Select, key: str) -> Searcher:
    """Validate the `search` value at the study key `key`, and return a searcher of `space`."""
    from ray.tune.search.optuna import OptunaSearch

    if isinstance(raw_value, str | dict):
        raw_value = build_from_settings(raw_value, {"optuna": OptunaSearch}, key)
    if not isinstance(raw_value, Searcher):
        raise StudyKeyError(key, f"expected a Ray Tune searcher, not {type(raw_value).__name__}")
    if grids := [name for name in space if any(map(get_grid, iter_parts(space[name])))]:
        raise StudyKeyError(key, f"a searcher takes no grid; sweep {min(grids)} with choice")
    if not (flat_space := SearchSpace(space)).domains:
        raise StudyKeyError(key, "a searcher needs a sampler other than sample_from")
    innermost = searcher = unpack_object(pack_object(raw_value))
    while isinstance(getattr(innermost, "searcher", None), Searcher):
        innermost = innermost.searcher
    if isinstance(innermost, OptunaSearch):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        innermost._seed = innermost._seed or 0  # Every controller must get the same proposals.
        innermost._points_to_evaluate = _read_initial_points(
            innermost._points_to_evaluate, flat_space, key
        )
    try:
        objective = get_missing_objective(searcher, select, key)
        is_accepted = searcher.set_search_properties(config=flat_space.domains, **objective)
    except (TypeError, ValueError) as error:
        raise StudyKeyError(key, str(error)) from None
    if not is_accepted:
        raise StudyKeyError(key, "give the space to the stage, not to the searcher")
    return searcher


def get_batch_size(searcher: Searcher, parallel: int) -> int:
    """Return `parallel`, or the limit of a `ConcurrencyLimiter` if that is lower."""
    if isinstance(searcher, ConcurrencyLimiter):
        return min(parallel, searcher.max_concurrent)
    return parallel


class SearcherAdapter:
    """A wrapper of a Tune searcher that identifies each point by its index."""

    def __init__(self, sweep: Sweep, metric: str | None) -> None:
        self._searcher, space, self.resolver = unpack_search(sweep)
        self.is_adaptive = not isinstance(self._searcher, list)
        # A wrapper such as `ConcurrencyLimiter` passes the metric on and does not store it.
        self._space, self._metric = SearchSpace(space), metric
        self._is_finished = False

    def ask(self, index: int) -> dict[str, Any] | None:
        """Return the values of point `index`; None if the searcher needs results or is finished."""
        if isinstance(self._searcher, list):
            return self._searcher[index] if index < len(self._searcher) else None
        values = None if self._is_finished else self._searcher.suggest(str(index))
        self._is_finished |= values == Searcher.FINISHED
        if not isinstance(values, dict):
            return None
        rng = np.random.default_rng(index)
        return next(draw_values(self._space.read_proposal(values), self.resolver, rng, index))

    def tell(self, index: int, value: float | None) -> None:
        """Report the metric `value` of point `index`; None if its trial failed."""
        result = None if value is None else {self._metric: value, STEP: 1}
        if not isinstance(self._searcher, list):
            self._searcher.on_trial_complete(str(index), result, error=value is None)
