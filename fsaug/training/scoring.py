"""Score a generator against real images."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from fsaug.metrics.extractors import Extractor, gather
from fsaug.metrics.frechet import Reference, compute_class_fid_on_device
from fsaug.metrics.precision_recall import precision_recall
from fsaug.models.storage import load_tensors, save_tensors
from fsaug.training.head import compute_accuracy_on_device
from fsaug.training.linear import Layer, fit_linear_discriminant
from fsaug.training.loop import Scores
from fsaug.training.placement import Placement, Precision
from fsaug.training.sampling import generate

COVERAGE_SCORES = ("precision", "recall", "pr_score")
CLASS_SCORES = ("class_fid", "class_consistency")
SCORES = ("fid", *CLASS_SCORES, *COVERAGE_SCORES)


@dataclass(frozen=True)
class RealFeatures:
    """The features, labels and statistics of a sample of real images, computed once."""

    statistics: Reference
    features: Tensor
    labels: Tensor  # on the host

    @classmethod
    def measure(cls, images: Tensor, labels: Tensor, extractor: Extractor) -> Self:
        """Compute the features and statistics of `images`."""
        features = extractor.features(images)
        return cls(Reference.fit(features, extractor.name), features, labels)

    def to(self, device: torch.device) -> Self:
        """Return a copy whose features and statistics are on `device`."""
        return type(self)(self.statistics.to(device), self.features.to(device), self.labels)

    def save(self, stem: Path) -> None:
        """Write the files `stem`.npz and `stem`.pt."""
        self.statistics.save(stem.with_suffix(".npz"))
        save_tensors(stem.with_suffix(".pt"), features=self.features, labels=self.labels)

    @classmethod
    def load(cls, stem: Path) -> Self:
        """Read the files that `save` wrote."""
        statistics = Reference.load(stem.with_suffix(".npz"))
        return cls(statistics, **load_tensors(stem.with_suffix(".pt")))


@dataclass(frozen=True)
class Scorer:
    """Scores generators, with one image of each real image's class (section 4).

    The noise is fixed, so two scores differ only because the generators do. Each rank generates and
    extracts a shard of the images, and all ranks return the same scores.
    """

    real: RealFeatures
    extractor: Extractor
    seed: int
    placement: Placement
    precision: Precision = "fp32"  # of the generator
    on_device: bool = False  # whether the metrics' float64 algebra runs there, or on the host

    @cached_property
    def _real(self) -> RealFeatures:
        return self.real.to(self.placement.device) if self.on_device else self.real

    def compute_fid(self, generator: nn.Module) -> float:
        """Return the FID of `generator`."""
        return self.compute_scores(generator, ["fid"])["fid"]

    def compute_scores(
        self,
        generator: nn.Module,
        names: Collection[str] = SCORES,
        recall_weight: float = 0.5,
        sigma: float = 1.0,
    ) -> Scores:
        """Return the metrics `names` of `SCORES`, for noise with the standard deviation `sigma`."""
        real, features, values = self._real, self._generate_features(generator, sigma), {}
        if "fid" in names:
            values["fid"] = real.statistics.compute_distance_on_device(
                features, self.extractor.name
            )
        if "class_fid" in names:
            values["class_fid"] = compute_class_fid_on_device(real.features, features, real.labels)
        if "class_consistency" in names:
            classifier, indices = self._class_discriminant
            values["class_consistency"] = compute_accuracy_on_device(classifier(features), indices)
        numbers = torch.stack(list(values.values())).tolist() if values else []  # the one wait
        scores = dict(zip(values, numbers, strict=True))
        if not set(names).isdisjoint(COVERAGE_SCORES):
            precision, recall = precision_recall(real.features, features)
            pr_score = (1 - recall_weight) * precision + recall_weight * recall
            scores |= zip(COVERAGE_SCORES, (precision, recall, pr_score), strict=True)
        return scores

    @cached_property
    def _class_discriminant(self) -> tuple[Layer, Tensor]:
        """A classifier of the real features, and each row's index among its classes."""
        classes, indices = self.real.labels.unique(return_inverse=True)
        layer = fit_linear_discriminant(self.real.features, indices, len(classes))
        device = self._real.features.device
        return Layer(*(part.to(device) for part in layer)), indices.to(device)

    def _generate_features(self, generator: nn.Module, sigma: float = 1.0) -> Tensor:
        labels = self.real.labels
        chunks = generate(
            generator, labels, len(labels), self.seed, self.placement, sigma, self.precision
        )
        features = [self.extractor.extract_on_device(images) for images, _ in chunks]
        shard = torch.cat(features) if features else self._real.features[:0]
        return gather(shard.to(self._real.features.device))
