"""Linear classifiers on fixed features, fitted without a learning rate or early stopping."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_ROWS = 4096
"""The number of rows whose logits are in memory at once."""


class Layer(NamedTuple):
    """The weight and bias of a linear layer. Calling it on features returns the logits."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the mean feature vector of each class."""
    sums = features.new_zeros(class_count, features.shape[1]).index_add_(0, labels, features)
    return sums / torch.bincount(labels, minlength=class_count)[:, None]


def fit_nearest_centroid(features: Tensor, labels: Tensor, count: int, centre: Tensor) -> Layer:
    """Return a layer that ranks `count` classes by the angle to their means, about `centre`."""
    directions = F.normalize(compute_class_means(features, labels, count) - centre, dim=1)
    return Layer(directions, -directions @ centre)


def fit_linear_discriminant(
    features: Tensor,
    labels: Tensor,
    class_count: int,
    shrinkage: float = 0.1,
    corrections: Tensor | None = None,
) -> Layer:
    """Return the linear discriminant of `features`, with equal class priors.

    The mean of n images is further from a new image than the true mean is, by 1/n of the expected
    squared distance. `corrections` has the fraction that is subtracted for each class.
    """
    features = features.double()
    means = compute_class_means(features, labels, class_count)
    residuals = features - means[labels]
    covariance = residuals.T @ residuals / len(features)
    # The ridge keeps it invertible with constant features, or fewer images than features.
    regularised = covariance.clone()
    regularised.diagonal().add_(shrinkage * covariance.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(regularised, means.T).T
    bias = -(weight * means).sum(1) / 2
    if corrections is not None:
        bias += corrections * torch.linalg.solve(regularised, covariance).trace() / 2
    return Layer(weight.float(), bias.float())


def fit_logistic_regression(features: Tensor, targets: Tensor, decay: float) -> Layer:
    """Return a logistic regression on standardised `features`, with L2 penalty `decay`.

    `targets` holds each row's class probabilities, which scikit-learn's solver does not accept.
    """
    centre, scale = features.mean(0), features.std(0).mean() + 1e-12
    standardised = (features - centre) / scale
    weight = features.new_zeros(targets.shape[1], features.shape[1], requires_grad=True)
    bias = features.new_zeros(targets.shape[1], requires_grad=True)
    # Each entry of the history is two more copies of the layer.
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        solver.zero_grad()
        loss = decay * weight.square().sum()
        loss.backward()
        for x, y in zip(standardised.split(CHUNK_ROWS), targets.split(CHUNK_ROWS), strict=True):
            chunk_loss = F.cross_entropy(F.linear(x, weight, bias), y) * len(x) / len(targets)
            chunk_loss.backward()
            loss = loss.detach() + chunk_loss.detach()
        return loss

    solver.step(compute_loss)
    scaled = weight.detach() / scale
    return Layer(scaled, bias.detach() - scaled @ centre)
