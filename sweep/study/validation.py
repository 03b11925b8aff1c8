"""Convert pydantic's errors into one short message that names the key, the file and the line."""

import contextlib
import typing
from collections.abc import Container, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from sweep.errors import StudyError, StudyKeyError, suggest_name
from sweep.study.yaml_reader import SourceLocations


def _list_fields(annotation: Any, path: Sequence[str]) -> list[str]:
    """Return the keys that are allowed at the key path `path` inside the type `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if not path:
            return list(annotation.model_fields)
        field = annotation.model_fields.get(path[0])
        return _list_fields(field.annotation, path[1:]) if field else []
    inner_path = path[1:] if typing.get_origin(annotation) in (dict, list, tuple) else path
    return [name for part in typing.get_args(annotation) for name in _list_fields(part, inner_path)]


def _get_key_path(location: Sequence[str | int], raw_value: Any) -> list[str]:
    """Return the parts of pydantic's `location` that are keys of `raw_value`, not union members."""
    path = []
    for part in location:
        is_index = isinstance(raw_value, list) and isinstance(part, int)
        if is_index or (isinstance(raw_value, dict) and part in raw_value):
            path.append(str(part))
            raw_value = raw_value[part]
    return path


def validate_model[Model: BaseModel](
    model: type[Model], raw_value: Any, key: str = "", context: Any = None
) -> Model:
    """Return `raw_value` as a `model`, or raise StudyKeyError for its first error, under `key`.

    An unknown key is an error even if `model` ignores such keys, as pydantic does by default.
    """
    extra = "allow" if model.model_config.get("extra") == "allow" else "forbid"
    try:
        return model.model_validate(raw_value, context=context, extra=extra)  # type: ignore[arg-type]
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    path = _get_key_path(first["loc"], raw_value)
    if first["type"] == "extra_forbidden":
        message = f"unknown key; {suggest_name(path[-1], _list_fields(model, path[:-1]))}"
    elif first["type"] == "missing":
        path.append(str(first["loc"][-1]))
        message = "this key is required"
    elif first["type"] in ("value_error", "assertion_error"):
        message = first["msg"].partition(", ")[2]
    else:
        message = f"{first['msg'][0].lower()}{first['msg'][1:]}, not {first['input']!r:.80}"
    raise StudyKeyError(".".join(filter(None, [key, *path])), message)


def find_enclosing_key(key: str, keys: Container[str]) -> str:
    """Return the longest prefix of the dotted `key` that is in `keys`, or an empty string."""
    while key and key not in keys:
        key = key.rpartition(".")[0]
    return key


@contextlib.contextmanager
def add_source_location(locations: SourceLocations) -> Iterator[None]:
    """Convert a StudyKeyError to a StudyError whose message starts with the key's location."""
    try:
        yield
    except StudyKeyError as error:
        location = locations.get(find_enclosing_key(error.key, locations))
        raise StudyError(f"{location}: {error}" if location else str(error)) from None
