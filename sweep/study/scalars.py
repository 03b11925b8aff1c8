"""Read an unquoted YAML scalar, and detect the spellings that have two plausible readings."""

import math
import re
import sys
from typing import Any

_INTEGER = re.compile(r"[-+]?\d+(?:_\d+)*")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:_\d+)*(?:\.(?:\d+(?:_\d+)*)?)?|\.\d+)(?:[eE][-+]?\d+)?")
_NON_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_MAX_NUMBER_LENGTH = 99
_MINUS_SIGNS = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-"))
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_TYPOGRAPHIC_QUOTES = "\u2018-\u201f\u00ab\u00bb"

KEYWORDS: dict[str, bool | None] = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
"""The value of each unquoted word that is never text."""

BOOLEAN_WORDS = re.compile("yes|no|on|off", re.IGNORECASE)
"""The words that are booleans in YAML 1.1 and text in YAML 1.2."""

_AMBIGUOUS_TEXTS = {
    "true or false for a boolean": BOOLEAN_WORDS,
    "null for no value": re.compile("None"),
    ".inf, -.inf or .nan for a number": re.compile("[-+]?(?:inf|infinity|nan)", re.IGNORECASE),
    "a number in decimal": re.compile(r"[-+]?0(?:x[\da-fA-F_]+|o[0-7_]+|b[01_]+)"),
    "a number like 10000 or 0.5, a list like [1, 2]": re.compile(
        rf"(?=.*[,;()\s{_APOSTROPHES}])[-+(]*\.?\d[-+\d.eE,;()\s{_APOSTROPHES}]*"
        r"|[-+]?[1-9]\d{0,2}\.\d{3}\.\d{3}"
    ),
    "the value without the stray , ; or =": re.compile("=.*|.*[,;]"),
    "straight quotes": re.compile(f"[{_TYPOGRAPHIC_QUOTES}].*|.*[{_TYPOGRAPHIC_QUOTES}]"),
}
"""By the spelling to use instead, texts that their author may not mean as text."""

_AMBIGUOUS_NUMBERS = {
    "a number without leading zeros": re.compile(r"[-+]?0[\d_].*"),
    "a number with _ only between thousands": re.compile(
        r"(?![-+]?\d{1,3}(?:_\d{3})+(?![\d_]))[^.]*_.*"
    ),
    "a number with a decimal point or a signed exponent": re.compile(r"(?=.{6})\d+[eE]\d+"),
}
"""By the spelling to use instead, numbers that may be identifiers, such as a commit hash."""


class NumberKey(str):
    """A key that was written as a number. It equals its text, so that dotted keys can name it."""

    def to_number(self) -> int | float:
        """Return the key's value."""
        return int(self) if _INTEGER.fullmatch(self) else float(self)


def read_key(text: str) -> str:
    """Return the unquoted key `text`, as a `NumberKey` if Python prints some number that way."""
    is_number = len(text) <= _MAX_NUMBER_LENGTH and _NUMBER.fullmatch(text)
    return NumberKey(text) if is_number and str(NumberKey(text).to_number()) == text else text


def find_unambiguous_spelling(text: str) -> str | None:
    """Describe what to write if the unquoted `text` is not meant as text; None if it is clear."""
    text = text.translate(_MINUS_SIGNS)
    patterns = _AMBIGUOUS_TEXTS
    if _NUMBER.fullmatch(text):
        patterns, magnitude = _AMBIGUOUS_NUMBERS, abs(float(text))
        is_zero = not text.lower().partition("e")[0].strip("+-._0")
        is_in_range = is_zero or sys.float_info.min <= magnitude < math.inf
        if len(text) > _MAX_NUMBER_LENGTH or not is_in_range:
            return "a number in the range of a float"
    return next((hint for hint, pattern in patterns.items() if pattern.fullmatch(text)), None)


def parse_scalar(text: str) -> Any:
    """Return the value of the unquoted `text`, which must be unambiguous."""
    number = text.translate(_MINUS_SIGNS)
    if _INTEGER.fullmatch(number):
        return int(number)
    if _NUMBER.fullmatch(number):
        return float(number)
    if _NON_FINITE.fullmatch(number):
        return float(number.replace(".", ""))
    return KEYWORDS.get(text, text)


def needs_quotes(text: str) -> bool:
    """Return whether the string `text` would be refused or change if it were unquoted."""
    is_trimmed = text == text.strip() and text.isprintable()
    return bool(not is_trimmed or find_unambiguous_spelling(text) or parse_scalar(text) != text)
