"""A direct transcription of the paper, as the reference for tests and benchmarks.

It uses eager fp32, stock layers, the equations as printed and the authors' order of passes. It
shares no code with fsaug, only parameter names.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import spectral_norm


def create_conv(inputs, outputs, size, spectral):
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    return spectral_norm(layer) if spectral else layer


def create_linear(inputs, outputs, spectral):
    layer = nn.Linear(inputs, outputs)
    return spectral_norm(layer) if spectral else layer


def create_norm(channels, biggan):
    return nn.BatchNorm2d(channels, affine=False) if biggan else nn.InstanceNorm2d(channels)


def apply_modulation(x, style):
    scale, shift = style.chunk(2, dim=1)
    return x * (1 + scale[:, :, None, None]) + shift[:, :, None, None]


class PaperBlock(nn.Module):
    """The residual block of Figure 2(b), as the authors' code has it."""

    def __init__(self, inputs, outputs, up, classes, z_dim):
        super().__init__()
        self.embedding = nn.Embedding(classes, z_dim)
        self.style = nn.Linear(2 * z_dim, 2 * outputs)
        self.norm1 = nn.InstanceNorm2d(outputs, affine=True)
        self.norm2 = nn.InstanceNorm2d(outputs, affine=True)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        if up:
            self.conv2 = nn.ConvTranspose2d(outputs, outputs, 3, 2, padding=1, output_padding=1)
            self.shortcut, self.up = nn.Conv2d(inputs, outputs, 1), nn.Upsample(scale_factor=2)
        else:
            self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
            self.shortcut = self.up = nn.Identity()

    def forward(self, x, z, y):
        style = F.relu(self.style(torch.cat([z, self.embedding(y)], dim=1)))
        gamma, beta = style[:, :, None, None].chunk(2, dim=1)
        h = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)))))
        return F.relu(gamma * h + beta + self.up(self.shortcut(x)))


class PreActivationBlock(nn.Module):
    """The generator's block in the kinds resnet and biggan."""

    def __init__(self, inputs, outputs, up, classes, z_dim, biggan):
        super().__init__()
        self.first = 2 * inputs if biggan else 0
        self.embedding = nn.Embedding(classes, z_dim)
        self.style = nn.Linear(2 * z_dim, self.first + 2 * outputs)
        self.norm1, self.norm2 = create_norm(inputs, biggan), create_norm(outputs, biggan)
        self.up = nn.Upsample(scale_factor=2) if up else nn.Identity()
        self.conv1 = create_conv(inputs, outputs, 3, biggan)
        self.conv2 = create_conv(outputs, outputs, 3, biggan)
        self.shortcut = create_conv(inputs, outputs, 1, biggan) if up else nn.Identity()

    def forward(self, x, z, y):
        style = self.style(torch.cat([z, self.embedding(y)], dim=1))
        h = self.norm1(x)
        if self.first:
            h = apply_modulation(h, style[:, : self.first])
        h = self.conv1(self.up(F.relu(h)))
        h = self.conv2(F.relu(apply_modulation(self.norm2(h), style[:, self.first :])))
        return h + self.shortcut(self.up(x))


