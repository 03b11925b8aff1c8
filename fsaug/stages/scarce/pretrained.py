"""Copy another run's networks instead of pretraining."""

from pydantic import FilePath
from torch import nn

import sweep
from fsaug.models.gan import Gan
from fsaug.models.storage import load_classifier, load_gan, save_classifier, save_generator
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.params import StageParams
from fsaug.training.seeding import seed_initialisation


class PretrainedParams(StageParams):
    """Parameters that name the `file` of a trained network."""

    file: FilePath


def classifier(trial: sweep.Trial, params: PretrainedParams) -> None:  # fixed name
    """Copy the classifier in `params.file` into the trial's directory."""
    save_classifier(trial.dir / file_names.CLASSIFIER_FILE, load_classifier(params.file))


def gan(trial: sweep.Trial, params: PretrainedParams) -> None:  # fixed name
    """Copy the GAN in `params.file`, with new class embeddings for this data set's classes."""
    stored = load_gan(params.file)
    with seed_initialisation(trial.seed, "gan"):
        networks = Gan(stored.architecture, stored.channels, len(inputs.load_class_names(trial)))
    embeddings = {
        f"{name}.weight": module.weight
        for name, module in networks.named_modules()
        if isinstance(module, nn.Embedding)
    }
    networks.load_state_dict(stored.state_dict() | embeddings)
    save_generator(trial.dir / file_names.GAN_FILE, networks)
