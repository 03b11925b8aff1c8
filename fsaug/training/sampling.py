"""Generate images in chunks, with constant memory use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from fsaug.training.placement import Placement, Precision
from fsaug.training.seeding import create_rng
from fsaug.transforms import to_uint8

CHUNK_SIZE = 64
"""The number of images that share a noise seed, and the batch size on a CPU."""
GPU_CHUNKS_PER_BATCH = 8
"""The number of chunks in one forward pass on a GPU."""


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode without gradients, and restore its mode on exit."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def generate(
    generator: nn.Module,
    classes: Tensor,
    count: int,
    seed: int,
    placement: Placement,
    sigma: float = 1.0,
    precision: Precision = "fp32",
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield this rank's chunks of `count` images in [-1, 1], with labels cycling over `classes`.

    `generator` is any module with a `noise_shape` that maps noise and labels to images. `sigma` is
    the noise's standard deviation. The noise of image i is independent of `count` and the rank
    count.
    """
    shape: tuple[int, ...] = generator.noise_shape  # type: ignore[assignment]
    starts = range(0, count, CHUNK_SIZE)
    starts = starts[placement.get_shard_slice(len(starts))]
    for batch in batched(starts, 1 if placement.device.type == "cpu" else GPU_CHUNKS_PER_BATCH):
        labels = classes[torch.arange(batch[0], min(batch[-1] + CHUNK_SIZE, count)) % len(classes)]
        rngs = (create_rng(seed, "noise", start) for start in batch)
        noise = sigma * torch.cat([torch.randn(CHUNK_SIZE, *shape, generator=rng) for rng in rngs])
        inputs = (x.to(placement.device, non_blocking=True) for x in (noise[: len(labels)], labels))
        with use_eval_mode(generator), placement.enable_autocast(precision):
            images = generator(*inputs)
        yield images, labels


def generate_sample_chunks(
    generator: nn.Module,
    classes: Sequence[int],
    per_class: int,
    sigma: float,
    seed: int,
    placement: Placement,
    precision: Precision = "auto",
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `per_class` uint8 images of each of `classes`, as chunks for `write_samples`.

    Moves `generator` to the device. Raises ValueError if an image is not finite.
    """
    generator.to(placement.device)
    count = per_class * len(classes)
    chunks = generate(generator, torch.tensor(classes), count, seed, placement, sigma, precision)
    for images, labels in chunks:
        if not images.isfinite().all():
            raise ValueError(f"the generator's images are not finite at sigma = {sigma}: lower it")
        yield to_uint8(images).cpu().numpy(), labels.numpy()
