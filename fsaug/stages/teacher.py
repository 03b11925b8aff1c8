"""Self-train a copy of the classifier on the supports and the unlabelled validation images."""

from pathlib import Path

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import sweep
from fsaug.models.classifier import Classifier
from fsaug.models.storage import load_tensors, save_classifier, save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.params import StageParams
from fsaug.training.head import compute_accuracy
from fsaug.training.loop import Scores, train
from fsaug.training.pseudo_labels import find_nearest_neighbours
from fsaug.training.seeding import derive_seed, shuffle_rows
from fsaug.training.teacher import UNLABELLED, TeacherLearner, TeacherTraining


class TeacherParams(StageParams, TeacherTraining):
    """Parameters of the `teacher` stage."""

    required_stages = ("split", "supports", "classifier")
    reported_metrics = ("label_accuracy",)

    evaluate_every: PositiveInt = 200
    images: PositiveInt = 20_000  # maximum number of unlabelled images
    neighbours: NonNegativeInt = 10


def _load_neighbours(trial: sweep.Trial, network: Classifier, images: Tensor, count: int) -> Tensor:
    """Return each image's `count` nearest neighbours, cached since the search is quadratic."""

    def write_neighbours(path: Path) -> None:
        rows = find_nearest_neighbours(network.to(trial.device), images.to(trial.device), count)
        save_tensors(path, rows=rows)

    key = [trial.inputs["classifier"].id, trial.inputs["supports"].id, len(images), count]
    return load_tensors(trial.cached("neighbours.pt", key, write_neighbours))["rows"]


def teacher(trial: sweep.Trial, params: TeacherParams) -> Scores:  # fixed name
    """Train the teacher, save its best weights and return their accuracy on the pool."""
    split, supports = inputs.load_split(trial), inputs.load_support_indices(trial)
    pool = split["valid"][~torch.isin(split["valid"], supports)].sort().values
    indices = torch.cat([supports, shuffle_rows(pool, trial.seed, "pool")[: params.images]])
    images, labels = inputs.load_examples(trial, indices)
    labels = inputs.renumber_labels(labels, split["target_classes"])
    known_labels = labels.where(torch.arange(len(labels)) < len(supports), UNLABELLED)

    network, count = inputs.load_source_classifier(trial), params.neighbours
    neighbours = _load_neighbours(trial, network, images, count) if count else None
    seed, placement = derive_seed(trial.seed, "teacher"), inputs.create_placement(trial)
    learner = TeacherLearner(network, params, images, known_labels, neighbours, seed, placement)

    def evaluate() -> Scores:
        logits = learner.build_teacher().output(learner.get_features())
        return {"label_accuracy": compute_accuracy(logits, labels)}

    result = train(learner, evaluate, trial, params.steps, params.evaluate_every)
    network.load_state_dict(result.weights)
    save_classifier(trial.dir / file_names.CLASSIFIER_FILE, network)
    return result.scores
