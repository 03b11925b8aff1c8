"""Reader of IDX files: EMNIST, which stores each image transposed, and MNIST-like data sets."""

import gzip
import math
import re
import string
import struct
from collections.abc import Sequence

import numpy as np

from fsaug.data import limits, pixels
from fsaug.data.readers.decoded import DecodedSource, encode_labels
from fsaug.data.source_files import SourceFile, prefix_errors_with_path

_FILE_NAME = re.compile(
    r"(?P<dataset>.*?)[-_.]?(?P<part>train|test|t10k)?[-_.]?(?P<role>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)?"
)
_PAPER_DATASET = "emnist-balanced"
_BALANCED_CLASS_NAMES = string.digits + string.ascii_uppercase + "abdefghnqrt"
"""Used without a mapping file, which torchvision deletes when it extracts EMNIST."""
_UINT8_MAGIC = b"\0\0\x08"

type _DatasetFiles = dict[tuple[str, str], SourceFile]
"""The files of one data set, by part ("train", "test" or "") and role ("images" or "labels")."""


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the IDX files, and if there are any, the label mapping files."""
    regular_files = [file for file in files if not file.is_directory]
    arrays = [file for file in regular_files if _FILE_NAME.fullmatch(file.path.name.lower())]
    return [*arrays, *filter(_is_mapping, regular_files)] if arrays else []


def decode_files(files: Sequence[SourceFile]) -> DecodedSource:
    """Decode one data set, with its train images before its test images."""
    selected = select_files(files)
    name, dataset_files = _choose_dataset(selected)
    parts = [part for part in ("train", "", "test") if any(key[0] == part for key in dataset_files)]
    pairs = [_read_part(dataset_files, part) for part in parts]
    is_emnist = name.startswith("emnist")
    upright_images = [images.swapaxes(1, 2) if is_emnist else images for images, _ in pairs]
    images = np.concatenate([pixels.resize_images(part[:, None]) for part in upright_images])
    labels = np.concatenate([labels for _, labels in pairs])
    if mapping_file := _find_mapping(selected, name):
        with prefix_errors_with_path(mapping_file):
            classes = encode_labels(labels, _read_mapping(mapping_file))
    else:
        has_balanced_classes = is_emnist and len(np.unique(labels)) == len(_BALANCED_CLASS_NAMES)
        classes = encode_labels(labels, _BALANCED_CLASS_NAMES if has_balanced_classes else None)
    problems = []
    if parts in (["train"], ["test"]):
        problems.append(f"only the {parts[0]} files are here; the paper pools train and test")
    kind = f"IDX files of {name}, transposed to upright" if is_emnist else "IDX files"
    return DecodedSource(kind, images, *classes, problems)


def _is_mapping(file: SourceFile) -> bool:
    return file.path.name.lower().endswith("mapping.txt")


def _choose_dataset(files: Sequence[SourceFile]) -> tuple[str, _DatasetFiles]:
    """Return the name and files of the only data set, or of Balanced among EMNIST's splits."""
    datasets: dict[str, _DatasetFiles] = {}
    conflicting_directories: set[str] = set()
    # A file may exist both extracted and in an archive; the copies are equivalent.
    for file in sorted(files, key=lambda file: (file.in_archive, file.path)):
        if match := _FILE_NAME.fullmatch(file.path.name.lower()):
            key = ((match["part"] or "").replace("t10k", "test"), match["role"])
            first = datasets.setdefault(match["dataset"], {}).setdefault(key, file)
            # MNIST and Fashion-MNIST have the same file names, in different directories.
            if not match["dataset"] and first.path.parent != file.path.parent:
                conflicting_directories |= {str(first.path.parent), str(file.path.parent)}
    if _PAPER_DATASET in datasets and all(name.startswith("emnist") for name in datasets):
        return _PAPER_DATASET, datasets[_PAPER_DATASET]
    if len(datasets) > 1 or conflicting_directories:
        names = sorted(conflicting_directories or (name or "MNIST" for name in datasets))
        raise ValueError(
            f"{files[0]} is one of several IDX data sets here ({', '.join(names)}). "
            "Give a directory that holds only one"
        )
    return datasets.popitem()


def _read_part(files: _DatasetFiles, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of `part`."""
    for role, other_role in (("images", "labels"), ("labels", "images")):
        if (part, role) not in files:
            raise ValueError(
                f"{files[part, other_role]}: its {role} file is missing. "
                "Put both in one directory and give that directory's path"
            )
    images, labels = _read_array(files[part, "images"], 3), _read_array(files[part, "labels"], 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{files[part, 'images']} has {len(images):,} images but {files[part, 'labels']} has "
            f"{len(labels):,} labels. Take both files from the same data set"
        )
    return images, labels


def _read_array(file: SourceFile, ndim: int) -> np.ndarray:
    """Read a uint8 array of `ndim` dimensions from an IDX file, which may be gzipped."""
    with prefix_errors_with_path(file), file.open() as raw:
        stream = gzip.GzipFile(fileobj=raw) if file.path.suffix.lower() == ".gz" else raw
        header = stream.read(4 + 4 * ndim)
        if len(header) < 4 + 4 * ndim:
            raise EOFError("it ends inside its header")
        if header[:4] != _UINT8_MAGIC + bytes([ndim]):
            raise ValueError(
                f"not an IDX file of unsigned bytes in {ndim} dimensions. "
                "If it is compressed, end its name in .gz"
            )
        shape = struct.unpack(f">{ndim}I", header[4:])
        limits.check_array(shape, 1)
        if not (size := math.prod(shape)):
            raise ValueError("it is empty")
        content = stream.read(size + 1)  # reading past the end makes gzip verify its checksum
        if len(content) != size:
            raise EOFError(f"its length is not the {size:,} bytes that its header declares")
        return np.frombuffer(content, np.uint8).reshape(shape)


def _find_mapping(files: Sequence[SourceFile], dataset_name: str) -> SourceFile | None:
    """Return the mapping file named after the data set, or else the only one, or else None."""
    mappings = {file.path.name.lower(): file for file in files if _is_mapping(file)}
    if len(mappings) == 1:
        return mappings.popitem()[1]
    return mappings.get(f"{dataset_name}-mapping.txt")


def _read_mapping(file: SourceFile) -> dict[int, str]:
    """Read class names from lines of a label and a character code. Further codes are ignored."""
    names: dict[int, str] = {}
    for line_number, line in enumerate(file.read_lines(), 1):
        if not line.strip():
            continue
        try:
            label, code, *_ = map(int, line.split())
            character = chr(code)
            if label in names or not character.isprintable():
                raise ValueError
        except ValueError, OverflowError:
            raise ValueError(
                f"line {line_number} is {line[:40]!r}. Each line needs a unique label and a "
                "character code, such as '10 65'"
            ) from None
        names[label] = character
    return names
