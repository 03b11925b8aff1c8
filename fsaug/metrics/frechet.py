"""The Fréchet distance between Gaussians fitted to two sets of features (FID).

With the reference's covariance factored once as AᵀA, the trace of (Σ_real Σ_fake)^½ is the sum of
the roots of the eigenvalues of A Σ_fake Aᵀ. That matrix is symmetric, so `eigvalsh` replaces a
general matrix square root, and its size is at most the feature count and either side's image
count.
"""

import math
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fsaug.metrics.input_validation import validate_features, validate_real_features

_FORMAT_VERSION = 1
# Eigenvalues below this fraction of the largest are rounding errors, which a root would magnify.
_EIGENVALUE_TOLERANCE = 4 * torch.finfo(torch.float64).eps

type Moments = tuple[Tensor, Tensor]
"""A mean, and B such that BᵀB is the sample covariance. Leading dimensions are a batch."""


@dataclass(frozen=True, eq=False)
class Reference:
    """The mean and the factored covariance of real images' features under one extractor."""

    extractor: str
    mean: Tensor
    factor: Tensor

    @classmethod
    def fit(cls, features: Tensor, extractor: str) -> Self:
        """Fit a Gaussian to the features of real images.

        Args:
            features: N×F features, with N of at least 2.
            extractor: The `name` of the extractor that computed them.

        Returns:
            Their mean and factored covariance.

        Raises:
            ValueError: `features` has another shape or is not finite.
        """
        mean, factor = _compute_moments(validate_real_features(features, min_count=2))
        return cls(extractor, mean, _reduce_factor(factor).contiguous())

    def distance(self, features: Tensor, extractor: str) -> float:  # fixed name
        """Compute the FID of generated images against this reference, on the reference's device.

        Args:
            features: N×F features of generated images, with N of at least 2.
            extractor: The `name` of the extractor that computed them.

        Returns:
            The FID, or NaN if `features` is not finite.

        Raises:
            ValueError: `extractor` differs from the reference's, or `features` has another shape.
        """
        return float(self.compute_distance_on_device(features, extractor))

    def compute_distance_on_device(self, features: Tensor, extractor: str) -> Tensor:
        """Call `distance` with `features` and `extractor`, but leave the result on the device."""
        if extractor != self.extractor:
            raise ValueError(
                f"cannot compare features from {extractor} with a reference from "
                f"{self.extractor}: fit the reference with the same extractor"
            )
        features = validate_features(features, "generated", min_count=2, width=len(self.mean))
        mean, factor = _compute_moments(features.to(self.mean.device))
        del features  # in float64, 5000 rows of a ResNet-50's take 80 MB
        return _compute_distance((self.mean, self.factor), (mean, factor))

    def to(self, device: torch.device) -> Self:
        """Return this reference with its tensors on `device`."""
        return replace(self, mean=self.mean.to(device), factor=self.factor.to(device))

    def save(self, path: Path) -> None:
        """Write this reference to `path` in NumPy's npz format."""
        with path.open("wb") as file:  # given a name, NumPy would add a suffix
            mean, factor = self.mean.cpu().numpy(), self.factor.cpu().numpy()
            np.savez(
                file, format=_FORMAT_VERSION, extractor=self.extractor, mean=mean, factor=factor
            )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the file `path` that `save` wrote. Raises ValueError if it is damaged."""
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                if stored["format"] != _FORMAT_VERSION:
                    raise ValueError(
                        f"format {stored['format']}; this fsaug reads {_FORMAT_VERSION}"
                    )
                mean, factor = torch.from_numpy(stored["mean"]), torch.from_numpy(stored["factor"])
                return cls(str(stored["extractor"]), mean, factor)
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path}: not a usable FID reference ({error}). Delete it to have it computed again"
            ) from error


def compute_class_fid(real: Tensor, fake: Tensor, labels: Tensor) -> float:
    """Compute the mean over classes of the FID within each class, on the device of `real`.

    Unlike the pooled FID, it rises if a generator draws good images of the wrong class.

    Args:
        real: N×F features of real images.
        fake: N×F features of generated images.
        labels: The class of each row of both. A class of one row has a covariance of zero.

    Returns:
        The unweighted mean, or NaN if `fake` is not finite.

    Raises:
        ValueError: The shapes differ, or `real` is not finite.
    """
    real = validate_real_features(real, min_count=1)
    return float(compute_class_fid_on_device(real, fake, labels))


def compute_class_fid_on_device(real: Tensor, fake: Tensor, labels: Tensor) -> Tensor:
    """Call `compute_class_fid` with a finite `real`, but leave the result on the device."""
    real = validate_features(real, "real", min_count=1)
    fake = validate_features(fake, "generated", min_count=1, width=real.shape[1]).to(real.device)
    if not len(real) == len(fake) == len(labels):
        raise ValueError(
            f"real, fake and labels need equal lengths, not {len(real)}, {len(fake)} and "
            f"{len(labels)}"
        )
    sorted_labels, order = labels.cpu().sort(stable=True)
    class_sizes = sorted_labels.unique_consecutive(return_counts=True)[1]
    size_of_row, distances = class_sizes.repeat_interleave(class_sizes), []
    for size in class_sizes.unique().tolist():  # classes of equal size are one batch
        rows = order[size_of_row == size].view(-1, size).to(real.device, non_blocking=True)
        mean, factor = _compute_moments(real[rows])
        reference = mean, _reduce_factor(factor)
        distances.append(_compute_distance(reference, _compute_moments(fake[rows])))
    return torch.cat(distances).mean()


def _compute_moments(features: Tensor) -> Moments:
    mean = features.mean(-2)
    return mean, (features - mean.unsqueeze(-2)).div_(math.sqrt(max(features.shape[-2] - 1, 1)))


def _reduce_factor(factor: Tensor) -> Tensor:
    """Return a factor of the same covariance with no more rows than columns."""
    # Unlike a Cholesky factor, this exists when some features are constant.
    return torch.linalg.qr(factor, mode="r").R if factor.shape[-2] > factor.shape[-1] else factor


def _compute_distance(real: Moments, fake: Moments) -> Tensor:
    """Return the distance; NaN if `fake` is not finite. No branch waits for the device."""
    shift = (fake[0] - real[0]).square().sum(-1)
    variance = sum(torch.linalg.matrix_norm(factor).square() for _, factor in (real, fake))
    distance = shift + variance - 2 * _compute_root_trace(real[1], fake[1])
    return distance.clamp(min=0).where(shift.isfinite(), math.nan)


def _compute_root_trace(real: Tensor, fake: Tensor) -> Tensor:
    if fake.shape[-2] > 2 * fake.shape[-1]:
        gram = real @ (fake.mT @ fake) @ real.mT
    else:
        cross = real @ fake.mT
        gram = cross @ cross.mT if real.shape[-2] <= fake.shape[-2] else cross.mT @ cross
    eigenvalues = torch.linalg.eigvalsh(gram.nan_to_num_(0, 0, 0))  # it raises on NaN
    is_significant = eigenvalues > _EIGENVALUE_TOLERANCE * eigenvalues[..., -1:].abs()
    return eigenvalues.where(is_significant, 0).sqrt().sum(-1)
