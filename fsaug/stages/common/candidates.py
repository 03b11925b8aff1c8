"""Fit and save the candidate classifiers of `fsaug augment`, on a frozen backbone's features.

Each is a linear discriminant. It has no learning rate or stopping step to tune on validation
images, which the user lacks, and it does not favour larger classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import sweep
from fsaug import data
from fsaug.data.scarce_dataset import UNLABELLED_FILE, ScarceDatasetInfo, load_dataset_info
from fsaug.metrics.extractors import Extractor
from fsaug.models.classifier import Classifier
from fsaug.models.storage import save_classifier, save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.backbones import iter_images
from fsaug.training.linear import Layer, fit_linear_discriminant
from fsaug.training.seeding import shuffle_rows

MAX_UNLABELLED_COUNT = 1000
"""Self-training uses a random sample of this many unlabelled images."""
_SELF_TRAINING_ROUNDS = 2


class FeatureTable(NamedTuple):
    """Feature vectors, with the label and the data set index of the image of each."""

    features: Tensor
    labels: Tensor
    rows: Tensor

    def select_images(self, rows: Tensor) -> FeatureTable:
        """Return the vectors of the images with the indices `rows`."""
        mask = torch.isin(self.rows, rows)
        return FeatureTable(*(part[mask] for part in self))

    def count_images(self) -> Tensor:
        """Return the number of distinct images of each class."""
        return torch.stack([self.labels, self.rows]).unique(dim=1)[0].bincount()


@dataclass(frozen=True)
class Discriminant:
    """The arguments `shrinkage` and `correction` of `fit_linear_discriminant`."""

    shrinkage: float
    correction: float

    def fit_layer(self, features: Tensor, labels: Tensor, image_counts: Tensor) -> Layer:
        """Fit a layer to `features`, which come from `image_counts` images of each class."""
        corrections = self.correction / image_counts
        return fit_linear_discriminant(
            features, labels, len(image_counts), self.shrinkage, corrections
        )

    def fit_table(self, table: FeatureTable) -> Layer:
        """Fit a layer to all vectors of `table`."""
        return self.fit_layer(table.features, table.labels, table.count_images())

    def fit_real_candidates(
        self, plain: FeatureTable, crops: FeatureTable, unlabelled: Tensor, scarce: list[int]
    ) -> dict[str, Layer]:
        """Return the layer of each method that uses no generated image."""
        layers = {"alone": self.fit_table(plain), "augment": self.fit_table(crops)}
        if len(unlabelled):
            layers["self-training"] = self._self_train(layers["augment"], crops, unlabelled, scarce)
        return layers

    def _self_train(
        self, layer: Layer, table: FeatureTable, unlabelled: Tensor, scarce: list[int]
    ) -> Layer:
        """Refit `layer` with the `unlabelled` vectors that it assigns to a `scarce` class."""
        image_counts = table.count_images()
        # An unlabelled image weighs as much as a labelled one with all its crops.
        repeat_counts = (table.labels.bincount() / image_counts).round().long()
        for _ in range(_SELF_TRAINING_ROUNDS):
            guesses = layer(unlabelled).argmax(1)
            accepted = torch.isin(guesses, torch.tensor(scarce)).nonzero()[:, 0]
            repeated = accepted.repeat_interleave(repeat_counts[guesses[accepted]])
            layer = self.fit_layer(
                torch.cat([table.features, unlabelled[repeated]]),
                torch.cat([table.labels, guesses[repeated]]),
                image_counts + guesses[accepted].bincount(minlength=len(image_counts)),
            )
        return layer


def load_info(trial: sweep.Trial) -> ScarceDatasetInfo:
    """Load the metadata of the trial's data set."""
    return load_dataset_info(inputs.get_data_directory(trial))


def load_labels(trial: sweep.Trial) -> Tensor:
    """Load the label of each image of the trial's data set."""
    return torch.from_numpy(data.load(inputs.get_data_directory(trial)).labels)


def draw_cyclic_indices(population_size: int, count: int, rng: torch.Generator) -> Tensor:
    """Return `count` indices that repeat a random permutation of `population_size`."""
    return torch.randperm(population_size, generator=rng)[torch.arange(count) % population_size]


def extract_unlabelled_features(trial: sweep.Trial, backbone: Extractor, side: int) -> Tensor:
    """Return the features of the unlabelled images at `side` pixels; no rows if there are none."""
    directory = inputs.get_data_directory(trial)
    if not len(unlabelled := np.load(directory / UNLABELLED_FILE, mmap_mode="r")):
        return torch.zeros(0)
    images = np.concatenate([data.load(directory).images, unlabelled])
    rows = torch.arange(len(images) - len(unlabelled), len(images))
    rows = shuffle_rows(rows, trial.seed, "unlabelled")[:MAX_UNLABELLED_COUNT]
    return torch.cat([backbone.features(batch) for batch in iter_images(trial, rows, side, images)])


def save_candidate(trial: sweep.Trial, name: str, network: Classifier, layer: Layer) -> Path:
    """Save `network` with the output `layer` as the candidate `name`, and return the path."""
    network.replace_output(*layer)
    value_ranges = data.load(inputs.get_data_directory(trial)).value_ranges
    path = trial.dir / file_names.CANDIDATE_FILE.format(name)
    names = list(load_info(trial).class_names)
    save_classifier(path, network, class_names=names, value_ranges=dict(value_ranges))
    return path


def save_layers(trial: sweep.Trial, layers: Mapping[str, Layer]) -> None:
    """Save each of `layers` as one matrix, whose last column is the bias."""
    matrices = {key: torch.column_stack(layer) for key, layer in layers.items()}
    save_tensors(trial.dir / file_names.LAYERS_FILE, **matrices)


def save_predictions(trial: sweep.Trial, rows: Tensor, predictions: Mapping[str, Tensor]) -> None:
    """Save each candidate's `predictions` for the held-out images `rows`, with their labels."""
    stored = {"rows": rows, "labels": load_labels(trial)[rows], **predictions}
    arrays: dict[str, Any] = {name: part.numpy() for name, part in stored.items()}
    np.savez(trial.dir / file_names.PREDICTIONS_FILE, **arrays)
