"""Fit a linear head on the frozen classifier to the teacher's class probabilities."""

import torch
from pydantic import NonNegativeInt, PositiveFloat

import sweep
from fsaug.samples import SAMPLES_FILE, read_samples
from fsaug.stages.common import inputs
from fsaug.stages.common.head_output import save_and_score_head
from fsaug.stages.common.params import StageParams, check_sample_count
from fsaug.stages.common.teacher_outputs import load_labelled_pool, predict_probabilities
from fsaug.training.linear import fit_logistic_regression
from fsaug.training.loop import Scores


class DistilParams(StageParams):
    """Parameters of the `distil` stage."""

    required_stages = ("split", "supports", "classifier", "features", "teacher")

    n_s: NonNegativeInt = 0  # generated images per class, added to the validation images
    weight_decay: PositiveFloat = 1e-4

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if fewer than `n_s` images per class are generated."""
        check_sample_count(self.n_s, context)


def distil(trial: sweep.Trial, params: DistilParams) -> Scores:  # fixed name
    """Save a logistic regression on the teacher's outputs and return its validation accuracy."""
    features, targets = inputs.load_valid_features(trial)[0], load_labelled_pool(trial)[1]
    if params.n_s:
        path = trial.inputs["samples"].dir / SAMPLES_FILE
        generated = torch.from_numpy(read_samples(path, params.n_s)[0])
        features = torch.cat([features, inputs.load_backbone(trial).features(generated)])
        # Use the teacher's label: about one image in ten does not show its conditioning class.
        targets = torch.cat([targets, predict_probabilities(trial, generated)])
    layer = fit_logistic_regression(features, targets, params.weight_decay)
    return save_and_score_head(trial, layer)
