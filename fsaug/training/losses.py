"""The paper's objectives, on logits: -log D is softplus(-d) and -log(1 - D) is softplus(d)."""

import torch.nn.functional as F
from torch import Tensor

from fsaug.models.discriminator import DiscriminatorOutput


def compute_real_loss(logits: Tensor) -> Tensor:
    """Return the mean of -log D: the logistic loss of `logits` for the label "real"."""
    return F.softplus(-logits).mean()


def compute_fake_loss(logits: Tensor) -> Tensor:
    """Return the mean of -log(1 - D): the logistic loss of `logits` for the label "fake"."""
    return F.softplus(logits).mean()


def compute_infogan_loss(fake: DiscriminatorOutput, z: Tensor) -> Tensor:
    """Return the mean squared error of D's prediction of `z` (section 2.2)."""
    assert fake.z is not None
    return F.mse_loss(fake.z, z)


def compute_discriminator_loss(
    real: DiscriminatorOutput,
    fake: DiscriminatorOutput,
    z: Tensor,
    gamma: Tensor,
    alpha: Tensor | None,
) -> Tensor:
    """Return D's loss (equations 1 and 5), averaging the real and fake terms that the text sums.

    `gamma` weights the InfoGAN term and `alpha` the unconditional terms, which None omits. They are
    tensors, so that one compiled function serves all their values.
    """
    loss = (compute_real_loss(real.conditional) + compute_fake_loss(fake.conditional)) / 2
    if alpha is not None:
        unlabelled = real.unconditional[len(real.conditional) :]
        unconditional_loss = compute_real_loss(unlabelled) + compute_fake_loss(fake.unconditional)
        loss = loss + alpha * unconditional_loss / 2
    return loss + gamma * compute_infogan_loss(fake, z)


def compute_generator_loss(
    fake: DiscriminatorOutput, z: Tensor, gamma: Tensor, alpha: Tensor | None
) -> Tensor:
    """Return G's loss (equations 2 and 6), with `gamma` and `alpha` as in D's loss."""
    loss = compute_real_loss(fake.conditional)
    if alpha is not None:
        loss = loss + alpha * compute_real_loss(fake.unconditional)
    return loss + gamma * compute_infogan_loss(fake, z)
