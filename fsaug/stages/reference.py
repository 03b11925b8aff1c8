"""Compute the real images' features for FID, precision and recall, once per seed."""

import shutil

from pydantic import Field, FilePath

import sweep
from fsaug.metrics import extractors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.params import StageParams, require_upstream
from fsaug.stages.common.scorers import SIDES, load_extractor, resolve_scoring_precision
from fsaug.training.placement import Precision
from fsaug.training.scoring import RealFeatures
from fsaug.training.seeding import shuffle_rows


class ReferenceParams(StageParams):
    """Parameters of the `reference` stage."""

    required_stages = ("split",)

    extractor: str = Field(default="classifier", pattern=r"^(classifier|inception|timm:.+)$")
    weights: FilePath | None = None  # a local weights file, used instead of a download
    images: int = Field(default=5000, ge=4)  # maximum image count per side
    precision: Precision = "auto"  # of the extractor, and of generators in scoring and sampling
    # The default is not part of a trial's id.
    score_on_device: bool = Field(default=False, exclude_if=lambda enabled: not enabled)

    def check_context(self, context: sweep.Context) -> None:
        """Check the extractor's settings, and download its weights if it is pretrained."""
        if self.extractor == "classifier":
            require_upstream(context, "classifier")
            if self.weights is not None:
                raise ValueError("`weights` needs `extractor: inception` or `extractor: timm:NAME`")
            return
        try:
            extractors.fetch(self.extractor, self.weights)
        except OSError as error:
            raise ValueError(str(error)) from error


def reference(trial: sweep.Trial, params: ReferenceParams) -> dict[str, float | str]:  # fixed name
    """Save the features of source and validation images, and return the image counts."""
    if params.weights is not None:
        # Downstream stages read this copy, so the original file may be moved or deleted.
        copy_name = file_names.EXTRACTOR_STEM + params.weights.suffix
        shutil.copyfile(params.weights, trial.dir / copy_name)
    precision = resolve_scoring_precision(params.extractor, params.precision)
    extractor = load_extractor(trial, params.extractor, precision, trial.dir)
    split, counts = inputs.load_split(trial), {}
    for side in SIDES:
        indices = shuffle_rows(split[side], trial.seed, "reference", side)
        images, labels = inputs.load_examples(trial, indices[: params.images])
        RealFeatures.measure(images, labels, extractor).save(trial.dir / side)
        counts[f"{side}_images"] = len(images)
    return {"extractor": extractor.name, **counts}
