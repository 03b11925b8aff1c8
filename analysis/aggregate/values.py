"""Functions on the metric, parameter and condition values of trials."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analysis.formatting import format_value

_MAX_LEVEL_COUNT = 10
_BIN_COUNT = 4


def to_finite_float(value: Any) -> float:
    """Convert a finite number to float. Any other value gives NaN."""
    is_finite = isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return float(value) if is_finite else math.nan


def to_curve_rows(curve: Sequence[float]) -> NDArray[np.float64]:
    """Convert one of `Trial.curves` to (step, value) rows with distinct, ascending steps."""
    rows = np.array(curve, dtype=float).reshape(-1, 2)
    if (rows[1:, 0] > rows[:-1, 0]).all():
        return rows
    return rows[::-1][np.unique(rows[::-1, 0], return_index=True)[1]]


def make_conditions_key(conditions: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Return a hashable key for `conditions`, whose values may be unhashable."""
    return frozenset((name, repr(value)) for name, value in conditions.items())


def merge_names(collections: Iterable[Iterable[str]]) -> list[str]:
    """Return the distinct names (or keys) in `collections`, in order of first occurrence."""
    return list(dict.fromkeys(name for names in collections for name in names))


def list_numeric_metrics(reports: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the names of the metrics that have a value other than text in any of `reports`."""
    return merge_names([n for n, v in r.items() if not isinstance(v, str)] for r in reports)


def flatten_params(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested `params` to a flat dictionary with dotted names that start with `prefix`."""
    flat_params: dict[str, Any] = {}
    for name, value in params.items():
        if isinstance(value, Mapping) and value:
            flat_params |= flatten_params(value, f"{prefix}{name}.")
        else:
            flat_params[f"{prefix}{name}"] = value
    return flat_params


def assign_levels(values: Iterable[Any]) -> dict[str, str]:
    """Map `format_value` of each distinct value to the label of its level, in display order.

    Numbers are sorted, and more than 10 of them are binned into 4 ranges. If any value is not a
    finite number, each is a level of its own, in order of first occurrence.
    """
    values_by_text = {format_value(value): value for value in values}
    if any(math.isnan(to_finite_float(value)) for value in values_by_text.values()):
        return {text: text for text in values_by_text}
    sorted_texts = sorted(values_by_text, key=lambda text: values_by_text[text])
    if len(sorted_texts) <= _MAX_LEVEL_COUNT:
        return {text: text for text in sorted_texts}
    bins = np.array_split(np.array(sorted_texts), _BIN_COUNT)
    bounds = [values_by_text[texts[i]] for texts in bins for i in (0, -1)]
    digits = next(
        (d for d in range(3, 17) if len({f"{b:.{d}g}" for b in bounds}) == len(bounds)), 17
    )
    return {
        str(text): " to ".join(f"{values_by_text[texts[i]]:.{digits}g}" for i in (0, -1))
        for texts in bins
        for text in texts
    }
