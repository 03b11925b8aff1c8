"""Measure how reduced precision and stored views change the results.

python -m benchmarks.speed.result_equivalence accuracy DATA
python -m benchmarks.speed.result_equivalence fid DATA RUN [EXTRACTOR]

RUN is a finished run on DATA. EXTRACTOR is a published one, or another run's classifier.pt.
"""

import sys
import tempfile
from pathlib import Path

import pandas
import torch

import sweep
from fsaug import data
from fsaug.metrics import extractors
from fsaug.models.storage import load_classifier, load_gan, load_tensors
from fsaug.stages.common import file_names
from fsaug.studies import load_study
from fsaug.training.placement import Placement, Precision
from fsaug.training.scoring import RealFeatures, Scorer

HEADS_ONLY = [
    "seeds=[0,1,2,3,4]",
    *(f"stages.{stage}=null" for stage in ("reference", "gan", "finetune", "samples")),
    "stages.head.variants.method={gan: null, gan-semi: null}",
    "report=null",
]
FP32, FRESH = "stages.classifier.params.precision=fp32", "stages.head.params.views=fresh"
SETTINGS = {"baseline": [FP32, FRESH], "stored views": [FP32], "bf16": [FRESH], "defaults": []}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FID_IMAGES = 512
# Precisions of the real side's extractor, the generated side's, and G.
FID_CASES: dict[str, tuple[Precision, Precision, Precision]] = {
    "fp32 FID": ("fp32", "fp32", "fp32"),
    "same images": ("bf16", "bf16", "fp32"),
    "G too": ("bf16", "bf16", "bf16"),
    "real in fp32": ("fp32", "bf16", "bf16"),  # `reference` ran on a device without bf16
    "fake in fp32": ("bf16", "fp32", "fp32"),
}


def compare_accuracy(source: str) -> None:
    """Print the test accuracy of `small`'s heads, relative to fp32 with fresh views."""
    accuracies = {}
    with tempfile.TemporaryDirectory() as out:  # one run directory, to reuse the classifiers
        for name, overrides in SETTINGS.items():
            study = load_study("small", [*HEADS_ONLY, *overrides], data=source)
            trials = sweep.run(study, out, quiet=True).trials
            accuracies[name] = (
                trials[trials.stage == "test"].set_index(["method", "seed"]).test_accuracy
            )
    table = pandas.DataFrame(accuracies)
    changes = table.drop(columns="baseline").sub(table.baseline, axis=0)
    print(table.round(2), changes.groupby("method").agg(["mean", "sem"]).round(2), sep="\n\n")
    print(changes.groupby("seed").mean().agg(["mean", "sem"]).round(2))


def _load_extractor(file: Path, spec: str, dtype: torch.dtype) -> extractors.Extractor:
    if file.suffix == ".pt":
        return extractors.from_module(load_classifier(file).backbone, "x", DEVICE, dtype)
    return extractors.load(spec, None, DEVICE, dtype)


def compare_fid(source: str, run: str, spec: str = "classifier") -> None:
    """Print the change in each fine-tuned generator's FID, in percent of its fp32 value."""
    results, image_set, rows = sweep.Results(run), data.load(data.prepare(source)), []
    tuned = results.trials[(results.trials.stage == "finetune") & results.trials.selected]
    for trial in tuned.itertuples():
        split_directory, classifier_directory = (
            results.selected(stage, trial.seed).dir for stage in ("split", "classifier")
        )
        valid = load_tensors(split_directory / file_names.SPLIT_FILE)["valid"].numpy()
        valid = valid[:: max(1, len(valid) // FID_IMAGES)][:FID_IMAGES]
        examples = [torch.from_numpy(part[valid]) for part in (image_set.images, image_set.labels)]
        file = (
            classifier_directory / file_names.CLASSIFIER_FILE
            if spec == "classifier"
            else Path(spec)
        )
        generator = load_gan(trial.dir / file_names.GAN_FILE).generator.to(DEVICE)
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
        extractors_by_name = {
            name: _load_extractor(file, spec, dtype) for name, dtype in dtypes.items()
        }
        real_features = {
            name: RealFeatures.measure(*examples, extractor)
            for name, extractor in extractors_by_name.items()
        }
        exact, *scores = (
            Scorer(
                real_features[real], extractors_by_name[fake], 0, Placement(DEVICE), precision
            ).compute_fid(generator)
            for real, fake, precision in FID_CASES.values()
        )
        rows.append([trial.seed, trial.method, exact, *(100 * (s / exact - 1) for s in scores)])
    columns = ["seed", "method", *FID_CASES]
    print(pandas.DataFrame(rows, columns=columns).round(3).to_string(index=False))


if __name__ == "__main__":
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case ["accuracy", source]:
            compare_accuracy(source)
        case ["fid", source, run, *spec] if len(spec) < 2:
            compare_fid(source, run, *spec)
        case _:
            sys.exit(__doc__)
