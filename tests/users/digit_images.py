"""Class directories of scikit-learn's digits, and overrides that make `augment` fast."""

from functools import cache

import numpy as np
from sklearn.datasets import load_digits

from tests.data.dataset_writers import encode_image

TINY_BACKBONE = "timm:resnet18.a1_in1k"
TINY_FINETUNING = [
    f"stages.backbone.params={{architecture: '{TINY_BACKBONE}', image_size: 32}}",
    "stages.split.params.folds=2",
    # The weights of step 2 may be selected, so two batches must sample most of the supports.
    "stages.finetune.params={steps: 4, evaluate_every: 2, batch_size: 16}",
    "stages.samples.params.per_class=6",
    "stages.head.params.views=32",
]
TINY = [
    *TINY_FINETUNING,
    "stages.classifier.params={steps: 40, evaluate_every: 20, batch_size: 16}",
    "stages.reference.params.images=16",
    "stages.gan.params={steps: 4, evaluate_every: 2, batch_size: 4}",
    "stages.gan.params.architecture={g_width: 32, d_width: 2, z_dim: 4}",
]


@cache
def load_digit_images(digit):
    data = load_digits()
    small = (data.images[data.target == digit] * 255 / 16).astype(np.uint8)
    return small.repeat(4, axis=1).repeat(4, axis=2)


def make_digit_class(name, digit, count, start=0):
    rows = range(start, start + count)
    return {f"{name}/{row:03}.png": encode_image(load_digit_images(digit)[row]) for row in rows}


def make_digit_classes(**counts):
    """Return the files of the digits 0, 1, ..., with `counts` as class names and image counts."""
    files = {}
    for digit, (name, count) in enumerate(counts.items()):
        files |= make_digit_class(name, digit, count)
    return files
