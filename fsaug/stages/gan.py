"""Pretrain the conditional GAN on the source classes (section 2.2)."""

from typing import Literal

from pydantic import Field, PositiveInt

import sweep
from fsaug.models.gan import Gan, GanArchitecture
from fsaug.stages.common import inputs
from fsaug.stages.common.generators import PRETRAINING_SCORES, Metrics, pretrain_generator
from fsaug.stages.common.params import StageParams, check_batch_size
from fsaug.stages.common.scorers import load_scorers
from fsaug.training.embedding_init import initialise_embeddings
from fsaug.training.gan import Adaptation, GanLearner, GanTraining
from fsaug.training.seeding import create_rng, derive_seed, seed_initialisation

MAX_RANDOM_EMBEDDING_COUNT = 256
"""The most source classes for which `embedding_init: auto` is `random`."""


class GanParams(StageParams, GanTraining):
    """Parameters of the `gan` stage."""

    required_stages = ("split", "reference")
    reported_metrics = PRETRAINING_SCORES
    distributed = True

    architecture: GanArchitecture = GanArchitecture()
    evaluate_every: PositiveInt = 5000
    # The default is not part of a trial's id.
    embedding_init: Literal["random", "features", "auto"] = Field(
        default="random", exclude_if=lambda value: value == "random"
    )

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if the ranks cannot divide `batch_size`."""
        check_batch_size(self.batch_size, context.ranks, self.architecture.batch_multiple)


def gan(trial: sweep.Trial, params: GanParams) -> Metrics:  # fixed name
    """Pretrain the GAN, save the weights with the best source FID and return their metrics."""
    images, labels = inputs.load_examples(trial, inputs.load_split(trial)["source"])
    with seed_initialisation(trial.seed, "gan"):
        networks = Gan(params.architecture, images.shape[1], len(inputs.load_class_names(trial)))
    has_many_classes = len(labels.unique()) > MAX_RANDOM_EMBEDDING_COUNT
    if params.embedding_init == "features" or (
        params.embedding_init == "auto" and has_many_classes
    ):
        features = load_scorers(trial)["source"].extractor.features(images)
        initialise_embeddings(networks, features, labels, create_rng(trial.seed, "embeddings"))
    seed, placement = derive_seed(trial.seed, "gan"), inputs.create_placement(trial)
    learner = GanLearner(networks, params, Adaptation(), images, labels, None, seed, placement)
    return pretrain_generator(trial, params, learner, networks)
