"""Cells, notes and footnotes that several tables share."""

from dataclasses import replace

from analysis.aggregate.study_index import StudyIndex
from analysis.document import Table, TableCell
from analysis.records import Seed

_PROVISIONAL_MARK, _MIXED_MARK = "†", "‡"
VERSION_MARK = "§"
_MAX_SEED_COLUMN_COUNT = 20
_FOOTNOTES = {
    _PROVISIONAL_MARK: "Depends on a trial selected from an incomplete sweep.",
    _MIXED_MARK: "Pools seeds measured by different instruments ({}): compare it only with values "
    "from the same seeds.",
    VERSION_MARK: "Its trials, or those it is compared with, ran under different library versions.",
}


def build_cell(text: str, is_provisional: bool = False, is_mixed: bool = False) -> TableCell:
    """Return a cell with the footnote marks for a provisional value and for mixed instruments."""
    marks = (_PROVISIONAL_MARK if is_provisional else "") + (_MIXED_MARK if is_mixed else "")
    return TableCell(text, marks)


def add_footnotes(index: StudyIndex, table: Table) -> Table:
    """Return `table` with a footnote appended to its notes for each mark that its cells use."""
    marks = "".join({cell.marks for row in table.cells for cell in row})
    instruments = ", ".join(dict.fromkeys(index.settings.measured_by.values()))
    footnotes = [f"{m} {text.format(instruments)}" for m, text in _FOOTNOTES.items() if m in marks]
    return replace(table, notes=[*table.notes, *footnotes])


def describe_std(index: StudyIndex, stage: str) -> str:
    """Return the note that defines `mean ± std` for the seed count of `stage` and `ddof`."""
    counts = sorted(
        {len(group.seeds) for group in index.groups[stage]} or {len(index.seeds[stage])}
    )
    if index.runs_once(stage):
        return f"Stage {stage} runs once for all seeds, so it has no deviation."
    if counts == [1]:
        return "One seed, so no deviation."
    kind = "sample" if index.settings.ddof else "population"
    return f"Mean ± {kind} standard deviation over {' or '.join(f'{n:,}' for n in counts)} seeds."


def get_seed_columns(index: StudyIndex, stage: str) -> dict[Seed, str]:
    """Return the heading of each seed of `stage`, or of none if there are more than 20."""
    seeds = index.seeds[stage] if len(index.seeds[stage]) <= _MAX_SEED_COLUMN_COUNT else ()
    return {seed: "Value" if seed is None else f"Seed {seed}" for seed in seeds}


def format_ci_label(index: StudyIndex) -> str:
    """Return the label of a confidence interval, such as `95% CI`."""
    return f"{100 * index.settings.confidence:g}% CI"
