"""Reader of CIFAR-100's two official formats, "python" and "binary". Train and test are pooled."""

from collections.abc import Sequence

import numpy as np

from fsaug.data import limits
from fsaug.data.readers.decoded import DecodedSource, encode_labels
from fsaug.data.readers.pickle_parser import parse_pickle
from fsaug.data.source_files import SourceFile, prefix_errors_with_path

_BINARY_FILES = ("fine_label_names.txt", "train.bin", "test.bin")
_PYTHON_FILES = ("meta", "train", "test")
_IMAGE_BYTES = 3 * 32 * 32


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the metadata, train and test files of a format of which at least two are present."""
    by_name = {file.path.name: file for file in reversed(files) if not file.is_directory}
    for names in (_BINARY_FILES, _PYTHON_FILES):
        if len(selected := [by_name[name] for name in names if name in by_name]) > 1:
            return selected
    return []


def decode_files(files: Sequence[SourceFile]) -> DecodedSource:
    """Decode the train and test images with their fine labels."""
    selected = select_files(files)
    is_binary = selected[0].path.name in _BINARY_FILES
    expected_names = set(_BINARY_FILES if is_binary else _PYTHON_FILES)
    if missing_names := expected_names - {file.path.name for file in selected}:
        raise ValueError(
            f"{selected[0]}: CIFAR-100's file {missing_names.pop()!r} is missing. "
            "Give the official archive, or extract all of it"
        )
    metadata, *parts = selected
    pairs = []
    for part in parts:
        with prefix_errors_with_path(part):
            limits.check_bytes(part.size)
            pairs.append(_read_binary_part(part) if is_binary else _read_python_part(part))
    rows, labels = map(np.concatenate, zip(*pairs, strict=True))
    with prefix_errors_with_path(metadata):
        limits.check_bytes(metadata.size)
        classes = encode_labels(labels, _read_class_names(metadata, is_binary))
    return DecodedSource("CIFAR-100", rows.reshape(-1, 3, 32, 32), *classes)


def _read_binary_part(file: SourceFile) -> tuple[np.ndarray, np.ndarray]:
    """Read flat images and labels from records of a coarse label, a fine label and RGB planes."""
    with file.open() as stream:
        content = np.frombuffer(stream.read(), np.uint8)
    if len(content) == 0 or len(content) % (2 + _IMAGE_BYTES):
        raise EOFError("it ends inside a record")
    records = content.reshape(-1, 2 + _IMAGE_BYTES)
    return records[:, 2:], records[:, 1]


def _read_python_part(file: SourceFile) -> tuple[np.ndarray, np.ndarray]:
    """Read flat images and labels from a pickled dict."""
    content = parse_pickle(file)
    images, labels = content.get("data"), content.get("fine_labels")
    if not (
        isinstance(images, np.ndarray)
        and isinstance(labels, list)
        and all(type(label) is int for label in labels)
        and images.shape == (len(labels), _IMAGE_BYTES)
    ):
        raise ValueError("no 'data' with matching 'fine_labels'. Give CIFAR-100's official archive")
    return images, np.array(labels)


def _read_class_names(file: SourceFile, is_binary: bool) -> list[str]:
    if is_binary:
        return " ".join(file.read_lines()).split()
    names = parse_pickle(file).get("fine_label_names")
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError("no 'fine_label_names'. Give CIFAR-100's official archive")
    return names
