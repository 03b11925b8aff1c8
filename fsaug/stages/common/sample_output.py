"""Save the outputs of a `samples` stage: the sample file and its contact sheet."""

from pathlib import Path

import numpy as np

import sweep
from fsaug.data.contact_sheets import write_sheet
from fsaug.samples import SAMPLES_FILE, SHEET_FILE, SampleChunks, read_samples, write_samples
from fsaug.stages.common import inputs

_SHEET_SUPPORT_COUNT = 5
_PADDING_VALUE = 228  # close to the sheet's background colour


def save_samples(
    trial: sweep.Trial,
    chunks: SampleChunks,
    held_out: SampleChunks,
    classes: list[int],
    class_names: list[str],
    sigma: float,
    sheet_shape: tuple[int, int],
) -> Path:
    """Write the sample file and its contact sheet, and return the file's path.

    The file's provenance holds `sigma` and the upstream trials. `sheet_shape` is the number of
    classes on the sheet and the number of generated images of each, which `chunks` must contain.
    """
    upstream = {
        stage: {"trial": source.id, "params": source.params, "metrics": source.metrics}
        for stage, source in trial.inputs.items()
    }
    provenance = {"trial": trial.id, "seed": trial.seed, "sigma": sigma, "inputs": upstream}
    path = trial.dir / SAMPLES_FILE
    write_samples(path, chunks, held_out, classes, class_names, provenance)
    _save_sheet(trial, classes[: sheet_shape[0]], class_names, sheet_shape[1])
    return path


def _save_sheet(trial: sweep.Trial, classes: list[int], names: list[str], count: int) -> None:
    """Write a row for each of `classes`: its first supports, then `count` samples."""
    images, labels = read_samples(trial.dir / SAMPLES_FILE, count)
    supports = inputs.load_supports(trial)
    real = [supports.images[supports.labels == c][:_SHEET_SUPPORT_COUNT].numpy() for c in classes]
    padding = np.full((max(map(len, real)), *images.shape[1:]), _PADDING_VALUE, np.uint8)
    rows = [
        np.concatenate([real_row, padding[len(real_row) :], images[labels == c]])
        for real_row, c in zip(real, classes, strict=True)
    ]
    write_sheet(trial.dir / SHEET_FILE, rows, [names[c] for c in classes], len(padding))
