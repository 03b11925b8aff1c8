"""Training, saving and loading that the stages of all generator families share."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, Field
from torch import nn

import sweep
from fsaug.models.flow import Flow
from fsaug.models.gan import Gan
from fsaug.models.storage import load_flow, load_gan, save_generator
from fsaug.stages.common.file_names import FLOW_FILE, GAN_FILE
from fsaug.stages.common.scorers import load_scorers
from fsaug.training.loop import Learner, Scores, train
from fsaug.training.scoring import CLASS_SCORES, COVERAGE_SCORES

ADAPTED: dict[str, tuple[str, Callable[[Path], nn.Module]]] = {
    "finetune": (GAN_FILE, lambda path: load_gan(path).generator),
    "adapt": (FLOW_FILE, load_flow),
}
"""The stages whose output is a generator of the target classes.

Maps a stage name to the name of its weights file and a function that loads the generator from the
path of that file. `samples` and `fsaug sample` accept every stage listed here.
"""
FILE_NAMES: dict[type[nn.Module], str] = {Gan: GAN_FILE, Flow: FLOW_FILE}
"""The name of the weights file for each network class."""

PRETRAINING_SCORES = ("fid", *CLASS_SCORES)
"""The scores of a generator of the source classes."""
ROUTINE_SCORES = ("fid", "class_consistency")
"""The scores of every evaluation. The others take seconds each at the paper's size."""

type ScoreFunction = Callable[[nn.Module, Collection[str]], Scores]
"""Computes the named scores of a generator."""
type Metrics = dict[str, float | str]
"""A stage's result: its scores and the name of their feature extractor."""


class GeneratorLearner(Learner, Protocol):
    """A learner that trains a generator."""

    @property
    def sampler(self) -> nn.Module:
        """The generator to evaluate: a module with `noise_shape` and `forward(noise, labels)`."""


class Schedule(Protocol):
    """Stage parameters with a step limit and an evaluation interval."""

    steps: int
    evaluate_every: int


class RecallWeight(BaseModel):
    """The parameter that weights recall against precision in the metric `pr_score`."""

    recall_weight: float = Field(default=0.5, ge=0, le=1)


def load_generator(stage: str, trial_directory: Path) -> nn.Module:
    """Load the generator that a trial of `stage`, a key of `ADAPTED`, saved."""
    file_name, load = ADAPTED[stage]
    return load(trial_directory / file_name)


def train_generator(
    trial: sweep.Trial,
    schedule: Schedule,
    learner: Learner,
    network: Gan | Flow,
    evaluate: Callable[[], Scores],
) -> Scores:
    """Train `learner`, load the best weights into `network`, save it and return their scores."""
    weights, scores = train(learner, evaluate, trial, schedule.steps, schedule.evaluate_every)
    network.load_state_dict(weights)
    if trial.rank == 0:
        save_generator(trial.dir / FILE_NAMES[type(network)], network)
    return scores


def train_and_score_generator(
    trial: sweep.Trial,
    schedule: Schedule,
    learner: GeneratorLearner,
    network: Gan | Flow,
    compute_scores: ScoreFunction,
    names: Collection[str],
) -> Scores:
    """Call `train_generator`, and return the scores `names` of the best weights.

    Each evaluation computes the routine scores and the selected one. The others are computed once.
    """
    selected = trial.selected_metric
    evaluated = {*ROUTINE_SCORES, *(COVERAGE_SCORES if selected in COVERAGE_SCORES else [selected])}
    evaluate = partial(compute_scores, learner.sampler, [n for n in names if n in evaluated])
    scores = train_generator(trial, schedule, learner, network, evaluate)
    if remaining := set(names) - evaluated:
        scores |= compute_scores(
            network.generator if isinstance(network, Gan) else network, remaining
        )
    return scores


def pretrain_generator(
    trial: sweep.Trial, schedule: Schedule, learner: GeneratorLearner, network: Gan | Flow
) -> Metrics:
    """Call `train_and_score_generator`, scoring against the source images."""
    scorer = load_scorers(trial)["source"]
    scores = train_and_score_generator(
        trial, schedule, learner, network, scorer.compute_scores, PRETRAINING_SCORES
    )
    return {**scores, "extractor": scorer.extractor.name}
