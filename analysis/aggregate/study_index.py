"""Queries on a study's records, shared by the tables, figures and renderers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analysis.aggregate.groups import Group, build_groups, list_sweeps
from analysis.aggregate.values import flatten_params, list_numeric_metrics, to_finite_float
from analysis.formatting import DisplayNames, NumberFormat
from analysis.records import Seed, Study, Trial
from analysis.settings import Filter, contains_value
from analysis.statistics import Summary, summarise_values

MISSING: Any = object()
"""The sentinel that `StudyIndex.find_value` returns for a name that a trial does not have."""


@dataclass(frozen=True)
class MetricSeries:
    """The values of one metric for one group, in the order of its stage's seeds."""

    group: Group
    values: NDArray[np.float64]
    """The value of each seed's selected trial, or NaN."""
    instruments: Sequence[Any]
    """The instrument that measured each value, or None."""
    gaps: Mapping[Seed, str]
    """For each seed without a value, the reason."""
    provisional_seeds: Sequence[Seed]
    summary: Summary

    @property
    def is_mixed(self) -> bool:
        """Whether the values were measured by more than one instrument."""
        return len(set(self.instruments) - {None}) > 1


def _choose_percent_metrics(study: Study) -> set[str]:
    if (percent := study.report.percent) is not True:
        return set(percent or ())
    items = [(n, to_finite_float(v)) for trial in study.trials for n, v in trial.metrics.items()]
    return {n for n, v in items if 0 <= v <= 1} - {n for n, v in items if v < 0 or v > 1}


class StudyIndex:
    """A study's records, indexed by stage and group.

    Attributes:
        study: The records.
        settings: The study's report settings.
        names: The formatter that applies the study's labels.
        stages: The stages by name.
        seeds: The seeds of each stage.
        groups: The groups of each stage.
        trials: The trials of each stage.
        metrics: The names of the numeric metrics that each stage has returned.
        percent_metrics: The names of the metrics that are shown multiplied by 100.
        get_series: Returns the `MetricSeries` of a group and a metric name, computed once.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.settings = study.report
        self.stages = {stage.name: stage for stage in study.stages}
        self.seeds = {stage.name: stage.seeds or study.seeds for stage in study.stages}
        self.groups = build_groups(study)
        self.trials = {name: [t for t in study.trials if t.stage == name] for name in self.stages}
        self.metrics = {
            name: list_numeric_metrics(t.metrics for t in self.trials[name]) for name in self.stages
        }
        self.percent_metrics = _choose_percent_metrics(study)
        labels = {name: study.report.labels.get(name, name) for name in self.percent_metrics}
        labels = {name: text if "%" in text else f"{text} (%)" for name, text in labels.items()}
        self.names = DisplayNames(study.report.labels | labels)
        self.get_series = cache(self._compute_series)
        self._positions = {name: position for position, name in enumerate(self.stages)}
        self._trials_by_id = {trial.id: trial for trial in study.trials}
        self._params_by_id = {trial.id: flatten_params(trial.params) for trial in study.trials}
        # By object identity: a shared trial has a record per sweep, and only some may be selected.
        sweeps = [sweep for groups in self.groups.values() for sweep in list_sweeps(groups)]
        self._selected = {id(t) for s in sweeps for t in s.trials if t.id == s.record.selected}

    def runs_once(self, stage: str) -> bool:
        """Return whether `stage` runs once for all seeds."""
        return list(self.seeds[stage]) == [None]

    def is_selected(self, trial: Trial) -> bool:
        """Return whether `trial` is the selected trial of its sweep."""
        return id(trial) in self._selected

    def _compute_series(self, group: Group, metric: str) -> MetricSeries:
        values = np.full(len(group.stage_seeds), math.nan)
        instruments: list[Any] = [None] * len(values)
        gaps, provisional_seeds = {}, []
        for seed_index, seed in enumerate(group.stage_seeds):
            trial = group.sweeps[seed].selected if seed in group.sweeps else None
            if trial is None or math.isnan(value := to_finite_float(trial.metrics.get(metric))):
                if trial or seed in group.sweeps or seed in group.seeds:
                    gaps[seed] = group.get_gap_reason(seed)
                continue
            values[seed_index], instruments[seed_index] = value, self.get_instrument(trial, metric)
            if group.sweeps[seed].is_provisional:
                provisional_seeds.append(seed)
        summary = summarise_values(values, self.settings.ddof, self.settings.confidence)
        return MetricSeries(group, values, instruments, gaps, provisional_seeds, summary)

    def choose_number_format(self, stage: str, metric: str) -> NumberFormat:
        """Return the format that suits the means of `metric` over the groups of `stage`."""
        means = (self.get_series(group, metric).summary.mean for group in self.groups[stage])
        return self.create_number_format(metric, means)

    def create_number_format(self, metric: str, values: Iterable[float]) -> NumberFormat:
        """Return the format that the settings give `metric`, or else one that suits `values`."""
        digits, scale = self.settings.digits, 100 if metric in self.percent_metrics else 1
        decimals = digits.get(metric) if isinstance(digits, dict) else digits
        if decimals is None:
            return NumberFormat.from_values(values, scale=scale)
        return NumberFormat(decimals, scale, is_fixed=True)

    def list_lineage(self, trial: Trial) -> list[Trial]:
        """Return `trial`, then the selected trials of its ancestors from the last stage on."""
        # The inputs from a gathered stage are named `STAGE[INDEX]`.
        names = sorted(
            trial.inputs, key=lambda name: -self._positions.get(name.partition("[")[0], 0)
        )
        return [trial, *filter(None, (self._trials_by_id.get(trial.inputs[n]) for n in names))]

    def get_instrument(self, trial: Trial, metric: str) -> float | str | None:
        """Return the instrument that measured `metric`, or None if `measured_by` names none."""
        name = self.settings.measured_by.get(metric)
        return None if name is None else trial.metrics.get(name)

    def get_direction(self, stage: str, metric: str) -> int:
        """Return 1 if higher values of `metric` are better, -1 if lower ones are, else 0.

        The `better` setting takes precedence, then the `select` of `stage`, then the `select` of
        the other stages if they agree.
        """
        if metric in self.settings.better:
            return 1 if self.settings.better[metric] == "higher" else -1
        modes = {s.name: s.select_mode for s in self.study.stages if s.select_metric == metric}
        candidates = {modes[stage]} if stage in modes else set(modes.values())
        return 1 if candidates == {"max"} else -1 if candidates == {"min"} else 0

    def get_params(self, trial: Trial) -> dict[str, Any]:
        """Return the parameters of `trial` by dotted name."""
        return self._params_by_id[trial.id]

    def find_value(self, trial: Trial, name: str) -> Any:
        """Return the value of `name` for `trial`, or `MISSING`.

        The search order is conditions, `seed`, the trial's parameters, then those of its ancestors
        from the last stage to the first.
        """
        if name in trial.conditions:
            return trial.conditions[name]
        if name == "seed":
            return trial.seed
        for source in self.list_lineage(trial):
            for values in (source.point, self.get_params(source)):
                if name in values:
                    return values[name]
        return MISSING

    def filter_trials(self, stage: str, where: Filter, only_selected: bool) -> list[Trial]:
        """Return the trials of `stage` that have one of the values in `where` for each name."""
        accepted = {name: v if isinstance(v, list) else [v] for name, v in where.items()}
        return [
            trial
            for trial in self.trials.get(stage, [])
            if (self.is_selected(trial) or not only_selected)
            and all(contains_value(v, self.find_value(trial, n)) for n, v in accepted.items())
        ]
