"""Errors that are shown to the user without a traceback."""

import difflib
from collections.abc import Iterable


class StudyError(ValueError):
    """An error in the input. Nothing was submitted and nothing was changed."""


class StudyKeyError(StudyError):
    """An invalid value at the dotted `key` of a study. A caller adds the file and line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.key, self.message = key, message


class RunError(RuntimeError):
    """An error that stops a run. Its finished trials and checkpoints are kept."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for an error message about a `name` that is not in `valid_names`."""
    names = list(valid_names)
    completions = [valid for valid in names if len(name) > 2 and valid.startswith(name)]
    if matches := completions or difflib.get_close_matches(name, names, n=1):
        return f"did you mean {matches[0]}?"
    return f"choose from {', '.join(names[:30])}" if names else "there are none to choose from"
