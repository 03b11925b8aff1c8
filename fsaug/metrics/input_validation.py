"""Validation of the feature tensors that the metrics take."""

import torch
from torch import Tensor


def validate_features(
    features: Tensor, side: str, min_count: int, width: int | None = None
) -> Tensor:
    """Return N×F `features` as float64, on their CUDA device or else on the CPU.

    Raises ValueError, naming `side`, if N is below `min_count` or F differs from `width`.
    """
    if features.ndim != 2 or (width is not None and features.shape[1] != width):
        raise ValueError(
            f"{side} features have shape {tuple(features.shape)}, not N×{width or 'F'}: "
            "use one extractor for real and generated images"
        )
    if len(features) < min_count:
        raise ValueError(f"metric needs at least {min_count} {side} images, not {len(features)}")
    return features.detach().to(features.device if features.is_cuda else "cpu", torch.float64)


def validate_real_features(features: Tensor, min_count: int) -> Tensor:
    """Call `validate_features`, and also raise ValueError if a value is not finite."""
    features = validate_features(features, "real", min_count)
    if not features.isfinite().all():
        raise ValueError(
            "the features of real images are not finite, so the extractor's weights are invalid. "
            "If it is the source classifier, train it with a lower learning rate"
        )
    return features
