"""The parameters that a stage and its variants state, by dotted name."""

from collections.abc import Iterator
from typing import Any

from sweep.errors import StudyKeyError
from sweep.planning.nested_values import ParameterPath, format_path, is_index, iter_leaves
from sweep.study.schema import Variant


def iter_parameters(section: dict[str, Any]) -> Iterator[tuple[ParameterPath, Any]]:
    """Yield the path and value of each leaf. Only in a top-level key does a dot separate levels."""
    for name, value in section.items():
        yield from iter_leaves(value, tuple(name.split(".")))


def find_literal_paths(part: Variant, key: str) -> dict[str, ParameterPath]:
    """Return, by dotted name, each path of `part` that splitting the name would not give."""
    paths: dict[str, ParameterPath] = {}
    for section, entries in (("params", part.params), ("space", part.space)):
        for top_name, value in entries.items():
            leaf_paths = [path for path, _ in iter_parameters({top_name: value})]
            if section == "space":  # The last key may be a sampler's kind.
                leaf_paths += [path[:-1] for path in leaf_paths if len(path) > 1]
            entry_paths: dict[str, ParameterPath] = {}
            for path in leaf_paths:
                if entry_paths.setdefault(name := format_path(path), path) != path:
                    message = "two nested keys have this dotted name; rename one"
                    raise StudyKeyError(f"{key}.{section}.{name}", message)
            paths |= {n: path for n, path in entry_paths.items() if list(path) != n.split(".")}
    return paths


def collect_parameters(
    part: Variant, across: dict[str, Any], key: str
) -> dict[str, tuple[str, Any]]:
    """Return the section and value of each parameter of `part`. A duplicate is an error."""
    space = part.space
    if space:
        from sweep.planning import ray_tune

        space = ray_tune.read_space(space, f"{key}.space")
    parameters: dict[str, tuple[str, Any]] = {}
    fixed = {format_path(path): value for path, value in iter_parameters(part.params)}
    sections = {"params": fixed, "across": across, "space": space}
    for section, entries in sections.items():
        for name, entry in entries.items():
            if name in parameters:
                message = f"it is under {parameters[name][0]} as well"
                raise StudyKeyError(f"{key}.{section}.{name}", message)
            parameters[name] = section, entry
    return parameters


def merge_parameters(
    common: dict[str, tuple[str, Any]],
    overrides: dict[str, tuple[str, Any]],
    paths: dict[str, ParameterPath],
    origins: dict[str, str],
) -> dict[str, tuple[str, Any]]:
    """Return a stage's `common` parameters with a variant's `overrides`.

    Raises:
        StudyKeyError: One parameter is nested in another, so that one of the two would be lost.
    """
    parameters = common | overrides
    names = {tuple(map(str, paths.get(name) or name.split("."))): name for name in parameters}
    for path, name in names.items():
        for length in range(1, len(path)):
            if (outer_name := names.get(path[:length])) is None:
                continue
            section, outer = parameters[outer_name]
            if outer_name in overrides and name not in overrides:
                del parameters[name]
                break
            is_replaced = name in overrides and outer_name not in overrides
            is_item = isinstance(outer, list | tuple) and is_index(path[length])
            is_empty = outer is None or (isinstance(outer, dict) and not outer)
            if section != "params" or not (is_replaced or is_item or is_empty):
                message = f"it is inside {outer_name}, which {origins[outer_name]} sets as a whole"
                raise StudyKeyError(f"{origins[name]}.{name}", message)
            parameters[name] = parameters.pop(name)  # It must be set after the outer one.
    return parameters
