"""Reader of image and label arrays in one .npz or HDF5 file."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from fsaug.data import limits, pixels, value_ranges
from fsaug.data.duplicates import find_copies
from fsaug.data.image_formats import Raster
from fsaug.data.large_images import encode_large_image
from fsaug.data.readers.class_names import merge_spellings
from fsaug.data.readers.decoded import DecodedSource, encode_labels
from fsaug.data.source_files import SourceFile, prefix_errors_with_path

_SUFFIXES = (".npz", ".h5", ".hdf5")
_KEY_LAYOUTS = (
    [("images", "labels")],
    [("x", "y")],
    [("X", "y")],
    [(f"x_{part}", f"y_{part}") for part in ("train", "val", "valid", "test")],
    [(f"{part}_images", f"{part}_labels") for part in ("train", "val", "valid", "test")],
)
"""Pairs of image and label keys. The first layout that a file has is read, in the listed order."""
_NAMES_KEY = "class_names"


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the array file if it is the source's only file. Among other files it is ignored."""
    selected = [file for file in files if not file.is_directory]
    if len(selected) != 1 or selected[0].path.suffix.lower() not in _SUFFIXES:
        return []
    with prefix_errors_with_path(selected[0]):
        limits.check_bytes(selected[0].size)
    return selected


def decode_files(files: Sequence[SourceFile]) -> DecodedSource:
    """Decode the source's array file."""
    [file] = select_files(files)
    with prefix_errors_with_path(file), file.open() as stream:
        try:
            return _read_npz(stream) if file.path.suffix.lower() == ".npz" else _read_hdf5(stream)
        except (KeyError, TokenError) as error:  # h5py and NumPy raise these for a corrupt header
            raise OSError(error.args[0]) from error


def _read_npz(stream: IO[bytes]) -> DecodedSource:
    with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        zip_file = archive.zip
        assert zip_file is not None

        def read_array(key: str) -> np.ndarray:
            with zip_file.open(f"{key}.npy") as member:
                is_v1 = npy.read_magic(member) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
                shape, _, dtype = read_header(member)
            if dtype.hasobject:
                raise ValueError(
                    "holds pickled Python objects, which are never loaded. "
                    "Save numbers, or text with .astype(str)"
                )
            limits.check_array(shape, dtype.itemsize)
            return archive[key]

        keys = [name.removesuffix(".npy") for name in zip_file.namelist() if name.endswith(".npy")]
        return _decode_arrays("NumPy arrays", keys, read_array)


def _read_hdf5(stream: IO[bytes]) -> DecodedSource:
    import h5py

    with h5py.File(stream, "r") as file:

        def read_array(key: str) -> np.ndarray:
            # The cache key hashes only this file, so it would miss a change to a linked one.
            array = file[key] if type(file.get(key, getlink=True)) is h5py.HardLink else None
            if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
                raise ValueError("is a group or a link. Store the array itself under this key")
            limits.check_array(array.shape or (), array.dtype.itemsize)
            if h5py.check_string_dtype(array.dtype):
                return np.array(array.asstr("utf-8")[()], dtype=str)
            return np.asarray(array[()])

        return _decode_arrays("HDF5 arrays", list(file), read_array)


def _decode_arrays(
    kind: str, keys: Collection[str], read_array: Callable[[str], np.ndarray]
) -> DecodedSource:
    """Find the image and label arrays among `keys`, and decode and concatenate them."""
    layouts = ([pair for pair in layout if pair[0] in keys] for layout in _KEY_LAYOUTS)
    key_pairs = next(filter(None, layouts), [])
    if not key_pairs or any(label_key not in keys for _, label_key in key_pairs):
        raise ValueError(
            f"it holds {', '.join(sorted(keys)[:20]) or 'nothing'}. "
            "Name the arrays 'images' and 'labels'"
        )
    parts, label_parts, notes = [], [], []
    problems: list[str] = []
    for image_key, label_key in key_pairs:
        with prefix_errors_with_path(image_key):
            parts.append(_validate_values(_to_nchw(read_array(image_key))))
        with prefix_errors_with_path(label_key):
            label_parts.append(_validate_labels(read_array(label_key), len(parts[-1])))
    labels = np.concatenate(label_parts)
    limits.check_count(len(labels), "images")
    if labels.dtype.kind == "U":
        origins = np.repeat([key for _, key in key_pairs], list(map(len, parts)))
        merged, problems = merge_spellings(labels.tolist(), origins.tolist())
        labels = np.array(merged)
    with prefix_errors_with_path(_NAMES_KEY):
        has_names = _NAMES_KEY in keys and labels.dtype.kind != "U"
        names = _decode_text(read_array(_NAMES_KEY)).tolist() if has_names else None
        labels, class_names = encode_labels(labels, names)

    has_alpha = all(map(_has_alpha, parts))
    if has_alpha:
        notes.append("the last channel is read as alpha, and composited on white")
    elif any(part.shape[1] == 4 for part in parts):
        problems.append("the fourth channel does not look like alpha, and is left out")
    ranges = _choose_ranges([part[:, : -1 if has_alpha else 3] for part in parts])
    parts = [_render_images(part, ranges, has_alpha) for part in parts]
    images = np.concatenate([pixels.resize_images(part) for part in parts])
    return DecodedSource(
        kind,
        images,
        labels,
        class_names,
        problems,
        notes + value_ranges.describe_ranges(ranges),
        (encode_large_image(pixels.to_pil_image(image)) for part in parts for image in part),
        ranges,
        find_copies(images),
    )


