"""Save the output of a stage that fits a linear head without a training loop."""

import sweep
from fsaug.models.storage import save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.training.head import compute_accuracy
from fsaug.training.linear import Layer


def save_and_score_head(trial: sweep.Trial, layer: Layer) -> dict[str, float]:
    """Save `layer` for the `test` stage and return its validation accuracy."""
    save_tensors(trial.dir / file_names.HEAD_FILE, **layer._asdict())
    features, labels = inputs.load_valid_features(trial)
    return {"valid_accuracy": compute_accuracy(layer(features), labels)}
