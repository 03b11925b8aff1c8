"""The sample file: generated images in HDF5, readable with plain h5py.

    images, labels                    uint8 N×C×H×W and int64 N
    held_out/images, held_out/labels  optional further images, which no head is trained on
    classes                           the labels that occur, in the order in which rows cycle
    class_names                       strings, indexed by label
    attributes                        format_version, and provenance as JSON

Rows cycle through `classes`, so the first n × len(classes) rows hold n images of each.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

FORMAT_VERSION = 1
SAMPLES_FILE, SHEET_FILE = "samples.h5", "sheet.png"  # in a trial's directory

type SampleChunks = Iterable[tuple[np.ndarray, np.ndarray]]
"""Batches of uint8 n×C×H×W images and their int64 labels."""


def write_samples(
    path: Path,
    samples: SampleChunks,
    held_out: SampleChunks,
    classes: Sequence[int],
    class_names: Sequence[str],
    provenance: Mapping[str, Any],
) -> None:
    """Write a sample file, one batch at a time.

    Args:
        path: The HDF5 file to create or overwrite.
        samples: Batches of uint8 n×C×H×W images and their int64 labels. The labels must cycle
            through `classes`.
        held_out: Batches in the same form that no head is trained on. May be empty.
        classes: The labels that occur.
        class_names: The name of every class of the data set, indexed by label.
        provenance: JSON-serialisable metadata about the origin of the images.

    Raises:
        OSError: `path` cannot be written.
    """
    # Shared file systems may not support locks, and no process reads the file during the write.
    with h5py.File(path, "w", locking=False) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["provenance"] = json.dumps(provenance, sort_keys=True)
        file["classes"] = np.asarray(classes, dtype=np.int64)
        file["class_names"] = np.asarray(class_names, dtype=h5py.string_dtype())
        _append_chunks(file, samples)
        _append_chunks(file.create_group("held_out"), held_out)


def _append_chunks(group: h5py.Group, chunks: SampleChunks) -> None:
    """Append `chunks` to the datasets `images` and `labels` of `group`, creating them if needed."""
    for chunk in chunks:
        for name, rows in zip(("images", "labels"), chunk, strict=True):
            if name not in group:
                shape = rows.shape[1:]
                group.create_dataset(
                    name, (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=(64, *shape)
                )
            dataset = group[name]
            dataset.resize(len(dataset) + len(rows), axis=0)
            dataset[-len(rows) :] = rows


@contextlib.contextmanager
def open_samples(path: Path) -> Iterator[h5py.File]:
    """Open a sample file for reading. Raise ValueError if it has another format version."""
    # Through a file object, HDF5 takes no lock, which shared file systems may not support. Unlike
    # `locking=False`, that does not conflict with other handles of the file in this process.
    with Path(path).open("rb", buffering=0) as stream, h5py.File(stream, "r") as file:
        if (version := file.attrs.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}; this fsaug reads {FORMAT_VERSION}"
            )
        yield file


def read_classes(path: Path) -> tuple[list[int], list[str]]:
    """Return the labels that occur in a sample file, and the class names indexed by label."""
    with open_samples(path) as file:
        return file["classes"][:].tolist(), list(file["class_names"].asstr())


def read_provenance(path: Path) -> dict[str, Any]:
    """Return the `provenance` that was passed to `write_samples`."""
    with open_samples(path) as file:
        return json.loads(file.attrs["provenance"])


def read_samples(
    path: Path, per_class: int | None = None, held_out: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Read images and labels from a sample file.

    Args:
        path: The sample file.
        per_class: How many images of each class to read, from the start. None reads all.
        held_out: Whether to read the held-out images instead of the training images.

    Returns:
        The uint8 N×C×H×W images and their int64 labels.

    Raises:
        ValueError: The file has too few images, or another format version.
    """
    with open_samples(path) as file:
        group = file["held_out"] if held_out else file
        if "labels" not in group:
            raise ValueError(f"{path} holds no {'held-out images' if held_out else 'images'}")
        stored_count = len(group["labels"]) // len(file["classes"])
        if per_class is not None and per_class > stored_count:
            raise ValueError(f"{path} holds {stored_count} images a class, not {per_class}")
        rows = slice((stored_count if per_class is None else per_class) * len(file["classes"]))
        return group["images"][rows], group["labels"][rows]
