"""Follow a project that has been moved, copied or deleted since its launch."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweep.atomic_write import rename_path
from sweep.errors import StudyError
from sweep.planning.nested_values import map_values
from sweep.state.history import History
from sweep.state.usage_index import UsageIndex
from sweep.store.manifest import PROJECT_TREE, Manifest, Tree
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import StoredSnapshot
from sweep.store.study_plan import Launch

_MAX_LISTED_COUNT = 8


def _find_working_directory(run: RunDirectory, launch: Launch, tree: Tree | None) -> Path | None:
    """Return the directory that now is `launch.cwd`; None if the project is nowhere.

    A project that was moved or copied with its run comes first, then the original, and then the
    current directory and those above the run.
    """
    old, others = Path(launch.cwd), [Path.cwd(), *run.path.parents]
    moved = (run.path / os.path.relpath(old, launch.directory or run.path)).resolve()
    if tree is None or not tree.files:  # The stages are installed, and read no project.
        return next(path for path in (old, moved, *others) if path.is_dir())
    names = [os.path.relpath(Path(tree.root, name), old) for name in tree.files]

    def count_files(candidate: Path) -> int:
        return sum((candidate / name).exists() for name in names)

    if 2 * count_files(moved) > len(names):
        return moved
    if count_files(old):
        return old
    return next((path for path in others if 2 * count_files(path) > len(names)), None)


def _iter_required_links(run: RunDirectory, launch: Launch, tree: Tree) -> Iterator[str]:
    """Yield the linked paths of the project without which a trial could give another result.

    Those are the paths that trials have read and, until every stage has shown what it reads, each
    linked directory: listing an absent directory raises no error.
    """
    history = History.load(run)
    usage, results = UsageIndex(history), [t.result for t in history.trials.values() if t.result]
    entry_sets = {usage.get_entries(result) or frozenset() for result in results}
    for kind, key, signature in frozenset[Any]().union(*entry_sets):
        name, _, relative = key.partition("/")
        is_input = kind in ("read", "name") and signature and key not in usage.outputs
        if name == PROJECT_TREE and is_input and relative not in tree.modes:
            yield relative
    has_unseen_reads = any(("process", "", "") in entries for entries in entry_sets)
    if launch.source and (
        has_unseen_reads or launch.plan.stages.keys() - {r.stage for r in results}
    ):
        data = launch.plan.data and launch.plan.data.path  # It has a check of its own.
        yield from (n for n in launch.source.linked_directories if str(Path(tree.root, n)) != data)


def _restore_project(run: RunDirectory, snapshot: StoredSnapshot, tree: Tree) -> None:
    """Write the snapshot's copy of the project to `run.project`, unless that exists."""
    if run.project.is_dir():
        return
    staging = run.path / ".part-project"
    shutil.rmtree(staging, ignore_errors=True)
    for name in sorted(tree.modes):
        if name not in tree.files:
            (staging / name).mkdir()
        elif (content := snapshot.read_file(f"{PROJECT_TREE}/{name}")) is not None:
            (staging / name).write_bytes(content)
        elif not (snapshot.path / PROJECT_TREE / name).is_symlink():
            raise StudyError(
                f"{tree.root} no longer exists, and {snapshot.path / PROJECT_TREE / name} is "
                "missing or damaged; restore either from a copy"
            )
        else:
            continue
        (staging / name).chmod(tree.modes[name])
    rename_path(staging, run.project)


def _check_links_restored(run: RunDirectory, old_root: str, required: Iterable[str]) -> None:
    if names := sorted({name for name in required if not (run.project / name).exists()}):
        hidden_count = len(names) - _MAX_LISTED_COUNT
        listing = ", ".join(names[:_MAX_LISTED_COUNT])
        raise StudyError(
            f"the project {old_root} no longer exists. Its code is restored in {run.project}, but "
            f"the run holds no copy of {listing}"
            + (f" and {hidden_count} more" if hidden_count > 0 else "")
            + "; copy them there (an empty directory will do for one that no trial reads), or "
            "repeat the command from where the project is now"
        )


def _move_paths(
    launch: Launch, manifest: Manifest, old: Path, new: Path
) -> tuple[Launch, Manifest]:
    """Return `launch` and `manifest` with each path under `old` moved under `new`."""

    def move_path(value: Any) -> Any:
        if isinstance(value, str) and f"{value}/".startswith(f"{old}/"):
            return str(new) + value.removeprefix(str(old))
        return value

    trees = {
        name: tree._replace(root=move_path(tree.root)) for name, tree in manifest.trees.items()
    }
    import_paths = list(map(move_path, manifest.import_paths))
    manifest = manifest._replace(
        trees=trees, anchor=move_path(manifest.anchor), import_paths=import_paths
    )
    return Launch.model_validate(map_values(launch.model_dump(), move_path)), manifest


def relocate_launch(
    run: RunDirectory, launch: Launch, snapshot: StoredSnapshot
) -> tuple[Launch, Manifest]:
    """Return `launch` and its manifest with the present paths.

    A project that is nowhere is restored from `snapshot` to `run.project`.

    Raises:
        StudyError: The restored project lacks a file that was too large to freeze, or ignored.
    """
    old, manifest = Path(launch.cwd), snapshot.manifest
    tree = manifest.trees.get(PROJECT_TREE)
    if (new := _find_working_directory(run, launch, tree)) == old:
        return launch, manifest
    if new is not None:
        root = Path(tree.root) if tree else old
        while old.name == new.name and (not old.parent.exists() or root in old.parents):
            old, new = old.parent, new.parent
        return _move_paths(launch, manifest, old, new)
    assert tree is not None
    _restore_project(run, snapshot, tree)
    _check_links_restored(run, tree.root, _iter_required_links(run, launch, tree))
    is_inside = old.is_relative_to(tree.root)
    launch, manifest = _move_paths(launch, manifest, Path(tree.root), run.project)
    cwd = Path(launch.cwd) if is_inside or old.is_dir() else run.project
    cwd.mkdir(parents=True, exist_ok=True)
    return launch.model_copy(update={"cwd": str(cwd)}), manifest
