"""The projection discriminator (equation 3), with InfoGAN's head that predicts z."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsaug.models.generator import GanKind
from fsaug.models.layers import (
    INITIAL_POWER_ITERATIONS,
    ClassEmbedding,
    Conv,
    Linear,
    Resample,
    refresh_spectral_norms,
)

type DiscriminatorMode = Literal["embed", "linear", "all"]
"""The parts of D that are trained: the values of the parameter `dfm`."""
MINIBATCH_GROUP = 4
"""The number of consecutive images over which the minibatch deviation is computed."""
POOL_GAIN = 4
"""The factor on the pooled features in every kind but `paper`: the sum over a 2×2 map."""


class DiscriminatorOutput(NamedTuple):
    """D's outputs for one batch."""

    conditional: Tensor  # d(x, y)
    unconditional: Tensor  # d(x)
    z: Tensor | None  # d(x)_z, for generated images


class Block(nn.Module):
    """A residual block of spectrally normalised convolutions, with optional downsampling."""

    def __init__(self, inputs: int, outputs: int, resample: Resample, pooling_count: int) -> None:
        """`pooling_count` is the number of poolings of the 32×32 input before this block."""
        super().__init__()
        self.is_first = pooling_count == 0
        conv = partial(Conv, size=3, spectral=True, has_2x2_input=pooling_count == 4)
        self.conv1 = conv(inputs, outputs)
        self.conv2 = conv(outputs, outputs, resample=resample)
        self.shortcut = Conv(inputs, outputs, 1, resample, spectral=True) if resample else None

    def forward(self, batches: Sequence[Tensor]) -> list[Tensor]:
        """Apply the block to each of `batches`, preparing each convolution's kernel once."""
        kernel1, kernel2 = self.conv1.get_kernel(), self.conv2.get_kernel()
        hidden = [self.conv1(x if self.is_first else F.relu(x), kernel1).relu_() for x in batches]
        if self.shortcut is not None:
            kernel = self.shortcut.get_kernel()
            batches = [self.shortcut(x, kernel) for x in batches]
        return [self.conv2(h, kernel2).add_(x) for h, x in zip(hidden, batches, strict=True)]


def append_minibatch_deviation(features: Tensor) -> Tensor:
    """Append one feature: the mean standard deviation within the image's group in the batch.

    A group never spans two ranks, so the value does not depend on how a batch is sharded.
    """
    groups = features.unflatten(0, (-1, MINIBATCH_GROUP))
    deviation = (groups.var(dim=1, correction=0) + 1e-8).sqrt().mean(dim=1, keepdim=True)
    return torch.cat([features, deviation.repeat_interleave(MINIBATCH_GROUP, dim=0)], dim=1)


class Discriminator(nn.Module):
    """The backbone f_D, with heads for the conditional logit, the unconditional logit and z."""

    def __init__(self, channels: int, classes: int, width: int, z_dim: int, kind: GanKind) -> None:
        super().__init__()
        biggan, is_paper = kind == "biggan", kind == "paper"
        widths = [width] * 4 if biggan else [width, 2 * width, 4 * width, 8 * width, 8 * width]
        pooled_blocks = 2 if biggan else 4
        self.blocks = nn.ModuleList(
            Block(*channel_pair, "down" if i < pooled_blocks else None, min(i, pooled_blocks))
            for i, channel_pair in enumerate(zip([channels, *widths], widths, strict=False))
        )
        self.minibatch, self.pool_gain = biggan, 1 if is_paper else POOL_GAIN
        size, linear = widths[-1], partial(Linear, spectral=is_paper)
        self.phi = nn.Sequential(linear(size + self.minibatch, size), nn.ReLU())
        self.psi = linear(size, 1)
        self.embedding = ClassEmbedding(classes, size)  # V
        # If V is initialised near zero, D needs several times as many steps to use the class.
        nn.init.normal_(self.embedding.weight, std=1 if is_paper else 8 / size**0.5)
        self.z_head = nn.Sequential(
            linear(size, size), nn.ReLU(), linear(size, size), nn.ReLU(), linear(size, z_dim)
        )
        for name, layer in self.named_modules():
            if isinstance(layer, Conv | Linear):
                if is_paper:
                    nn.init.xavier_uniform_(layer.weight, 2**0.5 if "shortcut" in name else 1)
                else:
                    nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)
        # All singular values of an orthogonal matrix are 1, so one iteration is exact.
        for _ in range(INITIAL_POWER_ITERATIONS if is_paper else 1):
            refresh_spectral_norms(self)

    def extract_features(self, *batches: Tensor) -> list[Tensor]:
        """Return the output of the backbone f_D for each batch of images."""
        hidden = [x.contiguous(memory_format=torch.channels_last) for x in batches]
        for block in self.blocks:
            hidden = block(hidden)
        pixels = [F.relu(h.permute(0, 2, 3, 1)) for h in hidden]
        return [self.pool_gain * each.mean((1, 2), dtype=self.psi.weight.dtype) for each in pixels]

    def extract_feature_pair(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Return the backbone's features of `real` and `fake`. 2-D inputs are features already."""
        if real.dim() == 2:
            return real, fake if fake.dim() == 2 else self.extract_features(fake)[0]
        if fake.requires_grad and fake.is_cpu:
            # Separate batches keep G's backward pass from running through the real images.
            real, fake = self.extract_features(real, fake)
            return real, fake
        (features,) = self.extract_features(torch.cat([real, fake]))
        return features[: len(real)], features[len(real) :]

    def forward(
        self, real: Tensor, fake: Tensor, labels: Tensor
    ) -> tuple[DiscriminatorOutput, DiscriminatorOutput]:
        """Return D's outputs for `real` and for `fake`, conditioned on `labels`.

        Each holds images or their backbone features. The rows of `real` past len(labels) are
        unlabelled and get only an unconditional logit.
        """
        real, fake = self.extract_feature_pair(real, fake)
        with torch.autocast(fake.device.type, enabled=False):
            return (
                DiscriminatorOutput(*self._compute_logits(real, labels), None),
                DiscriminatorOutput(*self._compute_logits(fake, labels), self.z_head(fake)),
            )

    def _compute_logits(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.phi(append_minibatch_deviation(features) if self.minibatch else features)
        unconditional = self.psi(hidden).squeeze(1)
        projection = (self.embedding(labels) * hidden[: len(labels)]).sum(1)
        return projection + unconditional[: len(labels)], unconditional

    def set_mode(self, dfm: DiscriminatorMode) -> None:
        """Freeze the parameters that `dfm` does not train (section 2.3)."""
        self.requires_grad_(True)
        self.blocks.requires_grad_(dfm == "all")
        self.phi.requires_grad_(dfm != "embed")
        self.psi.requires_grad_(dfm != "embed")
