"""The forward passes of a GAN step, as functions that take the network as an argument.

torch.compile treats such a network's weights as inputs, so trials share the compiled code.
"""

from typing import NamedTuple

from torch import Tensor, nn

from fsaug.models.discriminator import Discriminator
from fsaug.training.compilation import compile_function
from fsaug.training.losses import compute_discriminator_loss, compute_generator_loss


class Conditions(NamedTuple):
    """The labels and noise of a step's generated images, and the weights of the loss terms."""

    labels: Tensor
    z: Tensor
    gamma: Tensor
    alpha: Tensor | None


def generate_images(generator: nn.Module, z: Tensor, labels: Tensor) -> Tensor:
    """Return G's images for `z` and `labels`."""
    return generator(z, labels)


def extract_features(discriminator: Discriminator, images: Tensor) -> Tensor:
    """Return the features of `images` under D's backbone."""
    return discriminator.extract_features(images)[0]


def compute_joint_losses(
    discriminator: nn.Module, real: Tensor, fake: Tensor, conditions: Conditions
) -> tuple[Tensor, Tensor | None]:
    """Return D's loss, and G's if `fake` requires a gradient, from one forward pass of D."""
    labels, z, gamma, alpha = conditions
    real_output, fake_output = discriminator(real, fake, labels)
    g_loss = compute_generator_loss(fake_output, z, gamma, alpha) if fake.requires_grad else None
    return compute_discriminator_loss(real_output, fake_output, z, gamma, alpha), g_loss


def compute_separate_losses(
    discriminator: nn.Module, real: Tensor, fake: Tensor, conditions: Conditions
) -> tuple[Tensor, Tensor | None]:
    """Return the same losses from compiled passes, each of which is differentiated only once.

    A compiled backward pass computes every gradient, so G's loss has its own pass through a frozen
    D. The backbone is compiled apart from the heads, so that its code serves several modes.
    """
    assert isinstance(discriminator, Discriminator)
    g_loss = None
    if fake.requires_grad:
        trainable = nn.ParameterList(p for p in discriminator.parameters() if p.requires_grad)
        trainable.requires_grad_(False)
        try:
            features = compile_function(extract_features)(discriminator, fake)
            g_loss = compile_function(_compute_g_loss)(discriminator, features, conditions)
        finally:
            trainable.requires_grad_(True)
        fake = (features if real.dim() == 2 else fake).detach()
    if fake.dim() > 2:
        real, fake = compile_function(Discriminator.extract_feature_pair)(discriminator, real, fake)
    return compile_function(_compute_d_loss)(discriminator, real, fake, conditions), g_loss


def _compute_g_loss(discriminator: nn.Module, fake: Tensor, conditions: Conditions) -> Tensor:
    labels, z, gamma, alpha = conditions
    return compute_generator_loss(discriminator(fake, fake, labels)[1], z, gamma, alpha)


def _compute_d_loss(
    discriminator: nn.Module, real: Tensor, fake: Tensor, conditions: Conditions
) -> Tensor:
    return compute_joint_losses(discriminator, real, fake, conditions)[0]