def _validate_values(images: np.ndarray) -> np.ndarray:
    """Return `images`. Raise ValueError unless they are integers, or floats in a known range."""
    if images.dtype.kind not in "biuf":
        raise ValueError(f"pixels must be numbers, not {images.dtype}")
    if images.dtype.kind == "f":
        minimum, maximum = float(images.min()), float(images.max())
        if not value_ranges.find_conventional_range("float", minimum, maximum):
            raise ValueError(
                f"pixel values run from {minimum:g} to {maximum:g}, which is no known range. "
                "Store them as integers, or as floats from 0 to 1"
            )
    return images


def _has_alpha(images: np.ndarray) -> bool:
    """Return whether the second of two channels, or the last of four, is alpha instead of data.

    It is if it is nearly binary and opaque in a tenth of the pixels, or if only it varies.
    """
    if images.shape[1] not in (2, 4):
        return False
    colours, last = images[:, :-1], images[:, -1]
    opaque_fraction = np.mean(last == last.max()) if last.max() >= colours.max() else 0
    is_mask = opaque_fraction >= 0.1 and opaque_fraction + np.mean(last == last.min()) >= 0.9
    return bool(is_mask or colours.min() == colours.max())


def _choose_ranges(parts: Sequence[np.ndarray]) -> value_ranges.ValueRanges:
    """Return one range for each sample type of the `parts` that are not uint8."""
    extents: dict[str, list[value_ranges.ValueExtent]] = defaultdict(list)
    for part in parts:
        if part.dtype != np.uint8:
            extents[value_ranges.get_sample_type(part)] += map(value_ranges.measure_extent, part)
    return {name: value_ranges.choose_range(name, extents[name]) for name in extents}


def _render_images(
    images: np.ndarray, ranges: value_ranges.ValueRanges, has_alpha: bool
) -> np.ndarray:
    """Convert N×C×H×W `images` to uint8, grey or RGB."""
    if images.dtype != np.uint8:
        images = value_ranges.scale_values(images, ranges[value_ranges.get_sample_type(images)])
    if images.shape[1] in (1, 3):
        return images
    arrays = images.transpose(0, 2, 3, 1)
    rasters = (Raster(a[..., :-1], a[..., -1]) if has_alpha else Raster(a) for a in arrays)
    return np.stack([pixels.to_array(pixels.render_image(raster)) for raster in rasters])


def _to_nchw(images: np.ndarray) -> np.ndarray:
    """Return `images` as N×C×H×W. An axis of at most 4 elements is the channel axis."""
    if images.size and images.ndim == 3 and min(images.shape[1:]) > 4:
        return images[:, None]
    if images.size and images.ndim == 4 and (images.shape[1] <= 4) != (images.shape[3] <= 4):
        return images if images.shape[1] <= 4 else images.transpose(0, 3, 1, 2)
    raise ValueError(
        f"has shape {images.shape}. Use N×H×W, N×C×H×W or N×H×W×C, "
        "with 1 to 4 channels and sides of at least 5"
    )


def _validate_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """Return `labels` as a vector of `count` integers or strings, or raise ValueError."""
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"has shape {labels.shape}. Give one label for each of {count:,} images")
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        return _decode_text(labels)
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or any(labels % 1):
        raise ValueError("must be integers or strings")
    return labels.astype(np.int64)


def _decode_text(values: np.ndarray) -> np.ndarray:
    """Return `values` as a vector of strings in NFC."""
    text = np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    return np.array([unicodedata.normalize("NFC", str(value)) for value in text.ravel()])
