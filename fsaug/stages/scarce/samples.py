"""Generate one fold's images of the scarce classes into an HDF5 file and a contact sheet."""

from pydantic import PositiveFloat, PositiveInt

import sweep
from fsaug.data import limits
from fsaug.data.scarce_dataset import load_dataset_info
from fsaug.stages.common import inputs
from fsaug.stages.common.generators import load_generator
from fsaug.stages.common.params import FoldParams
from fsaug.stages.common.sample_output import save_samples
from fsaug.training.sampling import generate_sample_chunks
from fsaug.training.seeding import derive_seed

SHEET_CLASS_COUNT, SHEET_SAMPLE_COUNT = 40, 10
"""The maximum number of classes, and of generated images per class, on the contact sheet."""


class SamplesParams(FoldParams):
    """Parameters of the `samples` stage of `fsaug augment`."""

    required_stages = ("split", "supports", "finetune")

    per_class: PositiveInt = 100
    sigma: PositiveFloat = 1.0

    def check_context(self, context: sweep.Context) -> None:
        """Check the total number of generated images against the image count limit."""
        classes = load_dataset_info(inputs.get_data_directory(context)).scarce
        limits.check_count(self.per_class * len(classes), "generated images")


def samples(trial: sweep.Trial, params: SamplesParams) -> dict[str, float]:  # fixed name
    """Save generated images and their contact sheet, and return the image count."""
    info = load_dataset_info(inputs.get_data_directory(trial))
    classes, names, per_class = info.scarce, info.class_names, params.per_class
    generator = load_generator("finetune", trial.inputs["finetune"].dir)
    seed = derive_seed(trial.seed, "samples", params.fold)
    placement = inputs.create_placement(trial)
    chunks = generate_sample_chunks(generator, classes, per_class, params.sigma, seed, placement)
    sheet_shape = SHEET_CLASS_COUNT, min(params.per_class, SHEET_SAMPLE_COUNT)
    save_samples(trial, chunks, (), classes, names, params.sigma, sheet_shape)
    return {"images": per_class * len(classes)}
