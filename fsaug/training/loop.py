"""The training loop for classifiers, generators and heads, on any number of ranks."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

type Weights = dict[str, Tensor]
"""A network's state dict."""
type Scores = dict[str, float]
"""Metric values by name."""


class Learner(Protocol):
    """A model with its optimiser and data, which `train` advances one step at a time."""

    def step(self, number: int) -> None:
        """Run one training step. It may depend only on `number` and the learner's state.

        Args:
            number: The index of the step, from 0.
        """

    def weights(self) -> Weights:  # fixed name
        """Return the weights to save if the current evaluation is the best.

        Returns:
            A state dict. It may alias the live tensors, since `train` copies it.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return all state that is needed to resume training."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""


@runtime_checkable
class MultiStepLearner(Learner, Protocol):
    """A learner that runs several steps faster in one call, such as one CUDA graph."""

    def run_steps(self, start: int, limit: int) -> int:
        """Run one or more steps from number `start`, below `limit`, and return the next number."""


class TrainingMonitor(Protocol):
    """Receives scores, decides when to stop and stores checkpoints, as `sweep.Trial` does."""

    @property
    def restored(self) -> Any:
        """The state of the latest checkpoint, or None if there is none."""

    @property
    def should_stop(self) -> bool:
        """Whether training should stop early."""

    @property
    def improved(self) -> bool:
        """Whether the latest report has the best value of the selected metric."""

    def report(self, step: int, **metrics: float) -> None:
        """Record the `metrics` measured at `step`."""

    def checkpoint(self, state: Callable[[], Any]) -> None:
        """Call `state` and store its result if a checkpoint is due."""


class TrainingResult(NamedTuple):
    """The weights and scores of the best evaluation, with `best_step` and the total `steps`."""

    weights: Weights
    scores: Scores


class ProgressLog:
    """Prints a training run's step, rate and latest scores to stdout, at most every 30 s."""

    INTERVAL_SECONDS = 30

    def __init__(self, first_step: int, steps: int) -> None:
        self._steps, self._last_step, self._last_time = steps, first_step, time.monotonic()
        self.scores: Scores = {}

    def print_step(self, step: int, *, is_final: bool = False) -> None:
        """Print a line for `step` if one is due."""
        seconds = time.monotonic() - self._last_time
        if step > self._last_step and (is_final or seconds >= self.INTERVAL_SECONDS):
            rate = f"{(step - self._last_step) / max(seconds, 1e-9):.4g} steps/s"
            scores = (f"{name} {value:.4g}" for name, value in self.scores.items())
            print(f"step {step}/{self._steps}", rate, *scores, sep=", ", flush=True)
            self._last_step, self._last_time = step, time.monotonic()


def compute_cosine_decay(progress: float) -> float:
    """Return the learning rate factor, which falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def train(
    learner: Learner,
    evaluate: Callable[[], Scores],
    monitor: TrainingMonitor,
    steps: int,
    evaluate_every: int,
) -> TrainingResult:
    """Train `learner` with periodic evaluation, resuming from the monitor's checkpoint if any.

    It prints the step and the latest scores every 30 s, and at the end.

    Args:
        learner: The model, optimiser and data to train.
        evaluate: Returns the scores of the learner's current weights.
        monitor: Receives the scores and checkpoints, and can stop training early.
        steps: The maximum number of steps.
        evaluate_every: The number of steps between evaluations. Step `steps` is evaluated too.

    Returns:
        The weights and scores of the best evaluation. A NaN score stops training, and that
            evaluation is returned instead, so that a diverged trial cannot be selected.
    """
    progress: dict[str, Any] = {"step": 0, "best": None, "diverged": False}

    def run_evaluation() -> None:
        scores = log.scores = evaluate()
        monitor.report(progress["step"], **scores)
        progress["diverged"] = any(math.isnan(score) for score in scores.values())
        if monitor.improved or progress["diverged"] or progress["best"] is None:
            weights = copy.deepcopy(learner.weights())
            progress["best"] = (weights, {**scores, "best_step": progress["step"]})

    if monitor.restored is not None:
        progress = monitor.restored["progress"]
        learner.load_state_dict(monitor.restored["learner"])
    log = ProgressLog(progress["step"], steps)

    while progress["step"] < steps and not (monitor.should_stop or progress["diverged"]):
        start = progress["step"]
        evaluation_step = min(steps, (start // evaluate_every + 1) * evaluate_every)
        if isinstance(learner, MultiStepLearner):
            progress["step"] = learner.run_steps(start, evaluation_step)
        else:
            learner.step(start)
            progress["step"] += 1
        if progress["step"] == evaluation_step:
            run_evaluation()
        log.print_step(progress["step"])
        monitor.checkpoint(lambda: {"progress": progress, "learner": learner.state_dict()})

    if progress["best"] is None:
        run_evaluation()
    log.print_step(progress["step"], is_final=True)
    weights, scores = progress["best"]
    return TrainingResult(weights, {**scores, "steps": progress["step"]})
