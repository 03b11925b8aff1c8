"""What a key path in an unvalidated study refers to, and the parameters that a section names."""

from collections.abc import Iterator
from typing import Any

from sweep.study.scalars import NumberKey
from sweep.study.schema import Variant
from sweep.study.yaml_reader import KeyPath, ValueKind

SAMPLERS = (
    *("grid", "choice", "uniform", "quniform", "loguniform", "qloguniform", "randn", "qrandn"),
    *("randint", "qrandint", "lograndint", "qlograndint", "sample_from", "grid_search"),
)
PARAMETER_SECTIONS = ("params", "space", "across")
ALGORITHM_KEYS = ("scheduler", "search")
_TEXT_STUDY_KEYS = ("name", "extends", "data", "prepare", "code")
_TEXT_STAGE_KEYS = ("run", "needs", "select", "command", "params_from", "gather")


def is_stage(key_path: KeyPath) -> bool:
    """Return whether `key_path` is that of a stage."""
    return len(key_path) == 2 and key_path[0] == "stages"


def is_variant(key_path: KeyPath) -> bool:
    """Return whether `key_path` is that of one variant of a stage."""
    return len(key_path) == 5 and is_stage(key_path[:2]) and key_path[2] == "variants"


def _find_stage_key(key_path: KeyPath) -> str | None:
    """Return the key of a stage or variant that `key_path` is or is inside, if any.

    It is found by position, since a stage, a condition or a variant may be named like a key.
    """
    length = 5 if is_variant(key_path[:5]) else 2
    return key_path[length] if is_stage(key_path[:2]) and len(key_path) > length else None


def find_section(key_path: KeyPath) -> str | None:
    """Return the `params`, `space` or `across` section that `key_path` is or is inside, if any."""
    key = _find_stage_key(key_path)
    return key if key in PARAMETER_SECTIONS else None


def classify_key(key_path: KeyPath) -> ValueKind:
    """Return how the unquoted value at `key_path` in a study is read."""
    key = _find_stage_key(key_path)
    if key in (*PARAMETER_SECTIONS, *ALGORITHM_KEYS, "exclude", "backfill"):
        return "parameter"
    is_partition = key_path[-2:] == ("resources", "partition")
    if is_partition or key in _TEXT_STAGE_KEYS or (key_path and key_path[0] in _TEXT_STUDY_KEYS):
        return "text"
    return "names" if is_variant((*key_path, "")) else "setting"


def get_mapping(settings: Any, *keys: str) -> dict[str, Any]:
    """Return the mapping at `keys` in `settings`; an empty one if there is anything else."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def list_variants(stage: Any) -> dict[str, KeyPath]:
    """Return the key path of each variant inside `stage`, by the variant's name."""
    return {
        name: ("variants", condition, name)
        for condition in get_mapping(stage, "variants")
        for name in get_mapping(stage, "variants", condition)
    }


def is_sampler(value: Any) -> bool:
    """Return whether `value` is written as a sampler, such as `{grid: [1, 2]}`."""
    if not isinstance(value, dict) or len(value) != 1:
        return False
    ((kind, argument),) = value.items()
    return kind in SAMPLERS and isinstance(argument, str if kind == "sample_from" else list)


def iter_sampler_functions(value: Any) -> Iterator[str]:
    """Yield the `module:function` of each `sample_from` in `value`, a part of a `Study`."""
    if is_sampler(value) and "sample_from" in value:
        yield value["sample_from"]
    elif isinstance(value, Variant):
        yield from iter_sampler_functions([value.space, getattr(value, "variants", {})])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_sampler_functions(item)


def is_group(value: Any) -> bool:
    """Return whether `value` holds nested parameters, and not one parameter's value or sampler."""
    return isinstance(value, dict) and bool(value) and not is_sampler(value)


def _iter_leaf_names(group: dict[str, Any], include_nulls: bool) -> Iterator[str]:
    for name, value in group.items():
        if is_group(value):
            yield from (f"{name}.{inner}" for inner in _iter_leaf_names(value, include_nulls))
        elif include_nulls or value is not None:
            yield name


def list_parameter_names(part: Any, *sections: str) -> list[str]:
    """Return the dotted name of each parameter in `sections` of the stage or variant `part`."""
    return [
        name
        for section in sections or PARAMETER_SECTIONS
        for name in _iter_leaf_names(get_mapping(part, section), section == "params")
    ]


def is_within(name: str, outer_name: str) -> bool:
    """Return whether the dotted `name` is `outer_name` or is nested in it."""
    return f"{name}.".startswith(f"{outer_name}.")


def convert_number_keys(value: Any, key_path: KeyPath = ()) -> Any:
    """Return `value` with each `NumberKey` as a number inside a parameter, and else as a string."""
    if isinstance(value, list):
        return [convert_number_keys(item, key_path) for item in value]
    if not isinstance(value, dict):
        return value
    is_in_parameter = find_section(key_path[:-1]) is not None
    converted = {}
    for key, item in value.items():
        new_key = key.to_number() if is_in_parameter and isinstance(key, NumberKey) else str(key)
        converted[new_key] = convert_number_keys(item, (*key_path, key))
    return converted
