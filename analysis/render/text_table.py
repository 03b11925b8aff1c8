"""Column alignment for the monospaced formats."""

from collections.abc import Callable

from analysis.document import Table, TableCell


def align_columns(table: Table, render_cell: Callable[[TableCell], str]) -> list[list[str]]:
    """Return the header and rows of `table`, rendered and padded to the width of each column."""
    rows = [list(map(render_cell, row)) for row in [map(TableCell, table.header), *table.cells]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            text.rjust(widths[column]) if table.is_numeric(column) else text.ljust(widths[column])
            for column, text in enumerate(row)
        ]
        for row in rows
    ]
