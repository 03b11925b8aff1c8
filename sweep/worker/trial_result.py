"""A trial's result, from the value that its stage function has returned."""

import math
from collections.abc import Mapping
from typing import Any

from sweep.store.messages import AttemptResult, Metrics
from sweep.study.schema import Select
from sweep.worker.metric_state import MetricState
from sweep.worker.metric_values import split_metrics


def split_returned(
    returned: Any, state: MetricState, select: Select | None
) -> tuple[Metrics, dict[str, Any]]:
    """Return the result's metrics, and the other values of `returned`, which go to a file."""
    if isinstance(returned, Mapping):
        metrics, others = split_metrics(returned)
    else:
        metrics, others = split_metrics({} if returned is None else {"returned": returned})
        metrics = state.latest | metrics
    if select and select.metric in others and others[select.metric] is None:
        metrics[select.metric] = math.nan
    return metrics, {name: value for name, value in others.items() if value is not None}


def build_result(
    returned: Any, metrics: Metrics, state: MetricState, select: Select | None
) -> AttemptResult:
    """Return the result with `metrics`. It is invalid if it lacks the metric of `select`."""
    if select and not isinstance(metrics.get(select.metric), int | float):
        error = (
            f"select names the metric {select.metric}, but the stage returned no such "
            f"number; it returned {', '.join(metrics) or 'nothing':.300}"
        )
        return {"outcome": "invalid", "error": error}
    ending = state.ending if state.ending in ("diverged", "stopped") else "done"
    reports = state.build_record(has_returned_dict=isinstance(returned, Mapping))
    return {"outcome": "done", "metrics": metrics, "ending": ending, "reports": reports}
