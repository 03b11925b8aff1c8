"""The description of a source that `fsaug data` prints."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsaug.data.contact_sheets import write_sheet
from fsaug.data.imageset import ImageSet, load
from fsaug.data.preparation import prepare_with_diagnostics, resolve_source
from fsaug.data.splits import count_validation_images

_MAX_CLASS_COUNT = 50
_MAX_ROW_LENGTH = 12
_MAX_NOTE_COUNT = 20


def describe_source(source: str, sheet_path: Path) -> str:
    """Decode `source`, write its contact sheet, and return its classes, counts and problems."""
    is_path = source and Path(source).exists()
    if is_path and sheet_path.resolve().is_relative_to(Path(source).resolve()):
        raise ValueError(f"--sheet {sheet_path} is inside {source}; give a path outside it")
    directory, diagnostics = prepare_with_diagnostics(resolve_source(source))
    data = load(directory)
    counts = np.bincount(data.labels)
    labels = _select_evenly(np.arange(len(counts)), _MAX_CLASS_COUNT)
    indices = [_select_evenly(np.flatnonzero(data.labels == c), _MAX_ROW_LENGTH) for c in labels]
    write_sheet(
        sheet_path, [data.images[i] for i in indices], [data.class_names[c] for c in labels]
    )

    _, channels, height, width = data.images.shape
    size_range = " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
    problems = diagnostics.problems + [
        f"{data.class_names[label]}: one image, too few for a target class"
        for label in np.flatnonzero(counts == 1)
    ]
    lines = [
        f"{source}: {diagnostics.kind}",
        f"{len(data.labels):,} {'grey' if channels == 1 else 'colour'} images at {width}×{height}",
        f"{len(counts):,} classes of {size_range} images",
        f"The smallest class allows k up to {count_validation_images(int(counts.min()))}",
        *_format_class_table(data.class_names, counts),
        *(_format_section("Problems", problems) or ["", "No problems found"]),
        *_format_section("Notes", _describe_duplicates(data) + diagnostics.notes, _MAX_NOTE_COUNT),
        "",
        f"Contact sheet of {len(labels)} classes: {sheet_path}",
        f"Decoded copy: {directory}",
    ]
    return "\n".join(map(escape_unprintable, lines))


def escape_unprintable(text: str) -> str:
    """Escape control characters, which a file name may contain and a terminal would interpret."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _select_evenly(items: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced elements of `items`."""
    return items[np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)]


def _format_class_table(class_names: Sequence[str], counts: np.ndarray) -> list[str]:
    is_truncated = len(class_names) > _MAX_CLASS_COUNT
    labels = np.argsort(counts, kind="stable") if is_truncated else np.arange(len(class_names))
    rows = [f"{label:6}  {counts[label]:7,}  {class_names[label]}" for label in labels]
    title = f"Classes{', smallest first' if is_truncated else ''}: number, images, name"
    return _format_section(title, rows, _MAX_CLASS_COUNT)


def _describe_duplicates(data: ImageSet) -> list[str]:
    """Return one note about the duplicate images, or none if there are no duplicates."""
    copies = np.flatnonzero(data.originals != np.arange(len(data.originals)))
    if len(copies) == 0:
        return []
    conflict_count = np.sum(data.labels[copies] != data.labels[data.originals[copies]])
    return [
        f"duplicate images: {len(copies):,}, of which {conflict_count:,} under another label "
        f"(first: image {copies[0]} repeats {data.originals[copies[0]]}); "
        "a split keeps one copy of each"
    ]


def _format_section(title: str, items: list[str], max_count: int | None = None) -> list[str]:
    """Return a blank line, `title` and the first `max_count` items; no lines if there are none."""
    lines = items[:max_count]
    if len(lines) < len(items):
        lines.append(f"... and {len(items) - len(lines):,} more")
    return ["", title, *(f"  {line}" for line in lines)] if items else []
