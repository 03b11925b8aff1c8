"""Every kind of learner, and a training run that can be resumed from each of its checkpoints."""

import copy
from functools import partial

import torch

from fsaug.models.classifier import Classifier
from fsaug.training.classifier import ClassifierLearner, ClassifierTraining
from fsaug.training.head import HeadLearner, HeadTraining
from fsaug.training.loop import train
from fsaug.training.sampling import generate
from fsaug.training.seeding import seed_initialisation
from fsaug.training.views import StoredViews, ViewSettings, create_fresh_views, stack_views
from tests.method.model_factories import (
    TARGETS,
    create_random_images,
    make_flow_learner,
    make_gan,
    make_learner,
    make_teacher_learner,
)

IMAGES, LABELS = create_random_images(12, 1), torch.arange(12) % 3


def make_classifier():
    with seed_initialisation(0):
        return Classifier("small", 1, 3)


def make_classifier_learner(placement):
    settings = ClassifierTraining(steps=40, batch_size=8, lr_schedule="cosine", cuda_graphs=True)
    return ClassifierLearner(make_classifier(), settings, IMAGES, LABELS, 0, placement)


def make_head_learner(placement):
    def extract_pixels(images):
        return images[:, 0, 9, :8].to(placement.device)

    source = create_fresh_views(extract_pixels, IMAGES, LABELS, ViewSettings(mixup=1.0), 0)
    stores = [StoredViews(stack_views(source, view_count), 0) for view_count in (4, 1)]
    settings = HeadTraining(batch_size=5, cuda_graphs=True)
    return HeadLearner(8, 3, stores, settings, 0, placement.device)


def create_gan_factory(kind, **settings):
    settings["cuda_graphs"] = True
    return lambda placement, **more: make_learner(make_gan(kind), placement, **settings | more)


LEARNERS = {
    "pretraining": create_gan_factory("paper", g_every=3, ema=0.9, precision="auto"),
    "frozen": create_gan_factory(
        "paper", dfm="linear", gfm="embed", alpha=1.0, g_every=3, precision="auto"
    ),
    "biggan": create_gan_factory("biggan", alpha=1.0, p_ada=0.5, ema=0.9, g_every=2),
    "classifier": make_classifier_learner,
    "head": make_head_learner,
    "flow": partial(make_flow_learner, steps=40, cuda_graphs=True),
    "teacher": partial(make_teacher_learner, steps=40, relabel_every=25, cuda_graphs=True),
}


class RecordingMonitor:
    """A training monitor that keeps every checkpoint, by step."""

    should_stop, improved = False, True

    def __init__(self, restored):
        self.restored, self.checkpoints, self.reported_steps = restored, {}, []

    def report(self, step, **metrics):
        self.reported_steps.append(step)

    def checkpoint(self, state):
        self.checkpoints[state()["progress"]["step"]] = copy.deepcopy(state())


def run_training(learner, restored=None, steps=36, evaluate_every=12):
    """Train `learner`, sampling from it at each evaluation. Return its weights and the monitor."""

    def evaluate():
        if hasattr(learner, "sampler"):
            list(generate(learner.sampler, torch.tensor(TARGETS), 2, 0, learner.placement))
        return {"score": 0.0}

    monitor = RecordingMonitor(copy.deepcopy(restored))
    return train(learner, evaluate, monitor, steps, evaluate_every).weights, monitor
