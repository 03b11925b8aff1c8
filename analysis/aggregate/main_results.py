"""The stage, metrics and comparisons that a report presents first."""

from dataclasses import replace

from analysis.aggregate.comparisons import Comparison, compare_groups, find_winners, split_groups
from analysis.aggregate.groups import Group
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.versions import VersionConflicts
from analysis.formatting import NumberFormat
from analysis.settings import contains_value, is_same_value

_MAX_DEFAULT_METRIC_COUNT = 4


class MainResults:
    """The main stage and metrics of a study, with the comparisons between that stage's groups.

    Attributes:
        index: The indexed study.
        stage: The name of the main stage.
        groups: Its groups.
        metrics: The names of the main metrics. The conclusion describes the first.
        conditions: The names of the stage's conditions.
        compare: The condition whose values are compared, or None.
        other_conditions: The names of the remaining conditions.
        baseline_name: The display name of the baseline.
        sets: The groups, partitioned by `other_conditions`.
        comparisons: The paired comparisons, by metric.
        directions: The result of `StudyIndex.get_direction`, by metric.
        winners: The winning group of each set that has one, by metric.
        versions: The conflicts between the library versions behind each stage's results.
        formats: The number format, by metric.
    """

    def __init__(self, index: StudyIndex) -> None:
        self.index = index
        self.stage = stage = _choose_stage(index)
        self.groups = index.groups[stage]
        self.metrics = metrics = index.settings.metrics or _choose_metrics(index, stage)
        self.conditions = index.stages[stage].conditions
        self.compare = compare = _choose_compared_condition(index, stage)
        self.other_conditions = [name for name in self.conditions if name != compare]
        self.baseline_name = index.names.format_condition(compare or "", index.settings.baseline)
        self.sets = split_groups(self.groups, compare)
        self.comparisons = {m: compare_groups(index, self.sets, compare, m) for m in metrics}
        self.directions = {m: index.get_direction(stage, m) for m in metrics}
        self.winners = {m: find_winners(index, self.sets, m, self.directions[m]) for m in metrics}
        self.versions = VersionConflicts(index)
        self.formats = {m: index.choose_number_format(stage, m) for m in metrics}

    def format_group(self, group: Group) -> str:
        """Format the compared condition of `group`, or return the stage's name if it has none."""
        if self.compare is None or self.compare not in group.conditions:
            return self.stage
        return self.index.names.format_condition(self.compare, group.conditions[self.compare])

    def is_contrast(self, comparison: Comparison) -> bool:
        """Return whether `comparison` subtracts a group other than the baseline."""
        value = comparison.reference.conditions[self.compare or ""]
        return not is_same_value(value, self.index.settings.baseline)

    def format_comparison(self, comparison: Comparison) -> str:
        """Format the group of `comparison`, followed by the reference group for a contrast."""
        name, reference = map(self.format_group, (comparison.group, comparison.reference))
        return f"{name} against {reference}" if self.is_contrast(comparison) else name

    def describe_reference(self, metric: str) -> str:
        """Return the phrase that says which group the comparisons of `metric` subtract."""
        has_contrasts = any(map(self.is_contrast, self.comparisons[metric]))
        return self.baseline_name + (", unless another is named" if has_contrasts else "")

    def choose_difference_format(self, metric: str) -> NumberFormat:
        """Return the format of `metric`, with more decimals if differences would round to zero."""
        if (number_format := self.formats[metric]).is_fixed:
            return number_format
        means = (comparison.test.mean for comparison in self.comparisons[metric])
        decimals = NumberFormat.from_values(means, 1, number_format.scale).decimals
        return replace(number_format, decimals=max(number_format.decimals, decimals))


def _choose_stage(index: StudyIndex) -> str:
    """Return the configured stage, or else the last of those that best match the settings.

    A stage whose choice another one runs again only tunes, so its values are never the results.
    """
    settings = index.settings
    if settings.stage is not None:
        return settings.stage
    needs_comparison = settings.compare is not None or settings.baseline is not None
    # A configured metric that no stage has returned yet most likely belongs to the last stage.
    is_metric_pending = bool(settings.metrics) and not index.study.finished

    def has_results(stage: str) -> bool:
        """Return whether `stage` has metrics, or runs a chosen setting and still waits for them."""
        is_final = index.stages[stage].params_from is not None
        return bool(index.metrics[stage]) or (
            is_final and not any(t.status == "done" for t in index.trials[stage])
        )

    def compute_rank(stage: str) -> tuple[bool, ...]:
        return (
            needs_comparison and _choose_compared_condition(index, stage) is not None,
            bool(settings.metrics) and settings.metrics[0] in index.metrics[stage],
            is_metric_pending or has_results(stage),
            not index.runs_once(stage),
        )

    tuning_stages = {stage.params_from for stage in index.study.stages}
    return max(
        (name for name in reversed(index.stages) if name not in tuning_stages), key=compute_rank
    )


def _choose_metrics(index: StudyIndex, stage: str) -> list[str]:
    """Return the stage's selection metric, then those with a known direction, then the others."""
    metrics, select_metric = index.metrics[stage], index.stages[stage].select_metric
    ranked = sorted(metrics, key=lambda m: (m != select_metric, index.get_direction(stage, m) == 0))
    return ranked[:_MAX_DEFAULT_METRIC_COUNT]


def _choose_compared_condition(index: StudyIndex, stage: str) -> str | None:
    settings, names, groups = index.settings, index.stages[stage].conditions, index.groups[stage]
    if settings.compare is not None:
        return settings.compare if settings.compare in names else None
    if settings.baseline is not None:
        names = [
            n
            for n in names
            if contains_value((g.conditions.get(n) for g in groups), settings.baseline)
        ]
    return names[-1] if names else None
