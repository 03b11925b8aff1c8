"""Rendering of the main results as plain text for a terminal."""

import re
import textwrap

from analysis.document import Document, TableCell
from analysis.formatting import format_count, to_single_line
from analysis.render.text_table import align_columns

_LINE_WIDTH, _MAX_ROW_COUNT, _MAX_WARNING_COUNT = 100, 40, 8


def render_terminal_text(document: Document) -> str:
    """Return the main tables with their notes, the conclusion and the warnings."""
    parts = []
    tables = document.sections[0].tables
    for table in tables:
        header, *rows = align_columns(table, _render_cell)
        separator = ["-" * len(title) for title in header]
        lines = ["  ".join(row).rstrip() for row in [header, separator, *rows[:_MAX_ROW_COUNT]]]
        if len(rows) > _MAX_ROW_COUNT:
            lines.append(f"and {len(rows) - _MAX_ROW_COUNT:,} more rows in the report")
        parts.append("\n".join([to_single_line(table.title), *lines]))
    notes = dict.fromkeys(re.sub("^Bold:", "*", note) for table in tables for note in table.notes)
    parts += map(_wrap_paragraph, [" ".join(notes), document.conclusion])
    parts.append("\n".join(map(_wrap_paragraph, document.warnings[:_MAX_WARNING_COUNT])))
    if (omitted_count := len(document.warnings) - _MAX_WARNING_COUNT) > 0:
        parts[-1] += f"\nThe report has {format_count(omitted_count, 'more warning')}."
    return "\n\n".join(filter(None, parts))


def _wrap_paragraph(text: str) -> str:
    """Wrap `text` at spaces only, so that an override in it can be copied."""
    return textwrap.fill(
        to_single_line(text), _LINE_WIDTH, break_on_hyphens=False, break_long_words=False
    )


def _render_cell(cell: TableCell) -> str:
    return to_single_line(str(cell)) + (" *" if cell.is_bold else "")
