"""Pretrained networks, each wrapped in the preprocessing that its weights expect."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsaug.data.cache_files import get_cache_directory, stage_cache_file
from fsaug.data.downloads import download_file

# These networks upsample 32×32 images to 50 to 90 times the pixels, so batches are capped.
_MAX_BATCH_SIZE = 32


def build_network(spec: str, weights: Path | None) -> nn.Module:
    """Return the network `spec`, which maps N×(1 or 3)×H×W images in [-1, 1] to N×F features.

    The global generator, from which the layers are initialised, is restored afterwards.
    """
    with torch.random.fork_rng(devices=[]):
        if spec == "inception":
            return _Inception(weights or _download_inception())
        if spec.startswith("timm:"):
            return _Timm(spec.removeprefix("timm:"), weights)
    raise ValueError(
        f"unknown feature extractor {spec!r}. Pretrained ones are 'inception' and 'timm:NAME', "
        "such as 'timm:resnet18.a1_in1k'"
    )


class _Pretrained(nn.Module):
    """Base class of networks that take RGB images with integer values from 0 to 255."""

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of `images` in [-1, 1], quantised as an image file would be."""
        rgb = _round_to_byte_values((images.expand(-1, 3, -1, -1) + 1) * 127.5)
        return torch.cat([self.embed(batch) for batch in rgb.split(_MAX_BATCH_SIZE)])

    def embed(self, images: Tensor) -> Tensor:
        """Return the features of RGB `images` with integer values from 0 to 255."""
        raise NotImplementedError


class _Inception(_Pretrained):
    """The network of the original FID code. It takes uint8 and resizes as TensorFlow did.

    torch-fidelity unpickles a weights file without restriction, so it receives a new serialisation
    of the tensors in `weights`, never the user's file.
    """

    def __init__(self, weights: Path) -> None:
        from torch_fidelity import FeatureExtractorInceptionV3

        super().__init__()
        tensors = io.BytesIO()
        torch.save(_read_tensors(weights), tensors)
        tensors.seek(0)
        try:
            self.network = FeatureExtractorInceptionV3("inception", ["2048"], tensors)
        except RuntimeError as error:
            raise ValueError(
                f"{weights}: these weights do not fit the FID Inception network. "
                "Use torch-fidelity's weights-inception-2015-12-05-6726825d.pth"
            ) from error

    def embed(self, images: Tensor) -> Tensor:
        """Return the 2048 pooled features of each of `images`."""
        return self.network(images.to(torch.uint8))[0]


class _Timm(_Pretrained):
    """A timm model that returns pooled features of the uncropped image at its own input size."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, weights: Path | None) -> None:
        super().__init__()
        self.network = _create_timm_model(name, weights)
        config = self.network.pretrained_cfg
        self.size = config["input_size"][1:]
        self.mode = "bicubic" if config["interpolation"] == "bicubic" else "bilinear"
        self.register_buffer("mean", torch.tensor(config["mean"]).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(-1, 1, 1))

    def embed(self, images: Tensor) -> Tensor:
        """Resize and normalise `images` as timm's transforms do, and return their features.

        Like Pillow, it uses antialiased kernels and rounds after each axis. Without the rounding,
        ResNet-18's features shift by a sixth of their standard deviation.
        """
        for size in ((images.shape[2], self.size[1]), self.size):
            resized = functional.interpolate(images, size, mode=self.mode, antialias=True)
            images = _round_to_byte_values(resized)
        return self.network((images / 255 - self.mean) / self.std)


def _round_to_byte_values(images: Tensor) -> Tensor:
    return (images + 0.5).floor().clamp(0, 255)


def _create_timm_model(spec: str, weights: Path | None) -> Any:
    """Return the model `NAME` or `NAME@REVISION`, with `weights` or else the published ones."""
    import timm

    name, _, revision = spec.partition("@")
    try:
        if not timm.is_model(name):
            raise RuntimeError("no such architecture")
        timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise ValueError(
            f"timm has no model {name!r}. `timm.list_pretrained()` lists the names"
        ) from error
    weights = weights or download_timm_weights(name, revision)
    model = timm.create_model(name, num_classes=0)
    tensors = _read_tensors(weights)
    expected = model.state_dict()
    # Extra keys, such as those of the classification layer, are ignored.
    mismatched = [k for k, v in expected.items() if k not in tensors or tensors[k].shape != v.shape]
    if mismatched:
        raise ValueError(
            f"{weights}: these weights do not fit timm:{name} ({mismatched[0]} is missing or has "
            "another shape). Use that model's own weights"
        )
    model.load_state_dict({key: tensors[key] for key in expected})
    return model


def download_timm_weights(name: str, revision: str) -> Path:
    """Return the cached weights of the model `name` at the hub's `revision`, downloading them once.

    Without `revision`, the first download is kept. So a job neither contacts the hub, as timm would
    even for a file in its own cache, nor gets weights that were published after the launch.
    """
    import timm
    from safetensors.torch import save_file

    if (config := timm.models.get_pretrained_cfg(name)) is None:
        raise ValueError(f"timm:{name} has no published weights; name a weights file")
    if revision and not (config.hf_hub_id and re.fullmatch("[0-9a-f]{40}", revision)):
        raise ValueError(f"timm:{name}@{revision}: name a commit on the hub by its 40 hex digits")
    file_name = f"{config.architecture}.{config.tag}{revision and '@'}{revision}.safetensors"
    path = get_cache_directory() / "downloads" / "timm" / file_name
    if not path.exists():
        overlay = {"hf_hub_id": f"{config.hf_hub_id}@{revision}"} if revision else None
        try:
            model = timm.create_model(
                name, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay
            )
        except Exception as error:  # the hub client's errors share no base class
            raise OSError(
                f"could not download the weights of timm:{name} ({error}). Try again, or fetch "
                "its model.safetensors on another machine and name that as the weights file"
            ) from error
        with stage_cache_file(path) as temporary:
            save_file({k: v.contiguous().clone() for k, v in model.state_dict().items()}, temporary)
    return path


def _download_inception() -> Path:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3 as url

    path = get_cache_directory() / "downloads" / "inception" / url.rpartition("/")[2]
    if not path.exists():
        advice = f"fetch it on another machine, then name it as the weights file or copy to {path}"
        with download_file(url, path, advice) as temporary:
            sha256_start = path.stem.rpartition("-")[2]
            torch.hub.download_url_to_file(url, str(temporary), hash_prefix=sha256_start)
    return path


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"no weights file at {path}. Correct the path, or leave it out")
    advice = "Use a .safetensors file, or a state dict saved by torch.save"
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's message suggests loading it unsafely
        raise ValueError(f"{path}: holds something other than tensors. {advice}") from error
    except Exception as error:  # a corrupt file raises many exception types
        raise ValueError(f"{path}: truncated or unreadable ({error}). {advice}") from error
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise ValueError(f"{path}: holds something other than named tensors. {advice}")
    return {str(name): tensor.detach() for name, tensor in content.items()}
