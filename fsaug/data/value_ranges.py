"""Scale pixel values of more than 8 bits to uint8, with one range for a whole source.

A range per image would erase differences in brightness, which may be what separates the classes.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

type ValueRange = tuple[float, float]
"""The values that become 0 and 255."""
type ValueRanges = Mapping[str, ValueRange]
"""A source's range for each result of `get_sample_type`."""

IMPLIED_RANGES: ValueRanges = {"integer": (0, 65535), "float": (0, 1)}
"""The ranges that a decoded data set does not record."""
_INTEGER_RANGES = [(0, 1), *((0, 2**bit_count - 1) for bit_count in (8, 10, 12, 14, 16))]
_TOLERANCE = 1e-3  # for rounding errors in an array that was scaled to a range
_OUTLIER_FRACTION = 0.001
_MIN_USED_FRACTION = 0.2
"""Values that span less than this fraction of their conventional range are stretched."""
_MAX_SAMPLE_COUNT = 100_000


class ValueExtent(NamedTuple):
    """The extreme values of an image, with and without outliers such as hot pixels."""

    minimum: float
    low: float
    high: float
    maximum: float


def get_sample_type(values: np.ndarray) -> str:
    """Return "float" or "integer"."""
    return "float" if values.dtype.kind == "f" else "integer"


def measure_extent(values: np.ndarray) -> ValueExtent:
    """Return the extent of the finite `values` of one image."""
    if not (values := values[np.isfinite(values)]).size:
        raise ValueError("no pixel value is finite")
    sample = np.sort(values[:: 1 + len(values) // _MAX_SAMPLE_COUNT])
    outlier_count = int(_OUTLIER_FRACTION * len(sample))
    low, high = sample[outlier_count], sample[-1 - outlier_count]
    return ValueExtent(*map(float, (values.min(), low, high, values.max())))


def find_conventional_range(sample_type: str, minimum: float, maximum: float) -> ValueRange | None:
    """Return the smallest conventional range, such as 12 bits, from `minimum` to `maximum`."""
    ranges = _INTEGER_RANGES
    if sample_type == "float":
        # Standardised pixels, such as 0 to 2.8, must not be read as dark pixels in 0–255.
        ranges = [(0, 255)] if maximum > 8 else [(0, 1), (-1, 1)]
    fits = (r for r in ranges if r[0] - _TOLERANCE <= minimum and maximum <= r[1] + _TOLERANCE)
    return next(fits, None)


def choose_range(sample_type: str, extents: Iterable[ValueExtent]) -> ValueRange:
    """Return the conventional range of `extents` if they fill enough of it, or else their own."""
    minima, lows, highs, maxima = zip(*extents, strict=True)
    minimum, low, high, maximum = min(minima), min(lows), max(highs), max(maxima)
    if low == high:
        low, high = minimum, maximum
    conventional = find_conventional_range(sample_type, minimum, maximum)
    if low == high:
        return conventional or (low, low + 1)
    if conventional and high - low >= _MIN_USED_FRACTION * (conventional[1] - conventional[0]):
        return conventional
    return low, high


def scale_values(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map `value_range` to uint8, clipping other values. NaN becomes 0."""
    (low, high), scaled = value_range, np.empty(values.shape, np.uint8)
    for index, row in enumerate(values):  # row by row, to avoid a full float copy
        levels = (row.astype(np.float64) - low).astype(np.float32) * (255 / (high - low))
        scaled[index] = np.rint(np.fmin(np.fmax(levels, 0), 255))
    return scaled


def describe_ranges(value_ranges: ValueRanges) -> list[str]:
    """Return a note for each of `value_ranges`."""
    return [
        f"{sample_type} pixel values from {low:g} to {high:g} are scaled to 0–255"
        for sample_type, (low, high) in value_ranges.items()
    ]
