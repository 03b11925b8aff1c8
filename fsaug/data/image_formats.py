"""Decode an image file at its own size and bit depth."""

import io
import logging
import warnings
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fsaug.data import limits

_SUFFIXES_BY_FORMAT = {
    "PNG": ".png",
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "PPM": ".ppm .pgm .pbm .pnm",
}
"""Only formats that Pillow decodes in-process: for EPS it would start Ghostscript."""
IMAGE_SUFFIXES = frozenset(" ".join(_SUFFIXES_BY_FORMAT.values()).split())
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24


class _UnsupportedImageError(ValueError):
    """The file is intact, but too large or of a kind that is not read."""


@dataclass(frozen=True)
class Raster:
    """The samples of an image that Pillow cannot represent, or would convert with a loss."""

    values: np.ndarray
    """H×W×C, of any numeric type, without an alpha channel."""
    alpha: np.ndarray | None = None
    """H×W, if the file declares an alpha channel."""
    orientation: int = 1
    """The EXIF orientation, which has not been applied."""
    is_inverted: bool = False
    """Whether the lowest value is white."""


def open_image(content: bytes) -> Image.Image | Raster:
    """Decode the first frame of a file. Raise ValueError if it is unusable."""
    try:
        # Pillow warns about malformed metadata and large images; `_check_size` has the limit.
        with warnings.catch_warnings(action="ignore"):
            raster = _read_scientific_tiff(content) if content[:4] in _TIFF_SIGNATURES else None
            return raster or _read_with_pillow(content)
    except _UnsupportedImageError:
        raise
    except Image.DecompressionBombError:
        raise _create_size_error() from None
    except UnidentifiedImageError:
        raise ValueError("corrupt, or not an image") from None
    except Exception as error:  # the decoders raise many types on corrupt input
        raise ValueError(f"corrupt: {error}") from error


def _create_size_error() -> ValueError:
    return _UnsupportedImageError(f"over the limit of {limits.MAX_IMAGE_PIXELS / 1e6:g} megapixels")


def _check_size(pixel_count: float) -> None:
    if pixel_count > limits.MAX_IMAGE_PIXELS:
        raise _create_size_error()


def _read_with_pillow(content: bytes) -> Image.Image | Raster:
    image = Image.open(io.BytesIO(content), formats=list(_SUFFIXES_BY_FORMAT))
    _check_size(image.width * image.height)
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16:
        import imagecodecs  # Pillow keeps only the high byte of 16-bit colour

        values = np.atleast_3d(imagecodecs.png_decode(content))
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if values.shape[2] in (2, 4):
            return Raster(values[..., :-1], values[..., -1], orientation)
        return Raster(values, orientation=orientation)
    ImageOps.exif_transpose(image, in_place=True)
    image.load()
    if image.mode.startswith(("I", "F")):  # `convert` would clip these modes at 255
        return Raster(np.atleast_3d(np.asarray(image)))
    return image


def _read_scientific_tiff(content: bytes) -> Raster | None:
    """Read a TIFF file with deep samples or extra channels. Return None for any other."""
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # the caller reports the exception
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        colour_counts = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
        colour_count = colour_counts.get(page.photometric)  # type: ignore[call-overload]
        is_plain = page.dtype in (np.uint8, bool) and page.samplesperpixel == colour_count
        if is_plain or colour_count is None:
            return None
        if page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1:
            raise _UnsupportedImageError(
                f"TIFF samples of type {page.dtype} and shape {page.shape} are not supported"
            )
        _check_size(page.size / min(page.samplesperpixel, 4))
        values = page.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else np.atleast_3d(values)
        alpha = None
        if tuple(page.extrasamples) in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)):
            values, alpha = values[..., :-1], values[..., -1]
        orientation = int(page.tags.valueof("Orientation", 1))
        return Raster(values, alpha, orientation, page.photometric == PHOTOMETRIC.MINISWHITE)
