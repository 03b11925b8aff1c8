"""Join the inputs of `fsaug augment` into one decoded data set in the cache.

The user's classes and images come first, then those of the source. Duplicates are removed across
all inputs, unlabelled images included, so no copy of a held-out image is trained on. The large
images of the unlabelled ones are numbered after those of the data set.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from fsaug.data import imageset, large_images
from fsaug.data.cache_files import get_cache_directory, write_atomically
from fsaug.data.duplicates import find_copies
from fsaug.data.imageset import ImageSet, hash_array
from fsaug.data.pixels import convert_channels
from fsaug.data.summary import escape_unprintable

FORMAT_VERSION = 1
DATASET_INFO_FILE = "problem.json"
UNLABELLED_FILE = "unlabelled.npy"
_MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class PretrainingData:
    """The training data of the run that `--pretrained` names."""

    channel_count: int
    images: np.ndarray | None
    """The training images, or None if they are no longer in the cache."""


@dataclass(frozen=True)
class ScarceDatasetInfo:
    """The metadata of a joined data set. The field names are the keys of DATASET_INFO_FILE."""

    class_names: list[str]
    """The names of the user's classes, without those of the source."""
    counts: list[int]
    """The image count of each of the user's classes."""
    scarce_below: int
    """A class with fewer images than this is scarce."""
    source_classes: int
    """The number of classes that are only used for pretraining."""
    unlabelled: int
    """The number of unlabelled images."""
    seen: list[int]
    """The indices of the images that a pretrained run was trained on. They are not scored."""
    notes: list[str]
    """Messages for the user. Trial ids hash this file, so rewording one discards stored results."""

    @property
    def scarce(self) -> list[int]:
        """The labels of the scarce classes."""
        return [label for label, count in enumerate(self.counts) if count < self.scarce_below]

    @property
    def plentiful(self) -> list[int]:
        """The labels of the user's classes that are not scarce."""
        return [label for label, count in enumerate(self.counts) if count >= self.scarce_below]

    @property
    def can_pretrain(self) -> bool:
        """Whether there are two classes to pretrain a classifier and a generator on."""
        return len(self.plentiful) + self.source_classes >= 2

    def format_classes(self, labels: list[int]) -> str:
        """Return the names and image counts of the first classes in `labels`, or "none"."""
        listed, omitted = labels[:_MAX_LISTED_CLASSES], labels[_MAX_LISTED_CLASSES:]
        items = [f"{escape_unprintable(self.class_names[c])} ({self.counts[c]})" for c in listed]
        return (", ".join(items) or "none") + (f" and {len(omitted):,} more" if omitted else "")

    def format_summary(self) -> str:
        """Return the description that `fsaug augment` prints before it starts the run."""
        lines = [
            f"Scarce classes, with fewer than {self.scarce_below} images: "
            + self.format_classes(self.scarce),
            f"Plentiful classes: {self.format_classes(self.plentiful)}",
        ]
        if self.source_classes:
            lines.append(f"Source classes, only for pretraining: {self.source_classes:,}")
        if self.unlabelled:
            lines.append(f"Unlabelled images: {self.unlabelled:,}")
        return "\n".join(lines + self.notes)


def load_dataset_info(directory: Path) -> ScarceDatasetInfo:
    """Read DATASET_INFO_FILE in `directory`. Raise ValueError for another format version."""
    fields = json.loads((directory / DATASET_INFO_FILE).read_bytes())
    if (version := fields.pop("format")) != FORMAT_VERSION:
        raise ValueError(f"{directory} has format {version} and this fsaug reads {FORMAT_VERSION}")
    return ScarceDatasetInfo(**fields)


