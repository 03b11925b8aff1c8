"""A decoded data set, and the directory format that stores it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fsaug.data.cache_files import write_atomically
from fsaug.data.value_ranges import IMPLIED_RANGES, ValueRanges

FORMAT_VERSION = 1
MANIFEST_FILE = "imageset.json"
_ARRAY_NAMES = ("images", "labels", "originals")


@dataclass(frozen=True)
class ImageSet:
    """A decoded data set of N labelled images.

    Attributes:
        images: uint8 N×C×32×32, with C = 1 for grey data and 3 for colour.
        labels: int64 N, indices into `class_names`. Every class has at least one image.
        class_names: The name of each class.
        originals: int64 N, the index of the first copy of each image. That is the image's own index
            unless it is a duplicate.
        value_ranges: For "integer" and "float" sources of more than 8 bits, the values that became
            0 and 255. The ranges 0–65535 and 0–1 are implied.
        directory: The directory that it was loaded from, or None.
    """

    images: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    originals: np.ndarray
    value_ranges: ValueRanges = field(default_factory=dict)
    directory: Path | None = None


def hash_array(array: np.ndarray) -> bytes:
    """Return the SHA-256 digest of the elements of `array` in C order."""
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def find_originals(images: np.ndarray) -> np.ndarray:
    """Return, for each image, the index of the first image with the same pixels."""
    first_indices: dict[bytes, int] = {}
    indices = [first_indices.setdefault(hash_array(image), i) for i, image in enumerate(images)]
    return np.array(indices, dtype=np.int64)


def save_image_set(image_set: ImageSet, directory: Path) -> None:
    """Write the arrays, then the manifest. Concurrent writers are safe: they write equal bytes."""
    for name in _ARRAY_NAMES:
        with write_atomically(directory / f"{name}.npy") as file:
            np.save(file, np.ascontiguousarray(getattr(image_set, name)))
    manifest = {"format": FORMAT_VERSION, "class_names": image_set.class_names}
    ranges = {t: r for t, r in image_set.value_ranges.items() if r != IMPLIED_RANGES[t]}
    if ranges:  # Trial ids hash this file, so it has the key only where it is needed.
        manifest["value_ranges"] = ranges
    with write_atomically(directory / MANIFEST_FILE) as file:
        file.write(json.dumps(manifest).encode())


def load(directory: Path) -> ImageSet:
    """Open a decoded data set.

    Args:
        directory: A directory that `prepare` returned.

    Returns:
        The image set. Its images are memory-mapped, so the processes on a node share them.

    Raises:
        ValueError: A file in `directory` is missing or corrupt, or has another format version.
    """
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        if (version := manifest["format"]) != FORMAT_VERSION:
            raise ValueError(f"it has format {version} and this fsaug reads {FORMAT_VERSION}")
        paths = (directory / f"{name}.npy" for name in _ARRAY_NAMES)
        # Copy-on-write, because torch.from_numpy warns about a read-only array.
        images, labels, originals = (np.load(path, mmap_mode="c") for path in paths)
        ranges = {t: (low, high) for t, (low, high) in manifest.get("value_ranges", {}).items()}
        names = manifest["class_names"]
        return ImageSet(images, np.array(labels), names, np.array(originals), ranges, directory)
    except (OSError, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"{directory}: cannot open the decoded data ({error}). Decode it again with "
            "`fsaug data SOURCE`. On a cluster, set FSAUG_CACHE to a directory that all nodes share"
        ) from error
