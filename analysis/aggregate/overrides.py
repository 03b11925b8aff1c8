"""The command-line overrides with which a warning proposes to change a sweep."""

import json
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from analysis.aggregate.groups import Sweep
from analysis.aggregate.values import to_finite_float


class Sampler(NamedTuple):
    """A swept parameter's dotted key in the study, and its sampler's name and arguments."""

    key: str
    kind: str
    arguments: list[Any]

    @property
    def is_discrete(self) -> bool:
        """Whether `arguments` are values, and not the bounds of a range."""
        return self.kind not in ("uniform", "loguniform", "randint")


def is_number(value: Any) -> bool:
    """Return whether `value` is a finite number, and not a boolean."""
    return not isinstance(value, bool) and math.isfinite(to_finite_float(value))


def list_numbers(sweeps: Iterable[Sweep], name: str) -> list[float]:
    """Return the distinct numbers that parameter `name` has in `sweeps`, in ascending order."""
    trials = (trial for sweep in sweeps for trial in sweep.trials)
    return sorted({trial.point[name] for trial in trials if is_number(trial.point.get(name))})


def iter_scopes(sweep: Sweep) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the dotted key and settings of the variant of `sweep`, if any, then of its stage."""
    record, key = sweep.record, f"stages.{sweep.record.stage}"
    for condition, variants in (record.stage_settings.get("variants") or {}).items():
        if (label := record.conditions.get(condition)) in variants:
            yield f"{key}.variants.{condition}.{label}", variants[label] or {}
    yield key, record.stage_settings


def _find_nested(section: Any, name: str) -> Any:
    """Return the value of the dotted `name` in `section`, whose keys may contain dots, or None."""
    for key, value in section.items() if isinstance(section, Mapping) else ():
        if name == str(key):
            return value
        inner_name = name.removeprefix(f"{key}.")
        if inner_name != name and (found := _find_nested(value, inner_name)) is not None:
            return found
    return None


def find_parameter(sweep: Sweep, section: str, name: str) -> tuple[str, Any]:
    """Return the dotted key that sets parameter `name` in `section`, and its value or None."""
    for key, settings in iter_scopes(sweep):
        if (value := _find_nested(settings.get(section), name)) is not None:
            return f"{key}.{section}.{name}", value
    return f"stages.{sweep.record.stage}.{section}.{name}", None


def get_sampler(sweep: Sweep, name: str) -> Sampler:
    """Return the sampler of `name`. One that is a Python object counts as a grid of its draws."""
    key, sampler = find_parameter(sweep, "space", name)
    for kind, arguments in sampler.items() if isinstance(sampler, dict) else ():
        if isinstance(arguments, list):
            return Sampler(key, kind, arguments)
    return Sampler(key, "grid", list_numbers([sweep], name))


def format_override(key: str, value: Any) -> str:
    """Format `key=value` as one word of a shell command, without spaces."""
    return shlex.quote(f"{key}={json.dumps(value, separators=(',', ':'), ensure_ascii=False)}")


def _round_like(value: float, values: Sequence[float]) -> float:
    """Round `value` to an integer if all `values` are integers, and else remove rounding error."""
    return round(value) if all(isinstance(v, int) for v in values) else float(f"{value:.9g}")


def _is_geometric(values: Sequence[float]) -> bool:
    """Return whether the ascending `values` have more even ratios than differences."""
    if values[0] <= 0:
        return False
    ratios = [math.log(high / low) for low, high in pairwise(values)]
    gaps = [high - low for low, high in pairwise(values)]
    return max(ratios) * min(gaps) < max(gaps) * min(ratios)


def extend_values(values: Sequence[float], is_upper: bool) -> float | None:
    """Return the value that continues three or more ascending `values` at one end.

    None means that the end is a natural bound: 0, 1 for a count, or 1 for a fraction.
    """
    edge, neighbour = (values[-1], values[-2]) if is_upper else (values[0], values[1])
    is_geometric = _is_geometric([value for value in values if value != 0])
    is_fraction = values[0] >= 0 and values[-1] <= 1 and not is_geometric
    if edge == 0 or (is_fraction and edge == 1):
        return None
    result = edge * edge / neighbour if is_geometric else 2 * edge - neighbour
    if is_fraction and result >= 1:  # as in 0.9, 0.99, 0.999
        result = 1 - (1 - edge) ** 2 / (1 - neighbour)
    elif edge > 0 >= result:
        result = edge / 2
    if not math.isfinite(result):
        return None
    result = _round_like(result, values)
    return None if result in (0, edge) else result


def widen_range(kind: str, bounds: Sequence[float], is_upper: bool) -> list[float] | None:
    """Return the `bounds` of the sampler `kind`, extended at one end; None at a natural bound."""
    low, high = map(float, bounds) if kind != "randint" else bounds
    if kind == "loguniform":
        widened = [low, 10 * high] if is_upper else [low / 10, high]
    elif is_upper:
        widened = [low, min(2 * high - low, 1 if 0 <= low < high <= 1 else math.inf)]
    else:
        floor = (1 if kind == "randint" else low / 2) if low > 0 else -math.inf if low else 0
        widened = [max(2 * low - high, floor), high]
    return None if widened == [low, high] else [_round_like(v, [low, high]) for v in widened]


def refine_values(values: Sequence[float], count: int) -> list[float]:
    """Return two or more ascending `values` with midpoints added, up to `count` values."""
    is_geometric = 0 < 5 * values[0] <= values[-1] and (len(values) < 3 or _is_geometric(values))
    to_axis = math.log if is_geometric else float
    refined = list(values)
    while len(refined) < count:
        low, high = max(pairwise(refined), key=lambda pair: to_axis(pair[1]) - to_axis(pair[0]))
        middle = math.sqrt(low) * math.sqrt(high) if is_geometric else low / 2 + high / 2
        if not low < (middle := _round_like(float(f"{middle:.3g}"), values)) < high:
            break
        refined = sorted([*refined, middle])
    return refined
