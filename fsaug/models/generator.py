"""Generators that upsample a learned constant to 32×32, modulated by z and the class."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsaug.models.layers import (
    AffineInstanceNormReLU,
    ClassEmbedding,
    Conv,
    GlobalBatchNorm,
    InstanceNormReLU,
    Resample,
)

type GanKind = Literal["paper", "resnet", "biggan"]
"""The authors' networks, a pre-activation variant of them, or their CIFAR-100 model (S7.3.1)."""
type GeneratorMode = Literal["embed", "linear", "all"]
"""The parts of G that are trained: the values of the parameter `gfm`."""


def _activate(norm: nn.Module, x: Tensor, style: Tensor | None = None) -> Tensor:
    """Normalise `x`, scale and shift it by `style`, and apply ReLU."""
    if isinstance(norm, InstanceNormReLU):
        return norm(x, style)
    if style is None:
        return F.relu(norm(x))
    scale, shift = style[:, :, None, None].chunk(2, dim=1)
    return torch.addcmul(shift, norm(x), 1 + scale).relu_()


class PaperBlock(nn.Module):
    """The residual block of Figure 2(b), as the authors' code has it."""

    def __init__(
        self, inputs: int, outputs: int, resample: Resample, classes: int, z_dim: int
    ) -> None:
        super().__init__()
        self.embedding = ClassEmbedding(classes, z_dim)
        self.style = nn.Linear(2 * z_dim, 2 * outputs)
        self.norm1, self.norm2 = AffineInstanceNormReLU(outputs), AffineInstanceNormReLU(outputs)
        self.conv1 = Conv(inputs, outputs, 3)
        self.conv2 = (
            nn.ConvTranspose2d(outputs, outputs, 3, stride=2, padding=1, output_padding=1)
            if resample
            else Conv(outputs, outputs, 3)
        )
        self.shortcut = Conv(inputs, outputs, 1, resample) if resample else nn.Identity()

    def forward(self, x: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        """Apply the block to `x`, modulated by `z` and the embeddings of `labels`."""
        style = F.relu(self.style(torch.cat([z, self.embedding(labels)], dim=1)))
        return self.norm2(self.conv2(self.norm1(self.conv1(x))), style, self.shortcut(x))


class PreActivationBlock(nn.Module):
    """A residual block that normalises and activates before each convolution.

    The BigGAN variant uses batch norms, modulates both of them, and is spectrally normalised.
    """

    def __init__(
        self, inputs: int, outputs: int, resample: Resample, classes: int, z_dim: int, biggan: bool
    ) -> None:
        super().__init__()
        self.embedding = ClassEmbedding(classes, z_dim)
        self.style_sizes = [2 * inputs if biggan else 0, 2 * outputs]
        self.style = nn.Linear(2 * z_dim, sum(self.style_sizes))
        self.norm1, self.norm2 = _create_norm(inputs, biggan), _create_norm(outputs, biggan)
        self.conv1 = Conv(inputs, outputs, 3, resample, spectral=biggan)
        self.conv2 = Conv(outputs, outputs, 3, spectral=biggan)
        self.shortcut = Conv(inputs, outputs, 1, resample, biggan) if resample else nn.Identity()

    def forward(self, x: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        """Apply the block to `x`, modulated by `z` and the embeddings of `labels`."""
        style = self.style(torch.cat([z, self.embedding(labels)], dim=1))
        style1, style2 = style.split(self.style_sizes, dim=1)
        h = self.conv1(_activate(self.norm1, x, style1 if self.style_sizes[0] else None))
        return self.conv2(_activate(self.norm2, h, style2)).add_(self.shortcut(x))


def _create_norm(channels: int, biggan: bool) -> nn.Module:
    return GlobalBatchNorm(channels, affine=False) if biggan else InstanceNormReLU()


class Generator(nn.Module):
    """The class-conditional generator G.

    Attributes:
        noise_shape: The shape of one image's z.
    """

    def __init__(self, channels: int, classes: int, width: int, z_dim: int, kind: GanKind) -> None:
        super().__init__()
        self.noise_shape, biggan = (z_dim,), kind == "biggan"
        side = 4 if biggan else 2
        self.constant = nn.Parameter(torch.randn(1, width, side, side))
        create_block = PaperBlock if kind == "paper" else partial(PreActivationBlock, biggan=biggan)
        self.blocks = nn.ModuleList()
        if biggan:
            self.blocks.extend(create_block(width, width, "up", classes, z_dim) for _ in range(3))
        else:
            for _ in range(4):
                self.blocks.append(create_block(width, width // 2, "up", classes, z_dim))
                width //= 2
                self.blocks.append(create_block(width, width, None, classes, z_dim))
        self.norm = None if kind == "paper" else _create_norm(width, biggan)
        self.to_image = Conv(width, channels, 3, spectral=biggan)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return N×C×32×32 images in [-1, 1] for noise `z` and classes `labels`."""
        # The constant stays a batch of one until the first modulation broadcasts it.
        x = self.constant.contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            x = block(x, z, labels)
        if self.norm is not None:
            x = _activate(self.norm, x)
        return torch.tanh(self.to_image(x).to(z.dtype))

    def use_compiled_kernels(self, compiled: bool) -> None:
        """Set whether the instance norms run as compiled kernels."""
        for module in self.modules():
            if isinstance(module, InstanceNormReLU):
                module.compiled = compiled

    def set_mode(self, gfm: GeneratorMode) -> None:
        """Freeze the parameters and batch statistics that `gfm` does not train (section 2.3)."""
        self.requires_grad_(gfm == "all").train(gfm == "all")
        for block in self.blocks:
            assert isinstance(block, PaperBlock | PreActivationBlock)
            block.embedding.requires_grad_(True)
            block.style.requires_grad_(gfm != "embed")
