"""Merge a layer of study keys, from an extending file or an override, into a study."""

from typing import Any

from sweep.study.key_paths import (
    ALGORITHM_KEYS,
    PARAMETER_SECTIONS,
    find_section,
    get_mapping,
    is_group,
    is_stage,
    is_variant,
    list_parameter_names,
)
from sweep.study.yaml_reader import KeyPath


def _list_prefixes(name: str) -> list[str]:
    """Return the dotted names that `name` is nested in, and then `name`."""
    parts = name.split(".")
    return [".".join(parts[: index + 1]) for index in range(len(parts))]


def _remove_names(group: dict[str, Any], names: set[str], prefix: str = "") -> dict[str, Any]:
    """Return `group`, whose dotted names start with `prefix`, without the parameters `names`."""
    remaining = {}
    for key, value in group.items():
        if not names.isdisjoint(_list_prefixes(f"{prefix}{key}")):
            continue
        if not is_group(value):
            remaining[key] = value
        elif rest := _remove_names(value, names, f"{prefix}{key}."):
            remaining[key] = rest
    return remaining


def _remove_replaced_parameters(part: dict[str, Any], layer: dict[str, Any]) -> None:
    """Remove from the stage or variant `part` what would conflict with or shadow `layer`.

    That is each parameter that `layer` sets in another section, or under another key of the same
    section: `model.depth` conflicts with a new `model`, and shadows one under an earlier `model`.
    """
    for section in PARAMETER_SECTIONS:
        if not isinstance(entries := part.get(section), dict):
            continue
        others = (other for other in PARAMETER_SECTIONS if other != section)
        names, new_entries = set(list_parameter_names(layer, *others)), get_mapping(layer, section)
        new_names, part[section] = set(list_parameter_names(layer, section)), {}
        for key, value in entries.items():
            if new_names.isdisjoint(_list_prefixes(key)[:-1]):
                part[section] |= _remove_names({key: value}, names)
            if key in new_entries:
                names.update(list_parameter_names({section: {key: new_entries[key]}}))


def _has_other_keys(base: Any, layer: Any) -> bool:
    are_mappings = isinstance(base, dict) and isinstance(layer, dict)
    return not are_mappings or base.keys() != layer.keys()


def merge_settings(base: Any, layer: Any, key_path: KeyPath = ()) -> Any:
    """Return `base` with `layer` merged in. Both are at `key_path` in the study."""
    section = find_section(key_path)
    if not isinstance(layer, dict):
        return layer
    is_parameter = find_section(key_path[:-1]) is not None
    if is_parameter and not is_group(layer) and (section == "space" or not layer):
        return layer
    merged = dict(base) if isinstance(base, dict) else {}
    if is_stage(key_path) or is_variant(key_path):
        _remove_replaced_parameters(merged, layer)
    for key, value in layer.items():
        is_algorithm = is_stage(key_path) and key in ALGORITHM_KEYS
        if value is None and section != "params" and (section or key in merged):
            merged.pop(key, None)
        elif is_algorithm and _has_other_keys(merged.get(key), value):
            merged[key] = value
        else:
            merged[key] = merge_settings(merged.get(key), value, (*key_path, key))
    return merged
