"""Convert a study's `space` section to Tune's domains and grids, which may be nested."""

import inspect
import itertools
import math
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray import tune
from ray.tune.search.sample import Categorical, Domain

from sweep.errors import StudyKeyError, suggest_name
from sweep.study.key_paths import SAMPLERS, is_sampler
from sweep.study.schema import MAX_TRIALS

type Space = dict[str, Any]
"""By dotted name, a grid, a domain, a list that contains domains, or a constant.

A grid's values and a choice's categories may contain domains. Only a category contains a grid.
"""

_GRID = "grid_search"


def get_grid(value: Any) -> Any:
    """Return the values of `value` if it is a Tune grid, and otherwise None."""
    return value.get(_GRID) if isinstance(value, dict) and len(value) == 1 else None


def list_children(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and items of a dict, list or tuple; nothing for any other `value`."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def map_children(value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Return `value` with `convert(key, item)` in place of each of its `list_children`."""
    items = {key: convert(key, item) for key, item in list_children(value)}
    if not items:
        return value
    return items if isinstance(value, dict) else type(value)(items.values())


def iter_parts(value: Any) -> Iterator[Any]:
    """Yield `value` and everything in it, the categories of a choice included."""
    yield value
    for _, item in list_children(value.categories if isinstance(value, Categorical) else value):
        yield from iter_parts(item)


def has_sampler(value: Any) -> bool:
    """Return whether `value` is or contains a domain or a grid."""
    return any(isinstance(p, Domain) or get_grid(p) is not None for p in iter_parts(value))


def _read_numeric_sampler(kind: str, arguments: list[Any], key: str) -> Domain:
    factory = getattr(tune, kind)
    names = [name for name in inspect.signature(factory).parameters if name != "base"]
    usage = f"{kind} takes [{', '.join(names)}]"
    types = (int,) if kind.endswith("int") else (int, float)
    is_valid = len(arguments) == len(names) and all(
        isinstance(number, types) and not isinstance(number, bool) and abs(number) < 1e308
        for number in arguments
    )
    if not is_valid:
        noun = "integers" if kind.endswith("int") else "numbers"
        raise StudyKeyError(key, f"{usage} as {noun}, not {arguments!r:.80}")
    values = dict(zip(names, arguments, strict=True))
    if "lower" in values and values["lower"] >= values["upper"]:
        raise StudyKeyError(key, f"{usage} with lower < upper, not {arguments}")
    for name in ("sd", "q", "lower") if "log" in kind else ("sd", "q"):
        if values.get(name, 1) <= 0:
            raise StudyKeyError(key, f"{usage} with {name} above zero, not {arguments}")
    try:
        domain: Domain = factory(*arguments)
        domain.sample(random_state=0)
    except (OverflowError, ValueError) as error:
        raise StudyKeyError(key, f"{usage}: {error}") from None
    return domain


def _read_sampler(kind: str, argument: Any, key: str) -> Any:
    if kind == "sample_from":
        if not isinstance(argument, str) or not re.fullmatch(r"[\w.]+:[\w.]+", argument):
            raise StudyKeyError(key, f"sample_from takes module:function, not {argument!r:.80}")
        return tune.sample_from(lambda config: pkgutil.resolve_name(argument)(config))
    if isinstance(argument, str) or not hasattr(argument, "__len__") or not len(argument):
        raise StudyKeyError(key, f"{kind} takes a list of values, not {argument!r:.80}")
    if not kind.startswith("grid") and kind != "choice":
        return _read_numeric_sampler(kind, list(argument), key)
    _check_value_count(len(argument), key)
    values = [_read_samplers(item, f"{key}.{kind}.{index}") for index, item in enumerate(argument)]
    return tune.choice(values) if kind == "choice" else tune.grid_search(values)


def _read_samplers(value: Any, key: str) -> Any:
    """Return `value` with each sampler in it converted. The rest of it is constant."""
    if is_sampler(value) or get_grid(value) is not None:
        ((kind, argument),) = value.items()
        return _read_sampler(kind, argument, key)
    return map_children(value, lambda name, item: _read_samplers(item, f"{key}.{name}"))


def _check_value_count(count: int, key: str) -> None:
    if count > MAX_TRIALS:
        message = f"this has at least {count:,} values, and the limit is {MAX_TRIALS:,} trials"
        raise StudyKeyError(key, message)


def _expand_grids(value: Any, key: str) -> list[Any]:
    """Return `value` once for each combination of its grids, except those inside a choice."""
    if (grid := get_grid(value)) is not None:
        alternatives: list[Any] = []
        for item in grid:
            alternatives += _expand_grids(item, key)
            _check_value_count(len(alternatives), key)
        return alternatives
    children = {name: _expand_grids(item, key) for name, item in list_children(value)}
    _check_value_count(math.prod(map(len, children.values())), key)
    return [
        map_children(value, dict(zip(children, items, strict=True)).get)
        for items in itertools.product(*children.values())
    ]


def _flatten_grids(value: Any, key: str) -> Any:
    """Return `value` as one grid if it is or contains a grid outside a choice."""
    alternatives = _expand_grids(value, key)
    is_grid = len(alternatives) > 1 or not has_sampler(alternatives[0])
    return tune.grid_search(alternatives) if is_grid else alternatives[0]


def _read_entry(name: str, entry: Any, key: str) -> Space:
    """Return the parameters of `entry`, which is at the dotted `name` and the study key `key`."""
    arguments = entry if isinstance(entry, dict) else {}
    kinds = [k for k in arguments if k in SAMPLERS and not isinstance(entry[k], dict | Domain)]
    if kinds and len(entry) > 1:
        others = ", ".join(str(other) for other in entry if other != kinds[0])
        raise StudyKeyError(key, f"give one sampler and nothing beside it: {kinds[0]} has {others}")
    value = _read_sampler(kinds[0], entry[kinds[0]], key) if kinds else _read_samplers(entry, key)
    if has_sampler(value) and (kinds or not arguments):
        return {name: _flatten_grids(value, key)}
    if len(arguments) == 1 and not has_sampler(value):
        ((kind, argument),) = arguments.items()
        if not isinstance(argument, dict):
            hint = suggest_name(str(kind), SAMPLERS)
            raise StudyKeyError(f"{key}.{kind}", f"unknown key; {hint}")
    space: Space = {}
    for inner_name, item in arguments.items():
        if isinstance(item, str | int | float | None):
            space[f"{name}.{inner_name}"] = item
        else:
            space |= _read_entry(f"{name}.{inner_name}", item, f"{key}.{inner_name}")
    if not has_sampler(list(space.values())):
        raise StudyKeyError(key, "give a sampler, like {grid: [1, 2]}, or use params")
    return space


def read_space(raw_value: Mapping[str, Any], key: str) -> Space:
    """Convert the `space` section at the study key `key` to Tune's domains and grids."""
    space: Space = {}
    for name, entry in raw_value.items():
        space |= _read_entry(name, entry, f"{key}.{name}")
    return space
