"""Streaming reads of the values that trials have reported.

A run can hold gigabytes of them. Files are read in blocks, and a caller that needs only a sample
of each curve pays for parsing only that sample.
"""

import contextlib
import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from pydantic_core import from_json

from sweep.file_system import retry_on_transient_error
from sweep.state.history import History, TrialHistory
from sweep.state.job_state import Attempt, Job
from sweep.store.messages import CurvePoint

_BLOCK_BYTES = 2**22
_TRIAL_ID = re.compile(rb'\{"trial": ?"(\w+)"')
_TRIAL_PREFIX_LENGTH = 30
"""A position in a line after the trial's id and before the value of the `ticket` that follows."""
_NUMBER_CHARACTERS = b"0123456789.+-e"


def _find_attempt(point: CurvePoint, job: Job, restart: int, trial: TrialHistory) -> Attempt | None:
    """Return the attempt of `trial` that reported `point` in start `restart` of `job`."""
    if "ticket" in point:
        return job.attempts.get((restart, point["ticket"]))
    attempts = (a for a in reversed(trial.attempts) if a.job is job and a.restart == restart)
    return next((attempt for attempt in attempts if int(attempt.start_time) <= point["t"]), None)


def _join_attempts(
    trial: TrialHistory, points: Mapping[Attempt | None, list[CurvePoint]]
) -> list[CurvePoint]:
    """Return the `points` on the path to the result of `trial`, or else to its latest attempt."""
    kept: list[CurvePoint] = []
    previous: Attempt | None = None
    has_checkpoint, result = False, trial.result
    for attempt in sorted(trial.attempts, key=lambda attempt: attempt.start_time):
        own_points = points.get(attempt, [])
        if (report_count := attempt.restored_report_count) is not None:
            kept = [point for point in kept if point.get("number", 0) <= report_count]
        elif has_checkpoint and not any("number" in point for point in own_points):
            pass  # It ended before it loaded the checkpoint, or format 1 has no record of that.
        elif previous and previous.code == attempt.code:
            # It started again, or continued from a checkpoint file of the stage's own.
            first_step = min((point["step"] for point in own_points), default=math.inf)
            kept = [point for point in kept if point["step"] < first_step]
        else:
            kept = []
        kept += own_points
        if attempt is result:
            break
        has_checkpoint = attempt.outcome != "done" and (has_checkpoint or attempt.has_progressed)
        previous = None if attempt.name in trial.ignored_attempts else attempt
    return kept


def _iter_line_groups(path: Path, offsets: dict[Path, int]) -> Iterator[tuple[str, list[bytes]]]:
    """Yield a trial id and its lines, for each block of `path` after its `offsets`."""

    def read_block() -> bytes:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            file.seek(offsets.setdefault(path, 0))
            return file.read(_BLOCK_BYTES) + file.readline()
        return b""

    while block := retry_on_transient_error(read_block, path):
        *lines, incomplete_line = block.split(b"\n")
        offsets[path] += len(block) - len(incomplete_line)
        groups: dict[bytes, list[bytes]] = defaultdict(list)
        for prefix, run in groupby(lines, itemgetter(slice(_TRIAL_PREFIX_LENGTH))):
            groups[prefix] += run
        for prefix, group in groups.items():
            if match := _TRIAL_ID.match(prefix):
                yield match[1].decode(), group
        if incomplete_line:
            return


def _split_attempts(lines: list[bytes]) -> Iterator[list[bytes]]:
    """Yield each run of one trial's `lines` that has one `ticket`."""
    for _, run in groupby(lines, lambda line: line[: line.find(b",", _TRIAL_PREFIX_LENGTH)]):
        yield list(run)


def _parse_lines(lines: list[bytes]) -> list[CurvePoint]:
    """Return the points in `lines`, without the lines whose write was truncated."""
    points: list[CurvePoint] = []
    try:
        points = from_json(b"[%b]" % b",".join(lines))
    except ValueError:
        for line in lines:
            with contextlib.suppress(ValueError):
                points.append(json.loads(line))
    return [point for point in points if "step" in point and "metrics" in point]


