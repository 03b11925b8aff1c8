"""Read a stored result under a stage's present `select` and `stop`, which may not be its own.

A result's `reports` answer this if it ran with the same `select`. Otherwise, and in format 1, its
curves do, unless they were thinned. What neither answers is computed again.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from sweep.state.curves import iter_points
from sweep.state.history import History
from sweep.state.job_state import Attempt
from sweep.state.report_summary import DENSE_REPORT_COUNT, ReportSummary
from sweep.store.job_config import StageConfig
from sweep.store.messages import Metrics
from sweep.store.study_plan import StagePlan
from sweep.study.schema import Select


@dataclass(slots=True)
class Reading:
    """A result as a new run under the stage's present `select` would give it."""

    metrics: Metrics
    is_diverged: bool


@dataclass
class _CurveSummary(ReportSummary):
    """The summary of one trial's stored curves."""

    last_report: Metrics = field(default_factory=dict)
    unnumbered_count: int = 0
    """The number of points in format 1, which thins by the count of all reports."""

    def is_thinned(self, *names: str) -> bool:
        """Return whether reports of one of the metrics `names` may be missing."""
        counts = (max(self.counts[n], self.unnumbered_count) for n in names if n in self.counts)
        return any(count >= DENSE_REPORT_COUNT for count in counts)

    def ends_with(self, metrics: Metrics) -> bool:
        """Return whether `metrics` can be the last reported values."""
        known = self.last_report if self.is_thinned(*self.latest) else self.latest
        has_same_names = metrics.keys() - {"returned"} == self.latest.keys() - {"returned"}
        return has_same_names and all(repr(metrics.get(n)) == repr(v) for n, v in known.items())


def get_patience(stage: StagePlan | StageConfig) -> int | None:
    """Return the `stop.patience` of `stage`, if it has one."""
    return stage.stop.patience if stage.stop else None


def _get_objective(stage: StagePlan | StageConfig) -> tuple[str, str] | None:
    return (stage.select.metric, stage.select.mode) if stage.select else None


def _get_config(result: Attempt) -> StageConfig:
    return result.job.config.stages[result.stage]


class ResultReader:
    """Reads the results of one `History`. It reads curves only if a result requires it."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._summaries: dict[tuple[Attempt, Select], _CurveSummary] = {}

    def read_result(self, result: Attempt, stage: StagePlan) -> Reading | None:
        """Return `result` under the `select` of `stage`; None if the trial must run again."""
        metrics, select = result.metrics or {}, stage.select
        if select is None or result.ending == "diverged":
            return Reading(metrics, result.ending == "diverged")
        if (is_diverged := self._was_nan(result, select)) is None:
            return None
        if is_diverged or select.at != "best":
            return Reading(metrics, is_diverged)
        if (changes := self._find_best_changes(result, stage, select)) is None:
            return None
        return Reading(metrics | changes if changes else metrics, is_diverged=False)

    def holds_for_patience(self, result: Attempt, stage: StagePlan) -> bool:
        """Return whether `result` is what the trial gives with the `stop.patience` of `stage`."""
        limits = {get_patience(_get_config(result)), get_patience(stage)}
        if len(limits) == 1 or stage.select is None:
            return True
        if result.reports is not None and "partial" not in result.reports:
            longest_wait = result.reports.get("wait", 0)
        else:
            summary, metric = self._summarise_curves(result, stage.select), stage.select.metric
            if metric not in summary.counts or summary.is_thinned(metric):
                return False
            longest_wait = summary.longest_wait
        return all(longest_wait < (limit or math.inf) for limit in limits)

    def _was_nan(self, result: Attempt, select: Select) -> bool | None:
        """Return whether the selected metric was reported as NaN; None if that is unknown."""
        own_select = _get_config(result).select
        if own_select and own_select.metric == select.metric:
            return False  # Its ending would be `diverged`.
        if result.reports is not None and "partial" not in result.reports:
            return select.metric in result.reports.get("nan", ())
        summary = self._summarise_curves(result, select)
        if select.metric in summary.nan_metrics:
            return True
        return None if summary.is_thinned(select.metric) else False

    def _find_best_changes(
        self, result: Attempt, stage: StagePlan, select: Select
    ) -> Metrics | None:
        """Return the metrics of `result` that differ at its best step; None if they are unknown."""
        reports, metrics = result.reports, result.metrics or {}
        if reports is not None:
            is_same = _get_objective(_get_config(result)) == _get_objective(stage)
            if "best" not in reports:
                return {}
            if is_same and "partial" not in reports:
                return self._include_earlier_attempts(result, select, reports["best"])
        summary = self._summarise_curves(result, select)
        # Format 1 does not record whether the function returned a dict, which would count instead.
        may_have_returned = reports is None and not stage.returns_nothing
        if not summary.ends_with(metrics):
            has_lost_curves = not summary.latest and result.step is not None
            return {} if may_have_returned and not has_lost_curves else None
        changes = summary.find_best_changes(metrics)
        is_unknown = summary.is_thinned(*summary.latest) or (may_have_returned and changes)
        return None if is_unknown else changes

    def _include_earlier_attempts(
        self, result: Attempt, select: Select, changes: Metrics
    ) -> Metrics:
        """Return `changes`, or those of a better report of an earlier attempt.

        A trial that continues from a file of its own starts with an empty summary.
        """
        attempts, metrics = self._history.trials[result.trial_id].attempts, result.metrics or {}
        if len(attempts) > 1 and result.restored_report_count is None:
            summary, score = (
                self._summarise_curves(result, select),
                (metrics | changes)[select.metric],
            )
            if isinstance(score, int | float) and summary.best < select.to_loss(score):
                return summary.find_best_changes(metrics)
        return changes

    def _summarise_curves(self, result: Attempt, select: Select) -> _CurveSummary:
        """Return the summary of the curves of `result`. One read summarises every result."""
        if (result, select) not in self._summaries:
            trials = self._history.trials
            summaries: defaultdict[str, _CurveSummary] = defaultdict(_CurveSummary)
            for trial_id, points in iter_points(self._history):
                if trial_id in trials and len(trials[trial_id].attempts) > 1:
                    # Format 1 keeps the reports that a resumed attempt has repeated.
                    keys = ((p.get("number"), p["step"], *p["metrics"]) for p in points)
                    points = list(dict(zip(keys, points, strict=True)).values())
                summary = summaries[trial_id]
                for point in points:
                    summary.add_values(point["step"], point["metrics"], select)
                    summary.last_report = point["metrics"]
                    summary.unnumbered_count += "number" not in point
            for attempt in filter(None, [result, *(trial.result for trial in trials.values())]):
                self._summaries[attempt, select] = summaries[attempt.trial_id]
        return self._summaries[result, select]
