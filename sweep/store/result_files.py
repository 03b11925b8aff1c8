"""Record the files of a finished trial, and check them before they are used as an input."""

import json
import os
import re
from pathlib import Path

from sweep.file_system import list_directory, retry_on_transient_error
from sweep.store.manifest import MAX_COPY_BYTES, compute_signature
from sweep.store.run_directory import RunDirectory
from sweep.store.usage import UsageFile

_MAX_RECORDED_FILE_COUNT = 200
"""Beyond this count, only the number of a trial's files is checked."""


def _list_files(directory: Path) -> list[str]:
    def raise_error(error: OSError) -> None:
        raise error

    def list_names() -> list[str]:
        walk = os.walk(directory, onerror=raise_error)
        paths = (Path(parent, name) for parent, _, names in walk for name in names)
        return sorted(os.path.relpath(path, directory) for path in paths)

    names = retry_on_transient_error(list_names)
    return [name for name in names if not re.search(r"(^|/)(\.|__pycache__/)", name)]


def _describe_file(path: Path) -> str:
    """Return the size of `path`, with its hash if it is small. A copy changes neither."""
    if path.is_symlink():
        return ""
    size = retry_on_transient_error(path.stat).st_size
    return f"{size}:{compute_signature(str(path)) if size <= MAX_COPY_BYTES else ''}"


def describe_files(directory: Path, *, is_complete: bool) -> str:
    """Return the JSON that `ResultChecker` compares. Unless `is_complete`, it has only names."""
    names = _list_files(directory)
    recorded = names[:_MAX_RECORDED_FILE_COUNT]
    files = {name: _describe_file(directory / name) if is_complete else "" for name in recorded}
    return json.dumps([len(names), files])


class ResultChecker:
    """Compares finished trials' directories with their records."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._usage_files: dict[Path, UsageFile] = {}
        self._records: dict[str, str] = {}

    def _get_record(self, attempt: str) -> str | None:
        if attempt not in self._records:
            job_path = self._run.jobs.joinpath(*attempt.partition(".")[0].split("-"))
            for path in (job_path / n for n in list_directory(job_path) if n.endswith(".usage")):
                records = self._usage_files.setdefault(path, UsageFile(str(path))).read()
                self._records |= {r.attempt: r.value for r in records if r.kind == "files"}
        return self._records.get(attempt)

    def find_changed_file(self, directory: Path, attempt: str) -> Path | None:
        """Return a path in `directory` that is not as `attempt` left it. New files do not count."""
        path = directory
        try:
            retry_on_transient_error(directory.stat)
            file_count, files = json.loads(self._get_record(attempt) or "[0, {}]")
            for name, description in files.items():
                retry_on_transient_error((path := directory / name).lstat)
                if description and _describe_file(path) != description:
                    return path
            if file_count > len(files) and len(_list_files(directory)) < file_count:
                return directory
        except FileNotFoundError, NotADirectoryError:
            return path
        return None
