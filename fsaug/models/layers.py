"""Convolutions, embeddings and normalisations that the networks share.

Each is defined in plain PyTorch, which torch.compile can fuse. `cpu_kernels` has equivalent forms
that a CPU runs faster.
"""

from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fsaug.models import compiled_kernels, cpu_kernels
from fsaug.models.cpu_kernels import Resample

INITIAL_POWER_ITERATIONS = 15
"""The number of power iterations that estimate the spectral norm of a new weight."""


def use_cpu_kernels(tensor: Tensor) -> bool:
    """Return whether a layer that operates on `tensor` runs its form in `cpu_kernels`."""
    return tensor.is_cpu


def _update_left_vector(matrix: Tensor, u: Tensor) -> Tensor:
    """Run one power iteration on `matrix`: update `u` in place, and return the right vector."""
    v = F.normalize(matrix.T @ u, dim=0)
    u.copy_(F.normalize(matrix @ v, dim=0))
    return v


class Conv(nn.Conv2d):
    """A size-preserving convolution, with optional resampling and spectral normalisation."""

    u: Tensor
    v: Tensor
    bias: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: Literal[1, 3],
        resample: Resample = None,
        spectral: bool = False,
        has_2x2_input: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, size)
        self.size, self.resample, self.spectral = size, resample, spectral
        self.has_2x2_input = has_2x2_input
        # One entry for each dtype: a CUDA graph keeps reading its kernel if scoring uses another.
        self._frozen_kernels: dict[torch.dtype, tuple[object, Tensor]] = {}
        if spectral:
            self.register_buffer("u", F.normalize(torch.randn(out_channels), dim=0))
            self.register_buffer("v", torch.zeros(in_channels * size * size))
            for _ in range(INITIAL_POWER_ITERATIONS):
                self.run_power_iteration()

    @torch.no_grad()
    def run_power_iteration(self) -> None:
        """Update the estimates `u` and `v` of the weight's first singular vectors, in place."""
        v = _update_left_vector(cpu_kernels.flatten_rows(self.weight), self.u)
        # Stored in the order of weight.flatten(1), as in torch's spectral_norm.
        self.v.view(self.in_channels, -1).copy_(v.view(-1, self.in_channels).T)

    def get_kernel(self) -> Tensor:
        """Return the weight in the form that `forward` uses. A frozen one is cached."""
        weight, device = self.weight, self.weight.device.type
        dtype = weight.dtype
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        if torch.compiler.is_compiling():
            return self._prepare_kernel(dtype)
        if weight.requires_grad:
            self._frozen_kernels.clear()
            return self._prepare_kernel(dtype)
        version = weight.data_ptr(), weight._version
        if dtype not in self._frozen_kernels or self._frozen_kernels[dtype][0] != version:
            self._frozen_kernels[dtype] = version, self._prepare_kernel(dtype)
        return self._frozen_kernels[dtype][1]

    def _prepare_kernel(self, dtype: torch.dtype) -> Tensor:
        weight: Tensor = self.weight
        if use_cpu_kernels(weight):
            if self.spectral:
                kernel = cpu_kernels.SpectralNorm.apply(weight, self.u, self.v, dtype)
            else:
                kernel = cpu_kernels.to_channels_last(weight, dtype)
            return cpu_kernels.arrange_kernel(kernel, self.resample, self.has_2x2_input)
        if self.spectral:
            # Products and sums, unlike a matrix product, fuse and stay in fp32 under autocast.
            products = weight * self.v.view(weight.shape[1:])
            weight = weight / (products.sum((1, 2, 3)) * self.u).sum()
        return cpu_kernels.to_channels_last(weight, dtype)

    def forward(self, input: Tensor, kernel: Tensor | None = None) -> Tensor:
        """Convolve and resample `input`. `kernel` is a result of `get_kernel` to reuse."""
        kernel = self.get_kernel() if kernel is None else kernel
        if use_cpu_kernels(input):
            return cpu_kernels.apply_convolution(input, kernel, self.bias, self.resample)
        if self.resample == "up":
            input = _upsample(input)
        output = F.conv2d(input, kernel, self.bias, padding=self.size // 2)
        return F.avg_pool2d(output, 2) if self.resample == "down" else output


def _upsample(x: Tensor) -> Tensor:
    """Repeat each pixel 2×2 times. The compiled gradient of F.interpolate is not deterministic."""
    count, channels, height, width = x.shape
    repeated = x.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return repeated.reshape(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


class Linear(nn.Linear):
    """A linear layer with optional spectral normalisation."""

    u: Tensor
    v: Tensor

    def __init__(self, in_features: int, out_features: int, spectral: bool) -> None:
        super().__init__(in_features, out_features)
        self.spectral = spectral
        if spectral:
            self.register_buffer("u", F.normalize(torch.randn(out_features), dim=0))
            self.register_buffer("v", torch.zeros(in_features))
            self.run_power_iteration()

    @torch.no_grad()
    def run_power_iteration(self) -> None:
        """Update the estimates `u` and `v` of the weight's first singular vectors, in place."""
        self.v.copy_(_update_left_vector(self.weight, self.u))

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to `input`."""
        weight: Tensor = self.weight
        if self.spectral:
            weight = weight / ((weight * self.v).sum(1) * self.u).sum()
        return F.linear(input, weight, self.bias)


def refresh_spectral_norms(network: nn.Module) -> None:
    """Run one power iteration in each trainable, spectrally normalised layer of `network`."""
    for module in network.modules():
        if isinstance(module, Conv | Linear) and module.spectral and module.weight.requires_grad:
            module.run_power_iteration()


class ClassEmbedding(nn.Embedding):
    """An embedding whose compiled gradient is deterministic: a sum, not atomic additions."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the row of each class index in the vector `input`."""
        if not torch.compiler.is_compiling():
            return super().forward(input)
        is_selected = input[:, None] == torch.arange(self.num_embeddings, device=input.device)
        return torch.where(is_selected[:, :, None], self.weight, 0).sum(1)


class InstanceNormReLU(nn.Module):
    """relu(norm(x) × (1 + scale) + shift + residual). `style` holds the scales, then the shifts."""

    compiled = False

    def forward(
        self, x: Tensor, style: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Normalise each channel of each image in `x`, modulate it, add `residual`, apply ReLU."""
        if use_cpu_kernels(x):
            y = compiled_kernels.activate(x, style, residual) if self.compiled else None
            return cpu_kernels.apply_instance_norm_relu(x, style, residual) if y is None else y
        dtype = torch.promote_types(x.dtype, torch.float32)
        values = x.to(dtype)
        variance, mean = torch.var_mean(values, (2, 3), correction=0, keepdim=True)
        y = (values - mean) * (variance + compiled_kernels.EPSILON).rsqrt()
        if style is not None:
            scale, shift = style.to(dtype)[:, :, None, None].chunk(2, dim=1)
            y = torch.addcmul(shift, y, 1 + scale)
        return (y if residual is None else y + residual).to(x.dtype).relu()


class AffineInstanceNormReLU(InstanceNormReLU):
    """relu((norm(x) × weight + bias) × scale + shift + residual), as in the authors' generator."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(
        self, x: Tensor, style: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Fold the affine parameters into `style`, so that `x` is scaled and shifted only once."""
        gain, offset = self.weight[None], self.bias[None]
        if style is not None:
            scale, shift = style.chunk(2, dim=1)
            gain, offset = gain * scale, torch.addcmul(shift, offset, scale)
        return super().forward(x, torch.cat([gain - 1, offset], dim=1), residual)


class _MeanOverRanks(torch.autograd.Function):
    """The mean of a tensor over all ranks, with its gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / dist.get_world_size()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _MeanOverRanks.apply(gradients[0])


class GlobalBatchNorm(nn.BatchNorm2d):
    """Batch normalisation over the batch of all ranks. nn.SyncBatchNorm refuses CPU tensors."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input`. In training, this is a collective operation."""
        if not (self.training and dist.is_initialized() and dist.get_world_size() > 1):
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        x = input.to(self.running_mean.dtype)
        moments = torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))])
        mean, mean_square = _MeanOverRanks.apply(moments)
        variance = (mean_square - mean.square()).clamp(min=0)
        count = x[:, 0].numel() * dist.get_world_size()
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        x = (x - mean[:, None, None]) * torch.rsqrt(variance + self.eps)[:, None, None]
        if self.affine:
            x = x * self.weight[:, None, None] + self.bias[:, None, None]
        return x.to(input.dtype)
