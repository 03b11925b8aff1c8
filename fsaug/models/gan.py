"""The GAN's two networks and their architecture settings."""

from typing import Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator
from torch import nn

from fsaug.models.discriminator import MINIBATCH_GROUP, Discriminator
from fsaug.models.generator import GanKind, Generator


class GanArchitecture(BaseModel):
    """The kind of GAN, the widths of G and D, and the dimension of z."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: GanKind = "resnet"
    g_width: PositiveInt = 256
    d_width: PositiveInt = 32
    z_dim: PositiveInt = 64

    @model_validator(mode="after")
    def _validate_g_width(self) -> Self:
        if self.kind != "biggan" and self.g_width % 16:
            raise ValueError(f"g_width {self.g_width} is halved four times: use a multiple of 16")
        return self

    @property
    def batch_multiple(self) -> int:
        """The number that must divide each rank's batch size."""
        return MINIBATCH_GROUP if self.kind == "biggan" else 1


class Gan(nn.Module):
    """G and D, with an embedding per class. Target classes are untrained until fine-tuning."""

    def __init__(self, architecture: GanArchitecture, channels: int, classes: int) -> None:
        super().__init__()
        self.architecture, self.channels, self.classes = architecture, channels, classes
        z_dim, kind = architecture.z_dim, architecture.kind
        self.generator = Generator(channels, classes, architecture.g_width, z_dim, kind)
        self.discriminator = Discriminator(channels, classes, architecture.d_width, z_dim, kind)
        self.to(memory_format=torch.channels_last)
