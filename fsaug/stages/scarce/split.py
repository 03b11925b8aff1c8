"""Assign the user's images to pretraining, and to each fold's training and held-out sets."""

import shutil

import numpy as np
import torch
from pydantic import Field

import sweep
from fsaug import data
from fsaug.data.folds import FINAL_FOLD, UNSCORED_FOLD, assign_folds
from fsaug.data.scarce_dataset import DATASET_INFO_FILE, load_dataset_info
from fsaug.models.storage import load_tensors, save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.params import FoldParams, StageParams
from fsaug.training.seeding import derive_seed


class SplitParams(StageParams):
    """Parameters of the `split` stage of `fsaug augment`."""

    folds: int = Field(ge=2)

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if the study has more than one seed."""
        if len(context.seeds) > 1:
            raise ValueError(
                "more seeds would score the same images again, which adds no evidence: set one seed"
            )


class SupportsParams(FoldParams):
    """Parameters of the `supports` stage of `fsaug augment`."""

    required_stages = ("split",)

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if `fold` exceeds the number of folds."""
        fold_count = min(point["folds"] for point in context.upstream["split"])
        if isinstance(self.fold, int) and self.fold > fold_count:
            raise ValueError(f"there is no fold {self.fold}: increase stages.split.params.folds")


def split(trial: sweep.Trial, params: SplitParams) -> dict[str, float]:  # fixed name
    """Save the pretraining indices and each image's fold, and return the image counts."""
    directory = inputs.get_data_directory(trial)
    info, labels = load_dataset_info(directory), data.load(directory).labels
    rng = np.random.default_rng(derive_seed(trial.seed, "folds"))
    folds = assign_folds(info, labels, params.folds, rng)
    source = np.flatnonzero((folds == UNSCORED_FOLD) & ~np.isin(labels, info.scarce))
    parts = {
        "source_classes": np.unique(labels[source]),
        "target_classes": np.array(info.scarce),
        "source": source,
        # `reference` requires validation images, and no image is reserved for validation.
        "valid": source,
    }
    tensors = {name: torch.from_numpy(part) for name, part in parts.items()}
    save_tensors(trial.dir / file_names.SPLIT_FILE, **tensors)
    own_image_folds = torch.from_numpy(folds[: sum(info.counts)])
    save_tensors(trial.dir / file_names.FOLDS_FILE, folds=own_image_folds)
    shutil.copy(directory / DATASET_INFO_FILE, trial.dir)  # the report must not need the cache
    return {"source_images": len(source), "scored_images": int((folds != UNSCORED_FOLD).sum())}


def supports(trial: sweep.Trial, params: SupportsParams) -> dict[str, float]:  # fixed name
    """Save one fold's training and held-out indices, and its scarce-class images as supports."""
    folds = load_tensors(trial.inputs["split"].dir / file_names.FOLDS_FILE)["folds"]
    rows = torch.arange(len(folds))
    is_held_out = (
        torch.zeros_like(rows).bool() if params.fold == FINAL_FOLD else folds == params.fold
    )
    training, scarce_classes = rows[~is_held_out], inputs.load_target_classes(trial)
    labels = torch.from_numpy(data.load(inputs.get_data_directory(trial)).labels)
    scarce = training[torch.isin(labels[training], scarce_classes)]
    save_tensors(trial.dir / file_names.SUPPORTS_FILE, indices=scarce)
    save_tensors(trial.dir / file_names.ROWS_FILE, training=training, held_out=rows[is_held_out])
    return {"images": len(scarce)}
