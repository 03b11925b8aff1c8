"""Select the supports: the k labelled images of each target class."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

import sweep
from fsaug import data
from fsaug.models.storage import save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.params import SplitParams, StageParams


class SupportsParams(StageParams):
    """Parameters of the `supports` stage."""

    required_stages = ("split",)

    k: PositiveInt = 5
    support_seed: NonNegativeInt | None = None  # unset: the authors' supports

    def draw_indices(self, directory: Path, split_params: dict[str, Any], seed: int) -> np.ndarray:
        """Return the support indices for the data in `directory`, split with `split_params`."""
        split = SplitParams(**split_params).draw_split(directory, seed)
        return data.supports(data.load(directory).labels, split, self.k, self.support_seed)

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if any split has a target class with too few images for `k`."""
        for split_params in context.upstream["split"]:
            for seed in context.seeds:
                self.draw_indices(inputs.get_data_directory(context), dict(split_params), seed)


def supports(trial: sweep.Trial, params: SupportsParams) -> dict[str, float]:  # fixed name
    """Save the indices of the support images and return their count."""
    split_params = dict(trial.inputs["split"].params)
    indices = params.draw_indices(inputs.get_data_directory(trial), split_params, trial.seed)
    save_tensors(trial.dir / file_names.SUPPORTS_FILE, indices=torch.from_numpy(indices))
    return {"images": len(indices)}