class Generator(nn.Module):
    """The reference implementation of G."""

    def __init__(self, channels, classes, width, z_dim, kind):
        super().__init__()
        biggan = kind == "biggan"
        side = 4 if biggan else 2
        self.constant = nn.Parameter(torch.randn(1, width, side, side))
        shapes = [(width, width, True)] * 3 if biggan else []
        for _ in range(0 if biggan else 4):
            shapes += [(width, width // 2, True), (width // 2, width // 2, False)]
            width //= 2
        if kind == "paper":
            self.blocks = nn.ModuleList(PaperBlock(*s, classes, z_dim) for s in shapes)
            self.norm = nn.Identity()
        else:
            blocks = (PreActivationBlock(*s, classes, z_dim, biggan) for s in shapes)
            self.blocks, self.norm = nn.ModuleList(blocks), create_norm(width, biggan)
        self.activate = nn.Identity() if kind == "paper" else nn.ReLU()
        self.to_image = create_conv(width, channels, 3, biggan)

    def forward(self, z, y):
        x = self.constant.repeat(len(z), 1, 1, 1)
        for block in self.blocks:
            x = block(x, z, y)
        return torch.tanh(self.to_image(self.activate(self.norm(x))))


class DiscriminatorBlock(nn.Module):
    """A residual block of D, with optional pooling."""

    def __init__(self, inputs, outputs, down, first):
        super().__init__()
        self.activate = nn.Identity() if first else nn.ReLU()
        self.pool = nn.AvgPool2d(2) if down else nn.Identity()
        self.conv1 = create_conv(inputs, outputs, 3, True)
        self.conv2 = create_conv(outputs, outputs, 3, True)
        self.shortcut = create_conv(inputs, outputs, 1, True) if down else nn.Identity()

    def forward(self, x):
        h = self.conv2(F.relu(self.conv1(self.activate(x))))
        return self.pool(h) + self.pool(self.shortcut(x))


class Discriminator(nn.Module):
    """The reference implementation of D."""

    def __init__(self, channels, classes, w, z_dim, kind):
        super().__init__()
        biggan, spectral = kind == "biggan", kind == "paper"
        self.gain = 1 if kind == "paper" else 4
        widths = [channels, w, w, w, w] if biggan else [channels, w, 2 * w, 4 * w, 8 * w, 8 * w]
        self.blocks = nn.Sequential(
            *(
                DiscriminatorBlock(widths[i], widths[i + 1], i < (2 if biggan else 4), i == 0)
                for i in range(len(widths) - 1)
            )
        )
        self.minibatch, size = biggan, widths[-1]
        self.phi = nn.Sequential(create_linear(size + biggan, size, spectral), nn.ReLU())
        self.psi = create_linear(size, 1, spectral)
        self.embedding = nn.Embedding(classes, size)
        self.z_head = nn.Sequential(
            create_linear(size, size, spectral),
            nn.ReLU(),
            create_linear(size, size, spectral),
            nn.ReLU(),
            create_linear(size, z_dim, spectral),
        )

    def forward(self, x, y=None):
        """Return d(x, y) by equation 3, or d(x) without a label, and the predicted z."""
        h = F.relu(self.blocks(x)).mean((2, 3))
        if self.gain != 1:
            h = self.gain * h
        predicted_z = self.z_head(h)
        if self.minibatch:
            deviations = [
                (g.var(0, correction=0) + 1e-8).sqrt().mean().expand(4) for g in h.split(4)
            ]
            h = torch.cat([h, torch.cat(deviations)[:, None]], dim=1)
        h = self.phi(h)
        d = self.psi(h)[:, 0]
        if y is not None:
            d = d + (self.embedding(y) * h).sum(1)
        return d, predicted_z


def compute_log_d(d):
    return F.logsigmoid(d)


def compute_log_one_minus_d(d):
    """1 - sigmoid(d) is sigmoid(-d), which keeps its precision when d is large."""
    return F.logsigmoid(-d)


def compute_generator_loss(D, fake, y, z, gamma, alpha):
    """Equations 2 and 6."""
    logits, predicted_z = D(fake, y)
    loss = -compute_log_d(logits).mean() + gamma * ((predicted_z - z) ** 2).mean()
    if alpha:
        loss = loss - alpha * compute_log_d(D(fake)[0]).mean()
    return loss


def compute_discriminator_loss(D, x, y, unlabelled, fake, z, gamma, alpha):
    """Equations 1 and 5, halved and with the sign that the authors' code has."""
    on_real, _ = D(x, y)
    on_fake, predicted_z = D(fake, y)
    loss = -(compute_log_d(on_real).mean() + compute_log_one_minus_d(on_fake).mean()) / 2
    if alpha:
        loss = (
            loss
            - alpha
            * (compute_log_d(D(unlabelled)[0]).mean() + compute_log_one_minus_d(D(fake)[0]).mean())
            / 2
        )
    return loss + gamma * ((predicted_z - z) ** 2).mean()


def is_tuned_in_generator(name, gfm):
    part = {"embed": [".embedding."], "linear": [".embedding.", ".style."], "all": [""]}[gfm]
    return any(pattern in name for pattern in part)


def is_tuned_in_discriminator(name, dfm):
    embed = ("embedding.", "z_head.")
    return name.startswith({"embed": embed, "linear": (*embed, "phi.", "psi."), "all": ""}[dfm])


def create_optimizers(G, D, dfm, gfm, lr=2e-4, betas=(0.0, 0.9)):
    """Return G's and D's optimisers. Frozen weights are excluded but still get gradients."""
    in_g = [p for name, p in G.named_parameters() if is_tuned_in_generator(name, gfm)]
    in_d = [p for name, p in D.named_parameters() if is_tuned_in_discriminator(name, dfm)]
    return torch.optim.Adam(in_g, lr, betas), torch.optim.Adam(in_d, lr, betas)


def run_iteration(G, D, adam_g, adam_d, x, y, unlabelled, z, gamma, alpha, update_g, augment=None):
    """Run one of the authors' iterations and return D's and G's loss. Gradients are kept."""
    G.zero_grad()
    fake = G(z, y)
    if augment:
        fake = augment(fake)
    g_loss = compute_generator_loss(D, fake, y, z, gamma, alpha)
    if update_g:
        g_loss.backward()
        adam_g.step()
    D.zero_grad()
    d_loss = compute_discriminator_loss(D, x, y, unlabelled, fake.detach(), z, gamma, alpha)
    d_loss.backward()
    adam_d.step()
    return d_loss, g_loss
