"""Cross-validation: assign each of a user's images to the fold that holds it out and scores it."""

import numpy as np

from fsaug.data.scarce_dataset import ScarceDatasetInfo

UNSCORED_FOLD = 0
"""The fold number of an image that no fold holds out."""
FINAL_FOLD = "all"
"""The value of the condition `fold` that holds nothing out."""
_MAX_SCORED_COUNT = 50


def assign_folds(
    info: ScarceDatasetInfo, labels: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a fold number from 1 to `fold_count`, or UNSCORED_FOLD, for each element of `labels`.

    All images of a scarce class are scored, and a fifth of a plentiful class, at most 50, except
    those in `info.seen`. Assignment is round-robin within each class, so that every fold has a
    training image of every class.
    """
    is_eligible = np.ones(len(labels), bool)
    is_eligible[info.seen] = False

    def shuffle_rows(label: int) -> np.ndarray:
        return rng.permutation(np.flatnonzero(is_eligible & (labels == label)))

    scored_rows = [shuffle_rows(label) for label in info.scarce]
    for label in info.plentiful:
        scored_rows.append(shuffle_rows(label)[: min(info.counts[label] // 5, _MAX_SCORED_COUNT)])
    rows = np.concatenate(scored_rows)
    folds = np.full(len(labels), UNSCORED_FOLD)
    folds[rows] = 1 + np.arange(len(rows)) % fold_count
    return folds
