"""Choose the input from which a job builds the parameter model that planning validated."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from sweep.planning.nested_values import (
    convert_to_json,
    decode_keys,
    encode_keys,
    get_fields,
    map_values,
)
from sweep.planning.secrets import reveal_secret


def build_model(model: type[BaseModel], model_input: dict[str, Any]) -> BaseModel:
    """Return the instance of `model` that a stage function receives for the JSON `model_input`."""
    return model.model_validate(decode_keys(model_input), strict=False)


def describe_value(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return `value` as JSON with `convert` applied to each leaf, bypassing any serialiser."""

    def describe_leaf(leaf: Any) -> Any:
        if (fields := get_fields(leaf)) is not None:
            return map_values(fields, describe_leaf)
        try:
            return convert_to_json(convert(leaf))
        except PydanticSerializationError, TypeError, ValueError:
            return type(leaf).__name__

    return convert_to_json(encode_keys(map_values(value, describe_leaf)))


def _describe_fields(instance: BaseModel) -> dict[str, str]:
    """Return each field of `instance` as text that is equal for equal values."""

    def convert(leaf: Any) -> Any:
        return leaf.resolve() if isinstance(leaf, Path) else reveal_secret(leaf)

    fields = map_values(describe_value(instance, convert), _convert_integral_float)
    return {name: json.dumps(value) for name, value in fields.items()}


def _convert_integral_float(value: Any) -> Any:
    """Return 1 for 1.0, since pydantic converts a default only when it is passed back."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _restore_defaults(rebuilt: Any, instance: Any) -> None:
    """Give `rebuilt` the defaults of `instance` that validation converts to another type.

    A default such as `path: Path = "out"` is converted only in a job, which is not a mismatch.
    """
    if isinstance(instance, BaseModel) and type(rebuilt) is type(instance):
        for name in vars(instance).keys() & vars(rebuilt).keys():
            value, rebuilt_value = vars(instance)[name], vars(rebuilt)[name]
            types = {float if type(v) is int else type(v) for v in (value, rebuilt_value)}
            if name not in instance.model_fields_set and len(types) > 1:
                vars(rebuilt)[name] = value
            elif value is not rebuilt_value:
                _restore_defaults(rebuilt_value, value)


def _predict_fields(instance: BaseModel, model_input: dict[str, Any]) -> dict[str, str]:
    """Return the fields that a job builds for `instance`; none if `model_input` is rejected."""
    try:
        rebuilt = build_model(type(instance), model_input)
    except Exception:  # A validator may raise anything for a value that it has converted before.
        return {}
    _restore_defaults(rebuilt, instance)
    return _describe_fields(rebuilt)


def choose_model_input(
    instance: BaseModel, stated: dict[str, Any], dumped: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the input from which a job builds `instance`; None if that is `dumped`.

    `dumped` has what validators derived from the `Context`, which a job lacks. `stated` is needed
    where a validator converts a value, or the dump omits, masks or renames one.

    Raises:
        ValueError: No input gives `instance` in a job.
    """
    expected = _describe_fields(instance)
    if (from_dumped := _predict_fields(instance, dumped)) == expected:
        return None
    stated = convert_to_json(encode_keys(map_values(stated, reveal_secret)))
    changed = {name for name in expected if from_dumped.get(name) != expected[name]}
    mixed = {name: value for name, value in dumped.items() if name not in changed}
    mixed |= {name: value for name, value in stated.items() if name in changed}
    if _predict_fields(instance, mixed) == expected:
        return mixed
    if (from_stated := _predict_fields(instance, stated)) == expected:
        return stated
    if from_stated == from_dumped:  # The model itself treats a job differently.
        return None
    raise ValueError(
        f"a job cannot rebuild {', '.join(sorted(changed))} from the stated or the validated "
        "value; make the validator independent of info.context, or let it accept its own result"
    )
