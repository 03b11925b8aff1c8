"""Pretrain the classifier on the source classes (section 2.1), or load a pretrained backbone."""

from typing import cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

import sweep
from fsaug import data
from fsaug.metrics.extractors import from_module
from fsaug.models.classifier import Classifier, ClassifierKind
from fsaug.models.storage import save_classifier
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.backbones import BackboneChoice, extract_features, select_per_class
from fsaug.stages.common.params import StageParams, check_batch_size
from fsaug.training.classifier import ClassifierLearner, ClassifierTraining
from fsaug.training.head import compute_accuracy
from fsaug.training.linear import fit_linear_discriminant
from fsaug.training.loop import Scores, train
from fsaug.training.sampling import use_eval_mode
from fsaug.training.seeding import derive_seed, seed_initialisation, shuffle_rows
from fsaug.transforms import to_float

_MAX_PROBE_IMAGE_COUNT = 512
"""The most training images, and held-out images, for the output layer on a pretrained backbone."""


class ClassifierParams(StageParams, ClassifierTraining, BackboneChoice):
    """Parameters of the `classifier` stage."""

    required_stages = ("split",)
    reported_metrics = ("holdout_accuracy",)
    distributed = True

    evaluate_every: PositiveInt = 1000
    holdout: float = Field(default=0.05, gt=0, le=0.5)
    """The fraction of source images held out to select the best step."""

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if the ranks cannot divide `batch_size`, or the backbone is unusable."""
        self.check_backbone()
        check_batch_size(self.batch_size, context.ranks)


def classifier(trial: sweep.Trial, params: ClassifierParams) -> Scores:  # fixed name
    """Train the classifier, save its best weights and return their holdout accuracy."""
    split = inputs.load_split(trial)
    indices = shuffle_rows(split["source"], trial.seed, "holdout")
    images, labels = inputs.load_examples(trial, indices)
    labels = inputs.renumber_labels(labels, split["source_classes"])
    cutoff = max(1, round(params.holdout * len(images)))  # the rows before it are held out
    if params.is_pretrained:
        return _save_pretrained_classifier(trial, params, indices, labels, cutoff)

    with seed_initialisation(trial.seed, "classifier"):
        kind = cast(ClassifierKind, params.architecture)
        network = Classifier(kind, images.shape[1], len(split["source_classes"]))
    seed, placement = derive_seed(trial.seed, "classifier"), inputs.create_placement(trial)
    learner = ClassifierLearner(network, params, images[cutoff:], labels[cutoff:], seed, placement)

    def evaluate() -> Scores:
        with use_eval_mode(network):
            logits = [network(to_float(x.to(trial.device))) for x in images[:cutoff].split(256)]
        return {"holdout_accuracy": compute_accuracy(torch.cat(logits), labels[:cutoff])}

    result = train(learner, evaluate, trial, params.steps, params.evaluate_every)
    if trial.rank == 0:
        network.load_state_dict(result.weights)
        save_classifier(trial.dir / file_names.CLASSIFIER_FILE, network)
    return result.scores


def _save_pretrained_classifier(
    trial: sweep.Trial, params: ClassifierParams, indices: Tensor, labels: Tensor, cutoff: int
) -> Scores:
    """Save the frozen backbone with a linear discriminant, and return its holdout accuracy.

    The first `cutoff` of `indices` are held out. No later stage uses the output layer, so it is
    fitted on a sample of the others.
    """
    backbone, class_count = params.load_pretrained_backbone(), int(labels.max()) + 1
    extractor, side = from_module(backbone, "classifier", trial.device), backbone.config.read_size
    rows = cutoff + select_per_class(labels[cutoff:], max(2, _MAX_PROBE_IMAGE_COUNT // class_count))
    classes, fitted_labels = labels[rows].unique(return_inverse=True)
    features = extract_features(trial, extractor, indices[rows], side)
    layer = fit_linear_discriminant(features, fitted_labels, len(classes))
    held_out = slice(min(cutoff, _MAX_PROBE_IMAGE_COUNT))
    predictions = classes[
        layer(extract_features(trial, extractor, indices[held_out], side)).argmax(1)
    ]
    scores = {"holdout_accuracy": 100 * float((predictions == labels[held_out]).double().mean())}
    trial.report(0, **scores)
    if trial.rank == 0:
        channel_count = data.load(inputs.get_data_directory(trial)).images.shape[1]
        network = Classifier(backbone, channel_count, len(classes))
        network.replace_output(*layer)
        save_classifier(trial.dir / file_names.CLASSIFIER_FILE, network)
    return scores
