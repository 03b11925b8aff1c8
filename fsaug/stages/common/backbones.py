"""The parameters that choose a pretrained backbone, and images at a backbone's resolution."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from pydantic import BaseModel, Field, FilePath, ValidationInfo, model_validator
from torch import Tensor

import sweep
from fsaug import data
from fsaug.data import large_images
from fsaug.data.pixels import IMAGE_SIZE
from fsaug.metrics.extractors import Extractor
from fsaug.metrics.pretrained import download_timm_weights
from fsaug.models.backbone import BackboneConfig, PretrainedBackbone, get_timm_config
from fsaug.models.classifier import ClassifierKind
from fsaug.stages.common import inputs

_PREFIX = "timm:"
_WEIGHTS_FILE, _CONFIG_FILE = "model.safetensors", "config.json"
_REDUCED_IMAGE_SIZE = 112
"""The default `image_size` for images that have no more pixels. It takes a quarter of the time."""
_BATCH_SIZE = 64

type _Rgb = tuple[float, float, float]


def _create_optional_field(**constraints: Any) -> Any:
    """Return a field that defaults to None, in which case it is not part of a trial's id."""
    return Field(default=None, exclude_if=lambda value: value is None, **constraints)


class BackboneChoice(BaseModel):
    """Parameters that name a classifier's backbone.

    At launch, a pretrained one is downloaded and the optional fields are filled in. So the files
    count in the trial's id by their content, and a job needs no network connection.
    """

    architecture: str = "resnet50"
    """A `ClassifierKind`, `timm:NAME`, or a directory with a timm model's files from the hub."""
    image_size: int | None = _create_optional_field(ge=IMAGE_SIZE, le=1024)
    weights: FilePath | None = _create_optional_field()
    normalisation: tuple[_Rgb, _Rgb] | None = _create_optional_field()
    large_images: FilePath | None = _create_optional_field()

    @model_validator(mode="before")
    @classmethod
    def _resolve_backbone(cls, values: Any, info: ValidationInfo) -> Any:
        if info.context is None or not isinstance(values, dict):
            return values
        architecture = values.get("architecture", cls.model_fields["architecture"].default)
        stated = {name: value for name, value in values.items() if value is not None}
        if architecture in get_args(ClassifierKind.__value__):
            if unused := (stated.keys() & BackboneChoice.model_fields.keys()) - {"architecture"}:
                raise ValueError(f"`{min(unused)}` needs a pretrained `architecture`: timm:NAME")
            return values
        return values | _resolve_fields(str(architecture), stated, info.context)

    @property
    def is_pretrained(self) -> bool:
        """Whether `architecture` names a timm model."""
        return self.architecture.startswith(_PREFIX)

    def get_backbone_config(self) -> BackboneConfig:
        """Return the configuration of the pretrained backbone."""
        assert self.image_size and self.normalisation, "the fields are filled in at launch"
        return BackboneConfig(
            name=self.architecture.removeprefix(_PREFIX).partition("@")[0],
            image_size=self.image_size,
            read_size=self.image_size if self.large_images else IMAGE_SIZE,
            mean=self.normalisation[0],
            std=self.normalisation[1],
        )

    def load_pretrained_backbone(self) -> PretrainedBackbone:
        """Return the pretrained backbone with its weights."""
        return PretrainedBackbone(self.get_backbone_config(), self.weights)

    def check_backbone(self) -> None:
        """Raise ValueError if a pretrained backbone cannot be built from its weights."""
        if self.is_pretrained and self.weights:
            _check_weights(
                self.get_backbone_config(), self.weights, self.weights.stat().st_ctime_ns
            )


@cache
def _check_weights(config: BackboneConfig, weights: Path, change_time: int) -> None:
    try:
        with torch.random.fork_rng(devices=[]):
            PretrainedBackbone(config, weights)
    except (AssertionError, RuntimeError) as error:  # timm asserts the size of its input
        raise ValueError(
            f"timm:{config.name} fails with image_size={config.image_size} ({error}): change it"
        ) from error


