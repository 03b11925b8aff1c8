"""The paths of a run directory. `docs/formats.md` describes each file."""

import contextlib
import errno
import itertools
import json
import os
import re
import shlex
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sweep.atomic_write import rename_path, sync_path, write_file
from sweep.errors import StudyError
from sweep.file_system import list_directory, path_exists, read_file
from sweep.hashing import hash_values
from sweep.journal import Journal
from sweep.store.messages import LedgerRecord
from sweep.store.study_plan import Launch

FORMAT_VERSION = 2
NUMBER_PATTERN = "0|[1-9][0-9]*"
"""A number as fsaug writes it. Any other name, such as `1.bak` or `01`, is someone else's."""
SUMMARY_KEYS = ("number", "started", "command", "commit", "changes")
"""The keys of a launch that `history` shows."""


class RunDirectory:
    """The paths of one run, with its format marker and its launches."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.marker = self.path / "run.json"
        self.launches = self.path / "launches"
        self.controllers = self.path / "controllers"
        self.code = self.path / "code"
        self.jobs = self.path / "jobs"
        self.trials = self.path / "trials"
        self.incoming = self.path / "incoming"
        self.project = self.path / "project"
        self.cache = self.path / "cache"
        self.status_cache = self.path / "status.json"
        self.report = self.path / "report"
        self.cancellations = self.path / "cancelled"
        self.selected = self.path / "selected"

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Return the run at `path`.

        Raise StudyError if there is none, its format is newer, or its latest launch is missing.
        """
        run = cls(path)
        if (marker := run._read_marker()) is None:
            raise StudyError(f"{path} holds no run; give the directory that `run` printed")
        number = max(list_file_numbers(run.launches), default=0)
        if number < marker.get("launch", 0):
            missing_path = run.get_launch_path(marker["launch"])
            raise StudyError(f"{missing_path} is missing; restore it, or {run._relaunch_advice}")
        if not number:
            raise StudyError(f"{run.launches} holds no launch; {run._relaunch_advice}")
        return run

    @property
    def _relaunch_advice(self) -> str:
        command = f"fsaug run STUDY --out {shlex.quote(str(self.path))}"
        return f"launch the study again with `{command}`, which keeps the finished trials"

    def check_usable(self) -> None:
        """Raise StudyError unless the path is absent, empty, or a run in a supported format."""
        if self._read_marker() is None and self.path.exists():
            names = [name for name in list_directory(self.path) if not name.startswith(".")]
            if names or not self.path.is_dir():
                raise StudyError(f"{self.path} contains other files; name a new or empty directory")

    def _read_marker(self) -> dict[str, Any] | None:
        """Return the content of `run.json`, rebuilt if it is damaged; None if this is not a run."""
        try:
            marker = json.loads(read_file(self.marker))
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return self._rebuild_marker()
        except ValueError:
            marker = None
        match marker:
            case {"format": int(version)} if version > FORMAT_VERSION:
                raise StudyError(f"{self.path} has format {version}; upgrade fsaug to open it")
            case {"format": int(), "id": str(run_id)} if re.fullmatch("[0-9a-f]{8}", run_id):
                return marker
        if marker is None and (rebuilt := self._rebuild_marker()):
            return rebuilt
        raise StudyError(f"{self.marker} was not written by fsaug; name another directory")

    def _rebuild_marker(self) -> dict[str, Any] | None:
        """Return a marker with the id in the run's job names; None without a job or a launch."""
        for number in list_numbered_entries(self.jobs):
            commands = Journal[Any](self.jobs / str(number) / "0" / "orders.jsonl")
            match next(commands.read(), None):
                case {"e": "job", "brief": {"name": str(name)}} if "fsaug-" in name:
                    return {"id": name.rpartition("fsaug-")[2].partition("-")[0]}
        with contextlib.suppress(StudyError, IndexError):
            return {"id": hash_values(self.read_launch().started)[:8]}
        return None

    def write_marker(self, **changes: str) -> None:
        """Create or repair `run.json`, raise its format version, and store `changes`."""
        marker = self._read_marker() or {"id": uuid.uuid4().hex[:8]}
        number = max(list_file_numbers(self.launches), default=0)
        if (updated := marker | changes | {"format": FORMAT_VERSION, "launch": number}) != marker:
            write_file(self.marker, json.dumps(updated))
        if not path_exists(ignore_path := self.path / ".gitignore"):
            write_file(ignore_path, "*\n")

    def read_origin(self) -> str | None:
        """Return where the study of the latest `run` was defined; None if that is not stored."""
        origin: str | None = (self._read_marker() or {}).get("origin")
        return origin

    @cached_property
    def job_prefix(self) -> str:
        """The text that identifies the run in its jobs' names, after the study's name."""
        if (marker := self._read_marker()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.marker))
        return f"fsaug-{marker['id']}-"

    def format_job_name(self, study_name: str, suffix: str) -> str:
        """Return a unique job name. It starts with `study_name`, since `squeue` cuts it short."""
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", study_name).strip(".-")[:40]
        return f"{name}-{self.job_prefix}{suffix}-{uuid.uuid4().hex[:4]}".lstrip("-")

    def get_launch_path(self, number: int) -> Path:
        """Return the path of launch `number`."""
        return self.launches / f"{number}.json"

    def read_launch(self, number: int | None = None) -> Launch:
        """Return launch `number`, by default the latest. Raise StudyError if it is damaged."""
        path = self.get_launch_path(number or list_file_numbers(self.launches)[-1])
        try:
            return Launch.model_validate(json.loads(read_file(path)))
        except ValueError, IsADirectoryError:
            advice = f"restore it from a copy, or delete it and {self._relaunch_advice}"
            raise StudyError(f"{path} is damaged; {advice}") from None

    def write_launch(self, launch: Launch) -> None:
        """Store `launch`. The caller holds the lease."""
        self.write_marker()  # An older release must refuse the directory before it sees the launch.
        write_file(self.get_launch_path(launch.number), _format_launch(launch))
        self.write_marker()

    def add_launch(self, launch: Launch) -> None:
        """Store `launch` without the lease. Raise FileExistsError if its number is taken."""
        temporary_path = self.launches / f".part-{uuid.uuid4().hex[:8]}"
        try:
            write_file(temporary_path, _format_launch(launch))
            self.get_launch_path(launch.number).hardlink_to(temporary_path)
        finally:
            temporary_path.unlink(missing_ok=True)
        sync_path(self.launches)
        self.write_marker()

    def read_launch_summary(self, number: int) -> dict[str, Any]:
        """Return the `SUMMARY_KEYS` of launch `number`; nothing if its first line lacks them."""
        with self.get_launch_path(number).open("rb") as file, contextlib.suppress(ValueError):
            if (line := file.readline()).endswith(b",\n"):
                return dict(json.loads(line[:-2] + b"}"))
        return {}

    def open_ledger(self) -> Journal[LedgerRecord]:
        """Return the ledger, positioned at its first record."""
        return Journal(self.path / "ledger.jsonl", waits_at_holes=False)

    def get_trial_directory(self, trial_id: str) -> Path:
        """Return the directory of a trial's checkpoints and of its attempts' directories."""
        return self.trials / trial_id[:2] / trial_id

    def set_trial_aside(self, trial_id: str) -> None:
        """Rename a trial's directory, if it has one, so that the trial starts without files."""
        directory = self.get_trial_directory(trial_id)
        if path_exists(directory):
            paths = (directory.with_name(f"{trial_id}.replaced-{n}") for n in itertools.count(1))
            rename_path(directory, next(path for path in paths if not path_exists(path)))


def _format_launch(launch: Launch) -> str:
    """Return `launch` as one JSON object, with the `SUMMARY_KEYS` on a line before the large rest.

    pydantic's own JSON would write an infinite parameter as null.
    """
    fields = launch.model_dump()
    summary = {key: fields.pop(key) for key in SUMMARY_KEYS}
    return f"{json.dumps(summary)[:-1]},\n{json.dumps(fields)[1:]}"


def list_numbered_entries(directory: Path, suffix: str = "") -> list[int]:
    """Return each N in ascending order for which `directory` has an entry named N + `suffix`."""
    pattern = re.compile(f"({NUMBER_PATTERN}){re.escape(suffix)}")
    matches = map(pattern.fullmatch, list_directory(directory))
    return sorted(int(match[1]) for match in matches if match)


def list_file_numbers(directory: Path) -> list[int]:
    """Return the numbers of the `N.json` files in `directory`, in ascending order."""
    return list_numbered_entries(directory, ".json")
