"""Classify image files with a classifier that `fsaug augment` wrote."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsaug.data import large_images, pixels, value_ranges
from fsaug.data.image_formats import Raster, open_image
from fsaug.data.source_files import prefix_errors_with_path
from fsaug.models.storage import load_classifier, load_tensors
from fsaug.transforms import to_float


class Predictor:
    """A classifier of image files, loaded from the result of `fsaug augment`.

    Args:
        path: A `classifier*.pt` file in a run's `result` directory. It contains all weights.

    Attributes:
        network: A module that maps a batch of results of `read` to one score per class.
        class_names: The name of each class, in the order of the scores.

    Raises:
        FileNotFoundError: `path` does not exist.
        ValueError: The file has another format version.
    """

    def __init__(self, path: str | Path) -> None:
        self.network = load_classifier(Path(path))
        content = load_tensors(Path(path))
        self.class_names: list[str] = content["class_names"]
        self._value_ranges = {**value_ranges.IMPLIED_RANGES, **content.get("value_ranges", {})}

    def read(self, file: str | os.PathLike[str]) -> Tensor:
        """Decode an image file with the preprocessing that was used in training.

        Args:
            file: The path of the image.

        Returns:
            A C×H×W tensor in [-1, 1], an input for `network`. Its side is 32, or that of a
            pretrained backbone's input.

        Raises:
            OSError: `file` cannot be opened.
            ValueError: `file` is corrupt, too large or not an image.
        """
        with Path(file).open("rb") as stream, prefix_errors_with_path(file):
            image = open_image(stream.read())
        value_range = None
        if isinstance(image, Raster) and image.values.dtype != np.uint8:
            value_range = self._value_ranges[value_ranges.get_sample_type(image.values)]
        rendered, side = pixels.render_image(image, value_range), self.network.read_size
        large = large_images.shrink_image(rendered) if side > pixels.IMAGE_SIZE else None
        small, channel_count = pixels.resize_image(rendered), self.network.channels
        array = large_images.resize_for_backbone(large, small, side, channel_count)
        return to_float(torch.from_numpy(np.array(array)))

    @torch.no_grad()
    def predict(self, files: Iterable[str | os.PathLike[str]]) -> list[str]:
        """Classify image files.

        Args:
            files: The paths of the images.

        Returns:
            The name of the predicted class of each file.

        Raises:
            TypeError: `files` is a single path.
            OSError: A file cannot be opened.
            ValueError: A file is corrupt, too large or not an image.
        """
        if isinstance(files, str | os.PathLike):
            raise TypeError(f"`files` must be a list of paths, like [{str(files)!r}]")
        device = self.network.output.weight.device
        scores = (self.network(self.read(file)[None].to(device)) for file in files)
        return [self.class_names[int(score.argmax())] for score in scores]
