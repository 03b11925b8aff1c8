"""Batched augmentation on the device.

Drawing transforms is separate from applying them, so that every rank can draw those of the global
batch and apply its shard. A transform maps output to input coordinates, usually as a 2×3 matrix.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 images to float32 in [-1, 1]."""
    return images.float().div_(127.5).sub_(1)


def to_uint8(images: Tensor) -> Tensor:
    """Convert images in [-1, 1] to uint8, rounding and clamping."""
    return ((images + 1) * 127.5).round_().clamp_(0, 255).to(torch.uint8)


def _build_affine(angle: Tensor, stretch: Tensor, shift: Tensor) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    rotation = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
    return torch.cat([stretch[:, :, None] * rotation, shift[:, :, None]], dim=2)


def draw_crops(count: int, min_scale: float, degrees: float, rng: torch.Generator) -> Tensor:
    """Draw `count` random crops with rotations of up to `degrees` (section 2.1).

    A crop covers from `min_scale` to all of the area, with an aspect ratio from 3:4 to 4:3.
    """
    area, aspect, angle, x, y = torch.rand(5, count, generator=rng)
    area = min_scale + (1 - min_scale) * area
    # Only aspects at which a crop of this area fits inside the image.
    log_aspect = (2 * aspect - 1) * (-area.log()).clamp(max=math.log(4 / 3))
    sides = (area[:, None] * torch.stack([log_aspect, -log_aspect], dim=1).exp()).sqrt()
    centre = (2 * torch.stack([x, y], dim=1) - 1) * (1 - sides)
    return _build_affine((2 * angle - 1) * math.radians(degrees), sides, centre)


def crop(images: Tensor, transforms: Tensor) -> Tensor:
    """Apply `transforms` from `draw_crops` to `images`, with bilinear interpolation."""
    return _warp(images, transforms, "bilinear", "border")


def draw_ada(count: int, p: float, side: int, rng: torch.Generator) -> Tensor:
    """Draw `count` discriminator augmentations for images of `side` pixels (section S7.3.1).

    A flip, a rotation by a multiple of 90° and a shift of up to `side` / 8 each have probability
    `p`.
    """
    flips, rotations, shifts = torch.rand(3, count, generator=rng) < p
    mirrored = flips * torch.randint(2, (count,), generator=rng)
    quarter_turns = rotations * torch.randint(4, (count,), generator=rng)
    pixels = shifts[:, None] * torch.randint(-(side // 8), side // 8 + 1, (count, 2), generator=rng)
    stretch = torch.stack([1.0 - 2 * mirrored, torch.ones(count)], dim=1)
    return _build_affine(quarter_turns * (math.pi / 2), stretch, pixels * (2 / side))


def apply_ada(images: Tensor, transforms: Tensor) -> Tensor:
    """Apply `transforms` from `draw_ada` to `images`, differentiably and without blurring."""
    return _warp(images, transforms, "nearest", "reflection")


def draw_distortions(count: int, strength: float, rng: torch.Generator) -> Tensor:
    """Draw `count` 4×4 grids of input coordinates: a random affine map plus per-point noise."""
    weights = torch.tensor([[1.2, 2.0, 1.2], [2.0, 1.2, 1.2]])
    affine = torch.eye(2, 3) + strength * weights * torch.randn(count, 2, 3, generator=rng)
    lattice = F.affine_grid(affine, [count, 1, 4, 4], align_corners=True)
    return lattice + strength * torch.randn(lattice.shape, generator=rng)


def distort(images: Tensor, lattices: Tensor) -> Tensor:
    """Resample `images` on `lattices` from `draw_distortions`, upsampled to the image size."""
    grid = F.interpolate(
        lattices.permute(0, 3, 1, 2), images.shape[2:], mode="bilinear", align_corners=True
    )
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), "bilinear", "border", align_corners=True)


def _warp(images: Tensor, transforms: Tensor, mode: str, padding: str) -> Tensor:
    grid = F.affine_grid(transforms.to(images), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, padding, align_corners=False)
