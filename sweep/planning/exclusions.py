"""A stage's `exclude`: the combinations of conditions and swept values that do not run."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from sweep.errors import StudyKeyError, suggest_name
from sweep.planning.nested_values import flatten_params, is_same_value


class Exclusions:
    """The `entries` of the `exclude` at the study key `key`, and which of them have matched."""

    def __init__(self, entries: list[dict[str, Any]], key: str) -> None:
        self.key, self._entries = key, list(map(flatten_params, entries))
        self._matched_indices: set[int] = set()
        self._known_values: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def is_excluded(self, values: Mapping[str, Any]) -> bool:
        """Return whether `values` has each name of some entry, with a value that it lists."""
        if not self._entries:
            return False
        values = flatten_params(dict(values))
        for name, value in values.items():
            self._known_values[name][str(value)] = None
        indices = {
            index
            for index, entry in enumerate(self._entries)
            if all(name in values and _has_value(entry[name], values[name]) for name in entry)
        }
        self._matched_indices |= indices
        return bool(indices)

    def find_name(self, parameter_names: Collection[str]) -> str | None:
        """Return one of `parameter_names` that an entry tests, as a whole or in part; or None."""
        tested = [f"{name}." for entry in self._entries for name in entry]
        return next(
            (n for n in parameter_names if any(t.startswith(f"{n}.") for t in tested)), None
        )

    def check_all_matched(self) -> None:
        """Raise StudyKeyError for an entry that excluded nothing, since it may be misspelt."""
        for index, entry in enumerate(self._entries):
            if index in self._matched_indices:
                continue
            message = "no trial has this combination of values"
            for name, value in entry.items():
                if (known := self._known_values.get(name)) is None:
                    hint = suggest_name(name, self._known_values)
                    message = f"{name} is neither a condition nor a swept parameter; {hint}"
                elif not isinstance(value, list) and str(value) not in known:
                    hint = suggest_name(str(value), known)
                    message = f"{name} is never {value}, so remove this entry or correct it; {hint}"
            raise StudyKeyError(f"{self.key}.{index}", message)


def _has_value(excluded: Any, value: Any) -> bool:
    items = excluded if isinstance(excluded, list) else []
    return any(is_same_value(item, value) for item in [excluded, *items])
