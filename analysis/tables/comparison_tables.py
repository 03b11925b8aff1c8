"""Tables that compare the main stage's groups: paired differences and shares of variance."""

import math
from collections.abc import Iterator
from dataclasses import replace

from analysis.aggregate.conclusion import describe_outcome, format_required_seeds
from analysis.aggregate.main_results import MainResults
from analysis.document import Row, Table, TableCell
from analysis.formatting import NO_VALUE, format_count, format_p_value
from analysis.statistics import TARGET_POWER, compute_variance_shares
from analysis.tables.components import VERSION_MARK, build_cell, format_ci_label


def build_difference_tables(results: MainResults) -> list[Table]:
    """Return a table of paired differences for each main metric that has a pair of values."""
    index, names, ci_label = results.index, results.index.names, format_ci_label(results.index)
    keys = [*map(names, results.other_conditions), names(results.compare)]
    tables: list[Table] = []
    for metric, comparisons in results.comparisons.items():
        if not any(c.test.n or c.incomparable_count for c in comparisons):
            continue
        rows = list(_iter_difference_rows(results, metric))
        wins = "Wins" if results.directions[metric] else "Higher"
        columns = ["Difference", ci_label, wins, "Corrected p", "Seeds needed", "Verdict"]
        notes = [
            f"Paired t-test; p is Holm-corrected for {format_count(len(rows), 'comparison')}, the "
            f"intervals are not. Seeds needed: the total for {TARGET_POWER:.0%} power if the "
            "observed mean difference and standard deviation are the true ones."
        ]
        if any(c.test.std == 0 and c.test.is_paired for c in comparisons):
            notes.append("A difference that is constant, up to rounding, uses the sign test.")
        if not all(comparison.test.is_paired for comparison in comparisons):
            notes.append("Unpaired: the runs have different seeds, so Welch's t-test is used.")
        if omitted_count := sum(comparison.incomparable_count for comparison in comparisons):
            pairs, name = format_count(omitted_count, "pair"), index.settings.measured_by[metric]
            notes.append(f"Omitted: {pairs} whose two values differ in {name}.")
        title = f"{names(metric)}: difference from {results.describe_reference(metric)}"
        table = Table(title, keys, columns, rows, notes, text_count=1, name=f"differences-{metric}")
        tables.append(replace(table, is_collapsed=bool(tables)))
    return tables


def _iter_difference_rows(results: MainResults, metric: str) -> Iterator[Row]:
    index, direction = results.index, results.directions[metric]
    number_format = results.choose_difference_format(metric)
    for comparison in results.comparisons[metric]:
        test, conditions = comparison.test, comparison.comparison_set.conditions
        mean = number_format.format_number(test.mean, signed=True)
        win_count = test.negative_count if direction < 0 else test.positive_count
        wins = f"{win_count} of {test.n}" if test.is_paired else "unpaired"
        groups = comparison.group, comparison.reference
        cell = build_cell(mean, comparison.is_provisional, comparison.is_mixed)
        if any(map(results.versions.describe_group, groups)):
            cell = replace(cell, marks=cell.marks + VERSION_MARK)
        yield [
            *index.names.format_values(conditions, results.other_conditions),
            results.format_comparison(comparison),
            cell,
            number_format.format_interval(test.interval, signed=True),
            TableCell(wins, is_warning=test.n < max(len(group.seeds) for group in groups)),
            format_p_value(comparison.adjusted_p),
            format_required_seeds(comparison) or NO_VALUE,
            TableCell(describe_outcome(comparison, direction), is_bold=comparison.is_significant),
        ]


def build_variance_table(results: MainResults) -> Table:
    """Return the shares of variance due to the seed and to the compared condition."""
    index, names = results.index, results.index.names
    rows: list[Row] = []
    for metric in results.metrics:
        for comparison_set in results.sets:
            groups = [group for group in comparison_set.groups if group.is_applicable(metric)]
            if len(groups) < 2:
                continue
            series = [index.get_series(group, metric) for group in groups]
            shares = compute_variance_shares(list(zip(*(s.values for s in series), strict=True)))
            if math.isnan(shares.seed):
                continue
            conditions = names.format_values(comparison_set.conditions, results.other_conditions)
            seed_share = build_cell(f"{shares.seed:.1%}", is_mixed=any(s.is_mixed for s in series))
            other_shares = [f"{shares.condition:.1%}", f"{shares.residual:.1%}"]
            rows.append([names(metric), *conditions, str(shares.n), seed_share, *other_shares])
    keys = ["Metric", *map(names, results.other_conditions)]
    columns = ["n", names("seed"), names(results.compare), "Residual"]
    note = (
        "Shares of the sum of squares, over the seeds that have every result. Pairing by seed "
        "removes the seed's share."
    )
    return Table("Where the variance comes from", keys, columns, rows, [note], name="variance")
