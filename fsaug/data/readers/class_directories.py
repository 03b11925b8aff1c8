"""Reader of image files whose classes are their directories, or are listed in CSV files."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from fsaug.data.duplicates import find_copies
from fsaug.data.readers import image_files, label_tables
from fsaug.data.readers.class_names import merge_spellings
from fsaug.data.readers.decoded import DecodedSource, encode_labels
from fsaug.data.readers.directory_layout import DirectoryLayout, infer_layout
from fsaug.data.readers.image_files import ImageReader, is_image, is_unsupported_image
from fsaug.data.source_files import SourceFile
from fsaug.data.value_ranges import describe_ranges

_MAX_LISTED_PER_DIRECTORY = 3


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the image files and the tables that may list their labels."""
    return image_files.select_files(files) + list(filter(label_tables.is_table, files))


def decode_files(files: Sequence[SourceFile]) -> DecodedSource:
    """Decode the images in order of class and path, omitting unusable ones and copies."""
    layout = infer_layout([file.path for file in files if is_image(file)])
    candidates = [file for file in files if is_image(file) or is_unsupported_image(file)]
    kind, class_names, problems = _assign_classes(files, candidates, layout)
    reader = ImageReader()
    reader.read_files([file for file in candidates if file.path in class_names])
    if not reader.paths:
        raise ValueError(
            f"{files[0].disk_path}: no usable image is in a class directory, as in cats/1.png, or "
            "in a CSV file of file names and labels. "
            f"First problem: {(reader.problems + problems)[0]}"
        )
    paths = sorted(reader.paths, key=lambda path: (class_names[path], path))
    images = reader.stack_images(paths)
    notes = describe_ranges(reader.value_ranges) + [
        f"{file.path}: ignored (not named like an image)"
        for file in files
        if not (file.is_directory or is_image(file) or is_unsupported_image(file))
        and not (label_tables.is_table(file) and kind == "label table")
    ]

    # Copies are removed before any split, so that adding "1 copy.png" changes no result.
    originals = find_copies(images)
    is_original = originals == np.arange(len(images))
    for index in np.flatnonzero(~is_original):
        path, original = paths[index], paths[originals[index]]
        is_exact = np.array_equal(images[index], images[originals[index]])
        relation = "same pixels as" if is_exact else "a re-encoded or resized duplicate of"
        message = f"{path}: left out ({relation} {original}"
        if class_names[path] == class_names[original]:
            notes.append(f"{message})")
        else:
            problems.append(f"{message}, which is in another class)")
    paths = [path for path, is_kept in zip(paths, is_original, strict=True) if is_kept]
    labels, classes = encode_labels(np.array([class_names[path] for path in paths]))
    if kind != "label table":
        problems += _describe_empty_classes(files, layout, paths)
        nested = [p for p in paths if p.parent != layout.find_class_directory(p.parent)]
        notes += [f"images in subfolders count towards the class above: {p}" for p in nested[:1]]
    return DecodedSource(
        kind + (", with train, validation and test pooled" if layout.has_splits else ""),
        images[is_original],
        labels,
        classes,
        sorted(problems + reader.problems),
        sorted(notes),
        large_images=reader.iter_large_images(paths),
        value_ranges=reader.value_ranges,
    )


def _assign_classes(
    files: Sequence[SourceFile], images: Sequence[SourceFile], layout: DirectoryLayout
) -> tuple[str, dict[PurePosixPath, str], list[str]]:
    """Return the kind of the source, the class name of each labelled image, and the problems.

    Tables give the classes if there are not two class directories.
    """
    paths, tables = [file.path for file in images], list(filter(label_tables.is_table, files))
    directories = {
        parent: layout.find_class_directory(parent) for parent in {p.parent for p in paths}
    }
    labels = {p: (d.name, str(d.parent)) for p in paths if (d := directories[p.parent])}
    kind, reason, problems = "class folders", "not in a class folder", list(layout.problems)
    if tables and len({name for name, _ in labels.values()}) > 1:
        problems += _describe_conflict(tables, labels)
    elif tables and (listed := label_tables.read_labels(tables, paths)).labels:
        kind, reason = "label table", "no table gives a label"
        labels, problems = listed.labels, listed.problems
    unlabelled = defaultdict(list)
    for path in paths:
        if path not in labels:
            unlabelled[path.parent].append(path)
    for directory, members in unlabelled.items():
        if len(members) > _MAX_LISTED_PER_DIRECTORY:
            problems.append(f"{directory}/: {len(members):,} images left out ({reason})")
        else:
            problems += [f"{path}: left out ({reason})" for path in members]
    names, origins = ([label[part] for label in labels.values()] for part in (0, 1))
    names, name_problems = merge_spellings(names, origins)
    return kind, dict(zip(labels, names, strict=True)), problems + name_problems


def _describe_conflict(
    tables: Sequence[SourceFile], labels: dict[PurePosixPath, tuple[str, str]]
) -> list[str]:
    """Return a problem if `tables` give several labels to the images of one class directory."""
    with contextlib.suppress(ValueError):  # beside class directories, a table may hold anything
        first_labels: dict[str, str] = {}
        for path, (label, table) in label_tables.read_labels(tables, labels).labels.items():
            if first_labels.setdefault(labels[path][0], label) != label:
                return [
                    f"the directories are read as the classes, but {table} gives several labels "
                    f"to the images of {labels[path][0]}. To use its labels, move all images "
                    "into one directory"
                ]
    return []


def _describe_empty_classes(
    files: Sequence[SourceFile], layout: DirectoryLayout, kept_paths: list[PurePosixPath]
) -> list[str]:
    """Return a problem for each class whose directories contain none of `kept_paths`."""

    def list_names(directories: set[PurePosixPath]) -> set[str]:
        found = map(layout.find_class_directory, directories)
        return {directory.name.strip() for directory in found if directory}

    names = list_names({file.path if file.is_directory else file.path.parent for file in files})
    empty = names - list_names({path.parent for path in kept_paths})
    return [f"{name}: class left out (no usable image)" for name in empty]
