"""Instance normalisation, modulation and ReLU as one compiled kernel, and its gradient as another.

Eager PyTorch makes many passes over the activations for these. The convolutions around them are
library calls either way, so only this is compiled. Its sizes are symbolic: the kernels
serve every layer, width, batch and mode, and so every trial of a sweep.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fsaug.models.fallback import warn_of_fallback

EPSILON = 1e-5

Kernel = Callable[..., tuple[Tensor, ...]]


def _compute_forward(
    x: Tensor, style: Tensor, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return y, the mean and 1 / std. `x` is N × pixels × channels and `style` N × 2 × channels."""
    promoted = x.to(style.dtype)
    # Both moments in one pass. About the first pixel they do not cancel as they would about zero.
    offsets = promoted - promoted[:, :1]
    shift, square = offsets.mean(1, keepdim=True), offsets.square().mean(1, keepdim=True)
    mean, inverse_std = promoted[:, :1] + shift, (square - shift.square() + EPSILON).rsqrt()
    gain = inverse_std * (1 + style[:, :1])
    y = (promoted - mean) * gain + style[:, 1:]
    return (y if residual is None else y + residual).relu().to(x.dtype), mean, inverse_std


def _compute_backward(
    gradient: Tensor, x: Tensor, style: Tensor, y: Tensor, mean: Tensor, inverse_std: Tensor
) -> tuple[Tensor, ...]:
    passed, normal = gradient.where(y > 0, 0).to(style.dtype), (x - mean) * inverse_std
    d_scale, d_shift = (passed * normal).sum(1, keepdim=True), passed.sum(1, keepdim=True)
    centred = passed - (d_shift + normal * d_scale) * (1 / x.shape[1])
    return (centred * inverse_std * (1 + style[:, :1])).to(x.dtype), torch.cat(
        [d_scale, d_shift], 1
    )


def _call(kernel: Kernel, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Call `kernel` without gradients or autocast: another mode would trigger a recompilation."""
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return kernel(*(tensor.detach().contiguous() for tensor in tensors))


@cache
def _compile_kernels(
    device: torch.device, dtype: torch.dtype, threads: int, residual_count: int
) -> tuple[Kernel, Kernel] | None:
    if residual_count and _compile_kernels(device, dtype, threads, 0) is None:
        return None  # The failure has been logged.
    # Generated code depends on the first sizes seen. With fixed ones, it cannot depend on which
    # trial ran first, or on the step at which one resumed.
    x = torch.zeros(64, 256, 32, device=device, dtype=dtype)
    style = torch.zeros(64, 2, 32, device=device, dtype=torch.promote_types(dtype, torch.float32))
    try:
        forward, backward = (
            torch.compile(f, dynamic=True) for f in (_compute_forward, _compute_backward)
        )
        residuals = [x.clone() for _ in range(residual_count)]
        _call(backward, x.clone(), x, style, *_call(forward, x, style, *residuals))
    except Exception as error:  # a missing compiler, header or lock each shows as another type
        warn_of_fallback("torch.compile", error)
        return None
    return forward, backward


class _Activation(torch.autograd.Function):
    """Runs the compiled forward and backward kernels under autograd."""

    @staticmethod
    def forward(
        ctx: Any, kernels: tuple[Kernel, Kernel], x: Tensor, style: Tensor, *residuals: Tensor
    ) -> Tensor:
        y, *statistics = _call(kernels[0], x, style, *residuals)
        ctx.kernel, ctx.residual_count = kernels[1], len(residuals)
        ctx.save_for_backward(x, style, y, *statistics)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), saved = gradients, ctx.saved_tensors
        apply_relu_gradient = torch.ops.aten.threshold_backward
        passed = [apply_relu_gradient(gradient, saved[2], 0) for _ in range(ctx.residual_count)]
        return None, *_call(ctx.kernel, gradient, *saved), *passed


def activate(x: Tensor, style: Tensor | None, residual: Tensor | None) -> Tensor | None:
    """Return the result of `InstanceNormReLU`, or None if it must be computed eagerly."""
    count, channels, height, width = x.shape
    if count == 1 or channels == 1:  # torch.compile treats a size of one as a case of its own
        return None
    images = [x] if residual is None else [x, residual.to(x.dtype)]
    pixels, *residuals = (each.permute(0, 2, 3, 1).flatten(1, 2) for each in images)
    kernels = _compile_kernels(x.device, x.dtype, torch.get_num_threads(), len(residuals))
    if kernels is None:
        return None
    style = x.new_zeros(1, 2 * channels) if style is None else style
    style = style.to(torch.promote_types(x.dtype, torch.float32)).expand(count, -1)
    y = _Activation.apply(kernels, pixels, style.unflatten(1, (2, channels)), *residuals)
    return y.unflatten(1, (height, width)).permute(0, 3, 1, 2)
