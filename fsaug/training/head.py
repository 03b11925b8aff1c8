"""Fit a new linear layer on the frozen classifier's features (section 4.1)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fsaug.training.adam import Adam
from fsaug.training.cuda_graphs import CudaGraphRunner, CudaGraphSettings
from fsaug.training.loop import Weights
from fsaug.training.placement import Placement
from fsaug.training.seeding import create_rng
from fsaug.training.views import StoredViews, View, ViewSource

MAX_BATCHES_PER_CALL = 20
"""`run_steps` runs as many whole epochs as have this many batches in total, and at least one."""


class HeadTraining(CudaGraphSettings):
    """Settings for the head's optimiser."""

    lr: PositiveFloat = 2e-5
    batch_size: PositiveInt = 64


def compute_accuracy(logits: Tensor, labels: Tensor) -> float:
    """Return the accuracy in percent, or NaN if a logit is NaN, which argmax would hide."""
    return float(compute_accuracy_on_device(logits, labels))


def compute_accuracy_on_device(logits: Tensor, labels: Tensor) -> Tensor:
    """Call `compute_accuracy`, but leave the result on the device."""
    count = (logits.argmax(1) == labels.to(logits.device)).sum(dtype=torch.float64)
    return (100 * count / len(labels)).masked_fill(logits.sum().isnan(), math.nan)


class HeadLearner:
    """Trains a linear layer. One step is one epoch over all the `sources`.

    The gradient is written out, because autograd's overhead would exceed a batch's arithmetic.
    """

    def __init__(
        self,
        feature_count: int,
        class_count: int,
        sources: Sequence[ViewSource],
        settings: HeadTraining,
        seed: int,
        device: torch.device,
    ) -> None:
        # The problem is convex, so it needs no random initialisation.
        size = class_count * (feature_count + 1)
        self.values, self.gradient = torch.zeros(2, size, device=device)
        self.optimizer = Adam(([self.values], settings.lr))
        self.runner = CudaGraphRunner(Placement(device), enabled=settings.cuda_graphs)
        self.layer, self.layer_gradient = (
            {"weight": row[:-class_count].view(class_count, -1), "bias": row[-class_count:]}
            for row in (self.values, self.gradient)
        )
        self.sources, self.settings, self.seed = sources, settings, seed
        self._stores = [source for source in sources if isinstance(source, StoredViews)]

    def compute_logits(self, features: Tensor) -> Tensor:
        """Apply the layer to N×F `features`."""
        return F.linear(features, self.layer["weight"], self.layer["bias"])

    def step(self, number: int) -> None:
        """Train for epoch `number`, eagerly."""
        views = [source(number) for source in self.sources]
        self._train_epoch(views, self._draw_order(number, sum(len(v.labels) for v in views)))

    def run_steps(self, start: int, limit: int) -> int:
        """Train for one or more epochs from `start`, and return the number of the next."""
        if len(self._stores) < len(self.sources):  # fresh views cannot be replayed
            self.step(start)
            return start + 1
        count = sum(store.image_count for store in self._stores)
        epoch_count = max(1, MAX_BATCHES_PER_CALL // math.ceil(count / self.settings.batch_size))
        epochs = range(start, min(limit, start + epoch_count))
        orders = torch.stack([self._draw_order(epoch, count) for epoch in epochs])
        indices = (torch.stack([s.draw_indices(epoch) for epoch in epochs]) for s in self._stores)
        self.runner.run(self._train_epochs, orders, *indices)
        return epochs.stop

    def _draw_order(self, epoch: int, count: int) -> Tensor:
        if count <= self.settings.batch_size:  # the order within one batch has no effect
            return torch.arange(count)
        return torch.randperm(count, generator=create_rng(self.seed, "order", epoch))

    def _train_epochs(self, orders: Tensor, *indices: Tensor) -> None:
        for order, *epoch_indices in zip(orders, *indices, strict=True):
            pairs = zip(self._stores, epoch_indices, strict=True)
            self._train_epoch([store.load_view(rows) for store, rows in pairs], order)

    def _train_epoch(self, views: list[View], order: Tensor) -> None:
        epoch = views[0] if len(views) == 1 else View(*map(torch.cat, zip(*views, strict=True)))
        if len(order) <= self.settings.batch_size:
            self._train_batch(epoch)
            return
        for indices in order.split(self.settings.batch_size):
            self._train_batch(epoch.select_rows(indices))

    def _train_batch(self, batch: View) -> None:
        # Cross-entropy's gradient at the logits is the softmax minus the mixed labels.
        error, share = self.compute_logits(batch.features).softmax(1), batch.partner_share[:, None]
        error.scatter_add_(1, batch.labels[:, None], share - 1)
        error.scatter_add_(1, batch.partner_labels[:, None], -share).div_(len(error))
        torch.mm(error.T, batch.features, out=self.layer_gradient["weight"])
        torch.sum(error, 0, out=self.layer_gradient["bias"])
        self.optimizer.apply_gradients([self.gradient])

    def weights(self) -> Weights:  # fixed name
        """Return a copy of the layer's weight and bias."""
        return {name: value.clone() for name, value in self.layer.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the layer and the optimiser."""
        adam = self.optimizer
        moments = {"moment": adam.moments[0], "square_moment": adam.square_moments[0]}
        return {"values": self.values, **moments, "updates": adam.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        for name, value in self.state_dict().items():
            value.copy_(state[name])
