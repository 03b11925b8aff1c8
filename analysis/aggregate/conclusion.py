"""The sentences that summarise the main results, limited to what the tests support."""

import math

from analysis.aggregate.comparisons import Comparison, ComparisonSet
from analysis.aggregate.main_results import MainResults
from analysis.formatting import format_count, format_list
from analysis.statistics import MAX_SEED_COUNT

_MAX_ITEM_COUNT = 5


def format_conclusion(results: MainResults) -> str:
    """Return the report's opening paragraph, which describes the first main metric."""
    index = results.index
    series = [index.get_series(group, m) for m in results.metrics[:1] for group in results.groups]
    if not any(s.summary.n for s in series):
        name = index.names(results.metrics[0]) if results.metrics else "a numeric metric"
        suffix = "" if index.study.finished else " yet"
        return f"No selected trial of stage {results.stage} has returned {name}{suffix}."
    metric = results.metrics[0]
    tested = [comparison for comparison in results.comparisons[metric] if comparison.test.n > 1]
    baseline_tests = [comparison for comparison in tested if not results.is_contrast(comparison)]
    if not baseline_tests:
        sentences = _describe_means(results, metric)
    elif any(comparison.is_significant for comparison in baseline_tests):
        sentences = _describe_differences(results, metric, baseline_tests)
    else:
        sentences = _describe_null_result(results, metric, baseline_tests)
    contrasts = list(filter(results.is_contrast, tested))[:_MAX_ITEM_COUNT]
    sentences += [_describe_contrast(results, metric, contrast) for contrast in contrasts]
    sentences += _describe_winners(results, metric)
    if any(s.gaps or s.provisional_seeds for s in series):
        sentences.append("These results are incomplete.")
    return f"{index.names(metric)}: {' '.join(sentences)}"


def describe_pairing(comparisons: list[Comparison]) -> str:
    """Return the phrase that says whether `comparisons` are paired by seed."""
    if all(comparison.test.is_paired for comparison in comparisons):
        return "paired by seed"
    if any(comparison.test.is_paired for comparison in comparisons):
        return "paired by seed where the seeds agree"
    return "unpaired because the seeds differ"


def describe_outcome(comparison: Comparison, direction: int) -> str:
    """Return the test outcome as text. `direction` is the result of `StudyIndex.get_direction`."""
    test = comparison.test
    if test.n < 2:
        return "not comparable" if comparison.incomparable_count else "too few seeds"
    if not comparison.is_significant:
        if test.std > 0:
            return "no detectable difference"
        return "equal on every seed" if test.mean == 0 else "constant, too few seeds"
    if direction == 0:
        return "higher" if test.mean > 0 else "lower"
    return "better" if test.mean * direction > 0 else "worse"


def format_required_seeds(comparison: Comparison) -> str:
    """Format the required seed count, or return `""` if it is unknown or no more are required."""
    if comparison.is_significant or math.isnan(comparison.required_seeds):
        return ""
    if math.isinf(comparison.required_seeds):
        return f"> {MAX_SEED_COUNT}"
    return str(max(int(comparison.required_seeds), comparison.test.n + 1))


def _describe_differences(results: MainResults, metric: str, tested: list[Comparison]) -> list[str]:
    number_format = results.choose_difference_format(metric)
    significant = [comparison for comparison in tested if comparison.is_significant]
    amounts: dict[str, list[str]] = {}
    for comparison in significant:
        outcome = describe_outcome(comparison, results.directions[metric])
        claim = f"{results.format_group(comparison.group)} is {outcome} than"
        amount = number_format.format_number(abs(comparison.test.mean))
        suffix = _format_set_suffix(results, comparison.comparison_set)
        amounts.setdefault(f"{claim} {results.baseline_name}", []).append(f"by {amount}{suffix}")
    clauses = [f"{claim} {format_list(items, _MAX_ITEM_COUNT)}" for claim, items in amounts.items()]
    if len(clauses) > _MAX_ITEM_COUNT:
        omitted_count = len(clauses) - _MAX_ITEM_COUNT + 1
        clauses[-omitted_count:] = [f"{omitted_count:,} more differ from it"]
    sentences = [f"{describe_pairing(tested)}, {'; '.join(clauses)}."]
    if other_count := len(tested) - len(significant):
        subject = "comparison shows" if other_count == 1 else f"{other_count:,} comparisons show"
        sentences.append(f"The other {subject} no detectable difference.")
    return sentences


