"""The baseline: the oracle's networks and order of passes, in eager fp32.

A DataLoader applies torchvision transforms per image. None of fsaug's models, training code or
metrics is used.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import models, transforms

from benchmarks.speed import workload
from benchmarks.speed.workload import (
    Examples,
    Params,
    Step,
    TimedSection,
    Workload,
    create_step_sections,
)
from tests.method import oracle

EVALUATION_BATCH = 64


class ImageDataset(Dataset):
    """Images with per-image transforms: normalisation, and a crop if `min_scale` is set."""

    def __init__(
        self, examples: Examples, min_scale: float | None = None, degrees: float = 0
    ) -> None:
        self.images, self.labels = examples
        operations = [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        if min_scale is not None:
            crop = transforms.RandomResizedCrop(32, (min_scale, 1))
            operations = [crop, transforms.RandomRotation(degrees), *operations]
        self.transform = transforms.Compose(operations)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        image = Image.fromarray(self.images[row].transpose(1, 2, 0).squeeze())
        return self.transform(image), int(self.labels[row])


def iterate_batches(dataset: ImageDataset, batch_size: int, device: str) -> Iterator[list[Tensor]]:
    """Yield random batches of `dataset` on `device` indefinitely."""
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**12)
    for batch in DataLoader(dataset, batch_size, sampler=sampler):
        yield [part.to(device) for part in batch]


def create_backbone(work: Workload, architecture: str) -> tuple[nn.Module, int]:
    """Return an untrained backbone of `architecture` and its feature dimension."""
    if architecture == "small":
        layers, size = [], work.channel_count
        for width, stride in [(32, 2), (64, 2), (64, 1), (128, 2), (128, 1)]:
            convolution = nn.Conv2d(size, width, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            size = width
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(work.device), size
    network = models.get_model(architecture)
    size = network.fc.in_features
    network.conv1 = nn.Conv2d(work.channel_count, 64, 3, padding=1, bias=False)
    network.maxpool = network.fc = nn.Identity()
    return network.to(work.device), size


def create_generator(work: Workload, shape: Params) -> nn.Module:
    """Return the oracle's generator with the architecture `shape`."""
    network = oracle.Generator(
        work.channel_count, work.class_count, shape["g_width"], shape["z_dim"], shape["kind"]
    )
    return network.to(work.device)


def create_gan_step(work: Workload, shape: Params, params: Params, labelled: Examples) -> Step:
    """Return a function that runs one GAN iteration."""
    G = create_generator(work, shape)
    D = oracle.Discriminator(
        work.channel_count, work.class_count, shape["d_width"], shape["z_dim"], shape["kind"]
    )
    adams = oracle.create_optimizers(G, D.to(work.device), params["dfm"], params["gfm"])
    size, gamma, alpha = params["batch_size"], params["gamma"], params["alpha"]
    batches = iterate_batches(ImageDataset(labelled), size, work.device)
    pool = iterate_batches(ImageDataset(work.load_valid()), size, work.device)

    def step(number: int) -> None:
        x, y = next(batches)
        unlabelled = next(pool)[0] if alpha else None
        z = torch.randn(size, shape["z_dim"], device=work.device)
        update_g = number % params["g_every"] == 0
        oracle.run_iteration(G, D, *adams, x, y, unlabelled, z, gamma, alpha, update_g)

    return step


def create_classifier_step(work: Workload, params: Params) -> Step:
    """Return a function that runs one training step of the classifier."""
    features, size = create_backbone(work, params["architecture"])
    network = nn.Sequential(features, nn.Linear(size, work.class_count)).to(work.device)
    adam = torch.optim.Adam(network.parameters(), 1e-4)
    dataset = ImageDataset(work.load_source(), params["min_scale"], params["degrees"])
    batches = iterate_batches(dataset, params["batch_size"], work.device)

    def step(number: int) -> None:
        x, y = next(batches)
        adam.zero_grad()
        F.cross_entropy(network(x), y).backward()
        adam.step()

    return step


@torch.no_grad()
def compute_outputs(work: Workload, network: nn.Module, examples: Examples) -> np.ndarray:
    """Return the outputs of `network` for `examples`."""
    loader = DataLoader(ImageDataset(examples), EVALUATION_BATCH)
    return torch.cat([network.eval()(x.to(work.device)) for x, _ in loader]).cpu().numpy()


@torch.no_grad()
def generate_features(
    work: Workload, G: nn.Module, z_dim: int, network: nn.Module, count: int
) -> np.ndarray:
    """Return the features of `count` images that `G` generates."""
    features = []
    for y in torch.randint(work.class_count, (count,), device=work.device).split(EVALUATION_BATCH):
        features.append(network.eval()(G(torch.randn(len(y), z_dim, device=work.device), y)))
    return torch.cat(features).cpu().numpy()


def compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and covariance of `features`."""
    return features.mean(0), np.cov(features, rowvar=False)


def compute_fid(real: tuple[np.ndarray, np.ndarray], features: np.ndarray) -> float:
    """Return the FID between the moments `real` and `features`, by SciPy's `sqrtm`."""
    mean, covariance = compute_moments(features)
    root = scipy.linalg.sqrtm(real[1] @ covariance).real
    return ((mean - real[0]) ** 2).sum() + np.trace(real[1] + covariance - 2 * root)


def compute_precision_recall(real: Tensor, fake: Tensor, k: int = 3) -> list[float]:
    """Return precision and recall from full distance matrices."""
    radii = [torch.cdist(side, side).kthvalue(k + 1).values for side in (real, fake)]
    between = torch.cdist(fake, real)
    inside = (between <= radii[0]).any(1), (radii[1] >= between.T).any(1)
    return [float(side.float().mean()) for side in inside]


def create_head_step(work: Workload, features: nn.Module, size: int, params: Params) -> Step:
    """Return a function that trains a head for one epoch."""
    layer = nn.Linear(size, len(work.split.target_classes)).to(work.device)
    adam = torch.optim.Adam(layer.parameters(), 2e-5)
    parts = zip(work.load_supports(), work.load_samples(params["n_s"]), strict=True)
    images, labels = map(np.concatenate, parts)
    examples = Examples(images, work.renumber_targets(labels))
    dataset = ImageDataset(examples, params["min_scale"], params["degrees"])
    loader = DataLoader(dataset, params["batch_size"], shuffle=True)
    features.eval().requires_grad_(False)

    def run_epoch(number: int) -> None:
        for x, y in loader:
            x, y = x.to(work.device), y.to(work.device)
            if params["mixup"]:
                mixup_weight = np.random.beta(params["mixup"], params["mixup"])
                partners = torch.randperm(len(y), device=work.device)
                logits = layer(features(x.lerp(x[partners], mixup_weight)))
                loss = F.cross_entropy(logits, y).lerp(
                    F.cross_entropy(logits, y[partners]), mixup_weight
                )
            else:
                loss = F.cross_entropy(layer(features(x)), y)
            adam.zero_grad()
            loss.backward()
            adam.step()

    return run_epoch


def create_training_sections(work: Workload, row: str) -> Iterator[TimedSection]:
    """Yield the timed sections of each case of `row`."""
    for case, params in workload.STEPS[row].items():
        if row == "classifier_pretrain":
            step = create_classifier_step(work, {**workload.CLASSIFIER, **params})
        else:
            labelled = work.load_source() if row == "gan_pretrain" else work.load_supports()
            step = create_gan_step(
                work, workload.ARCHITECTURE, {**workload.GAN, **params}, labelled
            )
        yield from create_step_sections(case, step, *work.get_section_counts(row))
        del step  # before the next case is built, so that peak memory is one trial's


def create_fid_sections(work: Workload) -> Iterator[TimedSection]:
    """Yield FID's sections. Generation and extraction are extrapolated from a subset."""
    G = create_generator(work, workload.ARCHITECTURE)
    network, size = create_backbone(work, workload.FID_EXTRACTOR)
    count, z_dim = workload.FID_IMAGES, workload.ARCHITECTURE["z_dim"]
    generate_features(work, G, z_dim, network, EVALUATION_BATCH)
    timed = count // 2 if work.full_baseline else 2 * EVALUATION_BATCH
    half = TimedSection(
        "fid", lambda: generate_features(work, G, z_dim, network, timed), count / 2 / timed
    )
    real, fake = np.random.default_rng(0).random((2, count, size), dtype=np.float32)
    statistics = compute_moments(real)
    yield from [half, half, TimedSection("fid", lambda: compute_fid(statistics, fake))]


def create_head_sweep_sections(work: Workload) -> Iterator[TimedSection]:
    """Yield sections that extrapolate from one epoch and one validation batch per head."""
    network, size = create_backbone(work, workload.HEAD_BACKBONE)
    valid, epochs = work.load_valid(), workload.HEAD["epochs"]
    part = Examples(valid.images[:EVALUATION_BATCH], valid.labels[:EVALUATION_BATCH])
    passes = epochs / workload.HEAD["evaluate_every"] * len(valid.labels) / len(part.labels)
    compute_outputs(work, network, part)
    for point in workload.HEAD_GRID:
        epoch = create_head_step(work, network, size, {**workload.HEAD, **point})
        yield TimedSection("grid", partial(epoch, 0), epochs)
        yield TimedSection("grid", lambda: compute_outputs(work, network, part), passes)
