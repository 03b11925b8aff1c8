"""The reference classifier: the nearest centroid on DINOv2-small at 112 pixels."""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from fsaug.training.linear import fit_nearest_centroid

MODEL_NAME, IMAGE_SIZE = "vit_small_patch14_dinov2.lvd142m", 112


@torch.no_grad()
def extract_features(images: np.ndarray, model_name: str = MODEL_NAME) -> Tensor:
    """Return the features of uint8 N×3×H×W `images`, with timm's own loader."""
    model = timm.create_model(
        model_name, pretrained=True, num_classes=0, img_size=IMAGE_SIZE
    ).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    batches = (batch / 255 for batch in torch.tensor(images).split(16))
    resized = (F.interpolate(b, IMAGE_SIZE, mode="bicubic", antialias=True) for b in batches)
    return torch.cat([model((batch.clamp(0, 1) - mean) / std) for batch in resized])


def predict_nearest_centroid(features: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Return the class whose mean has the least angle to each of `queries`, about the mean."""
    layer = fit_nearest_centroid(features, labels, int(labels.max()) + 1, features.mean(0))
    return layer(queries).argmax(1)
