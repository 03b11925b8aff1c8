"""The authors' splits: source and target classes, validation and test images, and supports."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ClassSplit:
    """A partition of the classes into source and target, and of the images into three subsets.

    `valid` and `test` are grouped by class and shuffled within each. Keep that order when storing
    them: the first k validation images of a class are its supports.

    Attributes:
        source_classes: The sorted labels of the classes that are pretrained on.
        target_classes: The sorted labels of the few-shot classes.
        source: The indices of the images of the source classes.
        valid: The indices of the validation images of the target classes.
        test: The indices of the test images of the target classes.
    """

    source_classes: np.ndarray
    target_classes: np.ndarray
    source: np.ndarray
    valid: np.ndarray
    test: np.ndarray


def count_validation_images(class_size: int) -> int:
    """Return how many of a target class's `class_size` images are validation images."""
    return class_size * 4 // 5


def split_classes(
    labels: np.ndarray, seed: int, n_targets: int, originals: np.ndarray | None = None
) -> ClassSplit:
    """Choose the target classes at random, and hold out a fifth of each one's images for the test.

    Args:
        labels: The label of each image.
        seed: The seed that chooses the target classes, from 0 to 2**32 - 1.
        n_targets: The number of target classes.
        originals: `ImageSet.originals`. If given, only one copy of each duplicated image is kept.
            Copies are removed after the split, so no other image changes its subset.

    Returns:
        The source and target classes, and the indices of the images in each subset.

    Raises:
        ValueError: `n_targets` is below 1 or leaves no source class, or a target class has only
            one image.
    """
    classes = np.unique(labels)
    if not 1 <= n_targets < len(classes):
        raise ValueError(
            f"cannot take {n_targets} target classes from data with {len(classes)} classes: "
            f"at least one must remain a source class, so choose 1 to {len(classes) - 1}"
        )
    shuffled = np.random.RandomState(seed).permutation(classes)
    sources, targets = np.sort(shuffled[:-n_targets]), np.sort(shuffled[-n_targets:])
    valid, test = [], []
    for target in targets:
        rows = np.random.RandomState(target).permutation(np.flatnonzero(labels == target))
        if len(rows) < 2:
            raise ValueError(
                f"class number {target} is a target for seed {seed} but has one image, too few "
                "for both validation and test: add images to it or remove it"
            )
        valid_count = count_validation_images(len(rows))
        valid.append(rows[:valid_count])
        test.append(rows[valid_count:])
    # Test comes last, so that no test image removes a copy from another subset.
    parts = [np.concatenate(valid), np.flatnonzero(np.isin(labels, sources)), np.concatenate(test)]
    if originals is not None:
        parts = _remove_duplicates(parts, originals)
    return ClassSplit(sources, targets, valid=parts[0], source=parts[1], test=parts[2])


def supports(  # fixed name
    labels: np.ndarray, split: ClassSplit, k: int, support_seed: int | None = None
) -> np.ndarray:
    """Select the support set: `k` validation images of each target class.

    Args:
        labels: The label of each image.
        split: The result of `split_classes` for `labels`.
        k: The number of images per class. A smaller `k` selects a subset of a larger one's images.
        support_seed: The seed of a random selection. None selects the authors' supports.

    Returns:
        The indices of the images, grouped by class.

    Raises:
        ValueError: `k` is below 1, or above the validation image count of a target class.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    pools = {int(c): split.valid[labels[split.valid] == c] for c in split.target_classes}
    smallest = min(pools, key=lambda target: len(pools[target]))
    if k > (max_k := len(pools[smallest])):
        raise ValueError(
            f"k = {k} is impossible: target class number {smallest} has {max_k} validation images "
            f"(80% of its images, without duplicates). Use k of at most {max_k}, or add images"
        )
    if support_seed is not None:
        pools = {c: np.random.default_rng([support_seed, c]).permutation(pools[c]) for c in pools}
    return np.concatenate([pool[:k] for pool in pools.values()])


def _remove_duplicates(parts: list[np.ndarray], originals: np.ndarray) -> list[np.ndarray]:
    """Keep only the first copy of each image, in the order of the index arrays `parts`."""
    rows = np.concatenate(parts)
    kept_rows = rows[np.unique(originals[rows], return_index=True)[1]]
    return [part[np.isin(part, kept_rows)] for part in parts]
