"""A stage in which every rank saves its batches and gradients. Tests also use it on one rank."""

import torch

from fsaug.metrics.extractors import from_module
from fsaug.models.classifier import Classifier
from fsaug.stages.common.inputs import create_placement
from fsaug.training.classifier import ClassifierLearner, ClassifierTraining
from fsaug.training.loop import train
from fsaug.training.scoring import RealFeatures, Scorer
from fsaug.training.seeding import seed_initialisation
from tests.method.model_factories import (
    TARGETS,
    create_random_images,
    make_flow_learner,
    make_gan,
    make_learner,
)

GAN_CASES = {
    "pretraining": ("paper", {}),
    "frozen": ("paper", {"dfm": "linear", "gfm": "embed", "alpha": 2.0}),
    "biggan": ("biggan", {"alpha": 2.0, "p_ada": 0.5, "ema": 0.9}),
}


def compute_gan_gradients(case, placement):
    kind, settings = GAN_CASES[case]
    learner = make_learner(make_gan(kind), placement, **settings)
    learner.compute_gradients(learner.draw_batch(0), update_g=True)
    return {name: p.grad for name, p in learner.gan.named_parameters() if p.requires_grad}


def compute_classifier_state(placement):
    with seed_initialisation(0):
        classifier = Classifier("small", 1, 3)
    settings = ClassifierTraining(batch_size=8, precision="fp32")
    images, labels = create_random_images(12, 1), torch.arange(12) % 3
    learner = ClassifierLearner(classifier, settings, images, labels, 0, placement)
    learner.step(0)
    # After one step, Adam's first moment is a tenth of the gradient.
    return [*learner.optimizer.moments, *(b for b in classifier.buffers() if b.is_floating_point())]


def compute_flow_gradients(placement):
    learner = make_flow_learner(placement)
    learner.step(0)
    return learner.optimizer.moments


def compute_scores(count, placement):
    with seed_initialisation(0):
        extractor = from_module(Classifier("small", 1, 3).backbone, "untrained", "cpu")
    labels = torch.tensor(TARGETS).repeat(count // 2)
    real = RealFeatures.measure(create_random_images(count, 1), labels, extractor)
    return Scorer(real, extractor, 0, placement).compute_scores(make_gan("resnet").generator)


def record_rank_state(trial):
    case, placement = trial.params["case"], create_placement(trial)
    kind, settings = GAN_CASES[case]
    learner = make_learner(make_gan(kind), placement, g_every=2, **settings)
    # With its own losses, rank 0 would stop after the fourth, and rank 1 would never stop.
    losses = iter([3.0, 2.0, 5.0, 6.0] if trial.rank == 0 else range(0, -20, -1))
    result = train(learner, lambda: {"loss": next(losses)}, trial, steps=20, evaluate_every=1)
    state = {
        "batch": learner.draw_batch(0)._asdict(),
        "gradients": compute_gan_gradients(case, placement),
        "last": learner.gan.state_dict(),
        "best": result.weights,
        "steps": (result.scores["best_step"], result.scores["steps"]),
        "classifier": compute_classifier_state(placement),
        "flow": compute_flow_gradients(placement),
        "scores": {count: compute_scores(count, placement) for count in (10, 150)},
    }
    torch.save(state, trial.dir / f"rank{trial.rank}.pt")
    return result.scores
