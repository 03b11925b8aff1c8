"""Build generator scorers from the output of the `reference` stage."""

from pathlib import Path

import sweep
from fsaug.metrics import extractors
from fsaug.stages.common import file_names, inputs
from fsaug.training.placement import Precision
from fsaug.training.scoring import RealFeatures, Scorer
from fsaug.training.seeding import derive_seed

SIDES = ("source", "valid")
"""The sets of real images that generators are scored against."""


def resolve_scoring_precision(extractor: str, requested: Precision) -> Precision:
    """Resolve "auto" to "fp32" for a pretrained extractor, to match published scores."""
    return "fp32" if requested == "auto" and extractor != "classifier" else requested


def load_extractor(
    trial: sweep.Trial, spec: str, precision: Precision, directory: Path
) -> extractors.Extractor:
    """Load the extractor `spec`, from the weights file in `directory` if there is one."""
    if spec == "classifier":
        return inputs.load_backbone(trial, precision)
    weights = next(directory.glob(f"{file_names.EXTRACTOR_STEM}*"), None)
    dtype = inputs.create_placement(trial).resolve_dtype(precision)
    return extractors.load(spec, weights, trial.device, dtype)


def load_scorers(trial: sweep.Trial) -> dict[str, Scorer]:
    """Return a scorer for each of `SIDES`, from the upstream `reference` trial."""
    params, directory = trial.inputs["reference"].params, trial.inputs["reference"].dir
    precision = resolve_scoring_precision(params["extractor"], params["precision"])
    extractor = load_extractor(trial, params["extractor"], precision, directory)
    seed, placement = derive_seed(trial.seed, "scoring"), inputs.create_placement(trial)
    settings = seed, placement, precision, params.get("score_on_device", False)
    return {s: Scorer(RealFeatures.load(directory / s), extractor, *settings) for s in SIDES}
