"""A frozen timm network as the backbone of a classifier."""

import math
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

_CPU_BATCH_SIZE = 16


class BackboneConfig(BaseModel):
    """The settings that rebuild a pretrained backbone without a network connection.

    Attributes:
        name: The name of the model in timm.
        image_size: The side of the network's input, in pixels.
        read_size: The side at which images are decoded: 32 if the training data had no more.
        mean: The mean of each RGB channel, for values from 0 to 1.
        std: The standard deviation of each.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    image_size: PositiveInt
    read_size: PositiveInt
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


def get_timm_config(name: str) -> Any:
    """Return timm's configuration of the model `name`. Raise ValueError if it has none."""
    import timm  # imported lazily, because it takes seconds

    try:
        # A name such as hf-hub:X is refused, since timm would download that model's configuration.
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        config = None
    if config is None:
        raise ValueError(f"timm has no model {name!r}. `timm.list_pretrained()` lists the names")
    return config


class PretrainedBackbone(nn.Module):
    """Maps grey or RGB images of any size in [-1, 1] to features with a mean square of 1."""

    def __init__(self, config: BackboneConfig, weights: Path | None = None) -> None:
        """Build the network, with the safetensors file `weights` or else with random weights.

        Raises ValueError if `weights` is unreadable or belongs to another network.
        """
        import timm

        super().__init__()
        self.config, timm_config = config, get_timm_config(config.name)
        network: Any = timm.create_model(config.name, num_classes=0)
        self.network = network
        if weights is not None:
            self._load_weights(weights)
        if timm_config.fixed_input_size and timm_config.input_size[-1] != config.image_size:
            if not hasattr(network, "set_input_size"):
                raise ValueError(
                    f"timm:{config.name} needs image_size={timm_config.input_size[-1]}"
                )
            network.set_input_size(img_size=(config.image_size, config.image_size))
        self.requires_grad_(False).eval()
        self.feature_count = self(torch.zeros(1, 3, config.image_size, config.image_size)).shape[1]

    def _load_weights(self, path: Path) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            tensors = load_file(path)
            # Extra keys, such as those of the classification layer, are ignored.
            self.network.load_state_dict({key: tensors[key] for key in self.network.state_dict()})
        except SafetensorError as error:
            raise ValueError(f"{path}: truncated, or not a safetensors file ({error})") from error
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"{path}: these are not weights of timm:{self.config.name}") from error

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode for any `mode`, so that batch statistics remain frozen."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the N×F features of `images`."""
        batches = images.split(_CPU_BATCH_SIZE) if images.is_cpu else [images]
        features = torch.cat([self.network(self._preprocess(batch)) for batch in batches])
        return F.normalize(features.float(), dim=1) * math.sqrt(features.shape[1])

    def _preprocess(self, images: Tensor) -> Tensor:
        config, images = self.config, (images + 1) / 2
        if images.shape[2:] != (size := (config.image_size, config.image_size)):
            images = F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)
        channels = images.expand(-1, 3, -1, -1).unbind(1)
        # Python numbers, because a CUDA graph cannot capture a copy from the host.
        parts = zip(channels, config.mean, config.std, strict=True)
        return torch.stack([(channel - mean) / std for channel, mean, std in parts], dim=1)
