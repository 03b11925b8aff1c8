"""`fsaug sample`: generate further images with a generator of a finished run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import sweep
from fsaug.data import limits
from fsaug.data.export import export_images
from fsaug.data.staging import stage_files
from fsaug.samples import SAMPLES_FILE, read_classes, read_provenance, write_samples
from fsaug.stages.common.generators import ADAPTED, load_generator
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate_sample_chunks
from fsaug.training.seeding import derive_seed

_MAX_LISTED_CHOICES = 12


@dataclass(frozen=True)
class SampleResult:
    """The result of `sample`.

    Attributes:
        file: The path of the sample file.
        image_count: The number of generated images.
        where: The seed and conditions of the generator that was used.
    """

    file: Path
    image_count: int
    where: dict[str, Any]

    def __str__(self) -> str:
        generator = _format_conditions(self.where)
        return f"Generated {self.image_count:,} images in {self.file.parent}, from {generator}."


def sample(
    run: str | Path,
    out: str | Path,
    per_class: int,
    *,
    where: Mapping[str, Any] | None = None,
    sigma: float | None = None,
    noise_seed: int = 0,
    png: bool = True,
) -> SampleResult:
    """Generate images with a generator of a run, into `out/samples.h5` and `out/images/`.

    Args:
        run: The directory of a finished run of a preset or of `fsaug augment`.
        out: The output directory, which must be new or empty.
        per_class: The number of images of each class.
        where: A seed and conditions, such as `{"seed": 1, "k": 5}`. The first generator that
            matches all of them is used.
        sigma: The standard deviation of the generator's noise. None uses the run's value.
        noise_seed: The seed of the noise. Equal arguments generate equal images.
        png: Whether to write PNG files as well as the HDF5 file.

    Returns:
        The path of the sample file, its image count, and which generator was used.

    Raises:
        sweep.StudyError: `out` is not empty, no generator matches `where`, `per_class` or `sigma`
            is out of range, or the generated images are not finite.
    """
    out, results = Path(out).expanduser().resolve(), sweep.Results(run)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise sweep.StudyError(f"--out {out} is in use; give a new or empty directory")
    conditions, samples_trial = _find_samples_trial(results, where or {})
    stage, trial = _find_generator_trial(results, samples_trial)
    classes, class_names = read_classes(samples_trial.dir / SAMPLES_FILE)
    max_count = limits.MAX_IMAGE_COUNT // len(classes)
    if not 1 <= per_class <= max_count:
        raise sweep.StudyError(f"--per-class {per_class}: give a number from 1 to {max_count:,}")
    sigma = samples_trial.params["sigma"] if sigma is None else sigma
    if not 0 < sigma < math.inf:
        raise sweep.StudyError(f"--sigma {sigma}: give a positive number")

    generator = load_generator(stage, trial.dir)
    seed = derive_seed(conditions["seed"], "more samples", noise_seed)
    placement = Placement(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    chunks = generate_sample_chunks(generator, classes, per_class, sigma, seed, placement)
    inputs = {stage: {"trial": trial.id, "params": trial.params, "metrics": trial.metrics}}
    provenance = {**conditions, "sigma": sigma, "noise_seed": noise_seed, "inputs": inputs}
    with stage_files(out, out) as directory:
        try:
            write_samples(directory / SAMPLES_FILE, chunks, (), classes, class_names, provenance)
        except ValueError as error:
            raise sweep.StudyError(str(error)) from None
        if png:
            export_images(directory / SAMPLES_FILE, directory)
    return SampleResult(out / SAMPLES_FILE, per_class * len(classes), conditions)


def _format_conditions(conditions: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in conditions.items())


def _find_samples_trial(
    results: sweep.Results, where: Mapping[str, Any]
) -> tuple[dict[str, Any], sweep.Input]:
    """Return the first selected `samples` trial that matches `where`, with its conditions."""
    if not (choices := results.choices("samples")):
        raise sweep.StudyError(
            f"{results.dir} has no finished stage `samples`. Give a run of a preset or of "
            "`fsaug augment`, or finish this one with `fsaug resume`"
        )
    for conditions, trial in choices:
        if all(name in conditions and str(conditions[name]) == str(where[name]) for name in where):
            return conditions, trial
    listed = "; ".join(_format_conditions(choice[0]) for choice in choices[:_MAX_LISTED_CHOICES])
    if len(choices) > _MAX_LISTED_CHOICES:
        listed += "; ..."
    raise sweep.StudyError(f"no generator has {_format_conditions(where)}; choose from {listed}")


def _find_generator_trial(results: sweep.Results, samples: sweep.Input) -> tuple[str, sweep.Input]:
    """Return the stage and trial of the generator that the trial `samples` used."""
    provenance = read_provenance(samples.dir / SAMPLES_FILE)
    input_ids = {entry["trial"] for entry in provenance.get("inputs", {}).values()}
    for stage, (file_name, _) in ADAPTED.items():
        for _, trial in results.choices(stage):
            if trial.id in input_ids and (trial.dir / file_name).is_file():
                return stage, trial
    stages = " or ".join(f"`{stage}`" for stage in ADAPTED)
    raise sweep.StudyError(f"{results.dir} has no generator in a stage {stages}")
