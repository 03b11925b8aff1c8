"""The benchmark's data sets: class directories, of which some are cut to five images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fsaug import data
from fsaug.data.pixels import to_pil_image

SHOT_COUNT = 5
CIFAR_CLASS_COUNT, CIFAR_SCARCE_COUNT = 20, 3
CIFAR_ARCHIVE = "cifar100_100x60.tar.gz"
NAMES = ("cifar-0", "cifar-1", "cifar-2", "emnist", "omniglot", "cifar-x10", "12-megapixel")
_PHOTO_SIZE = (4000, 3000)


@dataclass(frozen=True)
class Dataset:
    """Training images, and the other images of the scarce classes, with their class names."""

    training: list[tuple[str, Image.Image]]
    test: list[tuple[str, Image.Image]]


def build_dataset(name: str, data_directory: Path) -> Dataset:
    """Return the data set `name`, one of NAMES, from the sources in `data_directory`."""
    source = name if name in ("emnist", "omniglot") else CIFAR_ARCHIVE
    images = data.load(data.prepare(str(data_directory / source)))
    match name:
        case "emnist":
            scarce = [images.class_names.index(letter) for letter in "038AJLOeh"]
            return _cut_classes(images, range(47), scarce)
        case "omniglot":
            return _cut_classes(images, range(60), list(range(0, 60, 6)))
        case "cifar-x10":
            return _add_rotations(build_dataset("cifar-0", data_directory))
        case "12-megapixel":
            return _cut_classes(images, range(5), [0], max_count=25)
    start = CIFAR_CLASS_COUNT * int(name.removeprefix("cifar-"))
    classes = range(start, start + CIFAR_CLASS_COUNT)
    return _cut_classes(images, classes, list(classes[:CIFAR_SCARCE_COUNT]))


def _cut_classes(
    images: data.ImageSet, classes: range, scarce: list[int], max_count: int | None = None
) -> Dataset:
    dataset = Dataset([], [])
    for label in classes:
        name = f"{label}-{images.class_names[label].replace('/', '-')}"
        members = images.images[images.labels == label][:max_count]
        examples = [(name, to_pil_image(image)) for image in members]
        count = SHOT_COUNT if label in scarce else len(examples)
        dataset.training.extend(examples[:count])
        dataset.test.extend(examples[count:])
    return dataset


def _add_rotations(dataset: Dataset) -> Dataset:
    """Add nine rotations of each image of the plentiful classes."""
    scarce = {name for name, _ in dataset.test}
    plentiful = [example for example in dataset.training if example[0] not in scarce]
    rotated = [(n, image.rotate(angle)) for n, image in plentiful for angle in range(36, 360, 36)]
    return Dataset(dataset.training + rotated, dataset.test)


def write_images(
    examples: list[tuple[str, Image.Image]], directory: Path, as_photos: bool
) -> list[Path]:
    """Write `examples` into class directories. `as_photos` writes noisy 12-megapixel JPEG files."""
    paths = [directory / name / f"{index:05}" for index, (name, _) in enumerate(examples)]
    paths = [path.with_suffix(".jpg" if as_photos else ".png") for path in paths]
    noise = Image.effect_noise(_PHOTO_SIZE, 60).convert("RGB") if as_photos else None
    for path, (_, image) in zip(paths, examples, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        if noise:
            image = Image.blend(image.resize(_PHOTO_SIZE, Image.Resampling.BILINEAR), noise, 0.1)
        image.save(path, quality=90)
    return paths


def stack_examples(examples: list[tuple[str, Image.Image]]) -> np.ndarray:
    """Return the images of `examples` as uint8 N×3×32×32."""
    return np.stack([np.asarray(image.convert("RGB")) for _, image in examples]).transpose(
        0, 3, 1, 2
    )
