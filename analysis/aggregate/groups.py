"""Grouping of a study's trials by stage, conditions and seed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from analysis.aggregate.values import make_conditions_key
from analysis.records import Seed, Study, SweepRecord, Trial


@dataclass
class Sweep:
    """The trials of one `SweepRecord`, and the one selected among them."""

    record: SweepRecord
    trials: list[Trial] = field(default_factory=list)
    selected: Trial | None = None
    is_provisional: bool = False
    """Whether the selected trial, or one of its inputs, was selected from an incomplete sweep."""

    @property
    def is_complete(self) -> bool:
        """Whether the sweep has ended, with a result from each of its trials."""
        return self.record.complete and self.record.state == "done"


@dataclass(eq=False)
class Group:
    """The sweeps of one stage at one value of each condition: a row of the report."""

    conditions: Mapping[str, Any]
    seeds: Sequence[Seed]
    """The seeds on which it should have a result."""
    stage_seeds: Sequence[Seed]
    """The seeds of all groups of its stage, which differ between compared runs."""
    sweeps: dict[Seed, Sweep] = field(default_factory=dict)
    """The sweeps by seed."""

    def is_applicable(self, metric: str) -> bool:
        """Return whether a selected trial has `metric`, or none has returned any metric yet."""
        metrics = [sweep.selected.metrics for sweep in self.sweeps.values() if sweep.selected]
        return not any(metrics) or any(metric in values for values in metrics)

    def get_gap_reason(self, seed: Seed) -> str:
        """Return the reason to print if `seed` has no value, such as `failed` or `running`."""
        sweep = self.sweeps.get(seed)
        if sweep is None:
            return "missing" if seed in self.seeds else "not planned"
        if sweep.trials and all(trial.status == "diverged" for trial in sweep.trials):
            return "diverged"
        if sweep.trials and all(trial.status == "cancelled" for trial in sweep.trials):
            return "cancelled"
        return "no value" if sweep.record.state == "done" else sweep.record.state


def build_groups(study: Study) -> dict[str, list[Group]]:
    """Return the groups of each stage of `study`, in the order of `study.sweeps`."""
    groups: dict[str, dict[Any, Group]] = {stage.name: {} for stage in study.stages}
    own_seeds = {stage.name: stage.seeds for stage in study.stages if stage.seeds}
    for record in study.sweeps:
        key = make_conditions_key(record.conditions)
        run = record.conditions[study.run_condition] if study.run_condition else ""
        seeds = own_seeds.get(record.stage, study.seeds)
        group = Group(record.conditions, study.run_seeds.get(run, study.seeds), seeds)
        groups[record.stage].setdefault(key, group).sweeps[record.seed] = Sweep(record)
    for group in (group for stage in own_seeds for group in groups[stage].values()):
        group.seeds = list(group.sweeps)
    for trial in study.trials:
        sweep = groups[trial.stage][make_conditions_key(trial.conditions)].sweeps[trial.seed]
        sweep.trials.append(trial)
        if trial.id == sweep.record.selected:
            sweep.selected = trial
    _mark_provisional(list_sweeps(group for by_key in groups.values() for group in by_key.values()))
    return {stage: list(by_key.values()) for stage, by_key in groups.items()}


def list_sweeps(groups: Iterable[Group]) -> list[Sweep]:
    """Return the sweeps of all `groups`."""
    return [sweep for group in groups for sweep in group.sweeps.values()]


def _mark_provisional(sweeps: Sequence[Sweep]) -> None:
    incomplete_records: dict[str, list[SweepRecord]] = defaultdict(list)
    for sweep in sweeps:
        if sweep.record.selected and not sweep.is_complete:
            incomplete_records[sweep.record.selected].append(sweep.record)
    for sweep in sweeps:
        if trial := sweep.selected:
            # Cells may share a trial id, so only those with compatible conditions count.
            sweep.is_provisional = any(
                all(trial.conditions.get(name, v) == v for name, v in record.conditions.items())
                for trial_id in (trial.id, *trial.inputs.values())
                for record in incomplete_records.get(trial_id, ())
            )
