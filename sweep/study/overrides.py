"""Apply a `KEY=VALUE` override to a study's settings."""

import difflib
import re
from collections.abc import Callable
from typing import Any

from sweep.errors import StudyError, StudyKeyError, suggest_name
from sweep.study import yaml_reader
from sweep.study.key_paths import (
    classify_key,
    find_section,
    get_mapping,
    is_sampler,
    is_variant,
    is_within,
    list_parameter_names,
    list_variants,
)
from sweep.study.merging import merge_settings
from sweep.study.scalars import read_key
from sweep.study.schema import Stage, Study, Variant
from sweep.study.yaml_reader import KeyPath

type ValueReader = Callable[[KeyPath], Any]
"""Returns the override's value, as it is read at a key path."""

_INDEX = r"-?\d{1,9}"


def _find_owners(stage: Any, candidates: list[KeyPath], name: str) -> list[KeyPath]:
    """Return the `candidates`, key paths in `stage`, that state all or part of parameter `name`."""
    return [
        path
        for path in candidates
        if any(
            is_within(name, other) or is_within(other, name)
            for other in list_parameter_names(get_mapping(stage, *path))
        )
    ]


def _expand_short_key(parts: KeyPath, stage: Any, read_value: ValueReader) -> list[KeyPath]:
    """Return the full keys of `STAGE[.VARIANT].NAME`, where `stage` is the stage's settings.

    Without a variant, a parameter is set wherever the stage or a variant states it, and otherwise
    in the stage. A sampler goes to `space`, a condition to `across`, and the rest to `params`.
    """
    prefix, rest, variants = ("stages", parts[0]), parts[1:], list_variants(stage)
    candidates, keys = [(), *variants.values()], {*Stage.model_fields, *variants}
    if rest[0] in get_mapping(stage, "variants"):
        message = f"{rest[0]} names the variants; omit one with {parts[0]}.VARIANT=null"
        raise StudyKeyError("", message)
    if rest[0] in keys and _find_owners(stage, candidates, rest[0]):
        message = f"{rest[0]} is a parameter and also a key or variant; write the full key"
        raise StudyKeyError("", f"{message}, like stages.{parts[0]}.params.{rest[0]}")
    if rest[0] in variants:
        candidates, keys, rest = [variants[rest[0]]], set(Variant.model_fields), rest[1:]
    name, default = ".".join(rest), candidates[0]
    if not rest or rest[0] in keys:
        return [(*prefix, *default, *rest)]
    owners = _find_owners(stage, candidates, name)
    if len(rest) > 1 and not owners and (hint := difflib.get_close_matches(rest[0], variants, 1)):
        raise StudyKeyError("", f"there is no variant {rest[0]}; did you mean {hint[0]}?")
    if is_sampler(read_value((*prefix, "params", name))):
        section = "space"
    else:
        section = "across" if not default and name in get_mapping(stage, "across") else "params"
    return [(*prefix, *path, section, *rest) for path in owners or [default]]


def _check_new_key(base: dict[str, Any], key_path: KeyPath, is_last: bool, value: Any) -> None:
    """Refuse a key that `base` lacks, if it is probably misspelt. `value` is what it would get."""
    *parent, key = key_path
    if re.search(r"[][{}*,]|^[-+~]\D|[-+]$", key):
        raise StudyKeyError("", f"{key} is not a key of the study, or a valid name for a new one")
    is_named_entry = is_variant(key_path) or find_section((*parent,)) in ("space", "across")
    if is_last and value is None and is_named_entry:
        message = f"there is no such key to delete; {suggest_name(key, base)}"
        raise StudyKeyError(".".join(key_path), message)
    if is_variant(key_path) and not is_last and (hint := difflib.get_close_matches(key, base, 1)):
        message = (
            f"there is no such variant; did you mean {hint[0]}? To add it, first set it to {{}}"
        )
        raise StudyKeyError(".".join(key_path), message)


