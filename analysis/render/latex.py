"""Rendering of booktabs tables: a file for each, and tables.tex with all of them."""

import re
import unicodedata
from collections.abc import Collection, Iterator

from analysis.document import Document, Table, TableCell
from analysis.formatting import to_single_line, truncate_text
from analysis.output_files import TABLE_DIRECTORY, TABLE_SIGNATURE

_MAX_ROW_COUNT = 36
_MAX_LINE_LENGTH = 112
"""The approximate number of characters in a line of small type, with 3 between columns."""
_TABLES_PER_FLUSH = 12

_PREAMBLE = r"""% Compile this file on its own, or \input it in a document that loads booktabs.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\fsaugtablesend{}
\else
  \def\fsaugtablesend{\end{document}}
  \documentclass{article}
  \usepackage[margin=2cm]{geometry}
  \usepackage{booktabs}
  \begin{document}
  \null
\fi
"""
_ALPHA_TO_XI = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi"
_PI_TO_OMEGA = "pi rho varsigma sigma tau upsilon varphi chi psi omega"
_MATH_COMMANDS = {
    **{chr(ord("α") + i): "\\" + name for i, name in enumerate(_ALPHA_TO_XI.split())},
    **{chr(ord("π") + i): "\\" + name for i, name in enumerate(_PI_TO_OMEGA.split())},
    **{"±": r"\pm", "−": "-", "×": r"\times", "·": r"\cdot", "≤": r"\le", "≥": r"\ge"},
    **{
        "†": r"^\dagger",
        "‡": r"^\ddagger",
        "§": r"^\mathsection",
        "Δ": r"\Delta",
        "<": "<",
        ">": ">",
        "|": "|",
    },
}
_REPLACEMENTS = {
    **{character: "\\" + character for character in "&%#_{}"},
    "$": r"{\char36}",  # \$ needs a font that small installations lack
    **{character: f"${command}$" for character, command in _MATH_COMMANDS.items()},
    **{"\\": r"$\backslash$", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"–": "--", "—": "---", "…": r"\dots{}", '"': r"\texttt{\char34}", "`": "{`}", "’": "'"},
    # After \\ or a rule, these would be parsed as its argument.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def render_latex(document: Document) -> dict[str, str]:
    """Return the content of tables.tex and of each named table's own file, by relative path."""
    floats: dict[str, list[str]] = {}
    for table in (table for section in document.sections for table in section.tables):
        if table.name:
            name = _choose_file_stem(table.name, floats)
            floats[name] = list(_render_table(table, name))
    files = {
        f"{TABLE_DIRECTORY}/{name}.tex": f"{TABLE_SIGNATURE}\n{_join_floats(texts)}"
        for name, texts in floats.items()
    }
    body = _join_floats([text for texts in floats.values() for text in texts])
    return files | {"tables.tex": f"{_PREAMBLE}\n{body}\n\\fsaugtablesend\n"}


def _choose_file_stem(name: str, used_stems: Collection[str]) -> str:
    """Return `name` with only the characters that are safe in a label, numbered if it is used."""
    stem = re.sub("[^a-z0-9]+", "-", name.lower())[:80].strip("-")
    candidates = (f"{stem}-{n}" if n > 1 else stem for n in range(1, len(used_stems) + 2))
    return next(candidate for candidate in candidates if candidate not in used_stems)


def _join_floats(floats: list[str]) -> str:
    """Join `floats` with a page break after every 12: LaTeX limits its unprocessed floats."""
    starts = range(0, len(floats), _TABLES_PER_FLUSH)
    return "\\clearpage\n".join("\n".join(floats[i : i + _TABLES_PER_FLUSH]) for i in starts)


def _escape_text(text: str) -> str:
    # An empty group between hyphens prevents the dash ligature.
    runs = re.split(r"(?<=-)(?=-)", unicodedata.normalize("NFC", to_single_line(text)))
    return "{}".join("".join(map(_escape_character, run)) for run in runs)


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isascii():
        return character
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex fails on an undeclared character


def _render_table(table: Table, name: str) -> Iterator[str]:
    """Yield `table` as floats that each fit a page and repeat the header and key columns."""
    header, rows = list(map(TableCell, table.header)), table.cells
    caption = _escape_text(" ".join([f"{table.title}.", *filter(None, table.notes)]))
    label = f"\\label{{tab:{name}}}"
    for columns in _split_columns(len(table.keys), [header, *rows]):
        alignment = "".join("r" if table.is_numeric(column) else "l" for column in columns)
        for start in range(0, len(rows), _MAX_ROW_COUNT):
            header_line, *lines = (
                " & ".join(_render_cell(row[column]) for column in columns) + r" \\"
                for row in [header, *rows[start : start + _MAX_ROW_COUNT]]
            )
            body = "\n".join([r"\toprule", header_line, r"\midrule", *lines, r"\bottomrule"])
            yield (
                f"\\begin{{table}}[htbp]\n\\centering\\small\n\\caption{{{caption}}}{label}\\smallskip\n"
                f"\\begin{{tabular}}{{{alignment}}}\n{body}\n\\end{{tabular}}\n\\end{{table}}\n"
            )
            caption, label = _escape_text(f"{table.title}, continued."), ""


def _split_columns(key_count: int, rows: list[list[TableCell]]) -> list[list[int]]:
    """Partition the column indices into lists that fit a line. Each starts with the key columns."""
    widths = [3 + max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    parts = [list(range(key_count))]
    for column in range(key_count, len(widths)):
        line_length = sum(widths[index] for index in [*parts[-1], column])
        if len(parts[-1]) > key_count and line_length > _MAX_LINE_LENGTH:
            parts.append(list(range(key_count)))
        parts[-1].append(column)
    return parts


def _render_cell(cell: TableCell) -> str:
    text = _escape_text(truncate_text(cell.text, _MAX_LINE_LENGTH))
    return (rf"\textbf{{{text}}}" if cell.is_bold else text) + _escape_text(cell.marks)
