"""Rendering of report.md."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from analysis.document import Block, CodeBlock, Document, EmbeddedImage, Gallery, Table, TableCell
from analysis.formatting import to_single_line
from analysis.render.text_table import align_columns

# An underscore inside a word is not markup, nor is a bracket without a link target after it.
_MARKUP = re.compile(r"[\\`*<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def render_markdown(document: Document) -> str:
    """Return the content of report.md."""
    parts = [f"# {_escape_text(document.title)}", document.status]
    parts.append(_escape_paragraph(document.conclusion))
    parts += [f"> {_escape_paragraph(warning)}" for warning in document.warnings]
    for section in document.sections:
        if section.blocks:
            parts.append(f"## {section.title}")
            parts += [part for block in section.blocks for part in _render_block(block)]
    parts.append("Every trial is in [trials.csv](trials.csv) and [report.html](report.html).")
    return "\n\n".join(filter(None, parts)) + "\n"


def _render_block(block: Block) -> Iterator[str]:
    if isinstance(block, str):
        yield _escape_paragraph(block)
        return
    yield f"### {_escape_text(block.title)}"
    match block:
        case Table():
            header, *rows = align_columns(block, _render_cell)
            separator = [
                "-" * max(len(title) - 1, 1) + (":" if block.is_numeric(column) else "-")
                for column, title in enumerate(header)
            ]
            yield "\n".join(f"| {' | '.join(row)} |" for row in [header, separator, *rows])
            yield _escape_paragraph(" ".join(filter(None, block.notes)))
        case EmbeddedImage():
            yield f"![]({quote(block.path)})"
            yield _escape_paragraph(block.caption)
        case Gallery():
            yield _escape_paragraph(block.caption)
            for image in block.images:
                yield _escape_paragraph(image.title)
                yield f"![]({quote(image.path)})"
        case CodeBlock():
            yield "\n".join(f"    {line}" for line in block.text.splitlines())


def _render_cell(cell: TableCell) -> str:
    return f"**{_escape_text(str(cell))}**" if cell.is_bold else _escape_text(str(cell))


def _escape_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", to_single_line(text))


def _escape_paragraph(text: str) -> str:
    """Escape the inline markup in `text`, and a leading list marker."""
    return re.sub(r"^(\d*)([-+.)])(?=\s|-|$)", r"\1\\\2", _escape_text(text).strip())
