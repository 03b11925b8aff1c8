"""Label images with the network that the `teacher` stage trained."""

import torch
from torch import Tensor

import sweep
from fsaug.models.storage import load_classifier
from fsaug.stages.common import file_names, inputs
from fsaug.training.teacher import extract_backbone_features


@torch.no_grad()
def predict_probabilities(trial: sweep.Trial, images: Tensor) -> Tensor:
    """Return the teacher's probability of each target class for each uint8 image."""
    teacher = trial.inputs["teacher"]
    network = load_classifier(teacher.dir / file_names.CLASSIFIER_FILE).to(trial.device)
    dtype = inputs.create_placement(trial).resolve_dtype(teacher.params["precision"])
    return network.output(extract_backbone_features(network, images, dtype)).softmax(1).cpu()


def load_labelled_pool(trial: sweep.Trial) -> tuple[Tensor, Tensor]:
    """Return the validation images and the teacher's probabilities, one-hot for the supports."""
    split, supports = inputs.load_split(trial), inputs.load_support_indices(trial)
    images = inputs.load_examples(trial, split["valid"]).images
    targets, is_support = predict_probabilities(trial, images), torch.isin(split["valid"], supports)
    labels = inputs.load_examples(trial, split["valid"][is_support]).labels
    targets[is_support] = (labels[:, None] == split["target_classes"]).float()
    return images, targets
