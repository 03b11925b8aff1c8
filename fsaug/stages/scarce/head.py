"""Fit one fold's candidates that need a trained network, and save their held-out predictions."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

import sweep
from fsaug.data.folds import FINAL_FOLD
from fsaug.metrics.extractors import Extractor, from_module
from fsaug.models.classifier import Classifier
from fsaug.models.storage import load_classifier, load_tensors
from fsaug.samples import SAMPLES_FILE, read_samples
from fsaug.stages.common import backbones, candidates, file_names, inputs
from fsaug.stages.common.candidates import Discriminant, FeatureTable, draw_cyclic_indices
from fsaug.stages.common.params import FoldParams
from fsaug.training.linear import Layer
from fsaug.training.seeding import create_rng, shuffle_rows
from fsaug.transforms import crop, draw_crops, to_float

type _Candidates = tuple[Classifier, dict[str, Layer], Tensor]
"""A network, an output layer for each method, and the features of the held-out images."""


class HeadParams(FoldParams):
    """Parameters of the `head` stage of `fsaug augment`."""

    required_stages = ("split", "supports", "classifier", "samples")

    views: int = Field(default=256, ge=2)  # crops per class, regardless of its image count
    generated_share: float = Field(default=0.25, gt=0, le=1)  # of a scarce class's views
    min_scale: float = Field(default=0.8, gt=0, le=1)
    degrees: float = Field(default=10.0, ge=0, le=180)
    shrinkage: PositiveFloat = 0.1
    correction: NonNegativeFloat = 0.0


class _ViewExtractor:
    """Extracts the features of random crops with one backbone."""

    def __init__(self, trial: sweep.Trial, params: HeadParams, network: Classifier) -> None:
        self.trial, self.params, self.side = trial, params, network.read_size
        # In fp32, like the saved classifiers at inference.
        self.backbone: Extractor = from_module(network.backbone, "classifier", trial.device)
        self.rng = create_rng(trial.seed, "head", params.fold)

    def extract_plain(self, rows: Tensor) -> Tensor:
        """Return the features of the uncropped images `rows`."""
        return backbones.extract_features(self.trial, self.backbone, rows, self.side)

    def extract_crops(self, images: Tensor) -> Tensor:
        """Return the features of one crop of each of the uint8 `images`."""
        crops = draw_crops(len(images), self.params.min_scale, self.params.degrees, self.rng)
        return self.backbone.features(crop(to_float(images), crops))

    def extract_class(self, members: Tensor, label: int) -> FeatureTable:
        """Return `params.views` crops of the images `members`, which have the class `label`."""
        rows = members[draw_cyclic_indices(len(members), self.params.views, self.rng)]
        images = torch.cat(list(backbones.iter_images(self.trial, rows, self.side)))
        return FeatureTable(self.extract_crops(images), torch.full_like(rows, label), rows)

    def insert_generated(self, table: FeatureTable) -> Tensor:
        """Return the features of `table`, with a share of each scarce class's from samples."""
        generated, labels = read_samples(self.trial.inputs["samples"].dir / SAMPLES_FILE)
        features = table.features.clone()
        for label in candidates.load_info(self.trial).scarce:
            indices = (table.labels == label).nonzero()[:, 0]
            count = max(1, round(self.params.generated_share * len(indices)))
            images = torch.from_numpy(generated[labels == label])
            images = images[draw_cyclic_indices(len(images), count, self.rng)]
            features[indices[:count]] = self.extract_crops(images)
        return features

    def fit_generated(self, discriminant: Discriminant, crops: FeatureTable) -> Layer:
        """Return the layer that differs from that of `crops` only in the generated images."""
        features = self.insert_generated(crops)
        return discriminant.fit_layer(features, crops.labels, crops.count_images())


def _fit_on_trained(trial: sweep.Trial, params: HeadParams, rows: dict[str, Tensor]) -> _Candidates:
    """Fit all methods on the backbone of the stage `classifier`."""
    network, info = inputs.load_source_classifier(trial), candidates.load_info(trial)
    extractor, labels = _ViewExtractor(trial, params, network), candidates.load_labels(trial)
    training = rows["training"]
    parts = [
        extractor.extract_class(training[labels[training] == label], label)
        for label in range(len(info.class_names))
    ]
    crops = FeatureTable(*map(torch.cat, zip(*parts, strict=True)))
    shuffled = shuffle_rows(training, trial.seed, "plain")
    sample = shuffled[backbones.select_per_class(labels[shuffled], params.views)]
    plain = FeatureTable(extractor.extract_plain(sample), labels[sample], sample)
    unlabelled = candidates.extract_unlabelled_features(trial, extractor.backbone, extractor.side)
    discriminant = Discriminant(params.shrinkage, params.correction)
    layers = discriminant.fit_real_candidates(plain, crops, unlabelled, info.scarce)
    layers["generated"] = extractor.fit_generated(discriminant, crops)
    return network, layers, extractor.extract_plain(rows["held_out"])


def _fit_on_pretrained(
    trial: sweep.Trial, params: HeadParams, rows: dict[str, Tensor]
) -> _Candidates:
    """Add generated images to the features of the stage `backbone`."""
    source = trial.inputs["backbone"]
    network = load_classifier(next(source.dir.glob(file_names.CANDIDATE_FILE.format("*"))))
    stored = load_tensors(source.dir / file_names.FEATURES_FILE)
    crops = FeatureTable(*stored["crops"]).select_images(rows["training"])
    discriminant = Discriminant(source.params["shrinkage"], source.params["correction"])
    layer = _ViewExtractor(trial, params, network).fit_generated(discriminant, crops)
    held_out = FeatureTable(*stored["plain"]).select_images(rows["held_out"])
    return network, {"generated": layer}, held_out.features


def head(trial: sweep.Trial, params: HeadParams) -> dict[str, float]:  # fixed name
    """Save each candidate's held-out predictions and, for the fold `all`, its classifier."""
    rows = load_tensors(trial.inputs["supports"].dir / file_names.ROWS_FILE)
    fitted = {"trained": _fit_on_trained(trial, params, rows)}
    if "backbone" in trial.inputs:
        fitted["pretrained"] = _fit_on_pretrained(trial, params, rows)
    predictions, fold_layers = {}, {}
    for backbone, (network, layers, features) in fitted.items():
        for method, layer in layers.items():
            predictions[name := f"{backbone}-{method}"] = layer(features).argmax(1)
            fold_layers[f"{params.fold}/{name}"] = layer
            if params.fold == FINAL_FOLD:
                candidates.save_candidate(trial, name, network, layer)
    candidates.save_layers(trial, fold_layers)
    candidates.save_predictions(trial, rows["held_out"], predictions)
    # No accuracy is returned, so a sweep of this stage cannot select on the held-out images.
    return {"scored_images": len(rows["held_out"])}
