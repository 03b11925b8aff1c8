"""A sample file as a torch Dataset."""

import contextlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fsaug.samples import open_samples, read_classes
from fsaug.transforms import to_float


class SampleDataset(Dataset[tuple[Any, int]]):
    """A torch Dataset of the (image, label) pairs in a sample file.

    Images are read on demand. The dataset can be pickled and used by DataLoader workers.

    Args:
        path: The sample file, such as `result/samples.h5`.
        transform: Applied to each uint8 C×H×W image. The default scales it to [-1, 1].

    Attributes:
        labels: The label of each image, an index into `class_names`.
        classes: The labels that occur.
        class_names: The name of every class of the data set, indexed by label.

    Raises:
        OSError: `path` is not a readable HDF5 file.
        ValueError: The file has another format version.
    """

    def __init__(self, path: str | Path, transform: Callable[[Tensor], Any] = to_float) -> None:
        self.path, self.transform = Path(path).absolute(), transform
        self.classes, self.class_names = read_classes(self.path)
        with open_samples(self.path) as file:
            self.labels = torch.from_numpy(file["labels"][:])
        # Each process opens the file itself: an HDF5 handle must not be used across a fork.
        self._images_by_pid: dict[int, h5py.Dataset] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        label = int(self.labels[index])
        if (pid := os.getpid()) not in self._images_by_pid:
            stack = contextlib.ExitStack()
            weakref.finalize(self, stack.close)
            self._images_by_pid[pid] = stack.enter_context(open_samples(self.path))["images"]
        return self.transform(torch.from_numpy(self._images_by_pid[pid][int(index)])), label

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_images_by_pid": {}}
