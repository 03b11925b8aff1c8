"""Join the rows of a command's attempts into the curve that one attempt would have given."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweep.atomic_write import write_file
from sweep.journal import Journal
from sweep.store.messages import Metrics
from sweep.study.metric_source import STEP_NAMES
from sweep.worker.metric_files import Row
from sweep.worker.metric_rows import is_finite_number


def _get_position(row: Row) -> tuple[Any, float]:
    """Return the sort key of `row`. It starts with the epoch, in which steps may start again."""
    epoch = row.metrics.get("epoch")
    return epoch if is_finite_number(epoch) else 0, row.number if row.step is None else row.step


def _is_replaced(old: Row, new: Row) -> bool:
    """Return whether a script that writes `new` has gone back to before `old`."""
    if (old.step is None) != (new.step is None):
        return False
    if _get_position(old) == _get_position(new):
        return old.metrics.keys() == new.metrics.keys()
    shared_names = (old.metrics.keys() & new.metrics.keys()).difference(STEP_NAMES)
    return bool(shared_names) and _get_position(old) > _get_position(new)


class RowHistory:
    """The rows that count, which are also kept in the file `path` for a later attempt.

    Earlier attempts' rows are held back until the first new row shows where the script has resumed.
    """

    def __init__(self, path: Path) -> None:
        self._journal = Journal[dict[str, Any]](path, waits_at_holes=False)
        self._rows = [Row(**record) for record in self._journal.read()]
        self._keys = {row.key for row in self._rows}
        self._has_steps = any(row.step is not None for row in self._rows)
        self._is_holding = True
        self._stored_count, self._released_count = len(self._rows), 0
        self._last_step: float | None = None
        self._counts: Counter[frozenset[str]] = Counter()
        self.resume_step: float | None = None
        """This attempt's first step, if an earlier attempt's rows come before it."""
        self._has_first_step = False

    def add_earlier_rows(self, rows: list[Row]) -> None:
        """Add those of a metrics file's `rows` that the last attempt did not live to read."""
        keys = [row.key for row in rows]
        if self._rows and (last_key := self._rows[-1].key) in keys:
            rows = rows[len(keys) - keys[::-1].index(last_key) :]
        self.add_rows(rows)
        self._is_holding, self._has_first_step, self.resume_step = True, False, None

    def add_rows(self, rows: Iterable[Row]) -> None:
        """Add and store `rows`, except those that exactly repeat a row with a step."""
        for row in rows:
            if row.step is not None and not self._has_first_step:
                self._has_first_step = True
                kept_rows = self._rows[: self._find_first_replaced(row)]
                if any(kept.step is not None for kept in kept_rows):
                    self.resume_step = row.step
            if row.step is not None and row.key in self._keys:
                continue
            if self._is_holding and (row.step is not None or not self._has_steps):
                self._is_holding = False
                self._truncate_rows(self._find_first_replaced(row))
            self._rows.append(row)
            self._keys.add(row.key)
            self._has_steps |= row.step is not None
        if new_rows := self._rows[self._stored_count :]:
            self._journal.append((row._asdict() for row in new_rows), durable=False)
            self._stored_count = len(self._rows)

    def pop_reports(self, *, is_final: bool) -> Iterator[tuple[float, Metrics]]:
        """Yield the step and metrics of each row that is certain to count, once.

        A row without a step has the last step before it, or else its count.
        """
        while (is_final or not self._is_holding) and self._released_count < len(self._rows):
            row = self._rows[self._released_count]
            self._released_count += 1
            self._counts[names := frozenset(row.metrics)] += 1
            self._last_step = self._last_step if row.step is None else row.step
            yield self._counts[names] if self._last_step is None else self._last_step, row.metrics

    def _find_first_replaced(self, new: Row) -> int:
        indices = (index for index, old in enumerate(self._rows) if _is_replaced(old, new))
        return next(indices, len(self._rows))

    def _truncate_rows(self, count: int) -> None:
        if count < len(self._rows):
            del self._rows[count:]
            self._keys, self._stored_count = {row.key for row in self._rows}, count
            lines = (json.dumps(row._asdict()) + "\n" for row in self._rows)
            write_file(self._journal.path, "".join(lines))
