"""The schema of a command stage's `metrics`."""

import re
from pathlib import PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

STEP_NAMES = ("step", "global_step", "iteration", "iter", "epoch")
"""The names that give a row's step unless `step` names one, in order of precedence."""


class MetricSource(BaseModel):
    """Where a command's metrics are read from: its output, or a file that it writes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    pattern: list[str] | None = None
    """Regular expressions whose named groups are the metrics of a line of output."""
    file: str | None = None
    """A JSON lines, JSON or CSV file in `{dir}`, or a glob pattern."""
    step: str | None = None
    """The group, key or column that holds the step."""

    @property
    def group_names(self) -> list[str]:
        """The names of the groups of `pattern`."""
        return [name for pattern in self.pattern or () for name in re.compile(pattern).groupindex]

    @field_validator("pattern", mode="before")
    @classmethod
    def _check_patterns(cls, raw_value: Any) -> Any:
        patterns = [raw_value] if isinstance(raw_value, str) else raw_value
        for pattern in patterns if isinstance(patterns, list) else ():
            try:
                names = re.compile(str(pattern)).groupindex
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"this is not a regular expression: {error}") from None
            if not names:
                raise ValueError(r"name each metric with a group, like 'val (?P<val>\S+)'")
        return patterns

    @field_validator("file")
    @classmethod
    def _check_file(cls, name: str | None) -> str | None:
        if name is None:
            return None
        path = PurePosixPath(name.removeprefix("{dir}/"))
        if path.is_absolute() or ".." in path.parts or not path.name or "{" in str(path):
            raise ValueError(f"give a path inside {{dir}}, like metrics.jsonl, not {name}")
        return str(path)

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if bool(self.pattern) == bool(self.file):
            raise ValueError("give either pattern or file")
        if self.pattern and self.step and self.step not in self.group_names:
            raise ValueError(f"step is {self.step}, but the pattern has no such group")
        if self.pattern and set(self.group_names) <= {self.step, "step"}:
            raise ValueError(r"the pattern needs a group besides the step, like (?P<val>\S+)")
        return self
