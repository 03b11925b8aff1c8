"""Reader of Omniglot: images_background, then images_evaluation, as alphabet/character/drawing."""

import re
from collections.abc import Sequence

import numpy as np

from fsaug.data.readers.decoded import DecodedSource
from fsaug.data.readers.image_files import ImageReader, is_image
from fsaug.data.source_files import SourceFile

_DRAWING_PATH = re.compile(r"[^/]+/character\d+/\d{4}_\d\d\.png")
_DRAWINGS_PER_CLASS = 20


def select_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the first file of each drawing: torchvision keeps both archive and extracted files."""
    selected: dict[str, SourceFile] = {}
    for file in files:
        if _DRAWING_PATH.fullmatch(drawing_path := _get_drawing_path(file)):
            selected.setdefault(drawing_path, file)
    return list(selected.values())


def decode_files(files: Sequence[SourceFile]) -> DecodedSource:
    """Decode the drawings, with one class per character. An unusable drawing is an error."""
    # Line drawings lose little at 32×32, and large copies would triple the decoding time.
    reader = ImageReader(keep_large=False)
    reader.read_files(select_files(files))
    if reader.unusable_files:
        file, reason = reader.unusable_files[0]
        # Omitting it would move other images to another subset of the authors' split.
        raise ValueError(f"{file}: {reason}. Copy or download Omniglot again")
    paths_by_key = {
        ("images_evaluation" in path.parts, path.parts[-3], path.parts[-2], path.name): path
        for path in reader.paths
    }
    keys = sorted(paths_by_key)
    classes: dict[tuple[bool, str, str], int] = {}
    labels = np.array([classes.setdefault(key[:3], len(classes)) for key in keys], np.int64)
    class_names = [f"{alphabet}/{character}" for _, alphabet, character in classes]
    problems = [
        f"{name} has {count} of its {_DRAWINGS_PER_CLASS} drawings"
        for name, count in zip(class_names, np.bincount(labels), strict=True)
        if count < _DRAWINGS_PER_CLASS
    ]
    if len({is_evaluation for is_evaluation, _, _ in classes}) == 1:
        problems.insert(0, "the paper pools images_background and images_evaluation; one is absent")
    problems += [
        f"{file.path}: left out (not named like Omniglot's drawings)"
        for file in files
        if is_image(file) and not _DRAWING_PATH.fullmatch(_get_drawing_path(file))
    ]
    images = reader.stack_images([paths_by_key[key] for key in keys])
    return DecodedSource("Omniglot", images, labels, class_names, problems)


def _get_drawing_path(file: SourceFile) -> str:
    return "/".join(file.path.parts[-3:])
