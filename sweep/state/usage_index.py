"""What each attempt of a run has used, from the jobs' `.usage` files."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from sweep.file_system import list_directory
from sweep.state.history import History
from sweep.state.job_state import Attempt, Job
from sweep.store.usage import USE_KINDS, Entry, UsageFile, decode_set

type Entries = frozenset[Entry]


class _JobUsage(NamedTuple):
    """The content of one job's files."""

    finished: dict[str, Entries]
    """By attempt name."""
    by_code: dict[str, Entries]
    """All that the attempts of each `CodeVersion.code` have used. Empty if a line is damaged."""
    outputs: set[str]


def _read_job_usage(job: Job) -> _JobUsage:
    sets: dict[str, Entries] = {}
    set_ids: defaultdict[str, list[str]] = defaultdict(list)
    by_attempt: defaultdict[str, set[Entry]] = defaultdict(set)
    by_code: defaultdict[str, set[Entry]] = defaultdict(set)
    outputs, is_damaged = set(), False
    for name in list_directory(job.directory.path):
        if not name.endswith(".usage"):
            continue
        file = UsageFile(str(job.directory.path / name))
        for attempt, code, kind, key, value in file.read():
            if kind == "set":
                sets[key] = decode_set(value)
            elif kind == "end":
                set_ids[attempt].append(key)
            elif kind == "write":
                outputs.add(key)
            elif kind in USE_KINDS:
                by_attempt[attempt].add((kind, key, value))
                by_code[code].add((kind, key, value))
        is_damaged |= file.is_damaged
    finished = {}
    for attempt, keys in set_ids.items():  # Each rank has a set.
        if len(keys) == 1 and attempt not in by_attempt and keys[0] in sets:
            finished[attempt] = sets[keys[0]]
        elif sets.keys() >= set(keys):
            finished[attempt] = frozenset(by_attempt[attempt]).union(*(sets[key] for key in keys))
    unfinished = {} if is_damaged else {code: frozenset(used) for code, used in by_code.items()}
    return _JobUsage(finished, unfinished, outputs)


class UsageIndex:
    """The usage records of a `History`. A job's files are read once, when first required."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._jobs: dict[Job, _JobUsage] = {}
        self._libraries: dict[Entries, dict[str, str]] = {}

    def _get_job_usage(self, job: Job) -> _JobUsage:
        if job not in self._jobs:
            self._jobs[job] = _read_job_usage(job)
        return self._jobs[job]

    def get_entries(self, attempt: Attempt) -> Entries | None:
        """Return what `attempt` used; None if that is unknown, as in format 1.

        For an attempt that did not finish, that is all that its stage used in its job.
        """
        usage = self._get_job_usage(attempt.job)
        if attempt.outcome != "done":
            return usage.by_code.get(attempt.code)
        return usage.finished.get(attempt.name)

    def get_libraries(self, attempt: Attempt | None) -> dict[str, str]:
        """Return the versions of Python and of each library that `attempt` imported, by name."""
        if attempt is None:
            return {}
        if (entries := self.get_entries(attempt)) is None:
            items = (attempt.environment or {}).items()
            return {key: value for key, value in items if key not in ("host", "device", "code")}
        if entries not in self._libraries:
            versions = sorted((key, value) for kind, key, value in entries if kind == "library")
            self._libraries[entries] = dict(versions)
        return self._libraries[entries]

    @cached_property
    def outputs(self) -> set[str]:
        """The keys of the user's files that trials have written."""
        jobs = self._history.jobs.values()
        return {key for job in jobs for key in self._get_job_usage(job).outputs}
