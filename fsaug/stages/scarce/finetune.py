"""Fine-tune the GAN on one fold's scarce-class images, and on no other labelled image."""

import numpy as np
import torch
from pydantic import PositiveInt

import sweep
from fsaug.data.scarce_dataset import UNLABELLED_FILE, load_dataset_info
from fsaug.stages.common import inputs
from fsaug.stages.common.generators import train_generator
from fsaug.stages.common.params import FoldParams, check_finetuning_batch_size
from fsaug.training.gan import Adaptation, GanLearner, GanTraining
from fsaug.training.loop import Scores
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate
from fsaug.training.seeding import derive_seed

SCORED_PER_CLASS = 16
"""The number of images generated per class at each evaluation."""


class FinetuneParams(FoldParams, GanTraining, Adaptation):
    """Parameters of the `finetune` stage of `fsaug augment`."""

    required_stages = ("split", "supports", "classifier", "gan")
    distributed = True

    evaluate_every: PositiveInt

    def check_context(self, context: sweep.Context) -> None:
        """Check `batch_size`, and that unlabelled images exist if `alpha` > 0."""
        check_finetuning_batch_size(self.batch_size, context)
        if self.alpha and not load_dataset_info(inputs.get_data_directory(context)).unlabelled:
            raise ValueError("alpha > 0 needs unlabelled images: pass --unlabelled")


def finetune(trial: sweep.Trial, params: FinetuneParams) -> Scores:  # fixed name
    """Fine-tune the GAN, save its best weights and return their `feature_distance`."""
    networks = inputs.load_pretrained_gan(trial)
    images, labels = inputs.load_supports(trial)
    pool = None
    if params.alpha:
        pool = torch.from_numpy(np.load(inputs.get_data_directory(trial) / UNLABELLED_FILE))
    # Derive the seed from `params.fold`, so that sampling noise is independent between folds.
    seed = derive_seed(trial.seed, "finetune", params.fold)
    placement = inputs.create_placement(trial)
    learner = GanLearner(networks, params, params, images, labels, pool, seed, placement)
    backbone, classes = inputs.load_backbone(trial), labels.unique()
    features = backbone.features(images)
    class_means = torch.stack([features[labels == label].mean(0) for label in classes])
    one_rank, count = Placement(trial.device), SCORED_PER_CLASS * len(classes)

    def evaluate() -> Scores:
        """Return FID's mean term, averaged over classes. Covariances need more images."""
        chunks = generate(learner.sampler, classes, count, derive_seed(seed, "scoring"), one_rank)
        generated = torch.cat([backbone.features(chunk) for chunk, _ in chunks])
        differences = generated.view(SCORED_PER_CLASS, *class_means.shape).mean(0) - class_means
        return {"feature_distance": float(differences.square().sum(1).mean())}

    return train_generator(trial, params, learner, networks, evaluate)
