"""Resolve a stage's configured values into the complete parameters of one trial."""

import copy
import functools
import inspect
import itertools
import json
import typing
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from sweep.errors import StudyKeyError
from sweep.hashing import get_key_order, hash_values
from sweep.planning.input_files import InputHasher, find_directories
from sweep.planning.model_input import choose_model_input, describe_value
from sweep.planning.nested_values import (
    convert_to_json,
    encode_keys,
    flatten_params,
    get_fields,
    has_non_string_key,
    is_same_value,
    iter_values,
    map_values,
    remove_parameters,
    set_nested,
    stringify_keys,
)
from sweep.planning.secrets import find_secrets
from sweep.store.study_plan import Point
from sweep.study.schema import Context
from sweep.study.validation import find_enclosing_key, validate_model


@functools.cache
def get_parameter_model(function: Callable[..., Any]) -> type[BaseModel] | None:
    """Return the pydantic model that annotates the second parameter of `function`, if any."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = list(signature.parameters.values())
    if len(parameters) > 1:
        # Only this annotation must resolve: the others may exist for type checkers alone.
        holder = type("Holder", (), {"__annotations__": {"params": parameters[1].annotation}})
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        model = typing.get_type_hints(holder, scope)["params"]
        if isinstance(model, type) and issubclass(model, BaseModel):
            return model
    try:
        signature.bind(None)
    except TypeError:
        message = "a stage function takes (trial), or (trial, params: YourPydanticModel)"
        raise TypeError(message) from None
    return None


def _hash_key_order(dumped: dict[str, Any], received: Iterable[Any]) -> str:
    """Return `Point.key_order` for the parameters `dumped`, which a function gets as `received`."""
    has_order = any(
        isinstance(value, dict) and len(value) > 1 for value in iter_values([*received])
    )
    return hash_values(get_key_order(dumped)) if has_order else ""


def _create_plain_point(params: dict[str, Any], values: dict[str, Any]) -> Point:
    """Return the point of a function without a model, which can tell 1 from 1.0."""
    dumped, encoded = convert_to_json(params), None
    if any(map(has_non_string_key, iter_values(params))):
        encoded = convert_to_json(encode_keys(params))
    key = hash_values(json.dumps(encoded or dumped, sort_keys=True))
    order = _hash_key_order(encoded or dumped, params.values())
    return Point(values=values, params=dumped, encoded_params=encoded, key=key, key_order=order)


def _create_typed_point(
    instance: BaseModel,
    stated: dict[str, Any],
    values: dict[str, Any],
    hasher: InputHasher,
    omitted: Collection[str] = (),
) -> Point:
    """Return the point of the parameter model `instance`, which was validated from `stated`.

    Its `key` and `key_order` are those of a model without the dotted names `omitted`.
    """
    files: dict[str, str] = {}
    directories = find_directories(instance)

    def is_input(value: Any) -> bool:
        return isinstance(value, Path) and (value.is_file() or value.resolve() in directories)

    def omit_names(fields: Any) -> Any:
        return remove_parameters(fields, omitted) if omitted else fields

    def resolve_path(value: Any) -> Any:
        return value.resolve() if is_input(value) else value

    def replace_file(value: Any) -> Any:
        if not is_input(value):
            return value
        content_hash, files[str(value.resolve())] = hasher.hash_path(value.resolve())
        return content_hash

    params = map_values(instance.model_dump(by_alias=True), resolve_path)
    dumped, key = (
        convert_to_json(params),
        hash_values(convert_to_json(map_values(omit_names(params), replace_file))),
    )
    if (model_input := choose_model_input(instance, stated, dumped)) is not None:
        key = hash_values(key, omit_names(describe_value(instance, replace_file)))
    return Point(
        values=values,
        params=dumped,
        key=key,
        key_order=_hash_key_order(omit_names(dumped), omit_names(get_fields(instance)).values()),
        files=(*files.items(),),
        model_input=model_input,
    )


class PointResolver(NamedTuple):
    """Completes and validates the points of one sweep."""

    fixed: dict[str, Any]
    conditions: dict[str, Any]
    """A parameter model receives those that it has a field for."""
    context: Context
    key: str
    """The stage's dotted key in the study."""
    origins: dict[str, str]
    """The dotted key of the section that sets each parameter."""
    paths: Mapping[str, Sequence[Any]] = {}
    """The path of each parameter that has a number or a dot in a key."""
    inherited: Mapping[str, Any] = {}
    """The parameters of `fixed` whose values the `params_from` stage chooses."""
    backfill: Mapping[str, Any] = {}
    """By dotted name, the value that a stored trial without that parameter counts as having."""

    def inherit_values(self, chosen: Mapping[str, Any]) -> Self:
        """Return the resolver for the swept values `chosen` by the `params_from` stage."""
        inherited = {name: chosen[name] for name in self.inherited if name in chosen}
        return self._replace(fixed=self.fixed | inherited, inherited=inherited)

    def list_backfilled(self, params: Mapping[str, Any]) -> list[str]:
        """Return the dotted names in `params` that have their `backfill` value."""
        flat = flatten_params(dict(params)) if self.backfill else {}
        return [n for n, v in self.backfill.items() if n in flat and is_same_value(flat[n], v)]

    def resolve_point(
        self,
        model: type[BaseModel] | None,
        values: dict[str, Any],
        hasher: InputHasher,
        secrets: set[str],
    ) -> Point:
        """Return the point with the swept `values`, and add its secret values to `secrets`.

        Raises:
            StudyKeyError: `model` rejects the parameters, or a job cannot receive them.
        """
        stated, instance = (
            self._validate(model, values) if model else (self.nest_params(values), None)
        )
        if instance is not None and (own_secrets := find_secrets(stated, instance)):
            secrets |= own_secrets
            for name, value in (self.conditions | values).items():
                if any(isinstance(v, str) and v in own_secrets for v in iter_values(value)):
                    message = f"{name} is a secret, which trial ids omit; set it under params"
                    raise StudyKeyError(self.key, message)
        try:
            values = (
                convert_to_json({**self.inherited, **values}) if values or self.inherited else {}
            )
            if instance is None:
                point = _create_plain_point(stated, values)
            else:
                point = _create_typed_point(instance, stated, values, hasher)
            return (
                self._add_former_keys(point, stated, instance, hasher) if self.backfill else point
            )
        except (PydanticSerializationError, TypeError) as error:
            raise StudyKeyError(self.key, f"parameters must be plain values: {error}") from None
        except (OSError, ValueError) as error:
            raise StudyKeyError(self.key, str(error)) from None

    def _add_former_keys(
        self, point: Point, stated: dict[str, Any], instance: BaseModel | None, hasher: InputHasher
    ) -> Point:
        """Return `point` with its keys from before any of its backfilled parameters existed."""
        names, keys = self.list_backfilled(point.params), []
        for count in range(len(names), 0, -1):
            for omitted in itertools.combinations(names, count):
                if instance is None:
                    former = _create_plain_point(remove_parameters(stated, omitted), {})
                else:
                    former = _create_typed_point(instance, stated, {}, hasher, omitted)
                keys.append((former.key, former.key_order))
        return point.model_copy(update={"former_keys": tuple(keys)})

    def nest_params(
        self, values: dict[str, Any], model: type[BaseModel] | None = None
    ) -> dict[str, Any]:
        """Return the conditions, the fixed parameters and `values` as nested parameters."""
        params = {n: v for n, v in self.conditions.items() if not model or n in model.model_fields}
        for name, value in [*self.fixed.items(), *values.items()]:
            try:
                params = set_nested(params, tuple(self.paths.get(name) or name.split(".")), value)
            except IndexError as error:
                raise StudyKeyError(f"{self.origins[name]}.{name}", str(error)) from None
        return params

    def _iter_readings(
        self, model: type[BaseModel], values: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """Yield the parameters as stated, then with string keys, then with every dot as a level."""
        yield (params := self.nest_params(values, model))
        yield stringify_keys(params)
        yield stringify_keys(self._replace(paths={}).nest_params(values, model))

    def _validate(
        self, model: type[BaseModel], values: dict[str, Any]
    ) -> tuple[dict[str, Any], BaseModel]:
        """Return the first reading of the parameters that `model` accepts, and the instance."""
        errors: dict[str, StudyKeyError] = {}
        for params in self._iter_readings(model, values):
            if not errors or repr(params) not in errors:
                try:
                    return params, validate_model(
                        model, copy.deepcopy(params), context=self.context
                    )
                except StudyKeyError as rejection:
                    errors[repr(params)] = rejection
        error = next(iter(errors.values()))
        name = find_enclosing_key(error.key, self.origins)
        key = f"{self.origins.get(name, f'{self.key}.params')}.{error.key}"
        raise StudyKeyError(key if error.key else self.key, error.message)