def _describe_null_result(results: MainResults, metric: str, tested: list[Comparison]) -> list[str]:
    scope = f" in any of {len(tested):,} comparisons" if len(tested) > 1 else ""
    pairing = describe_pairing(tested)
    sentences = [f"no detectable difference from {results.baseline_name}{scope}, {pairing}."]
    largest = max(tested, key=lambda comparison: abs(comparison.test.mean))
    if largest.test.mean != 0:
        amount = results.choose_difference_format(metric).format_number(largest.test.mean, True)
        seeds = format_required_seeds(largest)
        seeds = f"about {seeds}" if seeds.isdigit() else seeds.replace(">", "more than")
        suffix = _format_set_suffix(results, largest.comparison_set)
        advice = f"; if it is real, detecting it requires {seeds} seeds" if seeds else ""
        sentences.append(
            f"The {'largest ' if len(tested) > 1 else ''}difference is {amount} for "
            f"{results.format_group(largest.group)}{suffix} ({format_count(largest.test.n, 'seed')}"
            f", corrected p = {largest.adjusted_p:.3f}){advice}."
        )
    return sentences


def _describe_contrast(results: MainResults, metric: str, contrast: Comparison) -> str:
    amount = results.choose_difference_format(metric).format_number(contrast.test.mean, signed=True)
    suffix = _format_set_suffix(results, contrast.comparison_set)
    outcome = describe_outcome(contrast, results.directions[metric])
    return f"For {results.format_comparison(contrast)}{suffix}: {amount}, {outcome}."


def _describe_winners(results: MainResults, metric: str) -> list[str]:
    wins: dict[str, list[str]] = {}
    for comparison_set, group in results.winners[metric].items():
        # With two groups, the comparison with the baseline already names the winner.
        if len(comparison_set.groups) > 2 or not results.comparisons[metric]:
            suffix = _format_set_suffix(results, comparison_set).strip()
            wins.setdefault(results.format_group(group), []).append(suffix)
    items = [f"{name} {format_list(sets, _MAX_ITEM_COUNT)}".strip() for name, sets in wins.items()]
    return [f"Better than every alternative: {'; '.join(items[:_MAX_ITEM_COUNT])}."] if wins else []


def _format_set_suffix(results: MainResults, comparison_set: ComparisonSet) -> str:
    conditions = comparison_set.conditions
    return f" at {results.index.names.format_conditions(conditions)}" if conditions else ""


def _describe_means(results: MainResults, metric: str) -> list[str]:
    index, number_format = results.index, results.formats[metric]
    summaries = {g: s for g in results.groups if (s := index.get_series(g, metric).summary).n}
    extremes = [select(summaries, key=lambda group: summaries[group].mean) for select in (min, max)]
    low, high = (summaries[group] for group in extremes)
    low_mean, high_mean = map(number_format.format_number, (low.mean, high.mean))
    low_name, high_name = (index.names.format_conditions(group.conditions) for group in extremes)
    runs_once = index.runs_once(results.stage)
    if len(summaries) == 1:
        value = number_format.format_mean_std(low.mean, low.std)
        suffix = f" for {low_name}" if extremes[0].conditions else ""
        scope = "in one trial" if runs_once else f"over {format_count(low.n, 'seed')}"
        sentences = [f"{value}{suffix} {scope}."]
    elif low.mean == high.mean:
        sentences = [f"the mean is {low_mean} in every condition."]
    else:
        sentences = [f"the mean ranges from {low_mean} ({low_name}) to {high_mean} ({high_name})."]
    if all(summary.n == 1 for summary in summaries.values()):
        unit = "trial" if runs_once else "seed"
        sentences.append(f"One {unit} gives no variance, so no test is possible.")
    elif results.comparisons[metric]:
        sentences.append("Too few seeds can be paired with the baseline for a test.")
    elif len(summaries) > 1 and index.settings.baseline is None:
        sentences.append("Set report.baseline for differences paired by seed.")
    return sentences
