"""Convert images of any size, bit depth and mode to square uint8 images, grey or RGB."""

from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fsaug.data.image_formats import Raster
from fsaug.data.value_ranges import ValueRange, scale_values

IMAGE_SIZE = 32
_MIN_OPAQUE_ALPHA = 128
"""A channel that stays below this value holds data, such as depth: as alpha it hides the image."""


def render_image(image: Image.Image | Raster, value_range: ValueRange | None = None) -> Image.Image:
    """Return `image` upright in mode L or RGB, composited on white.

    `value_range` is required for a `Raster` whose values are not uint8.
    """
    if isinstance(image, Raster):
        image = _convert_raster(image, value_range)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        is_uniform = rgba.convert("RGB").getcolors(1) is not None
        if is_uniform or np.asarray(rgba.getchannel("A")).max() >= _MIN_OPAQUE_ALPHA:
            rgba = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba)
        image = rgba
    return image if image.mode == mode else image.convert(mode)


def _convert_raster(raster: Raster, value_range: ValueRange | None) -> Image.Image:
    """Keep the first three channels of `raster`. Two channels become red and green."""
    values = raster.values[..., :3]
    if value_range is not None:
        values = scale_values(values, value_range)
    if raster.is_inverted:
        values = 255 - values
    if values.shape[2] == 2:
        values = np.pad(values, ((0, 0), (0, 0), (0, 1)))
    image = to_pil_image(values.transpose(2, 0, 1))
    if (alpha := raster.alpha) is not None:
        if alpha.dtype != np.uint8:
            alpha = scale_values(alpha, (0, float(alpha.max()) or 1))
        image.putalpha(Image.fromarray(alpha))
    image.getexif()[ExifTags.Base.Orientation] = raster.orientation
    return ImageOps.exif_transpose(image)


def resize_image(image: Image.Image) -> np.ndarray:
    """Crop a result of `render_image` to its central square, and resize it to C×32×32."""
    return to_array(ImageOps.fit(image, (IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))


def resize_images(images: np.ndarray) -> np.ndarray:
    """Convert uint8 N×C×H×W images, grey or RGB, to N×C×32×32."""
    if images.shape[2:] == (IMAGE_SIZE, IMAGE_SIZE):
        return images
    resized = np.empty((*images.shape[:2], IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for index, image in enumerate(images):
        resized[index] = resize_image(to_pil_image(image))
    return resized


def stack_images(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack decoded images. If any has three channels, grey ones are broadcast to three."""
    shape = (max(len(image) for image in images), IMAGE_SIZE, IMAGE_SIZE)
    return np.stack([np.broadcast_to(image, shape) for image in images])


def remove_equal_channels(images: np.ndarray) -> np.ndarray:
    """Return only the first channel if all channels are equal in every image."""
    return images[:, :1] if all((image == image[0]).all() for image in images) else images


def convert_channels(images: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert N×C×H×W images to grey (`channel_count` 1) or colour (3)."""
    if images.shape[1] > channel_count:
        return np.stack([np.asarray(to_pil_image(image).convert("L"))[None] for image in images])
    return np.broadcast_to(images, (len(images), channel_count, *images.shape[2:]))


def to_pil_image(image: np.ndarray) -> Image.Image:
    """Convert a uint8 C×H×W array to a Pillow image."""
    return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def to_array(image: Image.Image) -> np.ndarray:
    """Convert a Pillow image to a uint8 C×H×W array."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
