"""Contact sheets: PNG files with one labelled row of images per class."""

import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsaug.data.pixels import to_pil_image

_SCALE = 2
_GAP, _DIVIDER_WIDTH, _MARGIN = 2, 14, 8  # in pixels
_MAX_NAME_LENGTH = 40
_BACKGROUND_COLOUR = (225, 229, 235)  # contrasts with both black and white image backgrounds


def write_sheet(
    path: Path,
    rows: Sequence[np.ndarray],
    row_names: Sequence[str],
    divider_after: int | None = None,
) -> None:
    """Write `rows`, each uint8 n×C×H×W, as a PNG, with a gap after `divider_after` columns."""
    if len(rows) == 0 or len(rows) != len(row_names):
        raise ValueError(f"a sheet needs a name per row, not {len(row_names)} for {len(rows)}")
    # Pillow's default font has no accented letters.
    font = ImageFont.truetype(str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), 13)
    names = [_shorten_name(name) for name in row_names]
    height, width = (_SCALE * side for side in rows[0].shape[2:])
    left = 2 * _MARGIN + math.ceil(max(font.getlength(name) for name in names))

    def get_x(column: int) -> int:
        is_after_divider = divider_after is not None and column >= divider_after
        return left + column * (width + _GAP) + (_DIVIDER_WIDTH if is_after_divider else 0)

    def get_y(row: int) -> int:
        return _MARGIN + row * (height + _GAP)

    right, bottom = get_x(max(map(len, rows)) - 1) + width, get_y(len(rows) - 1) + height
    sheet = Image.new("RGB", (right + _MARGIN, bottom + _MARGIN), _BACKGROUND_COLOUR)
    canvas = ImageDraw.Draw(sheet)
    for row, (images, name) in enumerate(zip(rows, names, strict=True)):
        canvas.text((left - _MARGIN, get_y(row) + height / 2), name, "black", font, anchor="rm")
        for column, image in enumerate(images):
            tile = to_pil_image(image).resize((width, height), Image.Resampling.NEAREST)
            sheet.paste(tile, (get_x(column), get_y(row)))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path, format="PNG")


def _shorten_name(name: str) -> str:
    """Collapse whitespace, and replace the middle of a long name by an ellipsis."""
    name = " ".join(name.split())
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
