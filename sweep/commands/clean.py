"""Free disk space by deleting the files of trials that were not selected."""

import contextlib
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from sweep.atomic_write import is_disk_full
from sweep.errors import StudyError
from sweep.file_system import list_directory
from sweep.state.history import History
from sweep.state.seeded_sweep import TrialNode
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.job_directory import JobDirectory
from sweep.store.lease import Lease
from sweep.store.messages import ResultRecord
from sweep.store.run_directory import RunDirectory

_TRIAL_DIRECTORY_NAME = re.compile(r"[0-9a-f]{16}(\.replaced-[0-9]+)?")


def measure_bytes(directory: Path) -> int:
    """Return the total size of the files under `directory`."""
    return sum(path.lstat().st_size for path in directory.rglob("*") if not path.is_dir())


def _is_unselected(node: TrialNode) -> bool:
    """Return whether `node` has finished and lost. A failed trial's retry needs its files."""
    has_lost = all(sweep.state == "done" and sweep.selected is not node for sweep in node.sweeps)
    return has_lost and node.history.result is not None


def _find_directories(graph: TrialGraph) -> tuple[list[Path], list[Path]]:
    """Return the directories of the unselected trials, and those of the outdated ones."""
    root, unselected, outdated = graph.history.run.trials, [], []
    for prefix in sorted(list_directory(root)):
        for name in sorted(list_directory(root / prefix)):
            path = root / prefix / name
            is_trial = _TRIAL_DIRECTORY_NAME.fullmatch(name) and name[:2] == prefix
            if not is_trial or path.is_symlink() or not path.is_dir():
                continue
            if node := graph.nodes.get(name):
                unselected += [path] if _is_unselected(node) else []
            elif name not in graph.history.trials or not graph.history.trials[name].job:
                outdated.append(path)
    return unselected, outdated


def _describe_outdated(history: History, sizes: dict[Path, int]) -> list[str]:
    """Return a line for each stage and seed that has one of the directories in `sizes`."""
    labels = {
        command["trial"]: f"{command['stage']} seed={command['seed']}"
        for job in history.jobs.values()
        for command in JobDirectory(job.directory.path).commands.read()
        if command["e"] == "run"
    }
    groups = defaultdict(list)
    for path in sizes:
        label = labels.get(path.stem, "unknown stage")
        groups[f"{label}, since computed again" if path.suffix else label].append(path)
    lines = []
    for label, paths in sorted(groups.items()):
        finished_count = sum(bool(history.trials[path.stem].result) for path in paths)
        megabytes = sum(sizes[path] for path in paths) / 1e6
        lines.append(
            f"{label}: {len(paths)} trials, {finished_count} finished, {megabytes:,.1f} MB"
        )
    return lines


@contextlib.contextmanager
def _hold_lease(run: RunDirectory) -> Iterator[None]:
    """Keep controllers out of `run`. On a full disk there is no lease, and none can start."""
    lease = None
    try:
        lease = Lease.acquire(run)
    except OSError as error:
        if not is_disk_full(error):
            raise
    try:
        yield
    finally:
        if lease:
            lease.end(released=True)


def _delete_directories(history: History, directories: list[Path]) -> None:
    """Record the deletion and then delete; on a full disk, in the opposite order."""
    trials = (history.trials.get(path.name) for path in directories)
    records: list[ResultRecord] = [
        {"e": "drop", "trial": result.trial_id, "attempt": result.name}
        for trial in trials
        if trial and (result := trial.result) and result.has_files
    ]
    try:
        history.ledger.append(records)
        records = []
    except OSError as error:
        if not is_disk_full(error):
            raise
    for directory in directories:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(directory)
    if records:
        history.ledger.append(records)


def clean(
    out: str | Path,
    *,
    outdated: bool = False,
    dry_run: bool = False,
    confirm: Callable[[list[str]], bool] | None = None,
) -> tuple[int, int]:
    """Delete the files of finished trials that were not selected, and a finished run's cache.

    Metrics, curves, logs and the files of failed trials are kept. A cleaned trial that a changed
    study selects runs again.

    Args:
        out: The run directory.
        outdated: Whether to include trials that only earlier versions of the study required, even
            those that were selected then.
        dry_run: Whether to count without deleting.
        confirm: A function that receives a line for each stage and seed with outdated trials, if
            there are any. Unless it returns True, nothing is deleted.

    Returns:
        The number of trials whose files are deleted, and the number of bytes freed.

    Raises:
        StudyError: `out` contains no run that this release can read, its controller is running, or
            `outdated` is set and the run has not ended.
    """
    run = RunDirectory.open(out)
    with contextlib.nullcontext() if dry_run else _hold_lease(run):
        graph = load_graph(run)
        if outdated and not graph.has_ended:
            raise StudyError("which trials are outdated is known only once the run has ended")
        unselected_paths, outdated_paths = _find_directories(graph)
        sizes = {path: measure_bytes(path) for path in outdated_paths if outdated}
        if sizes and confirm and not confirm(_describe_outdated(graph.history, sizes)):
            return 0, 0
        sizes |= {path: measure_bytes(path) for path in unselected_paths}
        trial_count = len(sizes)
        if all(sweep.state == "done" for sweep in graph.sweeps) and not run.cache.is_symlink():
            sizes[run.cache] = measure_bytes(run.cache)
        if not dry_run:
            _delete_directories(graph.history, list(sizes))
        return trial_count, sum(sizes.values())
