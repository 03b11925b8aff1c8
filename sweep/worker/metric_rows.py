"""Parse the metrics in a command's output, and in the files that it writes."""

import contextlib
import csv
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sweep.store.messages import Metrics
from sweep.worker.metric_values import split_metrics

_NUMBER = re.compile(
    r"(?:(?:tensor|np\.float\d+)\()?"
    r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity))%?\)?[,;]?",
    re.IGNORECASE | re.ASCII,
)
_EXPONENT = re.compile(r"(?<=[\d.])[eE][-+]\d+")
_MISSING_VALUES = ("", "NA", "N/A", "n/a", "None", "null", "-")
_MAX_TEXT_LENGTH = 200
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DELIMITERS = ",\t;"


class MalformedLineError(ValueError):
    """A line of a metrics file that should be a row, and is not."""


def parse_value(text: str) -> float | str | None:
    """Return the number that `text` spells, None if it marks a missing value, or else the text."""
    text = text.strip()
    if len(text) <= _MAX_TEXT_LENGTH and (match := _NUMBER.fullmatch(text)):
        return int(match[1]) if match[1].lstrip("+-").isdigit() else float(match[1])
    return None if text in _MISSING_VALUES else text[:_MAX_TEXT_LENGTH]


def _parse_values(values: Mapping[str, Any]) -> Metrics:
    parsed = {n: parse_value(v) if isinstance(v, str) else v for n, v in values.items() if n}
    return {name: value for name, value in parsed.items() if value is not None}


def is_finite_number(value: Any) -> bool:
    """Return whether `value` can be a step."""
    return isinstance(value, int | float) and abs(value) < 2**1023 and math.isfinite(value)


def decode_line(line: bytes) -> str:
    """Return the text of `line`, without a terminal's escape sequences."""
    return _ESCAPE_SEQUENCE.sub("", line.decode("utf-8-sig", "replace"))


def match_patterns(patterns: Sequence[re.Pattern[str]], line: str) -> Metrics:
    """Return the value of each named group at its first match in `line`.

    A group of digits and a point also gets the exponent that follows it, as in `9.5e-05`.
    """
    texts: dict[str, str] = {}
    for match in (match for pattern in patterns for match in pattern.finditer(line)):
        for name, text in match.groupdict().items():
            if text is not None:
                exponent = _EXPONENT.match(line, match.end(name))
                texts.setdefault(name, text + exponent[0] if exponent else text)
    return _parse_values(texts)


def load_json(text: str) -> Any:
    """Return the value of the JSON `text`; None if it is not valid."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def iter_document_rows(document: Any) -> Iterator[Metrics]:
    """Yield the rows of a JSON object, of a list of objects, or of an object of equal lists."""
    records = document if isinstance(document, list) else [document]
    columns = list(document.values()) if isinstance(document, dict) else []
    if columns and all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        records = [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    for record in records:
        if isinstance(record, dict):
            yield _parse_values(split_metrics(record)[0])


class JsonLinesParser:
    """Parses lines that each hold a JSON object. Other text between them is skipped."""

    def parse_line(self, line: str) -> Metrics:
        """Return the metrics of `line`, or raise MalformedLineError."""
        if not line.lstrip().startswith("{"):
            return {}
        if not isinstance(record := load_json(line), dict):
            raise MalformedLineError("it is not valid JSON")
        return _parse_values(split_metrics(record)[0])


class CsvParser:
    """Parses the lines of a CSV file, whose header a resumed script may write again."""

    def __init__(self) -> None:
        self._header: list[str] = []
        self._delimiter, self._open_record, self._has_rows = ",", "", False

    def parse_line(self, line: str) -> Metrics:
        """Return the metrics of `line`, or raise MalformedLineError."""
        line, self._open_record = self._open_record + line, ""
        if not line.strip(f" {_DELIMITERS}") or line.startswith("#"):
            return {}
        if line.count('"') % 2 and re.search(f'(^|[{_DELIMITERS}])"', line) and len(line) < 2**16:
            self._open_record = f"{line}\n"  # A quoted cell goes on in the next line.
            return {}
        delimiter = self._delimiter if self._has_rows else max(_DELIMITERS, key=line.count)
        names = self._split_cells(line, delimiter)
        has_number = any(isinstance(parse_value(name), int | float) for name in names)
        old_names, new_names = set(self._header) - {""}, set(names) - {""}
        is_after_title = not self._has_rows and len(new_names) > len(old_names)
        if not has_number and (is_after_title or old_names & new_names):
            self._header, self._delimiter = names, delimiter
            return {}
        return self._parse_row(self._split_cells(line, self._delimiter))

    def _split_cells(self, line: str, delimiter: str) -> list[str]:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise MalformedLineError(str(error)) from None
        return [cell.strip() for cell in cells]

    def _parse_row(self, cells: list[str]) -> Metrics:
        names = [name for name in self._header if name]
        if not names:
            raise MalformedLineError("no header with the columns' names comes before it")
        if len(set(names)) < len(names):
            raise MalformedLineError(f"the header repeats a name: {', '.join(names):.200}")
        if len(cells) <= self._header.index(names[-1]) or any(cells[len(self._header) :]):
            raise MalformedLineError(f"it has {len(cells)} cells for {len(self._header)} columns")
        if self._delimiter == ";":  # This dialect has a decimal comma.
            cells = [re.sub(r"^([-+]?\d+),(?=\d[\deE+-]*$)", r"\1.", cell) for cell in cells]
        self._has_rows = True
        return _parse_values(dict(zip(self._header, cells, strict=False)))
