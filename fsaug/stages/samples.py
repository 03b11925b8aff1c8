"""Generate images of the target classes into an HDF5 file and a contact sheet."""

import math
from pathlib import Path

import torch
from pydantic import PositiveFloat, PositiveInt

import sweep
from fsaug.samples import SampleChunks, read_samples
from fsaug.stages.common import inputs
from fsaug.stages.common.generators import ADAPTED, Metrics, RecallWeight, load_generator
from fsaug.stages.common.params import StageParams, require_one_of
from fsaug.stages.common.sample_output import save_samples
from fsaug.stages.common.scorers import load_scorers
from fsaug.training.head import compute_accuracy
from fsaug.training.linear import fit_linear_discriminant
from fsaug.training.sampling import generate_sample_chunks
from fsaug.training.scoring import SCORES
from fsaug.training.seeding import derive_seed

SHEET_CLASS_COUNT, SHEET_SAMPLE_COUNT = 12, 12
"""The maximum number of classes, and of generated images per class, on the contact sheet."""


class SamplesParams(StageParams, RecallWeight):
    """Parameters of the `samples` stage."""

    required_stages = ("split", "supports", "classifier", "features", "reference")

    per_class: PositiveInt = 50  # the upper limit of n_s
    held_out: PositiveInt = 50  # additional images per class: the fake validation set of Figure 5
    sigma: PositiveFloat = 1.0  # the standard deviation of z (Figure S8)

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError unless exactly one generator stage of `ADAPTED` is upstream."""
        require_one_of(context, ADAPTED)


def samples(trial: sweep.Trial, params: SamplesParams) -> Metrics:  # fixed name
    """Save generated images and their contact sheet, and return the generator's scores."""
    (stage,) = ADAPTED.keys() & trial.inputs.keys()
    generator_trial = trial.inputs[stage]
    generator = load_generator(stage, generator_trial.dir).to(trial.device)
    scorer = load_scorers(trial)["valid"]
    scores = scorer.compute_scores(generator, SCORES, params.recall_weight, params.sigma)
    if math.isnan(scores["fid"]):
        raise ValueError(
            f"the generator of trial {generator_trial.id} outputs non-finite images at "
            f"sigma = {params.sigma}: lower sigma, or fine-tune with a lower learning rate"
        )
    classes, names = inputs.load_target_classes(trial).tolist(), inputs.load_class_names(trial)

    sigma, placement, precision = params.sigma, scorer.placement, scorer.precision

    def generate_chunks(purpose: str, count: int) -> SampleChunks:
        seed = derive_seed(trial.seed, purpose)
        return generate_sample_chunks(generator, classes, count, sigma, seed, placement, precision)

    chunks = generate_chunks("samples", params.per_class)
    held_out = generate_chunks("held out", params.held_out)
    sheet_shape = SHEET_CLASS_COUNT, min(params.per_class, SHEET_SAMPLE_COUNT)
    path = save_samples(trial, chunks, held_out, classes, names, sigma, sheet_shape)
    recognised = _compute_recognition_rate(trial, path)
    return {**scores, "recognised": recognised, "extractor": scorer.extractor.name}


def _compute_recognition_rate(trial: sweep.Trial, path: Path) -> float:
    """Return the accuracy on the held-out samples of a classifier of real validation images."""
    images, labels = map(torch.from_numpy, read_samples(path, held_out=True))
    features = inputs.load_backbone(trial).features(images)
    classes = inputs.load_target_classes(trial)
    classifier = fit_linear_discriminant(*inputs.load_valid_features(trial), len(classes))
    return compute_accuracy(classifier(features), inputs.renumber_labels(labels, classes))
