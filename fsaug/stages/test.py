"""Score the selected head on the test images, which no other stage reads."""

from pathlib import Path

import sweep
from fsaug.models.storage import load_tensors, save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.backbones import extract_features
from fsaug.stages.common.params import StageParams, require_one_of
from fsaug.training.head import compute_accuracy
from fsaug.training.linear import Layer

HEAD_STAGES = ("head", "centroid", "distil")
"""The stages whose output is a linear head."""


class TestParams(StageParams):
    """Parameters of the `test` stage, which has no settings."""

    required_stages = ("split", "classifier")

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError unless exactly one of `HEAD_STAGES` is upstream."""
        require_one_of(context, HEAD_STAGES)


def test(trial: sweep.Trial, params: TestParams) -> dict[str, float]:
    """Return the validation and test accuracy of the upstream head."""

    def write_features(path: Path) -> None:
        indices = load_tensors(trial.inputs["split"].dir / file_names.TEST_FILE)["indices"]
        labels = inputs.load_examples(trial, indices).labels
        labels = inputs.renumber_labels(labels, inputs.load_target_classes(trial))
        features = extract_features(trial, inputs.load_backbone(trial), indices)
        save_tensors(path, features=features, labels=labels)

    path = trial.cached("features.pt", trial.inputs["classifier"].id, write_features)
    test_set = load_tensors(path)
    (head,) = (trial.inputs[stage] for stage in HEAD_STAGES if stage in trial.inputs)
    logits = Layer(**load_tensors(head.dir / file_names.HEAD_FILE))(test_set["features"])
    return {
        "valid_accuracy": float(head.metrics["valid_accuracy"]),
        "test_accuracy": compute_accuracy(logits, test_set["labels"]),
    }
