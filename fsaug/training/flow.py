"""One step of flow matching, for pretraining and for adapting to the target classes."""

from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fsaug.models.flow import Flow
from fsaug.training.adam import Adam, to_rate
from fsaug.training.cuda_graphs import CudaGraphRunner, CudaGraphSettings
from fsaug.training.loop import Weights
from fsaug.training.placement import Placement, Precision
from fsaug.training.seeding import create_rng
from fsaug.transforms import to_float

WARM_UP_STEPS = 50
"""The number of steps over which the learning rate rises linearly."""
MIN_REMAINING_TIME = 0.2
"""The lower bound of the divisor 1 − t, so that times near 1 do not dominate the loss."""


class FlowTraining(CudaGraphSettings):
    """Settings for training a flow."""

    steps: PositiveInt = 2000
    batch_size: PositiveInt = 64  # over all ranks
    lr: PositiveFloat = 1e-3
    precision: Precision = "auto"


class _VelocityLoss(nn.Module):
    """The velocity's squared error, as a module because DistributedDataParallel wraps one."""

    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        """Return the mean loss for `images` interpolated with `noise` at `time`."""
        t = time.view(-1, 1, 1, 1)
        estimate = self.flow.estimate_image(noise.lerp(images, t), time, labels)
        return ((estimate - images) / (1 - t).clamp(min=MIN_REMAINING_TIME)).square().mean()


class FlowLearner:
    """Trains a flow on uint8 `images` and their `labels`, after setting its class means."""

    def __init__(
        self,
        flow: Flow,
        settings: FlowTraining,
        images: Tensor,
        labels: Tensor,
        seed: int,
        placement: Placement,
    ) -> None:
        flow.set_class_means(images, labels)
        self.sampler = flow.to(placement.device).train()
        self.loss = placement.replicate(_VelocityLoss(flow))
        self.images, self.labels = images.to(placement.device), labels.to(placement.device)
        self.settings, self.seed, self.placement = settings, seed, placement
        self.optimizer = Adam((flow.parameters(), settings.lr), betas=(0.9, 0.99))
        self.runner = CudaGraphRunner(placement, self.optimizer, enabled=settings.cuda_graphs)

    def step(self, number: int) -> None:
        """Train on the batch of step `number`."""
        settings, shard = self.settings, self.placement.get_shard
        rng, batch_size = create_rng(self.seed, "batch", number), settings.batch_size
        indices = shard(torch.randint(len(self.images), (batch_size,), generator=rng))
        noise = shard(torch.randn(batch_size, *self.sampler.noise_shape, generator=rng))
        # Squaring concentrates the times near 0, where the class is determined.
        time = shard(torch.rand(batch_size, generator=rng).square())
        # The learning rate decays to zero, which replaces a moving average of the weights.
        rate = to_rate(min((number + 1) / WARM_UP_STEPS, 1 - number / settings.steps))
        self.runner.run(self._train_batch, rate, indices, noise, time)

    def _train_batch(self, rate: Tensor, indices: Tensor, noise: Tensor, time: Tensor) -> None:
        with self.placement.enable_autocast(self.settings.precision):
            loss = self.loss(to_float(self.images[indices]), self.labels[indices], noise, time)
        loss.backward()
        nn.utils.clip_grad_norm_(self.sampler.parameters(), 1.0)
        self.optimizer.step(rate)

    def weights(self) -> Weights:  # fixed name
        """Return the flow's current weights."""
        return self.sampler.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the flow and the optimiser."""
        return {"flow": self.weights(), "adam": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""
        self.sampler.load_state_dict(state["flow"])
        self.optimizer.load_state_dict(state["adam"])
