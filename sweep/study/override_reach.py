"""Find the variants that a layer of settings reaches, since a variant's own value wins."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sweep.errors import StudyKeyError
from sweep.study.key_paths import get_mapping, is_within, list_parameter_names, list_variants
from sweep.study.schema import SEED, Study

_SAMPLE_COUNT = "samples:"
"""Stands for the key `samples`. The colon tells a key from the name of a parameter."""


def _list_names(part: dict[str, Any]) -> list[str]:
    """Return what the stage or variant `part` sets, of the settings that a variant can replace."""
    sample_count = [_SAMPLE_COUNT] if part.get("samples") is not None else []
    resources = [f"resources.{key}:" for key in get_mapping(part, "resources")]
    return [*list_parameter_names(part, "params", "space"), *sample_count, *resources]


def _find_reached_variants(layers: list[Any], stage: dict[str, Any]) -> dict[str, set[str]]:
    """Return, for each name that the stage's `layers` set, the variants of `stage` that get it."""
    variants = list_variants(stage)
    own_names = {label: _list_names(get_mapping(stage, *path)) for label, path in variants.items()}
    reached: defaultdict[str, set[str]] = defaultdict(set)
    for layer in layers if variants else ():
        for name in _list_names(get_mapping(layer)):
            reached[name].update(
                label
                for label, names in own_names.items()
                if not any(is_within(name, other) for other in names)
            )
        for label, path in variants.items():
            for name in _list_names(get_mapping(layer, *path)):
                reached[name].add(label)
    return reached


def _iter_reach(
    layers: list[dict[str, Any]], settings: dict[str, Any]
) -> Iterator[tuple[str, str, list[str], list[str]]]:
    """Yield each stage and name that `layers` set, the variants that get it, and the others.

    Raises:
        StudyKeyError: Every variant of the stage has its own value.
    """
    for stage_name, stage in get_mapping(settings, "stages").items():
        labels = list(list_variants(stage))
        stage_layers = [get_mapping(layer, "stages", stage_name) for layer in layers]
        for marked_name, reached in _find_reached_variants(stage_layers, stage).items():
            name, others = marked_name.rstrip(":"), [x for x in labels if x not in reached]
            if not reached:
                for_all = "" if marked_name != name else f"{stage_name}.{name}=VALUE or "
                raise StudyKeyError(
                    f"stages.{stage_name}",
                    f"{name} reaches no variant, since {', '.join(labels)} set their own; "
                    f"use the override {for_all}{stage_name}.{labels[-1]}.{name}=VALUE",
                )
            yield stage_name, name, [label for label in labels if label in reached], others


def check_layer_reaches_variants(layer: dict[str, Any], settings: dict[str, Any]) -> None:
    """Raise StudyKeyError if a value of `layer` has no effect in the merged `settings`."""
    list(_iter_reach([layer], settings))


def _describe_resource_reach(layer: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    stages = get_mapping(settings, "stages")
    for key, value in get_mapping(layer, "resources").items():
        others = [name for name in stages if key in get_mapping(stages, name, "resources")]
        others_in_part = [
            f"{name}'s {label}"
            for name, stage in stages.items()
            for label, path in list_variants(stage).items()
            if name not in others and key in get_mapping(stage, *path, "resources")
        ]
        if value is not None and len(others) == len(stages):
            message = (
                f"it reaches no stage, since each sets its own; use STAGE.resources.{key}=VALUE"
            )
            raise StudyKeyError(f"resources.{key}", message)
        if others or others_in_part:
            yield f"{key} reaches every stage but {', '.join(others + others_in_part)}"


def check_seed_reach(study: Study) -> None:
    """Raise StudyKeyError if no stage of `study` runs on the study's `seeds`."""
    stages = {name: stage for name, stage in study.stages.items() if SEED not in stage.gather}
    if all(stage.seeds for stage in stages.values()):
        keys = [f"stages.{name}.seeds" for name, stage in stages.items() if stage.seeds != "none"]
        hint = f"; set {' or '.join(keys)}" if keys else ""
        raise StudyKeyError("seeds", f"it reaches no stage, since each sets its own{hint}")


def _list_stage_names(stage: Any) -> set[str]:
    """Return the names of the parameters that `stage` or one of its variants states."""
    paths = [(), *list_variants(stage).values()]
    return {name for path in paths for name in list_parameter_names(get_mapping(stage, *path))}


def describe_similar_names(layer: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    """Yield a note for each parameter that `layer` adds to `settings` and may have misspelt."""
    for stage_name, stage_layer in get_mapping(layer, "stages").items():
        known_names = _list_stage_names(get_mapping(settings, "stages", stage_name))
        for name in sorted(_list_stage_names(stage_layer) - known_names):
            for similar_name in difflib.get_close_matches(name, known_names, 1, cutoff=0.8):
                if not is_within(name, similar_name):
                    yield f"{name} is a new parameter of {stage_name}, beside {similar_name}"


def describe_reach(layers: list[dict[str, Any]], settings: dict[str, Any]) -> list[str]:
    """Return which variants and stages of the final `settings` the `layers` of an override reach.

    Raises:
        StudyKeyError: A value reaches none.
    """
    notes = [note for layer in layers for note in _describe_resource_reach(layer, settings)]
    for stage_name, name, reached, others in _iter_reach(layers, settings):
        if name.startswith("resources.") and not others:
            continue
        exception = f", not {', '.join(others)}" if others else ""
        notes.append(f"{name} reaches {stage_name}'s {', '.join(reached)}{exception}")
    return notes
