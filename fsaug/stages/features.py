"""Extract the validation images' backbone features, which all heads of a seed share."""

import sweep
from fsaug.models.storage import save_tensors
from fsaug.stages.common import file_names, inputs
from fsaug.stages.common.backbones import extract_features
from fsaug.stages.common.params import StageParams


class FeaturesParams(StageParams):
    """Parameters of the `features` stage, which has no settings."""

    required_stages = ("split", "classifier")


def features(trial: sweep.Trial, params: FeaturesParams) -> dict[str, float]:  # fixed name
    """Save the validation features and labels, and return the feature dimension."""
    split = inputs.load_split(trial)
    valid = inputs.load_examples(trial, split["valid"])
    valid_features = extract_features(trial, inputs.load_backbone(trial), split["valid"])
    labels = inputs.renumber_labels(valid.labels, split["target_classes"])
    save_tensors(trial.dir / file_names.FEATURES_FILE, features=valid_features, labels=labels)
    return {"size": valid_features.shape[1]}