def _sample_evenly(indices: list[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced items of `indices`, with the first and the last."""
    if len(indices) <= max_count:
        return indices
    return [indices[i * (len(indices) - 1) // (max_count - 1)] for i in range(max_count)]


def _sample_lines(lines: list[bytes], max_count: int) -> list[bytes]:
    """Return `max_count` of `lines` for each set of metrics that is reported together.

    Lines are grouped by their text without numbers, so that a rare metric keeps its own sample.
    """
    if len(lines) <= max_count:
        return lines
    templates = b"\n".join(lines).translate(None, _NUMBER_CHARACTERS).split(b"\n")
    groups: dict[bytes, list[int]] = defaultdict(list)
    if templates.count(templates[0]) == len(lines):
        groups[templates[0]] = list(range(len(lines)))
    else:
        for index, template in enumerate(templates):
            groups[template].append(index)
    kept: list[int] = []
    for indices in groups.values():
        # Names that differ only in digits, such as `top1` and `top5`, have the same template.
        probes = _parse_lines([lines[i] for i in [*indices[:3], *_sample_evenly(indices, 4)[1:]]])
        by_names: dict[tuple[str, ...], list[int]] = {(): indices}
        if len({tuple(point["metrics"]) for point in probes}) > 1:
            by_names = defaultdict(list)
            for index in indices:
                for point in _parse_lines([lines[index]]):
                    by_names[tuple(point["metrics"])].append(index)
        kept += (i for subset in by_names.values() for i in _sample_evenly(subset, max_count))
    return [lines[index] for index in sorted(kept)]


def _iter_parts(
    path: Path, retried_ids: Collection[str], offsets: dict[Path, int]
) -> Iterator[tuple[str, list[bytes]]]:
    """Yield `_iter_line_groups`, with the lines of each of `retried_ids` split by attempt."""
    for trial_id, lines in _iter_line_groups(path, offsets):
        for part in _split_attempts(lines) if trial_id in retried_ids else [lines]:
            yield trial_id, part


def _sample_file(
    path: Path, retried_ids: Collection[str], max_counts: Mapping[str, int]
) -> list[tuple[str, bytes]]:
    """Return a sample of each part of `path`, for the trials in `max_counts`."""
    return [
        (trial_id, b"\n".join(_sample_lines(lines, max_counts[trial_id])))
        for trial_id, lines in _iter_parts(path, retried_ids, {})
        if trial_id in max_counts
    ]


def list_curve_files(history: History) -> list[tuple[Job, int, Path]]:
    """Return each start of each job, with the path of its curves, which need not exist."""
    starts = ((job, start) for job in history.jobs.values() for start in range(job.restart + 1))
    return [(job, start, job.directory.open_curves(start).path) for job, start in starts]


def _find_retried_ids(history: History) -> set[str]:
    return {trial_id for trial_id, trial in history.trials.items() if len(trial.attempts) > 1}


def iter_points(
    history: History, offsets: dict[Path, int] | None = None
) -> Iterator[tuple[str, list[CurvePoint]]]:
    """Yield a trial id and its next points. A trial with many points can occur several times.

    Points of work that a later attempt has discarded are left out.

    Args:
        history: The run's history.
        offsets: The position in each file at which to start. It is updated.
    """
    offsets, retried_ids = {} if offsets is None else offsets, _find_retried_ids(history)
    parts = (
        (job, restart, trial_id, lines)
        for job, restart, path in list_curve_files(history)
        for trial_id, lines in _iter_parts(path, retried_ids, offsets)
    )
    return _parse_parts(history, parts, retried_ids)


def iter_sampled_points(
    history: History,
    get_max_count: Callable[[str], int],
    map_files: Callable[..., Iterable[list[tuple[str, bytes]]]] = map,
) -> Iterator[tuple[str, list[CurvePoint]]]:
    """Yield a sample of each item of `iter_points`.

    Args:
        history: The run's history.
        get_max_count: Returns, for a trial id, the size of the sample of each metric's points that
            one item holds: at least 2.
        map_files: The `map` that samples the files, such as that of a process pool.
    """
    files, retried_ids = list_curve_files(history), _find_retried_ids(history)
    counts = [{key: get_max_count(key) for key, _ in job.assignments} for job, _, _ in files]
    paths, retried = [path for *_, path in files], [retried_ids.intersection(c) for c in counts]
    samples = map_files(_sample_file, paths, retried, counts)
    parts = (
        (job, restart, trial_id, text.split(b"\n"))
        for (job, restart, _), sample in zip(files, samples, strict=True)
        for trial_id, text in sample
    )
    return _parse_parts(history, parts, retried_ids)


def _parse_parts(
    history: History, file_parts: Iterable[tuple[Job, int, str, list[bytes]]], retried_ids: set[str]
) -> Iterator[tuple[str, list[CurvePoint]]]:
    """Yield the points of each of `file_parts`; those of `retried_ids` last, and joined."""
    retried: dict[str, list[tuple[Job, int, bytes]]] = {key: [] for key in sorted(retried_ids)}
    for job, restart, trial_id, lines in file_parts:
        if trial_id in retried:
            retried[trial_id].append((job, restart, b"\n".join(lines)))
        else:
            yield trial_id, _parse_lines(lines)
    for trial_id, parts in retried.items():
        trial = history.trials[trial_id]
        points: dict[Attempt | None, list[CurvePoint]] = defaultdict(list)
        for job, restart, text in parts:
            for point in _parse_lines(text.split(b"\n")):
                points[_find_attempt(point, job, restart, trial)].append(point)
        yield trial_id, _join_attempts(trial, points)


def collect_curves(
    items: Iterable[tuple[str, list[CurvePoint]]],
) -> dict[str, dict[str, array[float]]]:
    """Return each numeric metric's alternating steps and values, by trial id and metric name.

    `items` are those of `iter_points`. The steps are finite, and in the order of their reports.
    """
    curves: dict[str, dict[str, array[float]]] = {}
    for trial_id, points in items:
        curve = curves.setdefault(trial_id, defaultdict(lambda: array("d")))
        for point in points:
            if math.isfinite(step := point["step"]):
                for name, value in point["metrics"].items():
                    if type(value) is float or (type(value) is int and value.bit_length() < 1024):
                        curve[name].extend((step, value))
    return curves
