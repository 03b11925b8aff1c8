"""A class-conditional flow from noise to images (Lipman et al., 2023), on a small U-Net."""

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

IMAGE_SIZE = 32
"""The height and width of an image, in pixels."""
FREQUENCY_COUNT = 8
"""The number of cosine features that encode the time."""


class FlowArchitecture(BaseModel):
    """The size of the flow's U-Net and the step count of its solver."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: PositiveInt = 32  # at 16×16; it doubles at 8×8 and again at 4×4
    solver_steps: PositiveInt = 8  # forward passes per generated image


class Block(nn.Module):
    """A modulated residual block, initialised near the identity so that it needs no norm layer."""

    def __init__(self, width: int, style: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.style = nn.Linear(style, 2 * width)
        nn.init.zeros_(self.conv2.weight)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        """Apply the block to `x`, scaled and shifted by a linear function of `style`."""
        scale, shift = self.style(style)[:, :, None, None].chunk(2, dim=1)
        return self.conv2(torch.addcmul(shift, self.conv1(x), 1 + scale).relu_()).add_(x)


class Flow(nn.Module):
    """A U-Net that estimates the image from the state t × image + (1 − t) × noise at time t.

    It is conditioned on a class embedding and the class's mean image. The mean needs no training,
    so samples of a new class are approximately correct before adaptation, for any class count.

    Attributes:
        noise_shape: The shape of one image's noise.
    """

    means: Tensor
    frequencies: Tensor

    def __init__(self, architecture: FlowArchitecture, channels: int, classes: int) -> None:
        super().__init__()
        self.architecture, self.channels, self.classes = architecture, channels, classes
        self.noise_shape = (channels, IMAGE_SIZE, IMAGE_SIZE)
        widths = [architecture.width * 2**level for level in range(3)]
        style = widths[-1]
        self.register_buffer("means", torch.zeros(classes, *self.noise_shape))
        self.embedding = nn.Embedding(classes, style)
        nn.init.zeros_(self.embedding.weight)
        self.register_buffer("frequencies", torch.pi * torch.arange(1, FREQUENCY_COUNT + 1))
        self.clock = nn.Linear(FREQUENCY_COUNT, style)
        self.halve = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 4, 2, 1)
            for in_channels, out_channels in zip([2 * channels, *widths], widths, strict=False)
        )
        self.down, self.up = (nn.ModuleList(Block(w, style) for w in widths) for _ in range(2))
        # Each outputs 2×2 subpixels per input pixel, for `pixel_shuffle`.
        self.enlarge = nn.ModuleList(
            nn.Conv2d(in_channels, 4 * out_channels, 1)
            for in_channels, out_channels in zip(widths, [channels, *widths], strict=False)
        )
        self.to(memory_format=torch.channels_last)

    def set_class_means(self, images: Tensor, labels: Tensor) -> None:
        """Store the mean of the uint8 `images` of each class in `labels`."""
        for label in labels.unique().tolist():
            self.means[label] = images[labels == label].mean(0, dtype=torch.float32) / 127.5 - 1

    def estimate_image(self, state: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        """Return the estimate of the final image from `state` at `time`."""
        time_encoding = torch.cos(time[:, None] * self.frequencies)
        style = F.silu(self.clock(time_encoding) + self.embedding(labels))
        means = self.means[labels]
        x = torch.cat([state, means], dim=1).contiguous(memory_format=torch.channels_last)
        skips = []
        for halve, block in zip(self.halve, self.down, strict=True):
            x = block(halve(x), style)
            skips.append(x)
        skips.pop()
        for block, enlarge in zip(self.up[::-1], self.enlarge[::-1], strict=True):
            x = F.pixel_shuffle(enlarge(block(x, style)), 2)
            x = x + (skips.pop() if skips else means)
        return x

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        """Generate images from `noise` by Euler steps towards each successive estimate."""
        state, steps = noise, self.architecture.solver_steps
        for step in range(steps):
            time = noise.new_full((len(noise),), step / steps)
            estimate = self.estimate_image(state, time, labels).clamp(-1, 1)
            state = state.lerp(estimate, 1 / (steps - step))
        return state
