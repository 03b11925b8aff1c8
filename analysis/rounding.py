"""The rounding error of metric values, which decides when two of them are tied.

A metric arrives as a 64-bit float, however it was computed. Its precision is inferred from its
digits. A table is one or two rows of finite values, with a column per seed.
"""

import math
from collections.abc import Sequence

type Table = Sequence[Sequence[float]]

_DOUBLE_TOLERANCE, _SINGLE_TOLERANCE = 1e-12, 2.0**-22
_SINGLE_BITS, _HALF_BITS = 24, (8, 11)
"""The significand sizes of float32, and of bfloat16 and float16."""
_PERCENT_ERROR = 3e-5
"""The error that float32 leaves in a small value that is computed as `100 - percentage`."""


def _fits_significand(values: Sequence[float], bit_count: int) -> bool:
    """Return whether `values`, or they as percentages, are floats of `bit_count` binary digits."""
    return any(
        all(abs(math.remainder(math.frexp(v / scale)[0], 2.0**-bit_count)) < 1e-15 for v in values)
        for scale in (1, 100)
    )


def compute_tolerances(table: Table) -> list[float]:
    """Return, for each column of `table`, the largest difference that is only rounding error.

    It is that of float32 if one row has float32 values that are not all integers.
    """
    is_single = any(_fits_significand(r, _SINGLE_BITS) and any(v % 1 for v in r) for r in table)
    tolerance = _SINGLE_TOLERANCE if is_single else _DOUBLE_TOLERANCE
    return [tolerance * max(map(abs, column)) for column in zip(*table, strict=True)]


def compute_tie_range(table: Table, difference: float) -> float:
    """Return the range over which rounding can spread a constant `difference` of the two rows.

    The evidence for 16-bit floats or decimal rounding is weak, since exact values can have few
    digits too. Those ranges are therefore limited to what one rounding of each value gives.
    """
    values = [value for row in table for value in row]
    magnitude = max(map(abs, values))
    ranges = [
        2 * max(compute_tolerances(table)),
        min(1e-6 * magnitude + _PERCENT_ERROR, 1e-3 * abs(difference)),  # derived from float32
    ]
    if any(value % 2**-4 for value in values):
        bit_counts = (bits for bits in _HALF_BITS if _fits_significand(values, bits))
        ranges += [2.0 ** (1 - bits) * magnitude for bits in bit_counts]
    for decimals in range(7):
        if all(math.isclose(round(v, decimals), v, rel_tol=_DOUBLE_TOLERANCE) for v in values):
            if decimals >= 2:
                ranges.append(min(1.001 * 10.0**-decimals, 0.05 * abs(difference)))
            break
    return max(ranges)
