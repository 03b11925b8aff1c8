"""Write a sample file as PNG images, in one directory per class."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from fsaug.data.pixels import to_pil_image
from fsaug.samples import open_samples, read_classes

IMAGES_DIRECTORY = "images"
_MAX_NAME_BYTES = 200
_CHUNK_ROW_COUNT = 1024
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def make_directory_names(class_names: Sequence[str]) -> list[str]:
    """Return a directory name per class that is valid and unique on Linux, macOS and Windows."""
    directory_names, used_names = [], set()
    for class_name in class_names:
        text = unicodedata.normalize("NFC", class_name)
        text = "".join(c if c.isprintable() and c not in '<>:"/\\|?*' else "_" for c in text)
        text = text.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(". ")
        stem = name = f"_{text}" if not text or _WINDOWS_DEVICE_NAME.match(text) else text
        suffix_number = 1
        while name.casefold() in used_names:
            suffix_number += 1
            name = f"{stem}~{suffix_number}"
        used_names.add(name.casefold())
        directory_names.append(name)
    return directory_names


def export_images(samples_path: Path, output_directory: Path) -> dict[int, str]:
    """Write `output_directory/images/CLASS/N.png`, and return each label's directory name."""
    classes, class_names = read_classes(samples_path)
    names = dict(zip(classes, make_directory_names([class_names[c] for c in classes]), strict=True))
    for name in names.values():
        (output_directory / IMAGES_DIRECTORY / name).mkdir(parents=True)
    with open_samples(samples_path) as file:
        labels = file["labels"][:]
        for start in range(0, len(labels), _CHUNK_ROW_COUNT):
            for row, image in enumerate(file["images"][start : start + _CHUNK_ROW_COUNT], start):
                class_directory = output_directory / IMAGES_DIRECTORY / names[labels[row]]
                to_pil_image(image).save(class_directory / f"{row // len(classes):06}.png")
    return names
