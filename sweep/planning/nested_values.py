"""Traverse nested parameter values, and convert them to and from JSON."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sweep.hashing import hash_values

type ParameterPath = tuple[Any, ...]
"""The keys that lead to a nested parameter."""

_ITEMS_TAG = "__sweep_items__"


def format_path(path: ParameterPath) -> str:
    """Return the dotted name of `path`."""
    return ".".join(map(str, path))


def iter_leaves(value: Any, path: ParameterPath = ()) -> Iterator[tuple[ParameterPath, Any]]:
    """Yield the path and value of all but the non-empty dicts in `value`, which is at `path`."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from iter_leaves(item, (*path, key))
    else:
        yield path, value


def flatten_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return the nested `params` as one level with dotted names."""
    return {format_path(path): value for path, value in iter_leaves(params) if path}


def remove_parameters(params: dict[Any, Any], names: Collection[str], prefix: str = "") -> Any:
    """Return the nested `params` without the dotted `names`, and the dicts that this empties."""
    remaining = {}
    for key, value in params.items():
        if f"{prefix}{key}" in names:
            continue
        if not isinstance(value, dict) or not value:
            remaining[key] = value
        elif rest := remove_parameters(value, names, f"{prefix}{key}."):
            remaining[key] = rest
    return remaining


def is_index(key: Any) -> bool:
    """Return whether the part `key` of a path can index a list."""
    return bool(re.fullmatch(r"-?\d{1,9}", str(key)))


def set_nested(container: Any, path: ParameterPath, value: Any) -> Any:
    """Return a copy of `container` with `value` at `path`.

    Raises:
        IndexError: `path` has an index beyond the end of a list.
    """
    if not path:
        return value
    if type(container) in (list, tuple) and is_index(path[0]):
        items, index = list(container), int(path[0])
        if not -len(items) <= index < len(items):
            raise IndexError(f"index {index} is beyond the end of a list of {len(items)}")
        items[index] = set_nested(items[index], path[1:], value)
        return type(container)(items)
    entries = container if isinstance(container, dict) else {}
    return {**entries, path[0]: set_nested(entries.get(path[0]), path[1:], value)}


def get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a pydantic model, by alias, or of a dataclass; None for other values."""
    if isinstance(value, BaseModel):
        aliases = {name: field.alias for name, field in type(value).model_fields.items()}
        return {aliases.get(name) or name: item for name, item in BaseModel.__iter__(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def iter_values(value: Any) -> Iterator[Any]:
    """Yield `value` and every value nested in it, in the fields of models too."""
    yield value
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from iter_values(item)
    elif not isinstance(value, str | int | float):
        for item in (value if isinstance(value, dict) else get_fields(value) or {}).values():
            yield from iter_values(item)


def map_values(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return `value` with `convert` applied to each leaf, and tuples and sorted sets as lists."""
    if isinstance(value, dict):
        return {key: map_values(item, convert) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return [map_values(item, convert) for item in value]
    return convert(value)


def _encode_object(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else to_jsonable_python(value)


def convert_to_json(value: Any) -> Any:
    """Return `value` as it would be after being written to JSON and read back."""
    return json.loads(json.dumps(value, default=_encode_object))


def is_same_value(first: Any, second: Any) -> bool:
    """Return whether two parameter values are equal as JSON. 1 equals 1.0, but not true."""
    return hash_values([convert_to_json(first)]) == hash_values([convert_to_json(second)])


def has_non_string_key(value: Any) -> bool:
    """Return whether `value` is a dict with a key that JSON would convert to a string."""
    return isinstance(value, dict) and not all(isinstance(key, str) for key in value)


def stringify_keys(value: Any) -> Any:
    """Return `value` with every key as a string."""
    if isinstance(value, dict):
        return {k if isinstance(k, str) else str(k): stringify_keys(v) for k, v in value.items()}
    return list(map(stringify_keys, value)) if isinstance(value, list) else value


def encode_keys(value: Any) -> Any:
    """Return `value` with each dict that has a non-string key as a tagged list of its items."""
    if has_non_string_key(value):
        return {_ITEMS_TAG: [[key, encode_keys(item)] for key, item in value.items()]}
    if isinstance(value, dict):
        return {key: encode_keys(item) for key, item in value.items()}
    return list(map(encode_keys, value)) if isinstance(value, list | tuple) else value


def decode_keys(value: Any) -> Any:
    """Reverse `encode_keys`."""
    if isinstance(value, dict):
        return {key: decode_keys(item) for key, item in value.get(_ITEMS_TAG, value.items())}
    return list(map(decode_keys, value)) if isinstance(value, list) else value
