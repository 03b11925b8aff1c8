"""Pretraining the classifier on the source classes (section 2.1)."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fsaug.models.classifier import Classifier
from fsaug.training.adam import Adam, to_rate
from fsaug.training.cuda_graphs import CudaGraphRunner, CudaGraphSettings
from fsaug.training.loop import Weights, compute_cosine_decay
from fsaug.training.placement import Placement, Precision
from fsaug.training.seeding import create_rng
from fsaug.transforms import crop, draw_crops, to_float


class ClassifierTraining(CudaGraphSettings):
    """Settings for pretraining the classifier."""

    steps: PositiveInt = 100_000
    batch_size: PositiveInt = 64  # over all ranks
    lr: PositiveFloat = 1e-4
    lr_schedule: Literal["constant", "cosine"] = "constant"
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    min_scale: float = Field(default=0.7, gt=0, le=1)
    degrees: float = Field(default=10.0, ge=0, le=180)
    precision: Precision = "auto"


class ClassifierLearner:
    """Trains a classifier on random crops of uint8 `images` and their `labels`."""

    def __init__(
        self,
        classifier: Classifier,
        settings: ClassifierTraining,
        images: Tensor,
        labels: Tensor,
        seed: int,
        placement: Placement,
    ) -> None:
        self.classifier = classifier.to(placement.device)
        self.replicated = placement.replicate(classifier)
        self.images, self.labels = images.to(placement.device), labels.to(placement.device)
        self.settings, self.seed, self.placement = settings, seed, placement
        self.optimizer = Adam((classifier.parameters(), settings.lr))
        self.runner = CudaGraphRunner(placement, self.optimizer, enabled=settings.cuda_graphs)

    def step(self, number: int) -> None:
        """Train on the batch of step `number`."""
        settings, rng = self.settings, create_rng(self.seed, "batch", number)
        indices = torch.randint(len(self.images), (settings.batch_size,), generator=rng)
        crops = draw_crops(settings.batch_size, settings.min_scale, settings.degrees, rng)
        is_cosine = settings.lr_schedule == "cosine"
        rate = to_rate(compute_cosine_decay(number / settings.steps) if is_cosine else 1)
        self.runner.run(self._train_batch, rate, *map(self.placement.get_shard, (indices, crops)))

    def _train_batch(self, rate: Tensor, indices: Tensor, crops: Tensor) -> None:
        images, labels = crop(to_float(self.images[indices]), crops), self.labels[indices]
        with self.placement.enable_autocast(self.settings.precision):
            logits = self.replicated(images)
            loss = F.cross_entropy(logits, labels, label_smoothing=self.settings.label_smoothing)
        loss.backward()
        self.optimizer.step(rate)

    def weights(self) -> Weights:  # fixed name
        """Return the classifier's current weights."""
        return self.classifier.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the classifier and the optimiser."""
        return {"classifier": self.weights(), "adam": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        self.classifier.load_state_dict(state["classifier"])
        self.optimizer.load_state_dict(state["adam"])
