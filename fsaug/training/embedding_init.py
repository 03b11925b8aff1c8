"""Initialise class embeddings so that similar classes start close to each other."""

import torch
from torch import Tensor, nn

from fsaug.training.linear import compute_class_means


@torch.no_grad()
def initialise_embeddings(
    network: nn.Module, features: Tensor, labels: Tensor, rng: torch.Generator
) -> None:
    """Set each embedding's rows for `labels` to a random projection of the classes' mean features.

    Random embeddings must be learned one class at a time, which takes too long with hundreds of
    classes. Each embedding keeps the standard deviation of its initial values.
    """
    classes, indices = labels.unique(return_inverse=True)
    means = compute_class_means(features, indices, len(classes))
    means -= means.mean(0)
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            rows = means @ torch.randn(means.shape[1], module.embedding_dim, generator=rng)
            module.weight[classes] = rows / rows.std(0).clamp(min=1e-12) * module.weight.std()
