"""Cross-validate the candidates that need only a pretrained backbone, and hand over the best.

The backbone is frozen, so each image passes through it once and all folds share the features.
"""

import shutil
from collections import defaultdict
from pathlib import Path

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

import sweep
from fsaug import data
from fsaug.data.folds import UNSCORED_FOLD
from fsaug.data.staging import stage_files
from fsaug.metrics.extractors import Extractor, from_module
from fsaug.models.classifier import Classifier
from fsaug.models.storage import load_tensors, save_tensors
from fsaug.stages.common import backbones, candidates, file_names, inputs
from fsaug.stages.common.candidates import Discriminant, FeatureTable
from fsaug.stages.common.params import StageParams
from fsaug.stages.common.selection import choose_baseline
from fsaug.training.linear import Layer
from fsaug.training.seeding import create_rng, shuffle_rows
from fsaug.transforms import crop, draw_crops, to_float


class BackboneParams(StageParams, backbones.BackboneChoice):
    """Parameters of the `backbone` stage of `fsaug augment`."""

    required_stages = ("split",)

    images_per_class: int = Field(default=100, ge=2)  # of a plentiful class, scored ones included
    views: PositiveInt = 20  # crops per scarce class; every second one of an image is mirrored
    min_scale: float = Field(default=0.8, gt=0, le=1)
    shrinkage: PositiveFloat = 2.0
    correction: NonNegativeFloat = 1.25

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError unless `architecture` is a usable pretrained backbone."""
        if not self.is_pretrained:
            raise ValueError(f"architecture must be timm:NAME or a directory: {self.architecture}")
        self.check_backbone()


def backbone(trial: sweep.Trial, params: BackboneParams) -> dict[str, float]:  # fixed name
    """Save the features, every candidate's held-out predictions, and the best candidate."""
    info, labels = candidates.load_info(trial), candidates.load_labels(trial)
    folds = load_tensors(trial.inputs["split"].dir / file_names.FOLDS_FILE)["folds"]
    channel_count = data.load(inputs.get_data_directory(trial)).images.shape[1]
    network = Classifier(params.load_pretrained_backbone(), channel_count, len(info.class_names))
    extractor, side = from_module(network.backbone, "backbone", trial.device), network.read_size

    rows = _select_rows(trial, params, labels, folds)
    features = backbones.extract_features(trial, extractor, rows, side)
    plain = FeatureTable(features, labels[rows], rows)
    parts = [_extract_crops(trial, params, extractor, side, plain, label) for label in info.scarce]
    crops = FeatureTable(*map(torch.cat, zip(*parts, plain, strict=True)))
    save_tensors(trial.dir / file_names.FEATURES_FILE, plain=tuple(plain), crops=tuple(crops))
    unlabelled = candidates.extract_unlabelled_features(trial, extractor, side)

    def fit_candidates(training_rows: Tensor) -> dict[str, Layer]:
        tables = plain.select_images(training_rows), crops.select_images(training_rows)
        discriminant = Discriminant(params.shrinkage, params.correction)
        layers = discriminant.fit_real_candidates(*tables, unlabelled, info.scarce)
        return {f"pretrained-{method}": layer for method, layer in layers.items()}

    is_scored = folds[rows] != UNSCORED_FOLD
    predictions: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(rows))
    fold_layers = {}
    for fold in folds[rows[is_scored]].unique().tolist():
        is_held_out = folds[rows] == fold
        for name, layer in fit_candidates(rows[~is_held_out]).items():
            predictions[name][is_held_out] = layer(features[is_held_out]).argmax(1)
            fold_layers[f"{fold}/{name}"] = layer
    candidates.save_layers(trial, fold_layers)
    predictions = {name: part[is_scored] for name, part in predictions.items()}
    candidates.save_predictions(trial, rows[is_scored], predictions)
    arrays = {name: part.numpy() for name, part in predictions.items()}
    best = choose_baseline(plain.labels[is_scored].numpy(), arrays)
    _publish_classifier(candidates.save_candidate(trial, best, network, fit_candidates(rows)[best]))
    # No accuracy is returned, so a sweep of this stage cannot select on the held-out images.
    return {"images": len(rows), "scored_images": int(is_scored.sum())}


def _select_rows(
    trial: sweep.Trial, params: BackboneParams, labels: Tensor, folds: Tensor
) -> Tensor:
    """Return the indices of all scarce and scored images, and of a sample of the others."""
    rows, scarce = torch.arange(len(folds)), torch.tensor(candidates.load_info(trial).scarce)
    is_required = (folds != UNSCORED_FOLD) | torch.isin(labels[rows], scarce)
    ordered = torch.cat([rows[is_required], shuffle_rows(rows[~is_required], trial.seed, "sample")])
    sample = ordered[backbones.select_per_class(labels[ordered], params.images_per_class)]
    return torch.cat([rows[is_required], sample]).unique()


def _extract_crops(
    trial: sweep.Trial,
    params: BackboneParams,
    extractor: Extractor,
    side: int,
    plain: FeatureTable,
    label: int,
) -> FeatureTable:
    """Return the features of `params.views` random crops of the images of the class `label`."""
    rng, members = create_rng(trial.seed, "crops", label), plain.rows[plain.labels == label]
    rows = members[candidates.draw_cyclic_indices(len(members), params.views, rng)]
    transforms = draw_crops(len(rows), params.min_scale, 0, rng)
    transforms[torch.arange(len(rows)) // len(members) % 2 == 0, :, 0] *= -1  # mirror
    images = to_float(torch.cat(list(backbones.iter_images(trial, rows, side))))
    if side < (image_size := params.image_size or side):  # a crop at 32 pixels would blur
        images = torch.nn.functional.interpolate(images, image_size, mode="bicubic", antialias=True)
    features = extractor.features(crop(images.clamp(-1, 1), transforms))
    return FeatureTable(features, torch.full_like(rows, label), rows)


def _publish_classifier(path: Path) -> None:
    """Copy the classifier at `path` into the `result` directory of the run that contains it."""
    if run := next((parent for parent in path.parents if (parent / "run.json").is_file()), None):
        with stage_files(run / file_names.RESULT_DIRECTORY, path.parent) as staging_directory:
            shutil.copy(path, staging_directory / file_names.QUICK_CLASSIFIER_FILE)
