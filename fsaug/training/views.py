"""Views: the frozen classifier's features of augmented images, on which heads are trained."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat
from torch import Tensor

from fsaug.training.seeding import create_rng, derive_seed
from fsaug.transforms import crop, draw_crops, to_float


class ViewSettings(BaseModel):
    """Settings for the augmentation of a head's images."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    min_scale: float | None = Field(default=None, gt=0, le=1)  # None: no crop and no rotation
    degrees: float = Field(default=10.0, ge=0, le=180)
    mixup: NonNegativeFloat = 0.0  # λ of Beta(λ, λ); 0 disables mixup

    @property
    def augments(self) -> bool:
        """Whether two views of an image can differ."""
        return self.min_scale is not None or self.mixup > 0


class View(NamedTuple):
    """The features of a set of images after one draw of augmentation."""

    features: Tensor
    labels: Tensor
    partner_labels: Tensor  # of the image that mixup added
    partner_share: Tensor  # that image's weight

    def select_rows(self, indices: Tensor) -> View:
        """Return the examples at `indices`."""
        indices = indices.to(self.labels.device, non_blocking=True)
        return View(*(part.index_select(0, indices) for part in self))


type ViewSource = Callable[[int], View]
"""Maps the number of an epoch to its examples."""


def create_fresh_views(
    extract_features: Callable[[Tensor], Tensor],
    images: Tensor,
    labels: Tensor,
    settings: ViewSettings,
    seed: int,
) -> ViewSource:
    """Return a source that augments the uint8 `images` and runs the backbone in every epoch."""

    def compute_view(epoch: int) -> View:
        rng, count = create_rng(seed, "view", epoch), len(images)
        batch, partners, share = to_float(images), torch.arange(count), torch.zeros(count)
        if settings.min_scale is not None:
            batch = crop(batch, draw_crops(count, settings.min_scale, settings.degrees, rng))
        if settings.mixup:
            partners = torch.randperm(count, generator=rng)
            beta = np.random.default_rng(derive_seed(seed, "mixup", epoch)).beta
            share = torch.from_numpy(beta(settings.mixup, settings.mixup, count)).float()
            batch = batch.lerp(batch[partners], share.to(batch).view(-1, 1, 1, 1))
        features = extract_features(batch)
        return View(features, *(x.to(features.device) for x in (labels, labels[partners], share)))

    return compute_view


def stack_views(source: ViewSource, count: int) -> View:
    """Return the first `count` epochs of `source`, stacked along a new first axis."""
    return View(*map(torch.stack, zip(*map(source, range(count)), strict=True)))


class StoredViews:
    """A source that gives each image one of its views in `stack`, drawn anew in every epoch."""

    def __init__(self, stack: View, seed: int) -> None:
        self._view_count, self.image_count = stack.labels.shape
        self._table = View(*(part.flatten(0, 1) for part in stack))
        self._image_indices, self._seed = torch.arange(self.image_count), seed

    def draw_indices(self, epoch: int) -> Tensor:
        """Return the argument of `load_view` for `epoch`, on the host."""
        if self._view_count == 1:
            return self._image_indices
        rng = create_rng(self._seed, "pick", epoch)
        views = torch.randint(self._view_count, (self.image_count,), generator=rng)
        return self._image_indices.add(views, alpha=self.image_count)

    def load_view(self, indices: Tensor) -> View:
        """Return the examples that a result of `draw_indices` selects."""
        return self._table if self._view_count == 1 else self._table.select_rows(indices)

    def __call__(self, epoch: int) -> View:
        return self.load_view(self.draw_indices(epoch))
