"""Save and load networks as tensors and plain values, with the settings that rebuild them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fsaug.models.backbone import BackboneConfig, PretrainedBackbone
from fsaug.models.classifier import Classifier
from fsaug.models.flow import Flow, FlowArchitecture
from fsaug.models.gan import Gan, GanArchitecture

FORMAT_VERSION = 1
"""The version stored in every `.pt` file."""


def save_tensors(path: Path, **content: Any) -> None:
    """Save `content`, which holds tensors and plain values, with the format version."""
    torch.save({"format_version": FORMAT_VERSION, **content}, path)


def load_tensors(path: Path) -> dict[str, Any]:
    """Memory-map a file from `save_tensors`. Raise ValueError for another format version."""
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    version = content.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version} and this fsaug reads {FORMAT_VERSION}: "
            "run its stage again with --redo"
        )
    return content


def save_generator(path: Path, network: Gan | Flow) -> None:
    """Save the architecture and weights of `network`."""
    shape = {"channels": network.channels, "classes": network.classes}
    architecture = network.architecture.model_dump()
    save_tensors(path, architecture=architecture, shape=shape, weights=network.state_dict())


def _load_network[Network: torch.nn.Module](
    path: Path, build: Callable[[dict[str, Any]], Network]
) -> Network:
    content = load_tensors(path)
    with torch.random.fork_rng(devices=[]):
        network = build(content)
    network.load_state_dict(content["weights"])
    return network.eval()


def load_gan(path: Path) -> Gan:
    """Load a GAN.

    Args:
        path: A `gan.pt` file.

    Returns:
        Its `generator` and `discriminator`, on the CPU and in evaluation mode.

    Raises:
        ValueError: The file has another format version.
    """
    return _load_network(path, lambda c: Gan(GanArchitecture(**c["architecture"]), **c["shape"]))


def load_flow(path: Path) -> Flow:
    """Load a flow.

    Args:
        path: A `flow.pt` file.

    Returns:
        The flow, on the CPU and in evaluation mode.

    Raises:
        ValueError: The file has another format version.
    """
    return _load_network(path, lambda c: Flow(FlowArchitecture(**c["architecture"]), **c["shape"]))


def save_classifier(path: Path, classifier: Classifier, **extra: Any) -> None:
    """Save the architecture and weights of `classifier`, with the `extra` entries."""
    shape = {"channels": classifier.channels, "classes": classifier.classes}
    save_tensors(path, kind=classifier.kind, shape=shape, weights=classifier.state_dict(), **extra)


def load_classifier(path: Path) -> Classifier:
    """Load a classifier.

    Args:
        path: A `classifier.pt` file.

    Returns:
        The classifier, on the CPU and in evaluation mode.

    Raises:
        ValueError: The file has another format version.
    """
    return _load_network(path, _build_classifier)


def _build_classifier(content: dict[str, Any]) -> Classifier:
    if isinstance(kind := content["kind"], dict):
        kind = PretrainedBackbone(BackboneConfig(**kind))
    return Classifier(kind, **content["shape"])
