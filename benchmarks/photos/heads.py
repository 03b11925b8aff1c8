"""Compare output layers on frozen features, over random choices of scarce classes and images.

It uses only the development set, the first 20 classes of CIFAR-100.

python -m benchmarks.photos.heads DATA_DIRECTORY FEATURE_CACHE_FILE [--model TIMM_NAME]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.photos import datasets, reference
from fsaug import data
from fsaug.stages.common.candidates import Discriminant, FeatureTable
from fsaug.stages.scarce.backbone import BackboneParams
from fsaug.training.linear import compute_class_means, fit_logistic_regression

EPISODE_COUNT, PLENTIFUL_COUNT = 24, 48
NEIGHBOUR_CLASS_COUNT = 3


def generate_features(table: FeatureTable, scarce: Tensor, rng: torch.Generator) -> FeatureTable:
    """Fill each `scarce` class up with its mean plus residuals of the nearest plentiful classes."""
    means = compute_class_means(table.features, table.labels, datasets.CIFAR_CLASS_COUNT)
    residuals, parts = table.features - means[table.labels], [table]
    distances = torch.cdist(means, means).index_fill(1, scarce, torch.inf)
    for label in scarce:
        neighbours = distances[label].topk(NEIGHBOUR_CLASS_COUNT, largest=False).indices
        donors = residuals[torch.isin(table.labels, neighbours)]
        count = PLENTIFUL_COUNT - datasets.SHOT_COUNT
        features = means[label] + donors[torch.randint(len(donors), (count,), generator=rng)]
        row = table.rows[table.labels == label][0]  # so that they count as no further image
        parts.append(FeatureTable(features, label.repeat(count), row.repeat(count)))
    return FeatureTable(*map(torch.cat, zip(*parts, strict=True)))


def score_episode(features: Tensor, labels: Tensor, seed: int) -> dict[str, list[float]]:
    """Return each method's accuracy on the other images of the scarce and plentiful classes."""
    rng = torch.Generator().manual_seed(seed)
    scarce = torch.randperm(datasets.CIFAR_CLASS_COUNT, generator=rng)[
        : datasets.CIFAR_SCARCE_COUNT
    ]
    is_scarce = torch.isin(labels, scarce)
    ranks = torch.cat([torch.randperm(int(count), generator=rng) for count in labels.bincount()])
    is_training = ranks < torch.where(is_scarce, datasets.SHOT_COUNT, PLENTIFUL_COUNT)
    rows, normalised = is_training.nonzero()[:, 0], F.normalize(features)
    real = FeatureTable(normalised[rows], labels[rows], rows)
    filled, defaults = generate_features(real, scarce, rng), BackboneParams()
    discriminant = Discriminant(defaults.shrinkage, defaults.correction)
    targets = F.one_hot(filled.labels).float()
    layers = {
        "discriminant, no correction": Discriminant(defaults.shrinkage, 0).fit_table(real),
        "discriminant": discriminant.fit_table(real),
        "discriminant, generated features": discriminant.fit_table(filled),
        "logistic, generated features": fit_logistic_regression(filled.features, targets, 0.1),
    }
    predictions = {
        "nearest centroid": reference.predict_nearest_centroid(
            features[rows], real.labels, features
        )
    } | {name: layer(normalised).argmax(1) for name, layer in layers.items()}
    masks = is_scarce & ~is_training, ~is_scarce & ~is_training
    return {
        name: [100 * float((predicted == labels)[mask].double().mean()) for mask in masks]
        for name, predicted in predictions.items()
    }


def main() -> None:
    """Print each method's mean accuracies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path, help="the model's features; written if missing")
    parser.add_argument("--model", default=reference.MODEL_NAME)
    options = parser.parse_args()
    images = data.load(data.prepare(str(options.data / datasets.CIFAR_ARCHIVE)))
    is_used = images.labels < datasets.CIFAR_CLASS_COUNT
    if not options.cache.exists():
        torch.save(reference.extract_features(images.images[is_used], options.model), options.cache)
    features, labels = torch.load(options.cache), torch.from_numpy(images.labels[is_used])
    scores = defaultdict(list)
    for seed in range(EPISODE_COUNT):
        for name, accuracies in score_episode(features, labels, seed).items():
            scores[name].append(accuracies)
    for name, rows in scores.items():
        scarce, plentiful = torch.tensor(rows).mean(0).tolist()
        print(f"{name:34} scarce {scarce:.1f}%  plentiful {plentiful:.1f}%")


if __name__ == "__main__":
    main()
