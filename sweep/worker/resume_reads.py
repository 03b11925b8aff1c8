"""Tell a command's trial which files in its directory a Python script reads before writing them."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

RESUME_VARIABLE = "FSAUG_RESUME_READS"
"""JSON with `trial.dir` and the journal to append to. Set if an earlier attempt left files."""
_MAX_FILE_COUNT = 1000


def log_resume_reads() -> None:
    """Append the path of each such file to the journal, for the rest of this process's life."""
    if RESUME_VARIABLE not in os.environ:
        return
    directory, journal_path = json.loads(os.environ[RESUME_VARIABLE])
    opened_paths: set[str] = set()

    def check_open_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int) or len(opened_paths) > _MAX_FILE_COUNT:
            return
        with contextlib.suppress(OSError, TypeError):
            path = str(Path(os.fsdecode(arguments[0])).absolute())
            if path.startswith(f"{directory}/") and path not in opened_paths:
                opened_paths.add(path)
                if arguments[2] & os.O_ACCMODE == os.O_RDONLY:
                    with Path(journal_path).open("a") as journal:
                        journal.write(json.dumps({"path": path}) + "\n")

    sys.addaudithook(check_open_event)
