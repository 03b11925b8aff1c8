"""The last lines of many trials' output, for the report."""

import contextlib
import os
import re
from collections.abc import Collection

from sweep.planning.secrets import mask_secrets
from sweep.results.log_spans import LogSpanReader
from sweep.state.job_state import Attempt
from sweep.terminal_text import collapse_progress_bars, escape_control_characters

_BYTES_PER_LINE = 200
_CREDENTIAL_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|PASSWD|(API|ACCESS|PRIVATE)_?KEY")
_MIN_CREDENTIAL_LENGTH = 8
_FAILED_RANK = re.compile(r"rank (\d+): ")


class LogTailReader:
    """Reads the last `line_count` lines of attempts' output, and each journal only once.

    It masks `secrets`, and the credentials in this process's environment, which jobs inherit.
    """

    def __init__(self, line_count: int, secrets: Collection[str]) -> None:
        self._line_count = line_count
        self._secrets = {*secrets} | {
            value
            for name, value in os.environ.items()
            if _CREDENTIAL_NAME.search(name.upper()) and len(value) >= _MIN_CREDENTIAL_LENGTH
        }
        self._spans = LogSpanReader()

    def read_tail(self, attempt: Attempt) -> str:
        """Return the end of the output of the rank of `attempt` that failed, or else of rank 0."""
        rank = int(match[1]) if (match := _FAILED_RANK.match(attempt.error or "")) else 0
        span = self._spans.find_span(attempt, rank)
        if span is None or span.start == span.end or not self._line_count:
            return ""
        path, start, end = span
        max_length = self._line_count * _BYTES_PER_LINE
        # A secret that begins before the tail must be read whole to be masked.
        margin = max((len(secret.encode(errors="replace")) for secret in self._secrets), default=0)
        with contextlib.suppress(OSError), path.open("rb") as log:
            end = log.seek(0, os.SEEK_END) if end is None else end
            offset = log.seek(max(start, end - max_length - margin))
            content = log.read(max(0, end - offset))
            return self._format_tail(
                content.decode(errors="replace"), margin if offset > start else 0
            )
        return ""

    def _format_tail(self, text: str, margin: int) -> str:
        """Return the last lines of `text`, whose first `margin` characters may end a secret."""
        cut_lengths = (
            length
            for secret in self._secrets
            for length in range(1, min(len(secret), margin))
            if text.startswith(secret[-length:])
        )
        text = str(mask_secrets(text[max(cut_lengths, default=0) :], self._secrets))
        for secret in self._secrets:  # `mask_secrets` leaves a short one inside a longer text.
            text = re.sub(rf"(?<![\w.]){re.escape(secret)}(?!\.?\w)", "*" * 10, text)
        lines = text.rstrip().split("\n")[-self._line_count :]
        return escape_control_characters(collapse_progress_bars("\n".join(lines)))
