"""Call the `analysis` package in a separate process.

This keeps the controller small, and leaves the module name `analysis` to the user's code.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep.errors import RunError, StudyError, StudyKeyError
from sweep.store.study_plan import StudyPlan

_SYSTEM_ERROR = re.compile(r"\w+Error: \[Errno \d+\] (.+)")


class ReportKilledError(RunError):
    """A signal ended the report's process. SLURM signals every process of a job, so retry."""


def _run_report_process(action: str, *arguments: Any) -> Any:
    command = [sys.executable, "-P", "-X", "utf8", "-m", "sweep.results.report_main", action]
    stdin = json.dumps(arguments)
    child = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    if child.returncode < 0:
        raise ReportKilledError(f"the report's process was killed by signal {-child.returncode}")
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        if match := _SYSTEM_ERROR.fullmatch(last_line):
            raise RunError(
                f"the report could not be written: {match[1]}; "
                "correct that, or write it elsewhere with `fsaug report DIR --out DIRECTORY`"
            )
        raise RunError(f"the report could not be written:\n{child.stderr.strip()}")
    if "error" in (response := json.loads(child.stdout)):
        raise StudyError(response["error"])
    return response["result"]


def check_report(plan: StudyPlan, parameter_names: dict[str, set[str]]) -> None:
    """Raise StudyKeyError if `plan.report` is invalid for the stages' `parameter_names`."""
    conditions: dict[str, dict[str, list[Any]]] = {name: {} for name in plan.stages}
    for name, stage in plan.stages.items():
        for sweep in stage.sweeps:
            for condition, value in sweep.conditions.items():
                conditions[name].setdefault(condition, []).append(value)
    payload = [plan.report, conditions, {s: sorted(names) for s, names in parameter_names.items()}]
    if error := _run_report_process("check", *payload):
        raise StudyKeyError(*error)


@dataclass(frozen=True)
class ReportRequest:
    """The runs of a report, by absolute path, and the `report.KEY=VALUE` overrides for it."""

    run_paths: Sequence[Path]
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        for path in self.run_paths:
            if self.run_paths.count(path) > 1:
                raise StudyError(f"{path} is given twice; name different runs to compare")
        for text in self.overrides:
            if not text.startswith(("report.", "report=")):
                raise StudyError(
                    f"{text}: a report takes only overrides like report.KEY=VALUE; "
                    "change other keys with `fsaug run`"
                )

    def choose_directory(self) -> Path:
        """Return the default report directory: in the first run's if writable, else a new one."""
        first_path, other_names = self.run_paths[0], list(self._name_runs())[1:]
        stem = re.sub(r"[^\w.+-]+", "_", "+".join(other_names))[:60]
        directory = first_path / "comparisons" / stem if other_names else first_path / "report"
        existing = next(path for path in [directory, *directory.parents] if path.exists())
        if os.access(existing, os.W_OK):
            return directory
        return Path(tempfile.mkdtemp(prefix="fsaug-report-"))

    def write_files(self, directory: Path) -> str:
        """Write the report to `directory`, and return its main table."""
        return str(_run_report_process("write", self._name_runs(), self.overrides, str(directory)))

    def compute_summary(self) -> tuple[list[str], list[dict[str, Any]]]:
        """Return the header and the typed rows of summary.csv, and write nothing."""
        header, *rows = _run_report_process("summarise", self._name_runs(), self.overrides, None)
        return header, [dict(zip(header, row, strict=True)) for row in rows]

    def _name_runs(self) -> dict[str, str]:
        """Return each run's path by its name: as many last parts as make the names distinct."""
        for count in itertools.count(1):
            paths = {"/".join(path.parts[-count:]): str(path) for path in self.run_paths}
            if len(paths) == len(self.run_paths):
                break
        return paths


def write_report(run_path: Path) -> str:
    """Write `run_path / "report"` and return its main table."""
    return ReportRequest([run_path]).write_files(run_path / "report")
