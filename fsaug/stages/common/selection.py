"""Choose among the candidate classifiers of `fsaug augment` by their held-out predictions.

A candidate is named BACKBONE-METHOD. Importing this module does not import torch.
"""

from collections.abc import Mapping

import numpy as np

BACKBONES = {"pretrained": "the pretrained backbone", "trained": "the backbone trained here"}
METHODS = {
    "self-training": "with random crops and self-training",
    "augment": "with random crops",
    "alone": "alone",
    "generated": "with random crops and generated images",
}
CANDIDATES = {
    f"{backbone}-{method}": f"{BACKBONES[backbone]} {METHODS[method]}"
    for backbone in BACKBONES
    for method in METHODS
}
"""The description of each candidate. Of two that are equally accurate, the earlier is chosen."""


def compute_image_weights(labels: np.ndarray) -> np.ndarray:
    """Return a weight for each of `labels`. The weights sum to 1, and are equal for all classes."""
    _, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return 1 / (len(counts) * counts[indices])


def choose_baseline(labels: np.ndarray, predictions: Mapping[str, np.ndarray]) -> str:
    """Return the candidate without generated images that has the highest balanced accuracy."""
    names = [name for name in CANDIDATES if name in predictions and not name.endswith("generated")]
    return _find_best(names, labels, predictions)


def choose_candidate(labels: np.ndarray, predictions: Mapping[str, np.ndarray]) -> str:
    """Return the best candidate with generated images if it leads by over one standard error.

    Otherwise return `choose_baseline`. With few images, a harmful generator often leads by chance.
    On the trained backbone, it replaces `augment` unless it trails by over one standard error.
    """
    baseline = choose_baseline(labels, predictions)
    if not (names := [n for n in CANDIDATES if n in predictions and n.endswith("generated")]):
        return baseline
    generated = _find_best(names, labels, predictions)
    changes = (predictions[generated] == labels).astype(int) - (predictions[baseline] == labels)
    gains = compute_image_weights(labels) * changes
    lead, error = round(gains.sum(), 12), round(np.sqrt(np.square(gains).sum()), 12)
    if (baseline, generated) == ("trained-augment", "trained-generated"):
        return generated if lead >= -error else baseline
    return generated if lead > error else baseline


def _find_best(names: list[str], labels: np.ndarray, predictions: Mapping[str, np.ndarray]) -> str:
    weights = compute_image_weights(labels)
    return max(names, key=lambda name: round(weights[predictions[name] == labels].sum(), 12))
