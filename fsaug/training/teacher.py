"""Class-balanced self-training of a copy of the classifier, which then labels other images."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fsaug.metrics import extractors
from fsaug.models.classifier import Classifier
from fsaug.training.adam import Adam, to_rate
from fsaug.training.cuda_graphs import CudaGraphRunner, CudaGraphSettings
from fsaug.training.linear import Layer, fit_nearest_centroid
from fsaug.training.loop import Weights, compute_cosine_decay
from fsaug.training.placement import Placement, Precision
from fsaug.training.pseudo_labels import average_over_neighbours, compute_class_offsets
from fsaug.training.seeding import create_rng
from fsaug.transforms import distort, draw_distortions, to_float

UNLABELLED = -1
"""The label of an image whose class is unknown."""
SHARPNESS = 4
"""The inverse temperature that turns the network's logits into training targets."""
LABEL_SMOOTHING = 0.1
SUPPORT_FRACTION = 1 / 16
"""The fraction of each batch that is drawn from the supports."""
NEIGHBOURS_UNTIL = 0.7
"""The fraction of steps that average targets over neighbours. Later, it lowers accuracy."""


class TeacherTraining(CudaGraphSettings):
    """Settings for self-training the teacher."""

    steps: PositiveInt = 1200
    batch_size: int = Field(default=64, ge=2)
    lr: PositiveFloat = 1e-3
    relabel_every: PositiveInt = 50
    distortion: NonNegativeFloat = 0.1
    balance: NonNegativeFloat = 10.0
    precision: Precision = "auto"


def extract_backbone_features(classifier: Classifier, images: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the backbone features of uint8 `images`, on the classifier's device."""
    device = classifier.output.weight.device
    backbone = extractors.from_module(classifier.backbone, "teacher", device, dtype)
    return backbone.features(images).to(device)


class TeacherLearner:
    """Trains a classifier to predict, from a distorted image, the original's pseudo-label."""

    def __init__(
        self,
        classifier: Classifier,
        settings: TeacherTraining,
        images: Tensor,
        labels: Tensor,
        neighbours: Tensor | None,
        seed: int,
        placement: Placement,
    ) -> None:
        """Replace the classifier's output layer and compute the first pseudo-labels.

        `labels` holds target class indices from 0 for the supports, and UNLABELLED elsewhere.
        `neighbours` is the result of `find_nearest_neighbours`, or None for no averaging.
        """
        self.classifier = classifier.to(placement.device)
        self.images, labels = images.to(placement.device), labels.to(placement.device)
        self.settings, self.seed, self.placement = settings, seed, placement
        self.dtype = placement.resolve_dtype(settings.precision)
        self.supports = (labels != UNLABELLED).nonzero()[:, 0]
        self.support_labels = labels[self.supports]
        self.neighbours = None if neighbours is None else neighbours.to(placement.device)
        self._features: Tensor | None = None
        classifier.replace_output(*self._create_output_layer())
        self.targets = self._compute_targets(0)
        trained = [weight for weight in classifier.train().parameters() if weight.requires_grad]
        self.optimizer = Adam((trained, settings.lr))  # a pretrained backbone stays frozen
        self.runner = CudaGraphRunner(placement, self.optimizer, enabled=settings.cuda_graphs)

    def get_features(self) -> Tensor:
        """Return the backbone features of all images, cached until the next step."""
        if self._features is None:
            self._features = extract_backbone_features(self.classifier, self.images, self.dtype)
        return self._features

    @torch.no_grad()
    def _compute_sharpened_logits(self) -> Tensor:
        return SHARPNESS * self.classifier.output(self.get_features())

    def _create_output_layer(self) -> Layer:
        features, class_count = self.get_features(), int(self.support_labels.max()) + 1
        centre = features.mean(0)
        supports = features[self.supports]
        layer = fit_nearest_centroid(supports, self.support_labels, class_count, centre)
        # More classes need a larger logit margin for the same confidence.
        scale = (3 + math.log(class_count)) / ((features - centre).norm(dim=1).mean() + 1e-12)
        return Layer(layer.weight * scale, layer.bias * scale)

    def _compute_targets(self, number: int) -> Tensor:
        logits = self._compute_sharpened_logits()
        if self.neighbours is not None and number < NEIGHBOURS_UNTIL * self.settings.steps:
            logits = average_over_neighbours(logits, self.neighbours)
        targets = (logits + compute_class_offsets(logits, self.settings.balance)).softmax(1)
        targets[self.supports] = F.one_hot(self.support_labels, targets.shape[1]).to(targets)
        return targets

    def step(self, number: int) -> None:
        """Train on the batch of step `number`, after recomputing the targets if that is due."""
        settings = self.settings
        if number and number % settings.relabel_every == 0:
            self.targets.copy_(self._compute_targets(number))
        rng, size = create_rng(self.seed, "batch", number), settings.batch_size
        support_count = math.ceil(SUPPORT_FRACTION * size)
        supports = torch.randint(len(self.supports), (support_count,), generator=rng)
        others = torch.randint(len(self.images), (size - support_count,), generator=rng)
        distortions = draw_distortions(size, settings.distortion, rng)
        rate = to_rate(compute_cosine_decay(number / settings.steps))
        self.runner.run(self._train_batch, rate, supports, others, distortions)
        self._features = None

    def _train_batch(
        self, rate: Tensor, supports: Tensor, others: Tensor, distortions: Tensor
    ) -> None:
        indices = torch.cat([self.supports[supports], others])
        images = distort(to_float(self.images[indices]), distortions)
        with self.placement.enable_autocast(self.settings.precision):
            logits = self.classifier(images)
            loss = F.cross_entropy(logits, self.targets[indices], label_smoothing=LABEL_SMOOTHING)
        loss.backward()
        self.optimizer.step(rate)

    def build_teacher(self) -> Classifier:
        """Return a frozen copy of the classifier, with the class offsets added to its bias."""
        teacher = copy.deepcopy(self.classifier).eval()
        logits = self._compute_sharpened_logits()
        offsets = compute_class_offsets(logits, self.settings.balance) / SHARPNESS
        teacher.output.bias = nn.Parameter(teacher.output.bias + offsets)
        return teacher.requires_grad_(False)

    def weights(self) -> Weights:  # fixed name
        """Return the weights of `build_teacher()`."""
        return self.build_teacher().state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the classifier and the optimiser, and the current targets."""
        network, adam = self.classifier.state_dict(), self.optimizer.state_dict()
        return {"classifier": network, "adam": adam, "targets": self.targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""
        self.classifier.load_state_dict(state["classifier"])
        self.optimizer.load_state_dict(state["adam"])
        self.targets.copy_(state["targets"])
        self._features = None
