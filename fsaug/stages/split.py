"""Split the classes into source and target, and target images into validation and test."""

import torch

import sweep
from fsaug.models.storage import save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.params import SplitParams


def split(trial: sweep.Trial, params: SplitParams) -> dict[str, int]:  # fixed name
    """Save the class split (section 1.1), with the test indices in a separate file."""
    parts = vars(params.draw_split(inputs.get_data_directory(trial), trial.seed))
    tensors = {name: torch.from_numpy(indices) for name, indices in parts.items()}
    save_tensors(trial.dir / file_names.TEST_FILE, indices=tensors.pop("test"))
    save_tensors(trial.dir / file_names.SPLIT_FILE, **tensors)
    counts = {name: len(tensors[name]) for name in ("source_classes", "target_classes")}
    return counts | {f"{side}_images": len(tensors[side]) for side in ("source", "valid")}
