"""Factories for networks and learners that are small enough to build in every test."""

import torch

from fsaug.models.classifier import Classifier
from fsaug.models.flow import Flow, FlowArchitecture
from fsaug.models.gan import Gan, GanArchitecture
from fsaug.training.flow import FlowLearner, FlowTraining
from fsaug.training.gan import Adaptation, GanLearner, GanTraining
from fsaug.training.placement import Placement
from fsaug.training.pseudo_labels import find_nearest_neighbours
from fsaug.training.seeding import create_rng, seed_initialisation
from fsaug.training.teacher import UNLABELLED, TeacherLearner, TeacherTraining

SOURCES, TARGETS = [0, 2, 3], [1, 4]
CLASSES, Z_DIM = 5, 4


def make_gan(kind):
    g_width, d_width, channels = (4, 6, 3) if kind == "biggan" else (32, 3, 1)
    architecture = GanArchitecture(kind=kind, g_width=g_width, d_width=d_width, z_dim=Z_DIM)
    with seed_initialisation(0):
        return Gan(architecture, channels, CLASSES)


def create_random_images(count, channels, seed=0):
    shape = (count, channels, 32, 32)
    return torch.randint(256, shape, generator=create_rng(seed), dtype=torch.uint8)


def make_learner(gan, placement=None, dfm="all", gfm="all", alpha=0.0, **settings):
    defaults = {"steps": 20, "batch_size": 8, "g_every": 1, "lr": 1e-2, "precision": "fp32"}
    return GanLearner(
        gan,
        GanTraining(**{**defaults, **settings}),
        Adaptation(dfm=dfm, gfm=gfm, alpha=alpha),
        create_random_images(10, gan.channels),
        torch.tensor(TARGETS).repeat(5),
        create_random_images(20, gan.channels, seed=1),
        seed=0,
        placement=placement or Placement(),
    )


def make_flow_learner(placement=None, channels=1, **settings):
    with seed_initialisation(0):
        flow = Flow(FlowArchitecture(width=4, solver_steps=2), channels, CLASSES)
    training = FlowTraining(**{"steps": 20, "batch_size": 8, "precision": "fp32", **settings})
    images, labels = create_random_images(10, channels), torch.tensor(TARGETS).repeat(5)
    return FlowLearner(flow, training, images, labels, 0, placement or Placement())


def make_teacher_learner(placement=None, kind="small", neighbours=10, **settings):
    with seed_initialisation(0):
        classifier = Classifier(kind, 1, 7).eval()
    training = TeacherTraining(**{"steps": 20, "batch_size": 8, "relabel_every": 3, **settings})
    labels = torch.tensor([0, 1, 2, *[UNLABELLED] * 9])
    placement, images = placement or Placement(), create_random_images(12, 1)
    neighbour_indices = find_nearest_neighbours(
        classifier.to(placement.device), images.to(placement.device), neighbours
    )
    return TeacherLearner(classifier, training, images, labels, neighbour_indices, 0, placement)
