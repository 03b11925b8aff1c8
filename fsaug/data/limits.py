"""Size limits of a source. Decoding happens in memory, so they are checked before it starts."""

import math

MAX_IMAGE_COUNT = 1_000_000
MAX_ARRAY_BYTES = 4 * 2**30
MAX_IMAGE_BYTES = 256 * 2**20
MAX_IMAGE_PIXELS = 80_000_000
MAX_TEXT_BYTES = 2**20
MAX_TABLE_BYTES = 128 * 2**20


def check_count(count: int, unit: str) -> None:
    """Raise ValueError if `count` exceeds MAX_IMAGE_COUNT. `unit` is a plural, such as "files"."""
    if count > MAX_IMAGE_COUNT:
        raise ValueError(f"more than the limit of {MAX_IMAGE_COUNT:,} {unit}. Use a subset")


def check_bytes(byte_count: int) -> None:
    """Raise ValueError if `byte_count` exceeds MAX_ARRAY_BYTES."""
    if byte_count > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{byte_count / 2**30:,.1f} GiB is over the limit of {MAX_ARRAY_BYTES / 2**30:g} GiB. "
            "Use fewer images, or store them at 32×32"
        )


def check_array(shape: tuple[int, ...], itemsize: int) -> None:
    """Raise ValueError if an array of `shape` has too many rows or bytes."""
    check_count(shape[0] if shape else 1, "rows")
    check_bytes(math.prod(shape) * itemsize)
