"""Corrections to pseudo-labels: averaging over nearest neighbours, and class balancing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fsaug.models.classifier import Classifier
from fsaug.training.sampling import use_eval_mode
from fsaug.training.seeding import create_rng
from fsaug.transforms import to_float

PROJECTION_SIZE = 1024
"""The dimension of a feature map's random projection, for any backbone width."""
SINKHORN_ITERATIONS = 50
"""The number of iterations in `compute_class_offsets`."""


def compute_class_offsets(logits: Tensor, balance: float) -> Tensor:
    """Return per-class logit offsets that make the predicted class frequencies about equal.

    A class with r times the mean probability mass is lowered by `balance` × log r: Sinkhorn's
    iteration with a soft constraint. Classes that the network confuses get equal mass, while a
    well-separated class keeps its images even if it is large.
    """
    offsets = logits.new_zeros(logits.shape[1])
    for _ in range(SINKHORN_ITERATIONS):
        relative_mass = (logits + offsets).softmax(1).mean(0) * len(offsets)
        offsets = (offsets - relative_mass.clamp(min=1e-12).log()) * (balance / (1 + balance))
    return offsets


def find_nearest_neighbours(classifier: Classifier, images: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` most similar images for each uint8 image.

    Similarity is measured on feature maps. Unlike pooled features, they preserve proportions and
    slant, which may be the only difference between two target classes.
    """
    projections: dict[int, Tensor] = {}

    def project(level: int, maps: Tensor) -> Tensor:
        rows = F.adaptive_avg_pool2d(maps, 4).flatten(1)
        if level not in projections:
            rng = create_rng(0, "sketch", level)
            projections[level] = torch.randn(rows.shape[1], PROJECTION_SIZE, generator=rng).to(rows)
        return rows @ projections[level]

    with use_eval_mode(classifier):
        maps = (classifier.extract_feature_maps(to_float(batch)) for batch in images.split(128))
        parts = [torch.stack([project(*item) for item in enumerate(levels)], 1) for levels in maps]
    embeddings = torch.cat(parts)
    points = F.normalize(embeddings - embeddings.mean(0), dim=2).flatten(1)
    count = min(count, len(points) - 1)
    # Drop the first match, which is the image itself.
    matches = [(part @ points.T).topk(count + 1).indices[:, 1:] for part in points.split(512)]
    return torch.cat(matches)


def average_over_neighbours(logits: Tensor, neighbours: Tensor) -> Tensor:
    """Return the mean of `logits` over each image's two-hop neighbours."""
    return F.embedding_bag(neighbours, F.embedding_bag(neighbours, logits))
