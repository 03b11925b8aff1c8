"""Make text that a trial or a file supplied safe to print."""

import json
import re
from typing import Any

_CONTROL_CHARACTER = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""C0 and C1 controls except tab and newline, bidirectional overrides, and lone surrogates."""
_COLOUR_SEQUENCE = re.compile("\x1b\\[[0-9;]*m")


def escape_control_characters(text: str) -> str:
    """Return `text` without colour sequences, and with other controls as Python escapes."""
    text = _COLOUR_SEQUENCE.sub("", text).replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def collapse_progress_bars(text: str) -> str:
    """Return `text` with only the last state of each line that carriage returns overwrite."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def format_duration(seconds: float) -> str:
    """Return `seconds` in its one or two largest units, like `2 h 5 min`."""
    if seconds < 99.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours < 48:
        return f"{hours} h {minutes} min" if hours else f"{minutes} min"
    return f"{hours // 24} d {hours % 24} h"


def format_json(value: Any) -> str:
    """Return `value` as one line of strict JSON. It is ASCII, since a path need not be UTF-8."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity.
        return format_json(json.loads(json.dumps(value), parse_constant=lambda _: None))
