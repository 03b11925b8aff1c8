"""The result type of all readers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fsaug.data.value_ranges import ValueRanges


@dataclass(frozen=True)
class DecodedSource:
    """The images, labels and class names of a source, as in `ImageSet`, with diagnostics."""

    kind: str
    """A short description of the source's format."""
    images: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    problems: list[str] = field(default_factory=list)
    """Messages about data that is missing from the result, logged whenever the source is used."""
    notes: list[str] = field(default_factory=list)
    """Informational messages, which only `fsaug data` prints."""
    large_images: Iterable[bytes] = ()
    """The result of `encode_large_image` for each image, or nothing. It is iterated once."""
    value_ranges: ValueRanges = field(default_factory=dict)
    originals: np.ndarray | None = None
    """None marks only images with equal pixels as copies."""


def encode_labels(
    raw_labels: np.ndarray, names: Sequence[str] | dict[int, str] | None = None
) -> tuple[np.ndarray, list[str]]:
    """Number the distinct `raw_labels` from 0 in sorted order; return the labels and class names.

    `names` is indexed by raw label. Without it, a class is named by its raw label.
    """
    values, labels = np.unique(raw_labels, return_inverse=True)
    if names is None:
        return labels.astype(np.int64), [str(value) for value in values]
    names_by_value = names if isinstance(names, dict) else dict(enumerate(names))
    if unnamed := [value for value in values.tolist() if value not in names_by_value]:
        raise ValueError(
            f"label {unnamed[0]!r} is not among the {len(names_by_value)} named classes. "
            "Give every label a name"
        )
    return labels.astype(np.int64), [names_by_value[value] for value in values.tolist()]