def _resolve_fields(architecture: str, stated: dict[str, Any], context: sweep.Context) -> dict:
    """Return every field of a pretrained `BackboneChoice`. The `stated` ones are kept."""
    if not architecture.startswith(_PREFIX):
        stated = _read_model_directory(architecture) | stated
        architecture = stated.pop("name")
    name, _, revision = architecture.removeprefix(_PREFIX).partition("@")
    config = get_timm_config(name)
    archive = large_images.get_archive_path(inputs.get_data_directory(context))
    has_archive = archive.is_file()
    is_large = has_archive and large_images.read_max_side(archive) > _REDUCED_IMAGE_SIZE
    default_size = large_images.MAX_SIDE if is_large else _REDUCED_IMAGE_SIZE
    return {
        "architecture": architecture,
        "image_size": stated.get("image_size", min(config.input_size[-1], default_size)),
        "weights": stated.get("weights") or _download_weights(name, revision),
        "normalisation": stated.get("normalisation", (config.mean, config.std)),
        "large_images": archive if has_archive else None,
    }


def _read_model_directory(path: str) -> dict[str, Any]:
    """Return the `name`, `weights` and `normalisation` of the timm model directory `path`."""
    directory = Path(path).expanduser().absolute()
    if not directory.is_dir():
        raise ValueError(
            f"the architecture {path!r} is not {', '.join(get_args(ClassifierKind.__value__))}, "
            "timm:NAME or an existing directory"
        )
    advice = f"Give a directory with the {_CONFIG_FILE} and {_WEIGHTS_FILE} of a timm model"
    if not (directory / _WEIGHTS_FILE).is_file():
        raise ValueError(f"{directory} has no {_WEIGHTS_FILE}, and no pickle is read. {advice}")
    try:
        config = json.loads((directory / _CONFIG_FILE).read_bytes())
        name, settings = config["architecture"], config["pretrained_cfg"]
        normalisation = settings["mean"], settings["std"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{directory / _CONFIG_FILE} is not timm's ({error!r}). {advice}"
        ) from None
    if config.get("model_args"):
        raise ValueError(f"{directory / _CONFIG_FILE} has `model_args`, which are not supported")
    weights = directory / _WEIGHTS_FILE
    return {"name": f"{_PREFIX}{name}", "weights": weights, "normalisation": normalisation}


def _download_weights(name: str, revision: str) -> Path:
    try:
        return download_timm_weights(name, revision)
    except OSError as error:
        repository = get_timm_config(name).hf_hub_id
        raise ValueError(
            f"cannot download the backbone timm:{name} ({error.__cause__ or error}). On a machine "
            f"with a network connection, run `hf download {repository} {_CONFIG_FILE} "
            f"{_WEIGHTS_FILE} --local-dir DIR`, and copy DIR here. Then pass `--backbone DIR` to "
            "`fsaug augment`, or `classifier.architecture=DIR` to a preset. `fsaug augment "
            "--backbone none` needs no download"
        ) from error


def get_read_size(trial: sweep.Trial) -> int:
    """Return the side at which the backbone of the upstream `classifier` reads real images."""
    params = trial.inputs["classifier"].params
    return params["image_size"] if params.get("large_images") else IMAGE_SIZE


def iter_images(
    trial: sweep.Trial, indices: Tensor, side: int, images: np.ndarray | None = None
) -> Iterator[Tensor]:
    """Yield the uint8 images at `indices` in batches, with `side`×`side` pixels.

    `images` replaces the data set's 32×32 images, to add rows that only its large images have.
    """
    directory = inputs.get_data_directory(trial)
    images = data.load(directory).images if images is None else images
    batches = (batch.tolist() for batch in indices.split(_BATCH_SIZE) if len(batch))
    return map(torch.from_numpy, large_images.iter_batches(directory, images, batches, side))


def load_backbone_examples(trial: sweep.Trial, indices: Tensor) -> inputs.Examples:
    """Load the images at `indices`, at the resolution of the `classifier`, and their labels."""
    images = torch.cat(list(iter_images(trial, indices, get_read_size(trial))))
    return inputs.Examples(images, inputs.load_examples(trial, indices).labels)


def extract_features(
    trial: sweep.Trial, backbone: Extractor, indices: Tensor, side: int | None = None
) -> Tensor:
    """Return the features of the images at `indices`. `side` defaults to `get_read_size`."""
    side = side or get_read_size(trial)
    if side == IMAGE_SIZE or not len(indices):
        return backbone.features(inputs.load_examples(trial, indices).images)
    return torch.cat([backbone.features(batch) for batch in iter_images(trial, indices, side)])


def select_per_class(labels: Tensor, max_count: int) -> Tensor:
    """Return the sorted indices of the first `max_count` occurrences of each of `labels`."""
    ordered, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(ordered, ordered)
    return order[ranks < max_count].sort().values
