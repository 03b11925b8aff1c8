"""Copies of a data set's images at up to 224×224 pixels, which pretrained backbones read.

They are PNG files in a zip archive beside the data set's directory, each named by its image's
index. An image of at most 32 pixels has none. The archive's comment is the largest side. It is
outside the directory, so that it changes only the ids of the trials that use it.
"""

import contextlib
import io
import itertools
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fsaug.data import pixels
from fsaug.data.cache_files import write_atomically

MAX_SIDE = 224
_PNG_WIDTH_OFFSET = 16


def get_archive_path(data_directory: Path) -> Path:
    """Return the path of the archive of `data_directory`, which may not exist."""
    return data_directory.with_name(f"{data_directory.name}-large.zip")


def shrink_image(image: Image.Image) -> Image.Image | None:
    """Return the central square of `image` at up to MAX_SIDE pixels; None if it has at most 32."""
    if (side := min(*image.size, MAX_SIDE)) <= pixels.IMAGE_SIZE:
        return None
    return ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)


def encode_large_image(image: Image.Image) -> bytes:
    """Return the result of `shrink_image` as a PNG file, or no bytes if there is none."""
    stream = io.BytesIO()
    if shrunk := shrink_image(image):
        shrunk.save(stream, "PNG", compress_level=1, icc_profile=None)
    return stream.getvalue()


def resize_for_backbone(
    large: Image.Image | None, small: np.ndarray, side: int, channel_count: int
) -> np.ndarray:
    """Return `large`, or the C×32×32 image `small` if it is None, as `channel_count`×side×side."""
    image = (large or pixels.to_pil_image(small)).resize((side, side), Image.Resampling.BICUBIC)
    return pixels.convert_channels(pixels.to_array(image)[None], channel_count)[0]


class Spool:
    """Byte strings in a temporary file, so that a source's large images are not all in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> tuple[int, int]:
        """Store `content`, and return the arguments of `read` for it."""
        return self._file.seek(0, io.SEEK_END), self._file.write(content)

    def read(self, offset: int, size: int) -> bytes:
        """Return the `size` bytes at `offset`."""
        self._file.seek(offset)
        return self._file.read(size)


def save_archive(data_directory: Path, contents: Iterable[bytes]) -> None:
    """Store the results of `encode_large_image` for all images in order, unless all are empty."""
    members = ((index, content) for index, content in enumerate(contents) if content)
    if (first_member := next(members, None)) is None:
        return
    max_side = 0
    with (
        write_atomically(get_archive_path(data_directory)) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for index, content in itertools.chain([first_member], members):
            archive.writestr(zipfile.ZipInfo(f"{index}.png"), content)  # with a fixed timestamp
            max_side = max(max_side, *struct.unpack_from(">I", content, _PNG_WIDTH_OFFSET))
        archive.comment = str(max_side).encode()


def read_max_side(archive_path: Path) -> int:
    """Return the side of the largest image in an archive."""
    with zipfile.ZipFile(archive_path) as archive:
        return int(archive.comment)


@contextlib.contextmanager
def open_archive(data_directory: Path | None) -> Iterator[Callable[[int], bytes]]:
    """Yield a function that returns an image's PNG file by index, or no bytes if it has none."""
    if data_directory is None or not get_archive_path(data_directory).exists():
        yield lambda index: b""
        return
    with zipfile.ZipFile(get_archive_path(data_directory)) as archive:
        names = set(archive.namelist())
        yield lambda index: archive.read(f"{index}.png") if f"{index}.png" in names else b""


def iter_batches(
    data_directory: Path, images: np.ndarray, index_batches: Iterable[Iterable[int]], side: int
) -> Iterator[np.ndarray]:
    """Yield the images of each of `index_batches` as uint8 N×C×side×side.

    `images` are the 32×32 images of `data_directory`.
    """
    with open_archive(data_directory if side > pixels.IMAGE_SIZE else None) as read_file:

        def load_image(index: int) -> np.ndarray:
            content = read_file(index)
            large = Image.open(io.BytesIO(content), formats=["PNG"]) if content else None
            return resize_for_backbone(large, images[index], side, images.shape[1])

        for indices in index_batches:
            yield np.stack([load_image(index) for index in indices])
