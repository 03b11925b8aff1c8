"""Fit a nearest-centroid head to the supports' features."""

import sweep
from fsaug.stages.common import inputs
from fsaug.stages.common.backbones import extract_features
from fsaug.stages.common.head_output import save_and_score_head
from fsaug.stages.common.params import StageParams
from fsaug.training.linear import fit_nearest_centroid
from fsaug.training.loop import Scores


class CentroidParams(StageParams):
    """Parameters of the `centroid` stage, which has no settings."""

    required_stages = ("split", "supports", "classifier", "features")


def centroid(trial: sweep.Trial, params: CentroidParams) -> Scores:  # fixed name
    """Save the nearest-centroid head and return its validation accuracy."""
    classes, labels = inputs.load_target_classes(trial), inputs.load_supports(trial).labels
    features = extract_features(
        trial, inputs.load_backbone(trial), inputs.load_support_indices(trial)
    )
    labels = inputs.renumber_labels(labels, classes)
    centre = inputs.load_valid_features(trial)[0].mean(0)
    return save_and_score_head(trial, fit_nearest_centroid(features, labels, len(classes), centre))
