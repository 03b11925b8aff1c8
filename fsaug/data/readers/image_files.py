"""Recognise and decode single image files, for the readers whose sources consist of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from fsaug.data import large_images, limits, pixels
from fsaug.data.image_formats import IMAGE_SUFFIXES, Raster, open_image
from fsaug.data.source_files import SourceFile, prefix_errors_with_path
from fsaug.data.value_ranges import (
    ValueRange,
    ValueRanges,
    choose_range,
    get_sample_type,
    measure_extent,
)

_UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".jp2", ".jxl", ".svg", ".psd", ".dcm", ".dng"}


def is_image(file: SourceFile) -> bool:
    """Return whether `file` has the suffix of a supported image format."""
    return not file.is_directory and file.path.suffix.lower() in IMAGE_SUFFIXES


def is_unsupported_image(file: SourceFile) -> bool:
    """Return whether `file` has the suffix of a known image format that is not supported."""
    return not file.is_directory and file.path.suffix.lower() in _UNSUPPORTED_SUFFIXES


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files that `ImageReader` would open."""
    return [file for file in files if is_image(file) and file.size <= limits.MAX_IMAGE_BYTES]


class ImageReader:
    """Decodes the image files of one source.

    Attributes:
        value_ranges: The ranges from which values of more than 8 bits were scaled.
        unusable_files: Each file that was omitted, with the reason.
    """

    def __init__(self, value_ranges: ValueRanges | None = None, keep_large: bool = True) -> None:
        """Use the given `value_ranges`, and choose the others. `keep_large` keeps large images."""
        self.value_ranges: dict[str, ValueRange] = dict(value_ranges or {})
        self.unusable_files: list[tuple[SourceFile, str]] = []
        self._images: dict[PurePosixPath, np.ndarray] = {}
        self._spool = large_images.Spool() if keep_large else None
        self._spans: dict[PurePosixPath, tuple[int, int]] = {}
        self._multichannel_paths: list[PurePosixPath] = []

    @property
    def paths(self) -> list[PurePosixPath]:
        """The paths of the usable images."""
        return list(self._images)

    @property
    def problems(self) -> list[str]:
        """A message for each unusable file, and one about omitted channels."""
        problems = [f"{file.path}: left out ({reason})" for file, reason in self.unusable_files]
        if paths := self._multichannel_paths:
            problems.append(
                f"images of which only the first three channels are read: {len(paths):,} "
                f"(first: {min(paths)})"
            )
        return problems

    def read_files(self, files: Iterable[SourceFile]) -> None:
        """Decode `files`. Raise ValueError if one, or its archive, cannot be read.

        Files of more than 8 bits are decoded twice, since their range depends on all of them.
        """
        extents, deep_files = defaultdict(list), []
        for file in files:
            with prefix_errors_with_path(file):
                try:
                    image = _open_file(file)
                    if isinstance(image, Raster) and image.values.dtype != np.uint8:
                        extent = measure_extent(image.values[..., :3])
                        extents[sample_type := get_sample_type(image.values)].append(extent)
                        deep_files.append((file, sample_type))
                    else:
                        self._add_image(file.path, image, None)
                except ValueError as error:
                    self.unusable_files.append((file, str(error)))
        for sample_type in extents:
            self.value_ranges.setdefault(
                sample_type, choose_range(sample_type, extents[sample_type])
            )
        for file, sample_type in deep_files:
            with prefix_errors_with_path(file):
                self._add_image(file.path, _open_file(file), self.value_ranges[sample_type])

    def stack_images(self, paths: Sequence[PurePosixPath]) -> np.ndarray:
        """Return the images at `paths` as uint8 N×C×32×32."""
        return pixels.stack_images([self._images[path] for path in paths])

    def iter_large_images(self, paths: Sequence[PurePosixPath]) -> Iterator[bytes]:
        """Yield the result of `encode_large_image` for each of `paths`."""
        if self._spool:
            yield from (self._spool.read(*self._spans[path]) for path in paths)

    def _add_image(
        self, path: PurePosixPath, image: Image.Image | Raster, value_range: ValueRange | None
    ) -> None:
        if isinstance(image, Raster) and image.values.shape[2] > 3:
            self._multichannel_paths.append(path)
        rendered = pixels.render_image(image, value_range)
        self._images[path] = pixels.resize_image(rendered)
        if self._spool:
            self._spans[path] = self._spool.append(large_images.encode_large_image(rendered))


def _open_file(file: SourceFile) -> Image.Image | Raster:
    """Decode `file`. Raise ValueError with the reason if it is unusable."""
    if is_unsupported_image(file):
        raise ValueError("this format is not read; convert it to PNG")
    if file.size > limits.MAX_IMAGE_BYTES:
        raise ValueError(f"over the limit of {limits.MAX_IMAGE_BYTES // 2**20} MiB")
    with file.open() as stream:
        return open_image(stream.read())
