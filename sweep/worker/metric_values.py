"""Conversion of the values that a stage reports or returns to metrics."""

import contextlib
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweep.atomic_write import write_file
from sweep.store.messages import Metrics

_MAX_DEPTH = 8
_VALUES_FILE = "returned-values.pickle"


def _convert_value(value: Any) -> float | str | None:
    """Return `value` as a number or text; None if it is neither."""
    with contextlib.suppress(Exception):  # `item` and `__float__` are arbitrary code.
        scalar = value.item() if hasattr(value, "item") else value
        return scalar if type(scalar) in (int, str) else float(scalar)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value) if isinstance(value, str) else None


def split_metrics(values: Mapping[Any, Any], depth: int = 1) -> tuple[Metrics, dict[str, Any]]:
    """Return the numbers and texts in `values`, and the other values, None included.

    The entries of a nested mapping get dotted names. `depth` is the nesting level of `values`.
    """
    metrics: Metrics = {}
    others: dict[str, Any] = {}
    for name, value in values.items():
        if (converted := _convert_value(value)) is not None:
            metrics[str(name)] = converted
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            nested = {f"{name}.{key}": entry for key, entry in value.items()}
            nested_metrics, nested_others = split_metrics(nested, depth + 1)
            metrics |= nested_metrics
            others |= nested_others
        else:
            others[str(name)] = value
    return metrics, others


def save_other_values(values: dict[str, Any], directory: Path) -> None:
    """Pickle the returned `values` that are not metrics into `directory`, and log where they are.

    A value that cannot be pickled is written to the log instead.
    """
    picklable = {}
    for name, value in values.items():
        try:
            pickle.dumps(value)
        except Exception as error:
            message = f"returned value {name} cannot be pickled ({error}): {value!r:.1000}"
            print(message, file=sys.stderr)
        else:
            picklable[name] = value
    if picklable:
        write_file(directory / _VALUES_FILE, pickle.dumps(picklable))
        message = f"returned values that are not metrics are in {directory / _VALUES_FILE}"
        print(f"{message}: {', '.join(picklable):.1000}", file=sys.stderr)