def _build_layer(base: Any, key_path: KeyPath, parts: KeyPath, read_value: ValueReader) -> Any:
    """Return the layer that sets the keys `parts` inside `base`, which is at `key_path`."""
    if not parts:
        return read_value(key_path)
    if isinstance(base, list):
        if not re.fullmatch(_INDEX, parts[0]) or not -len(base) <= int(parts[0]) < len(base):
            message = f"this is a list of {len(base)}, and {parts[0]} is not an index in it"
            raise StudyKeyError(".".join(key_path), message)
        items, index, item_path = list(base), int(parts[0]), (*key_path, parts[0])
        layer = _build_layer(base[index], item_path, parts[1:], read_value)
        items[index] = merge_settings(base[index], layer, item_path) if parts[1:] else layer
        return items
    if find_section(key_path) and not isinstance(base, dict | None):
        message = f"this is {base!r:.80}, which has no key {parts[0]}; set it as a whole"
        raise StudyKeyError(".".join(key_path), message)
    base = get_mapping(base)
    count = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in base), 1)
    key = read_key(".".join(parts[:count]))
    value = _build_layer(base.get(key), (*key_path, key), parts[count:], read_value)
    if key not in base:
        _check_new_key(base, (*key_path, key), count == len(parts), value)
    return {key: value}


def apply_override(
    settings: dict[str, Any], text: str
) -> tuple[dict[str, Any], dict[KeyPath, dict[str, Any]]]:
    """Return `settings` with the override `text`, and the layer of each full key that it set."""
    key, equals, raw_value = text.partition("=")
    parts, source = (
        (*re.sub(rf"\[({_INDEX})]", r".\1", key).strip().split("."),),
        f"override {text}",
    )
    if not equals or not all(parts) or len(parts) > yaml_reader.MAX_DEPTH:
        raise StudyError(f"{text}: an override is KEY=VALUE, like seeds=[0,1]")

    def read_value(key_path: KeyPath) -> Any:
        value = yaml_reader.read_value(raw_value, source, key_path, classify_key)
        is_condition = is_short and key_path[2:-1] == ("across",) and parts[1] != "across"
        return [value] if is_condition and not isinstance(value, list | None) else value

    stages, layers = get_mapping(settings, "stages"), {}
    is_short = len(parts) > 1 and parts[0] in stages and parts[0] not in Study.model_fields
    try:
        if not is_short and parts[0] not in Study.model_fields:
            raise StudyKeyError(parts[0], _describe_unknown_key(parts[0], stages))
        key_paths = _expand_short_key(parts, stages[parts[0]], read_value) if is_short else [parts]
        for key_path in key_paths:
            layer = _build_layer(settings, (), key_path, read_value)
            if raw_value.strip() == "{}":  # It replaces the mapping, since merging changes nothing.
                settings = _clear_mapping(settings, key_path)
            settings = merge_settings(settings, layer)
            layers[key_path] = layer
    except StudyKeyError as error:
        raise StudyError(f"{source}: {error}") from None
    return settings, layers


def _clear_mapping(settings: Any, key_path: KeyPath) -> Any:
    """Return `settings` with an empty mapping at `key_path`, if it has that key."""
    if not key_path:
        return {}
    if key_path[0] not in get_mapping(settings):
        return settings
    return settings | {key_path[0]: _clear_mapping(settings[key_path[0]], key_path[1:])}


def _describe_unknown_key(key: str, stages: dict[str, Any]) -> str:
    """Return the error message for an override that starts with neither a study key nor a stage."""
    owners = [
        f"{name}.{key}"
        for name, stage in stages.items()
        if _find_owners(stage, [(), *list_variants(stage).values()], key)
    ]
    if owners:
        return f"name the parameter's stage too: {' or '.join(owners)}"
    if key in stages:
        return f"name a parameter of this stage, or write stages.{key}"
    return f"unknown key; {suggest_name(key, [*Study.model_fields, *stages])}"