def assemble_dataset(
    labelled: ImageSet,
    source: ImageSet | None = None,
    unlabelled: ImageSet | None = None,
    pretraining: PretrainingData | None = None,
    scarce_below: int | None = None,
    has_backbone: bool = False,
) -> Path:
    """Join, validate and cache the image sets, and return the directory for `data.load`.

    `scarce_below` defaults to a fifth of the largest class, clipped to between 20 and 100.
    With `has_backbone`, a pretrained backbone makes plentiful classes optional.
    Raises ValueError if the result cannot be trained on or scored.
    """
    channel_count = pretraining.channel_count if pretraining else labelled.images.shape[1]
    notes = []
    if channel_count < labelled.images.shape[1]:
        notes.append("The pretrained networks are grey, so your images were made grey.")
    empty = ImageSet(labelled.images[:0], labelled.labels[:0], [], labelled.labels[:0])
    parts = [labelled, source or empty, unlabelled or empty]
    kept_rows, (images, source_images, unlabelled_images) = _remove_copies(
        parts, channel_count, notes
    )
    labels, source_labels = labelled.labels[kept_rows[0]], parts[1].labels[kept_rows[1]]
    if unlabelled and not len(unlabelled_images):
        raise ValueError("every unlabelled image duplicates a labelled one: omit --unlabelled")
    source_classes, source_labels = np.unique(source_labels, return_inverse=True)
    source_names = [source.class_names[label] for label in source_classes] if source else []
    counts = np.bincount(labels, minlength=len(labelled.class_names))
    if scarce_below is None:
        scarce_below = int(np.clip(counts.max() // 5, 20, 100))
    info = ScarceDatasetInfo(
        class_names=labelled.class_names,
        counts=counts.tolist(),
        scarce_below=scarce_below,
        source_classes=len(source_names),
        unlabelled=len(unlabelled_images),
        seen=_find_seen_rows(images, pretraining, notes) if pretraining else [],
        notes=notes,
    )
    _validate_dataset(info, labels, needs_pretraining=not (pretraining or has_backbone))
    labels = np.concatenate([labels, source_labels + len(counts)])
    images = np.concatenate([images, source_images])
    names = labelled.class_names + source_names
    joined = ImageSet(images, labels, names, np.arange(len(labels)), labelled.value_ranges)
    return _save_dataset(info, joined, unlabelled_images, list(zip(parts, kept_rows, strict=True)))


def _remove_copies(
    parts: list[ImageSet], channel_count: int, notes: list[str]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the indices and the pixels of each part's images that repeat no earlier image."""
    arrays = [convert_channels(part.images, channel_count) for part in parts if len(part.images)]
    images = np.concatenate(arrays)
    is_original = find_copies(images) == np.arange(len(images))
    kept_rows, kept_images, start = [], [], 0
    for part, kind in zip(parts, ("Labelled", "Source", "Unlabelled"), strict=True):
        kept_rows.append(rows := np.flatnonzero(is_original[start : start + len(part.images)]))
        kept_images.append(images[start + rows])
        start += len(part.images)
        if count := len(part.images) - len(rows):
            notes.append(f"{kind} images left out because they repeat another image: {count:,}.")
    return kept_rows, kept_images


def _iter_large_images(selections: list[tuple[ImageSet, np.ndarray]]) -> Iterator[bytes]:
    """Yield the large image at each index of each image set in `selections`."""
    for part, rows in selections:
        with large_images.open_archive(part.directory) as read_file:
            yield from map(read_file, rows.tolist())


def _find_seen_rows(
    images: np.ndarray, pretraining: PretrainingData, notes: list[str]
) -> list[int]:
    """Return the indices of the `images` that occur in `pretraining`, and append to `notes`."""
    if pretraining.images is None:
        notes.append(
            "The pretrained run's data is not at hand, so it could not be compared with your "
            "images. If that run trained on any of them, the accuracies are too high."
        )
        return []
    originals = find_copies(np.concatenate([pretraining.images, images]))[-len(images) :]
    rows = np.flatnonzero(originals < len(pretraining.images)).tolist()
    if rows:
        notes.append(f"Images not scored because the pretrained run saw them: {len(rows):,}.")
    return rows


def _validate_dataset(info: ScarceDatasetInfo, labels: np.ndarray, needs_pretraining: bool) -> None:
    if small_classes := [label for label, count in enumerate(info.counts) if count < 2]:
        raise ValueError(
            f"too few distinct images in {info.format_classes(small_classes)}. A class needs two, "
            "one to train on and one to score: add images, or remove the class's directory"
        )
    if not info.scarce:
        raise ValueError(
            f"no class is scarce: the smallest has {min(info.counts)} images, and the threshold is "
            f"{info.scarce_below}. To augment it anyway, pass --scarce-below {min(info.counts) + 1}"
        )
    if needs_pretraining and not info.can_pretrain:
        raise ValueError(
            f"pretraining needs two plentiful classes, of {info.scarce_below} images or more; "
            f"found: {info.format_classes(info.plentiful)}. Give similar images with --source, "
            "a finished run with --pretrained, or a lower --scarce-below"
        )
    if not np.isin(np.delete(labels, info.seen), info.scarce).any():
        raise ValueError(
            "the pretrained run was trained on every image of the scarce classes, so none can be "
            "scored. Give --pretrained a run that was not trained on them"
        )


def _save_dataset(
    info: ScarceDatasetInfo,
    joined: ImageSet,
    unlabelled: np.ndarray,
    selections: list[tuple[ImageSet, np.ndarray]],
) -> Path:
    """Store the data set under a hash of its content, and return its directory."""
    info_json = json.dumps({"format": FORMAT_VERSION, **asdict(info)}).encode()
    digests = map(hash_array, (joined.images, joined.labels, unlabelled))
    metadata = json.dumps([joined.class_names, joined.value_ranges]).encode()
    key = hashlib.sha256(b"".join([info_json, metadata, *digests]))
    for content in _iter_large_images(selections):
        key.update(content)
    directory = get_cache_directory() / "problems" / key.hexdigest()[:32]
    try:  # Valid files are not replaced, because jobs may have them open.
        imageset.load(directory)
        load_dataset_info(directory)
        np.load(directory / UNLABELLED_FILE, mmap_mode="r")
    except OSError, EOFError, ValueError:
        with write_atomically(directory / UNLABELLED_FILE) as file:
            np.save(file, unlabelled)
        with write_atomically(directory / DATASET_INFO_FILE) as file:
            file.write(info_json)
        large_images.save_archive(directory, _iter_large_images(selections))
        imageset.save_image_set(joined, directory)
    return directory
