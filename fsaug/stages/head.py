"""Fit a linear head on the supports, and on n_s generated images of each class (section 4.1)."""

from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

import sweep
from fsaug.metrics.extractors import Extractor
from fsaug.models.storage import load_tensors, save_tensors
from fsaug.samples import SAMPLES_FILE, read_samples
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.backbones import load_backbone_examples
from fsaug.stages.common.params import StageParams, check_sample_count, require_upstream
from fsaug.training.head import HeadLearner, HeadTraining, compute_accuracy
from fsaug.training.loop import Scores, train
from fsaug.training.seeding import derive_seed
from fsaug.training.views import (
    StoredViews,
    View,
    ViewSettings,
    ViewSource,
    create_fresh_views,
    stack_views,
)


class HeadParams(StageParams, HeadTraining, ViewSettings):
    """Parameters of the `head` stage."""

    required_stages = ("split", "supports", "classifier", "features")
    reported_metrics = ("valid_accuracy", "fake_valid_accuracy")
    supports_shared_process = True

    n_s: NonNegativeInt = 0
    epochs: PositiveInt = 30_000
    evaluate_every: PositiveInt = 100
    views: PositiveInt | Literal["fresh"] = 64  # stored augmentations per image
    view_budget: PositiveInt = 200_000  # maximum views per cache file; lowers `views` to fit

    @model_validator(mode="after")
    def _validate_single_method(self) -> Self:
        if self.n_s and self.mixup:
            raise ValueError("mixup and n_s belong to different methods: set one of them to 0")
        return self

    @property
    def view_settings(self) -> ViewSettings:
        """The augmentation fields of these parameters."""
        return ViewSettings(**self.model_dump(include=set(ViewSettings.model_fields)))

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if `n_s` or the selected metric needs samples that are missing."""
        check_sample_count(self.n_s, context)
        if context.watched == "fake_valid_accuracy":
            require_upstream(context, "samples")


class _FeatureLoader:
    """Provides backbone features of a head's images, cached across the trials of a sweep."""

    def __init__(self, trial: sweep.Trial, params: HeadParams) -> None:
        self.trial, self.params = trial, params
        self.classes = inputs.load_target_classes(trial)

    @cached_property
    def backbone(self) -> Extractor:
        """The frozen backbone, loaded on first use."""
        return inputs.load_backbone(self.trial)

    def load_samples(self, held_out: bool) -> inputs.Examples:
        """Load the generated images: the held-out ones if `held_out`, else the training ones."""
        path = self.trial.inputs["samples"].dir / SAMPLES_FILE
        return inputs.Examples(*map(torch.from_numpy, read_samples(path, held_out=held_out)))

    def load_fake_valid(self) -> View:
        """Return the unaugmented features of the held-out generated images."""
        source = self._create_source("samples", "held out", self.load_samples(True), ViewSettings())
        return source(0)

    def create_training_sources(self) -> list[ViewSource]:
        """Return the view sources of the supports and, if `n_s` > 0, of the generated images."""
        settings = self.params.view_settings
        supports = load_backbone_examples(self.trial, inputs.load_support_indices(self.trial))
        sources = [self._create_source("supports", "supports", supports, settings)]
        if self.params.n_s:
            samples, count = self.load_samples(False), self.params.n_s * len(self.classes)
            sources.append(self._create_source("samples", "samples", samples, settings, count))
        return sources

    def _create_source(
        self,
        stage: str,
        purpose: str,
        examples: inputs.Examples,
        settings: ViewSettings,
        count: int | None = None,
    ) -> ViewSource:
        """Return views of the first `count` examples. One cache file serves every `count`."""
        trial, seed = self.trial, derive_seed(self.trial.seed, "views", purpose)
        labels = inputs.renumber_labels(examples.labels, self.classes)

        def extract_features(images: Tensor) -> Tensor:
            return self.backbone.extract_on_device(images)

        def create_fresh_source(count: int | None) -> ViewSource:
            images = examples.images[:count].to(trial.device)
            return create_fresh_views(extract_features, images, labels[:count], settings, seed)

        if not settings.augments:
            view_count = 1
        elif self.params.views == "fresh":
            return create_fresh_source(count)
        else:
            view_count = max(1, min(self.params.views, self.params.view_budget // len(labels)))

        def write_views(path: Path) -> None:
            save_tensors(path, **stack_views(create_fresh_source(None), view_count)._asdict())

        input_ids = [trial.inputs[name].id for name in ("classifier", stage)]
        key = [*input_ids, purpose, settings.model_dump(), view_count]
        stored = load_tensors(trial.cached("views.pt", key, write_views))
        stack = View(**{name: part[:, :count].to(trial.device) for name, part in stored.items()})
        return StoredViews(stack, seed)


def head(trial: sweep.Trial, params: HeadParams) -> Scores:  # fixed name
    """Train the linear head, save its best weights and return their accuracies."""
    loader = _FeatureLoader(trial, params)
    valid, labels = (part.to(trial.device) for part in inputs.load_valid_features(trial))
    eval_sets = {"valid_accuracy": (valid, labels)}
    if "samples" in trial.inputs:
        eval_sets["fake_valid_accuracy"] = loader.load_fake_valid()[:2]
    seed, sources = derive_seed(trial.seed, "head"), loader.create_training_sources()
    learner = HeadLearner(valid.shape[1], len(loader.classes), sources, params, seed, trial.device)

    @torch.no_grad()
    def evaluate() -> Scores:
        return {
            name: compute_accuracy(learner.compute_logits(x), y)
            for name, (x, y) in eval_sets.items()
        }

    result = train(learner, evaluate, trial, params.epochs, params.evaluate_every)
    save_tensors(trial.dir / file_names.HEAD_FILE, **result.weights)
    return result.scores
