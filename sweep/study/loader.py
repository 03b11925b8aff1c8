"""Read study and site files, with `extends` and overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slurm.site import Site
from sweep.errors import StudyError, StudyKeyError, suggest_name
from sweep.study import yaml_reader
from sweep.study.key_paths import classify_key, convert_number_keys
from sweep.study.merging import merge_settings
from sweep.study.override_reach import (
    check_layer_reaches_variants,
    check_seed_reach,
    describe_reach,
    describe_similar_names,
)
from sweep.study.overrides import apply_override
from sweep.study.schema import Study
from sweep.study.validation import add_source_location, validate_model
from sweep.study.yaml_reader import KeyPath, SourceLocations, ValueKind


def _resolve_data_path(layer: dict[str, Any], directory: Path) -> None:
    """Make a relative data path absolute. Anything else may be a name that `prepare` knows."""
    if isinstance(layer.get("data"), str):
        path = directory / Path(layer["data"]).expanduser()
        if path.exists():
            layer["data"] = str(path.resolve())


def _find_study_file(
    name: str | Path, directory: Path, presets: Mapping[str, Path], error_prefix: str = ""
) -> Path:
    path = directory / Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in presets:
        return presets[str(name)]
    hint = f"; {suggest_name(str(name), presets)}" if presets and not Path(name).suffix else ""
    raise StudyError(f"{error_prefix}no study file or preset is called {name}{hint}")


def _read_layers(
    path: Path, presets: Mapping[str, Path], chain_paths: tuple[Path, ...] = ()
) -> tuple[dict[str, Any], SourceLocations, tuple[Path, ...]]:
    """Return the settings of `path` over those it extends, their locations, and all the files."""
    if path.resolve() in chain_paths:
        chain = " -> ".join(file.name for file in (*chain_paths, path))
        raise StudyError(f"{path}: extends forms a cycle: {chain}")
    if len(chain_paths) >= yaml_reader.MAX_DEPTH:
        raise StudyError(f"{path}: extends is nested more than {yaml_reader.MAX_DEPTH} deep")
    layer, locations = yaml_reader.read_mapping(path, classify_key)
    layer.setdefault("name", path.stem)
    _resolve_data_path(layer, path.parent)
    if (parent := layer.pop("extends", None)) is None:
        return layer, locations, (path,)
    if not Path(str(parent)).suffix and (path.parent / f"{parent}.yaml").is_file():
        parent = parent if parent in presets else f"{parent}.yaml"
    error_prefix, chain_paths = f"{locations['extends']}: extends: ", (*chain_paths, path.resolve())
    base_path = _find_study_file(str(parent), path.parent, presets, error_prefix)
    base, base_locations, base_paths = _read_layers(base_path, presets, chain_paths)
    settings = merge_settings(base, layer)
    with add_source_location(locations):
        check_layer_reaches_variants(layer, settings)
    return settings, base_locations | locations, (path, *base_paths)


def load_study(
    source: str | Path,
    overrides: Sequence[str] = (),
    *,
    data: str | Path | None = None,
    presets: Mapping[str, Path] | None = None,
) -> Study:
    """Load a study file or a preset, and apply overrides to it.

    Args:
        source: The path of a YAML file, or a key of `presets`.
        overrides: Strings of the form `KEY=VALUE`, with a dotted key and a YAML value. The key of
            a parameter may be short: `STAGE.NAME` or `STAGE.VARIANT.NAME`.
        data: A replacement for the study's `data`.
        presets: The study file of each name that `source` and `extends` may use.

    Returns:
        The study. Its stage functions are imported and checked later, by `plan` or `run`.

    Raises:
        StudyError: A file is unreadable, or a key or an override is invalid.
    """
    presets = presets or {}
    path = _find_study_file(source, Path(), presets)
    settings, locations, paths = _read_layers(path, presets)
    study = create_study(settings, locations, overrides, data)
    directories = tuple(p.parent.resolve() for p in paths if p not in presets.values())
    study._directories = directories or (Path.cwd(),)
    study._files = tuple(p.resolve() for p in paths)
    return study


def create_study(
    settings: dict[str, Any],
    locations: SourceLocations,
    overrides: Sequence[str],
    data: str | Path | None,
) -> Study:
    """Return the study keys `settings` as a `Study`, after `overrides` and a replacement `data`."""
    applied = []
    for text in overrides:
        previous, (settings, layers) = settings, apply_override(settings, text)
        notes = [n for layer in layers.values() for n in describe_similar_names(layer, previous)]
        applied.append((text, list(layers.values()), notes))
        for key_path, layer in layers.items():
            keys = [".".join(key_path[: index + 1]) for index in range(len(key_path))]
            locations = dict.fromkeys(keys, f"override {text}") | locations
            locations[keys[-1]] = f"override {text}"
            if "data" in layer:
                _resolve_data_path(settings, Path())
    if data is not None:
        settings["data"], locations["data"] = str(data), "--data"
        _resolve_data_path(settings, Path())
    with add_source_location(locations):
        study = validate_model(Study, convert_number_keys(settings))
    study._locations = locations
    for text, set_layers, notes in applied:  # A later override can change an earlier one's reach.
        with add_source_location({"": f"override {text}"}):
            notes += describe_reach(set_layers, settings)
            if any(layer.get("seeds") for layer in set_layers):
                check_seed_reach(study)
        key = text.partition("=")[0]  # The value may be a secret.
        study._override_notes += tuple(f"override {key}: {note}" for note in notes)
    return study


def apply_overrides(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the study keys `settings` with each `KEY=VALUE` of `overrides` merged in."""
    for text in overrides:
        settings, _ = apply_override(settings, text)
    converted: dict[str, Any] = convert_number_keys(settings)
    return converted


def _classify_site_key(key_path: KeyPath) -> ValueKind:
    return "flag" if any(key.endswith("flags") for key in key_path[:-1]) else "text"


def _remove_nulls(settings: dict[str, Any], key_path: KeyPath = ()) -> dict[str, Any]:
    """Return a site's `settings` without the keys that have no value, which keep their default."""
    remaining = {}
    for key, value in settings.items():
        path = (*key_path, key)
        if value is not None:
            remaining[key] = _remove_nulls(value, path) if isinstance(value, dict) else value
        elif _classify_site_key(path) == "flag":
            raise StudyKeyError(".".join(path), "give the flag a value, or true or false")
    return remaining


def load_site(path: str | Path) -> Site:
    """Load a site file.

    Args:
        path: The path of the YAML file.

    Returns:
        The cluster's settings, for the `site` argument of `run` and `plan`.

    Raises:
        StudyError: The file is unreadable, or a key is invalid.
    """
    settings, locations = yaml_reader.read_mapping(Path(path).expanduser(), _classify_site_key)
    with add_source_location(locations):
        return validate_model(Site, _remove_nulls(settings))
