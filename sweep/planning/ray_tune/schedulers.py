"""Validate a stage's scheduler, and ask it whether a trial stops."""

from typing import Any, NamedTuple

from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, TrialScheduler

from sweep.errors import StudyKeyError
from sweep.planning.ray_tune.algorithms import (
    STEP,
    build_from_settings,
    get_missing_objective,
    pack_object,
    seed_global_generators,
    unpack_object,
)
from sweep.study.schema import Select

GRACE_SHARE = 0.2
"""ASHA's default `grace_period` as a share of a trial's length, from `benchmarks/asha.py`."""
_UNLIMITED_STEP = 10**15


def _create_asha(
    max_t: float | None = None,
    grace_period: float | None = None,
    reduction_factor: float = 4,
    brackets: int = 1,
) -> ASHAScheduler:
    """Create ASHA. If neither `max_t` nor `grace_period` is given, its time unit is relative."""
    is_relative = max_t is None and grace_period is None
    if grace_period is None:
        grace_period = 1 if max_t is None else GRACE_SHARE * max_t
    settings: dict[str, Any] = {"grace_period": grace_period, "reduction_factor": reduction_factor}
    settings["max_t"] = _UNLIMITED_STEP if max_t is None else max_t
    scheduler = ASHAScheduler(STEP, brackets=brackets, **settings)
    vars(scheduler)["has_relative_time"] = is_relative
    return scheduler


def _has_relative_time(scheduler: TrialScheduler) -> bool:
    """Return whether the time unit of `scheduler` is `GRACE_SHARE` of a trial's length."""
    return bool(vars(scheduler).get("has_relative_time"))


def _create_median_rule(
    grace_period: float = 1, min_samples_required: int = 3
) -> MedianStoppingRule:
    return MedianStoppingRule(STEP, None, None, grace_period, min_samples_required)


_SCHEDULERS = {"asha": _create_asha, "median": _create_median_rule}
"""The factory of each name that `scheduler` accepts. Its parameters are the settings."""


def read_scheduler(raw_value: Any, select: Select, key: str) -> str:
    """Validate the `scheduler` value at the study key `key`, and return the packed scheduler."""
    if isinstance(raw_value, str | dict):
        raw_value = build_from_settings(raw_value, _SCHEDULERS, key)
    is_pausing = isinstance(raw_value, MedianStoppingRule) and not raw_value._hard_stop
    if is_pausing or not isinstance(raw_value, ASHAScheduler | MedianStoppingRule):
        raise StudyKeyError(
            key,
            f"{type(raw_value).__name__} cannot be used: trials can be stopped but not paused. "
            "Use ASHAScheduler, or MedianStoppingRule with hard_stop",
        )
    scheduler = unpack_object(pack_object(raw_value))
    scheduler.set_search_properties(**get_missing_objective(scheduler, select, key))
    return pack_object(scheduler)


def list_milestones(packed: str) -> list[float] | None:
    """Return the steps at which the scheduler `packed` can stop a trial; None for any step."""
    scheduler = unpack_object(packed)
    if not isinstance(scheduler, ASHAScheduler) or _has_relative_time(scheduler):
        return None
    rungs = {step for bracket in scheduler._brackets for step, _ in bracket._rungs}
    return sorted(rungs | {scheduler._max_t})


class _TrialStub(NamedTuple):
    """The part of Tune's `Trial` that a scheduler uses."""

    trial_id: str


class SchedulerAdapter:
    """A deterministic wrapper of a Tune scheduler, which also acts as its Tune controller.

    Args:
        packed: The scheduler from `read_scheduler`.
        trial_length: The last step of a finished trial, or 0. A scheduler that `needs_length`
            stops no trial without it.
    """

    def __init__(self, packed: str, trial_length: float = 0) -> None:
        self._scheduler: TrialScheduler = unpack_object(packed)
        self.needs_length, self.trial_length = _has_relative_time(self._scheduler), trial_length
        self._trial_ids: set[str] = set()

    def get_live_trials(self) -> list[Any]:
        """Return no trials, so that the median rule never pauses one in favour of another."""
        return []

    def should_stop(self, trial_id: str, step: float, value: float) -> bool:
        """Report `value` at `step` to the scheduler, and return whether the trial stops."""
        if self.needs_length:
            if self.trial_length <= 0:
                return False
            step = round(step / (GRACE_SHARE * self.trial_length), 9)
        scheduler: Any = self._scheduler
        trial = _TrialStub(trial_id)
        if trial_id not in self._trial_ids:
            with seed_global_generators(len(self._trial_ids)):  # ASHA draws a bracket.
                scheduler.on_trial_add(self, trial)
            self._trial_ids.add(trial_id)
        if isinstance(scheduler, MedianStoppingRule):
            # Among a changed study's trials, a replay can stop a trial that in fact continued.
            scheduler._stopped_trials.discard(trial)
        result = {scheduler._time_attr: step, scheduler.metric: value}
        return bool(scheduler.on_trial_result(self, trial, result) == TrialScheduler.STOP)
