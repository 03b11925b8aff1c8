"""Conversion of numbers and names to text, shared so that all output formats agree."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Self

NO_VALUE = "–"
"""The text of a table cell that has no value."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
_TRACEBACK_START = re.compile(r"^Traceback.*\n(?: .*\n)*(?=\S)", re.MULTILINE)


def format_value(value: Any) -> str:
    """Format a parameter or condition value. Values other than text and floats are JSON.

    A float of up to 10 digits is exact. One with more, such as a random draw, gets 6.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        text = f"{value:.10g}"
        return text if text == f"{value:.14g}" else f"{value:.6g}"
    return json.dumps(value, default=str, ensure_ascii=False)


def to_single_line(text: str) -> str:
    """Replace each run of control characters and line separators in `text` with a space."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def truncate_text(text: str, max_length: int) -> str:
    """Limit `text` to `max_length` characters, ending it with an ellipsis if it was longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def summarise_error(error: str | None) -> str:
    """Return the first line of the message `error`, truncated to 300 characters.

    Of a traceback, it is the first line of the last exception. A line that ends with a colon is
    joined to the next.
    """
    text = _TRACEBACK_START.split((error or "").strip())[-1]
    first_line, *other_lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    lines = [first_line, *other_lines[:1]] if first_line.endswith(":") else [first_line]
    return truncate_text(" ".join(lines), 300)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in `1 seed` and `5 seeds`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_list(items: Sequence[str], max_count: int = 6) -> str:
    """Join `items` as `a, b and c`. Above `max_count` items, the last element is `N more`."""
    if len(items) > max_count:
        items = [*items[: max_count - 1], f"{len(items) - max_count + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_seed(seed: int | None) -> str:
    """Format `seed`, which is None in a stage that runs once for all seeds."""
    return "none" if seed is None else str(seed)


def format_seeds(seeds: Iterable[int | None]) -> str:
    """Format the distinct `seeds` in ascending order, as in `seed 3` and `seeds 0 and 1`."""
    texts = list(map(format_seed, sorted(set(seeds), key=lambda seed: seed or 0)))
    return f"seed{'s' if len(texts) > 1 else ''} {format_list(texts)}"


def format_p_value(p_value: float) -> str:
    """Format `p_value` to three decimals, as `< 0.001` if smaller, or as `NO_VALUE` if NaN."""
    if math.isnan(p_value):
        return NO_VALUE
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds below 2 minutes, in minutes below 2 hours, else in hours."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


@dataclass(frozen=True)
class NumberFormat:
    """The number of decimals with which all values of one quantity are printed."""

    decimals: int
    scale: int = 1
    """The factor by which values are multiplied: 100 for percent."""
    is_fixed: bool = False
    """Whether the `digits` setting gave `decimals`, so that no value gets more."""

    @classmethod
    def from_values(
        cls, values: Iterable[float], significant_digits: int = 4, scale: int = 1
    ) -> Self:
        """Choose the decimals, at least 2, that give the median magnitude `significant_digits`."""
        magnitudes = [min(abs(v) * scale, 1e300) for v in values if math.isfinite(v) and v != 0]
        exponent = math.floor(math.log10(median(magnitudes))) if magnitudes else 1
        return cls(max(2, significant_digits - 1 - exponent), scale)

    def widen_for(self, value: float) -> Self:
        """Return this format, with more decimals if `value` would have fewer than 3 digits."""
        if self.is_fixed or not 0 < abs(value * self.scale) < 1:
            return self
        decimals = 2 - math.floor(math.log10(abs(value * self.scale)))
        return replace(self, decimals=max(self.decimals, decimals))

    def format_number(self, value: float, signed: bool = False) -> str:
        """Format `value`, or return `NO_VALUE` if it is not finite. `signed` adds a plus sign."""
        if not math.isfinite(value := float(value) * self.scale):
            return NO_VALUE
        if value == 0:
            return f"{0:.{self.decimals if self.is_fixed else min(self.decimals, 6)}f}"
        if abs(value) >= 1e7 or (self.decimals > 6 and not self.is_fixed):
            format_spec = ".3e"
        elif round(value, self.decimals) == 0 and not (signed or self.is_fixed):
            format_spec = ".2g"  # a nonzero value must not print as zero
        else:
            format_spec = f".{self.decimals}f"
        sign = "−" if value < 0 else "+" if signed else ""
        return sign + format(abs(value), format_spec)

    def format_mean_std(self, mean: float, std: float | None, signed: bool = False) -> str:
        """Format `mean ± std`, or only `mean` if `std` is None or NaN."""
        number_format = self if signed else self.widen_for(mean)
        mean_text = number_format.format_number(mean, signed)
        if std is None or math.isnan(std):
            return mean_text
        rounding_error = 1e-9 * max(abs(mean), 10.0**-self.decimals if signed else 0)
        return f"{mean_text} ± {number_format.format_number(std if std > rounding_error else 0)}"

    def format_interval(self, interval: tuple[float, float], signed: bool = False) -> str:
        """Format `interval` as `[low, high]`, or return `NO_VALUE` if it is NaN."""
        low, high = (self.format_number(bound, signed) for bound in interval)
        return NO_VALUE if math.isnan(interval[0]) else f"[{low}, {high}]"


@dataclass(frozen=True)
class DisplayNames:
    """A formatter of names and condition values that applies the `report.labels` setting."""

    labels: Mapping[str, str]

    def __call__(self, value: Any) -> str:
        """Return the label of the string `value` if it has one, else the formatted value."""
        return self.labels.get(value, value) if isinstance(value, str) else format_value(value)

    def format_condition(self, name: str, value: Any) -> str:
        """Format a string `value` alone, and any other as `name = value`."""
        return self(value) if isinstance(value, str) else f"{self(name)} = {format_value(value)}"

    def format_conditions(self, conditions: Mapping[str, Any]) -> str:
        """Format `conditions` as a comma-separated list."""
        return ", ".join(self.format_condition(name, value) for name, value in conditions.items())

    def format_values(self, conditions: Mapping[str, Any], names: Iterable[str]) -> list[str]:
        """Format the value of each of `names` in `conditions`. A missing one gives `""`."""
        return [self(conditions[name]) if name in conditions else "" for name in names]
