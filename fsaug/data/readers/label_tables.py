"""Read the labels of image files from CSV files with a column of file names."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from fsaug.data import limits
from fsaug.data.readers.directory_layout import find_split
from fsaug.data.source_files import SourceFile, prefix_errors_with_path

_LABEL_HEADERS = (
    {"label", "labels", "labelname", "class", "classname"},
    {"category", "target", "species", "breed", "diagnosis", "classid"},
)
"""The headers of a label column, in lower case and without punctuation, by priority."""
_DELIMITERS = ",;\t"

type _PathIndex = dict[str, set[PurePosixPath]]
"""Maps each spelling of a file name to the images that it may refer to."""


@dataclass
class TableLabels:
    """The labels that a source's tables give."""

    labels: dict[PurePosixPath, tuple[str, str]] = field(default_factory=dict)
    """The label of each listed image, and the path of the table that gives it."""
    problems: list[str] = field(default_factory=list)


def is_table(file: SourceFile) -> bool:
    """Return whether `file` may list labels. Kaggle's sample submissions have dummy labels."""
    name = file.path.name.lower()
    return not file.is_directory and name.endswith((".csv", ".tsv")) and "submission" not in name


def read_labels(tables: Sequence[SourceFile], images: Collection[PurePosixPath]) -> TableLabels:
    """Return the labels of `images` in `tables`. Raise ValueError if a table is ambiguous."""
    index: _PathIndex = defaultdict(set)
    for path in images:
        for start in range(len(path.parts)):
            tail = PurePosixPath(*path.parts[start:])
            index[str(tail)].add(path)
            index[str(tail.with_suffix(""))].add(path)
    result = TableLabels()
    for table in tables:
        with prefix_errors_with_path(table):
            _read_table(table, dict(index), result)
    return result


def _read_rows(table: SourceFile) -> list[tuple[int, list[str]]]:
    """Return the line number and the stripped cells of each row that has two cells or more."""
    text = table.read_text(limits.MAX_TABLE_BYTES)
    lines = text.splitlines()[:100]
    delimiter = max(_DELIMITERS[::-1], key=lambda d: sum(d in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error
    return [(number, row) for number, row in rows if len(row) > 1 and any(row)]


def _normalise_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\\", "/").removeprefix("./")


def _read_table(table: SourceFile, index: _PathIndex, result: TableLabels) -> None:
    """Add the labels in `table` to `result`. A table without file names or labels adds none."""
    rows = _read_rows(table)
    matches = {(c, cell) for _, row in rows for c, cell in enumerate(row)}
    match_counts = Counter(c for c, cell in matches if _normalise_name(cell) in index)
    if not match_counts:
        return
    file_column = max(sorted(match_counts), key=match_counts.__getitem__)
    rows = [(number, row) for number, row in rows if row[file_column:] and row[file_column]]
    start = next(i for i, (_, row) in enumerate(rows) if _normalise_name(row[file_column]) in index)
    header_index = next((i for i in range(start) if _find_label_columns(rows[i][1])), 0)
    header, rows = (rows[header_index][1], rows[header_index + 1 :]) if start else ([], rows)
    label_column = _choose_label_column(header, [row for _, row in rows], file_column)
    if label_column is None:
        return
    if header and label_column not in _find_label_columns(header):
        result.problems.append(
            f"{table.path}: the column {''.join(header[label_column : label_column + 1])!r} is "
            "read as the class, since it is the only other one. If that is right, rename it `label`"
        )
    missing = []
    for number, row in rows:
        label = unicodedata.normalize("NFC", "".join(row[label_column : label_column + 1]))
        if not (paths := index.get(_normalise_name(row[file_column]))):
            missing.append(f"line {number}: {row[file_column]}")
        elif label:
            with prefix_errors_with_path(f"line {number}"):
                if header and any(row[len(header) :]):
                    raise ValueError("more cells than the header has. Quote the delimiter")
                path = _choose_path(paths, table.path)
                previous, origin = result.labels.setdefault(path, (label, str(table.path)))
                if previous != label:
                    raise ValueError(f"{path} is {label!r}, but {previous!r} in {origin}")
    if missing:
        result.problems.append(
            f"{table.path}: rows that name no image file: {len(missing):,} (first: {missing[0]})"
        )


def _find_label_columns(header: list[str]) -> list[int]:
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    matches = ([c for c, name in enumerate(names) if name in known] for known in _LABEL_HEADERS)
    return next(filter(None, matches), [])


def _choose_label_column(header: list[str], rows: list[list[str]], file_column: int) -> int | None:
    """Return the column with a label's header, or else the only other one; None if none is left."""
    filled = {c for row in rows for c, cell in enumerate(row) if cell and c != file_column}
    columns = [c for c in _find_label_columns(header) if c != file_column] or sorted(filled)
    if len(columns) > 1:
        names = ", ".join(repr("".join((header or rows[0])[c : c + 1])) for c in columns[:5])
        raise ValueError(
            f"any of the columns {names} may hold the class. Give exactly one the header `label`"
        )
    return columns[0] if columns else None


def _choose_path(paths: set[PurePosixPath], table_path: PurePosixPath) -> PurePosixPath:
    """Return the one of `paths` that a row means: train.csv lists train/1.png, not test/1.png."""
    if len(paths) == 1:
        return min(paths)
    split = next(filter(None, map(find_split, reversed(table_path.parts))), None)
    in_split = [path for path in paths if split and split in map(find_split, path.parent.parts)]
    if len(in_split) != 1:
        first, second, *_ = sorted(paths)
        raise ValueError(f"the file may be {first} or {second}. Write its path in the table")
    return in_split[0]
