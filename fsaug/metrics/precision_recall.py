"""Precision and recall after Kynkäänniemi et al. (2019).

A set's manifold is the union of balls around its points, each reaching that point's k-th nearest
neighbour. Precision is the fraction of generated points on the real manifold, and recall
the fraction of real points on the generated one.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fsaug.metrics.input_validation import validate_features, validate_real_features

_BLOCK_SIZE = 2**22  # distances held at once: 32 MiB
# A copy of a k-th neighbour lies exactly on a ball, and rounding must not push it out.
_RADIUS_TOLERANCE = 1e-13


def precision_recall(real: Tensor, fake: Tensor, k: int = 3) -> tuple[float, float]:  # fixed name
    """Compute the precision and recall of generated images, on the device of `real`.

    Args:
        real: N×F features of real images.
        fake: M×F features of generated images.
        k: The index of the nearest neighbour that sets each ball's radius.

    Returns:
        Precision and recall, each from 0 to 1. Both are NaN if `fake` is not finite.

    Raises:
        ValueError: `k` is below 1, N or M is at most `k`, the widths differ, or `real` is not
            finite.
    """
    if k < 1:
        raise ValueError(f"the number of neighbours must be at least 1, not {k}")
    real = validate_real_features(real, min_count=k + 1)
    fake = validate_features(fake, "generated", min_count=k + 1, width=real.shape[1]).to(
        real.device
    )
    if not fake.isfinite().all():
        return math.nan, math.nan
    centre = real.mean(0)  # distances come from products, which cancel badly far from the origin
    real, fake = real - centre, fake - centre
    real_radii, fake_radii = _compute_squared_radii(real, k), _compute_squared_radii(fake, k)
    precise = fake.new_zeros(len(fake), dtype=torch.bool)
    recalled = real.new_zeros(len(real), dtype=torch.bool)
    for rows, distances in _iterate_squared_distances(fake, real):
        precise[rows] = (distances <= real_radii).any(1)
        recalled |= (distances <= fake_radii[rows, None]).any(0)
    return int(precise.sum()) / len(fake), int(recalled.sum()) / len(real)


def _compute_squared_radii(points: Tensor, k: int) -> Tensor:
    radii = points.new_empty(len(points))
    for rows, distances in _iterate_squared_distances(points, points):
        # The nearest neighbour is the point itself.
        radii[rows] = distances.topk(k + 1, largest=False).values[:, k]
    return radii + _RADIUS_TOLERANCE * (radii + points.square().sum(1))


def _iterate_squared_distances(points: Tensor, others: Tensor) -> Iterator[tuple[slice, Tensor]]:
    norms = others.square().sum(1)
    row_count = max(1, _BLOCK_SIZE // len(others))
    for start in range(0, len(points), row_count):
        block = points[start : start + row_count]
        distances = torch.addmm(norms, block, others.T, alpha=-2)
        distances += block.square().sum(1, keepdim=True)
        yield slice(start, start + row_count), distances.clamp_(min=0)
