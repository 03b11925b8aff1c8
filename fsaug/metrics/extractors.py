"""Networks that turn images into the features that the metrics compare."""

import copy
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch import distributed as dist

from fsaug.metrics import pretrained
from fsaug.models.classifier import fold_batch_norms

_CPU_BATCH_SIZE = 64  # a ResNet's activations for larger batches exceed the CPU cache


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32, in which cuDNN rounds the inputs of an fp32 convolution to ten bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous


class _Float32Layer(nn.Module):
    """Runs a layer in float32 and returns bfloat16.

    It wraps the first convolution, where a uniform background cancels against the bias. Rounding
    there changes FID several times as much as in all later layers together.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return self.layer(images.float()).bfloat16()


class Extractor:
    """A frozen network that maps images to feature vectors.

    Attributes:
        name: A label and a hash of the weights. Scores are comparable only if the names are equal.
    """

    def __init__(
        self,
        network: nn.Module,
        label: str,
        device: torch.device | str,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Freeze `network` in place. `dtype` applies to all layers but the first convolution."""
        self.name = f"{label}@{_hash_weights(network)}"
        self._device, self._use_bf16 = torch.device(device), dtype == torch.bfloat16
        fold_batch_norms(network.eval())
        self._network = network.to(self._device).requires_grad_(False)
        convolutions = [pair for pair in network.named_modules() if type(pair[1]) is nn.Conv2d]
        for _, module in convolutions:
            module.to(memory_format=torch.channels_last)
        for _, module in convolutions[1:]:
            module.to(dtype)
        if self._use_bf16 and convolutions:
            name, first = convolutions[0]
            network.set_submodule(name, _Float32Layer(first))

    def features(self, images: Tensor, batch_size: int | None = None) -> Tensor:  # fixed name
        """Extract the features of `images`.

        Args:
            images: N×C×H×W, either uint8 or floating point in [-1, 1].
            batch_size: Images per forward pass. The default is 64 on a CPU and 256 otherwise.

        Returns:
            An N×F float32 tensor on the CPU. The row of a non-finite image is NaN.

        Raises:
            ValueError: `images` has another number of dimensions or another dtype.
        """
        return self.extract_on_device(images, batch_size).cpu()

    @torch.no_grad()
    @_disable_tf32()
    def extract_on_device(self, images: Tensor, batch_size: int | None = None) -> Tensor:
        """Call `features` with `images` and `batch_size`, but leave the result on the device."""
        images = torch.as_tensor(images)
        if images.ndim != 4 or not (images.dtype == torch.uint8 or images.is_floating_point()):
            raise ValueError(
                f"images must be N×C×H×W, uint8 or in [-1, 1], not {images.dtype} of shape "
                f"{tuple(images.shape)}"
            )
        if len(images) == 0:  # a rank's shard can be empty, and `gather` needs its width
            return self.extract_on_device(images.new_zeros(1, *images.shape[1:]))[:0]
        batch_size = batch_size or (_CPU_BATCH_SIZE if self._device.type == "cpu" else 256)
        # Override any autocast context of the caller.
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            return torch.cat([self._extract_batch(batch) for batch in images.split(batch_size)])

    def _extract_batch(self, batch: Tensor) -> Tensor:
        batch = batch.to(self._device)
        batch = batch / 127.5 - 1 if batch.dtype == torch.uint8 else batch.float()
        features = self._network(batch).flatten(1).float()
        # Rounding to bytes or a ReLU could otherwise hide a diverged generator.
        return features.where(batch.isfinite().flatten(1).all(1, keepdim=True), math.nan)


def from_module(
    module: nn.Module, label: str, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Extractor:
    """Create an extractor from a frozen copy of a network, such as a classifier's backbone.

    Args:
        module: A network from images in [-1, 1] to features.
        label: The first part of the extractor's name.
        device: The device to run on.
        dtype: The dtype of the matrix products, and of all convolutions but the first.

    Returns:
        The extractor.
    """
    return Extractor(copy.deepcopy(module), label, device, dtype)


def load(
    spec: str, weights: Path | None, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Extractor:
    """Load a pretrained feature extractor.

    Args:
        spec: `inception` or `timm:NAME`.
        weights: A `.safetensors` or state dict file, or None to download the published weights.
        device: The device to run on.
        dtype: `torch.float32` or `torch.bfloat16`.

    Returns:
        The frozen extractor.

    Raises:
        ValueError: `spec` is unknown, or `weights` is unreadable or belongs to another network.
        OSError: `weights` does not exist, or the download failed.
    """
    return Extractor(pretrained.build_network(spec, weights), spec, device, dtype)


def fetch(spec: str, weights: Path | None = None) -> None:
    """Download and validate an extractor's weights, for compute nodes without network access.

    Args:
        spec: `inception` or `timm:NAME`.
        weights: A file to validate instead of downloading the published weights.

    Raises:
        ValueError: `spec` is unknown, or `weights` is unreadable or belongs to another network.
        OSError: `weights` does not exist, or the download failed.
    """
    pretrained.build_network(spec, weights)


def gather(features: Tensor) -> Tensor:
    """Concatenate every rank's N×F `features` in rank order. N may differ between ranks."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return features
    shard = features.cuda() if dist.get_backend() == "nccl" else features.cpu()
    lengths = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=shard.device)
    lengths[dist.get_rank()] = len(shard)
    dist.all_reduce(lengths)
    padded = shard.new_zeros(int(lengths.max()), shard.shape[1])
    padded[: len(shard)] = shard
    shards = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(shards, padded)
    joined = torch.cat([part[:n] for part, n in zip(shards, lengths.tolist(), strict=True)])
    return joined.to(features.device)


def _hash_weights(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:12]
