"""Forms of the layers in `layers` that compute the same values faster on a CPU."""

from itertools import product
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fsaug.models.compiled_kernels import EPSILON

type Resample = Literal["up", "down"] | None
"""Nearest upsampling before a convolution, 2×2 average pooling after it, or neither."""


class SpectralNorm(torch.autograd.Function):
    """W / uᵀWv, channels last. Autograd's own gradient takes three times the passes over W."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, u: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the normalised `weight` in `dtype`."""
        matrix, v = flatten_rows(weight), flatten_rows(v.view(1, *weight.shape[1:]))[0]
        with torch.autocast(weight.device.type, enabled=False):
            inverse = 1 / (u @ (matrix @ v))
        ctx.save_for_backward(matrix, u, v, inverse)
        return to_channels_last(weight * inverse, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of the weight."""
        matrix, u, v, inverse = ctx.saved_tensors
        gradient = to_channels_last(gradients[0], matrix.dtype).mul_(inverse)
        rows = flatten_rows(gradient)
        rows.addr_(u * (inverse * (rows.flatten() @ matrix.flatten())), v, alpha=-1)
        return gradient, None, None, None


class _Patches(torch.autograd.Function):
    """The 3×3 windows at a stride of 2, each as one row. Channels are the last axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.unfold(1, 3, 2).unfold(2, 3, 2).permute(0, 1, 2, 4, 5, 3).flatten(3)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        windows, total = gradients[0].unflatten(3, (3, 3, -1)), gradients[0].new_zeros(ctx.shape)
        extent = total.shape[1] - 2
        for row, column in product(range(3), repeat=2):
            covered = total[:, row : row + extent : 2, column : column + extent : 2]
            covered.add_(windows[:, :, :, row, column])
        return total


def flatten_rows(x: Tensor) -> Tensor:
    """Return one row for each filter or image of `x`: a view if its channels are last."""
    return x.permute(0, 2, 3, 1).flatten(1)


def to_channels_last(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a channels-last copy of `x`. contiguous() is ambiguous for a single channel."""
    return x.to(dtype or x.dtype, memory_format=torch.channels_last, copy=True)


def arrange_kernel(kernel: Tensor, resample: Resample, has_2x2_input: bool) -> Tensor:
    """Return the channels-last `kernel` in the layout that `apply_convolution` takes."""
    if has_2x2_input:
        # 5/9 of a 3×3 kernel meets only padding. The remainder is one dense matrix.
        kernel, ends = kernel.permute(0, 2, 3, 1), (slice(1, None), slice(None, 2))
        return torch.cat([kernel[:, rows, columns] for rows in ends for columns in ends]).flatten(1)
    if kernel.shape[-1] == 3 and resample == "up":
        return to_channels_last(kernel.flip(2, 3).transpose(0, 1))
    return kernel


def apply_convolution(x: Tensor, kernel: Tensor, bias: Tensor, resample: Resample) -> Tensor:
    """Convolve `x` with a `kernel` from `arrange_kernel`, and resample it.

    Resampling is a 2×2 box filter and a change of grid. The filter commutes with the convolution,
    which can then take a stride of 2: the same result for a quarter of the multiplications.
    """
    if kernel.dim() == 2:
        rows = F.linear(flatten_rows(x), kernel, bias.repeat(4))
        return rows.view(len(rows), 2, 2, -1).permute(0, 3, 1, 2)
    match kernel.shape[-1], resample:
        case 3, "up":
            return _apply_box_filter(F.conv_transpose2d(x, kernel, stride=2), 1, 0, bias)
        case 3, "down" if x.shape[2] <= 8:
            # With so few outputs, a matrix product takes half the time of a convolution.
            patches = _Patches.apply(_apply_box_filter(x, 1 / 4, 1).permute(0, 2, 3, 1))
            return F.linear(patches, flatten_rows(kernel), bias).permute(0, 3, 1, 2)
        case 3, "down":
            return F.conv2d(_apply_box_filter(x, 1 / 4, 1), kernel, bias, 2)
        case 1, "up":
            return F.interpolate(F.conv2d(x, kernel, bias), scale_factor=2)
        case 1, "down":
            return F.conv2d(to_channels_last(F.avg_pool2d(x, 2)), kernel, bias)
    return F.conv2d(x, kernel, bias, padding=kernel.shape[-1] // 2)


def _apply_box_filter(x: Tensor, weight: float, padding: int, bias: Tensor | None = None) -> Tensor:
    """Return `weight` times the sum of each 2×2 window. avg_pool2d takes five times as long."""
    channels = x.shape[1]
    window = x.new_full((channels, 1, 2, 2), weight)
    return F.conv2d(x, window, bias, padding=padding, groups=channels)


def apply_instance_norm_relu(x: Tensor, style: Tensor | None, residual: Tensor | None) -> Tensor:
    """Compute `InstanceNormReLU` on whole lines of pixels.

    One pixel's channels do not fill a vector register. group_norm takes two to four times as long.
    """
    _, channels, height, width = x.shape
    dtype = torch.promote_types(x.dtype, torch.float32)
    lines = x.permute(0, 2, 3, 1).flatten(2).to(dtype)

    def compute_mean(values: Tensor) -> Tensor:
        return values.sum(1).view(-1, width, channels).sum(1) / (height * width)

    def expand_to_line(values: Tensor) -> Tensor:
        return values[:, None, None].expand(-1, 1, width, channels).flatten(2)

    centred = lines - expand_to_line(compute_mean(lines))
    inverse_std = (compute_mean(centred * centred) + EPSILON).rsqrt()
    if style is None:
        y = centred * expand_to_line(inverse_std)
    else:
        scale, shift = style.to(dtype).chunk(2, dim=1)
        y = torch.addcmul(expand_to_line(shift), centred, expand_to_line(inverse_std * (1 + scale)))
    if residual is not None:
        y += residual.permute(0, 2, 3, 1).flatten(2)
    return y.to(x.dtype).relu_().view(-1, height, width, channels).permute(0, 3, 1, 2)
