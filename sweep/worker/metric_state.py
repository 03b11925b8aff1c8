"""The state that a trial's reports add up to: latest values, early stopping and curve thinning."""

from dataclasses import dataclass, field
from typing import Any, Self

from sweep.state.report_summary import DENSE_REPORT_COUNT, ReportSummary
from sweep.store.messages import Metrics, ReportsRecord
from sweep.study.schema import Select, Stop


@dataclass
class MetricState(ReportSummary):
    """The state derived from a trial's reports. Each checkpoint stores it under these names."""

    reports: int = 0
    step: float | None = None
    improved: bool = False
    ending: str | None = None
    """Why the trial should stop: `patience`, `diverged`, or `stopped` by a scheduler."""
    unsent_steps: dict[str, float] = field(default_factory=dict)
    """The step of each value in `latest` that has not been sent to the curves."""
    is_partial: bool = False
    """It continues a format 1 checkpoint, which lacks most fields of the summary."""

    @classmethod
    def from_checkpoint(cls, fields: dict[str, Any]) -> Self:
        """Return the state whose `fields` a checkpoint has stored."""
        fields = {"is_partial": True} | fields
        return cls(**fields)

    def add_report(
        self, step: float, metrics: Metrics, select: Select | None, stop: Stop | None
    ) -> bool:
        """Apply one report, and return whether it is due to be sent to the curves."""
        self.reports += 1
        self.unsent_steps |= dict.fromkeys(metrics, step)
        self.add_values(step, metrics, select)
        if select and select.metric in metrics:
            self.improved = self.waited == 0
            if select.metric in self.nan_metrics:
                self.ending = "diverged"
            elif stop and stop.patience and self.waited >= stop.patience:
                self.ending = self.ending or "patience"
        counts = (self.counts[name] for name in metrics)
        return any(count % 2 ** (count // DENSE_REPORT_COUNT).bit_length() == 0 for count in counts)

    def build_record(self, *, has_returned_dict: bool) -> ReportsRecord:
        """Return what a result stores of this state."""
        record: ReportsRecord = {}
        if not has_returned_dict:
            record["best"] = self.find_best_changes(self.latest)
        if self.nan_metrics:
            record["nan"] = self.nan_metrics
        if self.longest_wait:
            record["wait"] = self.longest_wait
        if self.is_partial:
            record["partial"] = True
        return record
