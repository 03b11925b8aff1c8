"""Bring a stored launch up to date for `resume`: its paths, its snapshot and its data."""

from pathlib import Path

from sweep.commands.relocation import relocate_launch
from sweep.errors import StudyError, StudyKeyError
from sweep.planning.planner import prepare_data
from sweep.store.manifest import PROJECT_TREE, Manifest
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import (
    StoredSnapshot,
    import_from_snapshot,
    link_other_entries,
    write_snapshot,
)
from sweep.store.study_plan import Launch


def _add_missing_packages(manifest: Manifest) -> Manifest:
    """Return `manifest` with an import path for each frozen package whose original is absent.

    Otherwise a job would miss the package, or import another version that is installed here.
    """
    paths = list(manifest.import_paths)
    for name, tree in manifest.trees.items():
        if name != PROJECT_TREE and not Path(tree.root).is_dir():
            package = name.split("-")[1]
            files = sorted(map(Path, tree.files), key=lambda path: len(path.parts))
            modules = (path.parent if path.stem == "__init__" else path for path in files)
            if module := next((path for path in modules if path.stem == package), None):
                paths.append(str(Path(tree.root, module).parent))
    return manifest._replace(import_paths=list(dict.fromkeys(paths)))


def refresh_launch(run: RunDirectory, previous: Launch) -> Launch:
    """Return `previous` with the present paths, and a whole snapshot that has this harness.

    Missing data is prepared again.

    Raises:
        StudyError: The data has changed, or the project or the snapshot cannot be restored.
    """
    stored = StoredSnapshot(run.code / previous.code)
    launch, manifest = relocate_launch(run, previous, stored)
    manifest = _add_missing_packages(manifest)
    if stored.is_format_1:
        manifest = link_other_entries(manifest, run.path)
    plan = launch.plan
    if old := plan.data:
        if Path(old.path).exists():
            data, metadata = prepare_data(old.path, None, run.path, old)
        else:
            snapshot = run.code / write_snapshot(run.code, manifest, stored)
            try:
                with import_from_snapshot(snapshot):
                    data, metadata = prepare_data(old.source, old.prepare, run.path, old)
            except StudyKeyError as error:
                advice = f"if it is elsewhere now, use `fsaug run {run.path} --data PATH`"
                raise StudyError(f"{error}; {advice}") from None
            plan = plan.model_copy(update={"data": data})
        if data.digest != old.digest:
            raise StudyError(
                f"{data.source} has changed since the launch; use `run` to launch again"
            )
        manifest = manifest._replace(data_metadata=metadata)
    code = write_snapshot(run.code, manifest, stored)
    return launch.model_copy(update={"plan": plan, "code": code, "directory": str(run.path)})
