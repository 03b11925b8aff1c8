"""What a trial's reports add up to. A job computes it, and a reader can replay it from curves."""

import math
from dataclasses import dataclass, field

from sweep.store.messages import Metrics
from sweep.study.schema import Select

DENSE_REPORT_COUNT = 256
"""The curves have all of a metric's reports up to this count. The share halves as it doubles."""


@dataclass
class ReportSummary:
    """The latest and the best of a trial's reports. Checkpoints store it under these names."""

    latest: Metrics = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """The number of reports of each metric."""
    best: float = math.inf
    """The lowest `Select.to_loss` of the selected metric."""
    best_step: float | None = None
    best_metrics: Metrics = field(default_factory=dict)
    """Each metric's latest value at the end of `best_step`."""
    waited: int = 0
    """The number of reports of the selected metric since the best one."""
    longest_wait: int = 0
    """The maximum of `waited`. A greater `stop.patience` would not have stopped the trial."""
    nan_metrics: list[str] = field(default_factory=list)
    """The metrics that were ever NaN."""

    def add_values(self, step: float, metrics: Metrics, select: Select | None) -> None:
        """Apply one report of `metrics` at `step`."""
        self.latest |= metrics
        for name, value in metrics.items():
            self.counts[name] = self.counts.get(name, 0) + 1
            if isinstance(value, float) and math.isnan(value) and name not in self.nan_metrics:
                self.nan_metrics.append(name)
        if select and isinstance(score := metrics.get(select.metric), int | float):
            if (loss := select.to_loss(score)) < self.best:
                self.best, self.best_step, self.waited = loss, step, 0
                self.best_metrics = dict(self.latest)
            else:
                self.waited += 1
                self.longest_wait = max(self.longest_wait, self.waited)
        elif step == self.best_step and not self.waited:
            self.best_metrics |= metrics

    def find_best_changes(self, metrics: Metrics) -> Metrics:
        """Return the values at the best step that differ from the last reported `metrics`."""
        items = self.best_metrics.items()
        return {name: value for name, value in items if repr(value) != repr(metrics.get(name))}
