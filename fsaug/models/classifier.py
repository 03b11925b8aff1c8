"""Classifiers: a backbone that gives features, and a linear layer."""

from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fsaug.models.backbone import PretrainedBackbone
from fsaug.models.layers import GlobalBatchNorm

type ClassifierKind = Literal["small", "resnet18", "resnet50"]
"""The name of a backbone for 32×32 images that is trained from random weights."""


def _build_small(channels: int) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = []
    for width, stride in [(32, 2), (64, 2), (64, 1), (128, 2), (128, 1)]:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, GlobalBatchNorm(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), channels


def _build_backbone(kind: ClassifierKind, channels: int) -> tuple[nn.Module, int]:
    if kind == "small":
        return _build_small(channels)
    from torchvision.models import get_model  # imported lazily, because it takes seconds

    network = get_model(kind, norm_layer=GlobalBatchNorm)
    size = network.fc.in_features
    # ImageNet's stem would shrink 32 pixels to 8 before the first block.
    network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    network.maxpool = network.fc = nn.Identity()
    return network, size


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm of a backbone in evaluation mode into the preceding convolution.

    Only this module's backbones pair nn.Conv2d with GlobalBatchNorm, so other networks are
    unchanged.
    """
    for parent in list(network.modules()):
        for (name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and isinstance(norm, GlobalBatchNorm):
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


class Classifier(nn.Module):
    """A backbone, followed by a linear layer with `classes` outputs.

    `kind` is the name of an architecture, or a frozen pretrained backbone. `read_size` is the side
    at which real images are decoded for it.
    """

    def __init__(
        self, kind: ClassifierKind | PretrainedBackbone, channels: int, classes: int
    ) -> None:
        super().__init__()
        self.channels, self.classes = channels, classes
        self.kind: ClassifierKind | dict[str, Any]
        self.backbone: nn.Module
        if isinstance(kind, PretrainedBackbone):
            self.kind, self.read_size = kind.config.model_dump(), kind.config.read_size
            self.backbone, size = kind, kind.feature_count
        else:
            self.kind, self.read_size = kind, 32
            self.backbone, size = _build_backbone(kind, channels)
        self.output = nn.Linear(size, classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of N×C×H×W `images` in [-1, 1]."""
        return self.output(self.backbone(images))

    def extract_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the last feature maps of size 8×8 and 4×4, or a pretrained one's 1×1."""
        if isinstance(self.backbone, PretrainedBackbone):
            return [self.backbone(images)[:, :, None, None]]
        maps_by_size = {}
        for layer in self.backbone.children():
            images = layer(images)
            maps_by_size[images.shape[2:]] = images
        return [maps_by_size[torch.Size([side, side])] for side in (8, 4)]

    def replace_output(self, weight: Tensor, bias: Tensor) -> None:
        """Replace the output layer's parameters, which may change the number of classes."""
        self.classes = self.output.out_features = len(bias)
        self.output.weight, self.output.bias = nn.Parameter(weight), nn.Parameter(bias)
