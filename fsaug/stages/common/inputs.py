"""Load the outputs of upstream stages. No function here returns the test indices."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import sweep
from fsaug import data
from fsaug.metrics import extractors
from fsaug.models.classifier import Classifier
from fsaug.models.gan import Gan
from fsaug.models.storage import load_classifier, load_gan, load_tensors
from fsaug.stages.common import file_names
from fsaug.stages.common.file_names import CLASSIFIER_FILE, GAN_FILE, SPLIT_FILE
from fsaug.training.placement import Placement, Precision


class Examples(NamedTuple):
    """uint8 images and their labels, which are class indices of the whole data set."""

    images: Tensor
    labels: Tensor


def create_placement(trial: sweep.Trial) -> Placement:
    """Return the device, rank and world size of `trial` as a `Placement`."""
    return Placement(trial.device, trial.rank, trial.world_size)


def get_data_directory(context: sweep.Trial | sweep.Context) -> Path:
    """Return the directory of the study's prepared data. Raise ValueError if it has none."""
    if context.data is None:
        raise ValueError("this stage needs images: set `data` in the study or pass --data")
    return context.data


def load_class_names(trial: sweep.Trial) -> list[str]:
    """Return the data set's class names, indexed by label."""
    return data.load(get_data_directory(trial)).class_names


def load_examples(trial: sweep.Trial, indices: Tensor) -> Examples:
    """Load the images and labels at `indices` of the data set."""
    image_set, row_indices = data.load(get_data_directory(trial)), indices.numpy()
    arrays = image_set.images, image_set.labels
    return Examples(*(torch.from_numpy(np.asarray(array[row_indices])) for array in arrays))


def load_split(trial: sweep.Trial) -> dict[str, Tensor]:
    """Load `source_classes`, `target_classes`, and the `source` and `valid` image indices."""
    return load_tensors(trial.inputs["split"].dir / SPLIT_FILE)


def load_target_classes(trial: sweep.Trial) -> Tensor:
    """Load the sorted labels of the target classes."""
    return load_split(trial)["target_classes"]


def load_support_indices(trial: sweep.Trial) -> Tensor:
    """Load the data set indices of the support images."""
    return load_tensors(trial.inputs["supports"].dir / file_names.SUPPORTS_FILE)["indices"]


def load_supports(trial: sweep.Trial) -> Examples:
    """Load the support images and their labels."""
    return load_examples(trial, load_support_indices(trial))


def renumber_labels(labels: Tensor, classes: Tensor) -> Tensor:
    """Return each label's index in the sorted tensor `classes`."""
    return torch.searchsorted(classes, labels)


def load_source_classifier(trial: sweep.Trial) -> Classifier:
    """Load the network that the `classifier` stage trained."""
    return load_classifier(trial.inputs["classifier"].dir / CLASSIFIER_FILE)


def load_pretrained_gan(trial: sweep.Trial) -> Gan:
    """Load the networks that the `gan` stage trained."""
    return load_gan(trial.inputs["gan"].dir / GAN_FILE)


def load_backbone(trial: sweep.Trial, precision: Precision | None = None) -> extractors.Extractor:
    """Load the classifier's frozen backbone. `precision` defaults to its training precision."""
    precision = precision or trial.inputs["classifier"].params.get("precision", "fp32")
    dtype = create_placement(trial).resolve_dtype(precision)
    backbone = load_source_classifier(trial).backbone
    return extractors.from_module(backbone, "classifier", trial.device, dtype)


def load_valid_features(trial: sweep.Trial) -> tuple[Tensor, Tensor]:
    """Load the backbone features and the renumbered labels of the validation images."""
    stored = load_tensors(trial.inputs["features"].dir / file_names.FEATURES_FILE)
    return stored["features"], stored["labels"]
