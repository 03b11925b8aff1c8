"""The content of a report as sections of blocks, independent of any output format.

All text is plain. A renderer only escapes it and lays it out.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TableCell:
    """The text of one table cell, with its emphasis."""

    text: str
    marks: str = ""
    """Footnote symbols that follow the text."""
    is_bold: bool = False
    is_warning: bool = False
    detail: str = ""
    """A second line, shown only in HTML, for numbers that another table also gives."""
    trial_id: str = ""
    """The trial whose details the cell opens in HTML."""

    def __str__(self) -> str:
        return self.text + self.marks


type Row = Sequence[TableCell | str]
"""One row of a table. A string stands for a cell without emphasis."""


@dataclass(frozen=True)
class Table:
    """A table whose columns are row keys, then numbers, then text."""

    title: str
    keys: Sequence[str]
    """The titles of the leading columns, which identify a row."""
    columns: Sequence[str]
    """The titles of the remaining columns."""
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    text_count: int = 0
    """The number of trailing columns that hold text rather than numbers."""
    is_collapsed: bool = False
    """Whether the HTML page shows only the title until it is clicked."""
    name: str = ""
    """The stem of its LaTeX file and label. A table without one is not written as LaTeX."""

    @property
    def header(self) -> list[str]:
        """The titles of all columns."""
        return [*self.keys, *self.columns]

    @property
    def cells(self) -> list[list[TableCell]]:
        """The rows, with each string converted to a `TableCell`."""
        return [[TableCell(c) if isinstance(c, str) else c for c in row] for row in self.rows]

    def is_numeric(self, column: int) -> bool:
        """Return whether the column at index `column` holds numbers."""
        return len(self.keys) <= column < len(self.header) - self.text_count


@dataclass(frozen=True)
class EmbeddedImage:
    """An image that the HTML page embeds and the Markdown file links to."""

    title: str
    caption: str
    content: bytes
    path: str
    """The path of the image file, relative to the report directory."""
    media_type: str = "image/png"
    pdf: bytes | None = None
    """The PDF version of a plotted figure. None for an image that a trial wrote."""


@dataclass(frozen=True)
class Gallery:
    """Images that are shown side by side under one title."""

    title: str
    caption: str
    images: Sequence[EmbeddedImage]
    is_collapsed: bool = False


@dataclass(frozen=True)
class CodeBlock:
    """Text whose line breaks and indentation are preserved."""

    title: str
    text: str


type Block = str | Table | EmbeddedImage | Gallery | CodeBlock
"""One element of a section. A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    """A titled sequence of blocks. A section without blocks is not rendered."""

    name: str
    """The section's `id` in the HTML page."""
    title: str
    blocks: Sequence[Block]

    @property
    def tables(self) -> list[Table]:
        """The blocks that are tables."""
        return [block for block in self.blocks if isinstance(block, Table)]


@dataclass(frozen=True)
class Document:
    """A whole report."""

    title: str
    status: str
    conclusion: str
    warnings: Sequence[str]
    sections: Sequence[Section]
    """The sections in order. The first holds the tables of the main results."""
