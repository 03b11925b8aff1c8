"""Build, hash, seed and store Tune's schedulers and searchers."""

import base64
import contextlib
import inspect
import io
import pickle
import random
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from sweep.errors import StudyKeyError, suggest_name
from sweep.study.schema import Select

STEP = "training_iteration"


def pack_object(value: Any) -> str:
    """Return `value` as a base64 pickle."""
    return base64.b64encode(cloudpickle.dumps(value)).decode()


class _Unpickler(pickle.Unpickler):
    """An unpickler that loads the harness classes in a format 1 launch as plain namespaces."""

    def find_class(self, module: str, name: str) -> Any:
        """Return the class `module.name`, or the replacement of a format 1 class."""
        if f"{module}.{name}" in ("sweep.parameters.Resolver", "sweep.study.Context"):
            return SimpleNamespace
        return super().find_class(module, name)


def unpack_object(packed: str) -> Any:
    """Return the object in the base64 pickle `packed`. This can execute code."""
    return _Unpickler(io.BytesIO(base64.b64decode(packed))).load()


@contextlib.contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators with `seed`, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def describe_settings(value: Any, depth: int = 0) -> Any:
    """Return the attributes of the Tune object `value` as JSON-like values, to be hashed."""
    if isinstance(value, str | int | float | None) or depth > 6:
        return value if depth <= 6 else None
    if isinstance(value, list | tuple):
        return [describe_settings(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): describe_settings(item, depth + 1) for key, item in value.items()}
    return [type(value).__name__, describe_settings(getattr(value, "__dict__", None), depth + 1)]


def build_from_settings(raw_value: Any, factories: Mapping[str, Any], key: str) -> Any:
    """Call the one of `factories` that `raw_value` names, as `name` or `{name: arguments}`."""
    raw_value = {raw_value: None} if isinstance(raw_value, str) else raw_value
    if len(raw_value) != 1:
        raise StudyKeyError(key, f"name exactly one of {', '.join(factories)}")
    ((name, arguments),) = raw_value.items()
    if name not in factories:
        raise StudyKeyError(f"{key}.{name}", f"unknown key; {suggest_name(name, factories)}")
    if not isinstance(arguments, dict | None):
        raise StudyKeyError(f"{key}.{name}", "expected its settings, as `key: value`")
    known = inspect.signature(factories[name]).parameters
    if unknown := sorted((arguments or {}).keys() - known.keys()):
        hint = suggest_name(unknown[0], known)
        raise StudyKeyError(f"{key}.{name}.{unknown[0]}", f"unknown key; {hint}")
    try:
        return factories[name](**arguments or {})
    except (AssertionError, TypeError, ValueError) as error:
        raise StudyKeyError(f"{key}.{name}", str(error)) from None


def get_missing_objective(algorithm: Any, select: Select, key: str) -> dict[str, str | None]:
    """Return the metric and mode of `select`, or None for each that `algorithm` already has."""
    objective = {"metric": algorithm.metric, "mode": getattr(algorithm, "_mode", None)}
    for field, value in objective.items():
        if value not in (None, getattr(select, field)):
            raise StudyKeyError(key, f"{field} is {value}, but select has {getattr(select, field)}")
    return {field: None if value else getattr(select, field) for field, value in objective.items()}
