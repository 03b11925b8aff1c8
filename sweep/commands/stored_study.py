"""Store a launch's study, and load it again for `run DIR`."""

import enum
from collections.abc import Sequence
from pathlib import Path, PurePath

from sweep.commands.relocation import relocate_launch
from sweep.errors import StudyError
from sweep.planning.nested_values import map_values
from sweep.planning.planner import PlanWithSources
from sweep.store.manifest import PROJECT_TREE
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import StoredSnapshot
from sweep.store.study_plan import StudySource
from sweep.study import yaml_reader
from sweep.study.key_paths import classify_key
from sweep.study.loader import create_study
from sweep.study.schema import Study

_PLAIN_TYPES = (str, int, float, type(None), PurePath, enum.Enum)


def build_study_source(study: Study, planned: PlanWithSources) -> StudySource:
    """Return what `load_stored_study` needs of `study`."""
    stages = {
        name: stage.model_copy(update={"run": planned.plan.stages[name].version.run})
        for name, stage in study.stages.items()
        if callable(stage.run)
    }
    named = study.model_copy(update={"stages": study.stages | stages})
    leaves: list[object] = []
    map_values(named.model_dump(warnings=False), leaves.append)
    tree = planned.manifest.trees.get(PROJECT_TREE)
    return StudySource(
        text=named.as_yaml() if all(isinstance(leaf, _PLAIN_TYPES) for leaf in leaves) else None,
        directories=list(map(str, study._directories or [Path.cwd()])),
        linked_directories=[n for n in tree.links if Path(tree.root, n).is_dir()] if tree else [],
    )


def load_stored_study(
    out: str | Path, overrides: Sequence[str] = (), *, data: str | Path | None = None
) -> Study:
    """Load the study of a run's last launch, and apply overrides to it.

    Its code is the project as it is now. If that no longer exists, it is first restored from the
    launch's snapshot to `out/project`.

    Args:
        out: The run directory, which is also the study's default in `run` and `plan`.
        overrides: Strings of the form `KEY=VALUE`, as in `load_study`.
        data: A replacement for the study's `data`.

    Returns:
        The study. It is planned and run in the launch's working directory.

    Raises:
        StudyError: `out` contains no run that this release can read, its study holds a Python
            object, an override is invalid, or the restored project lacks a file.
    """
    run = RunDirectory.open(out)
    stored = run.read_launch()
    if (text := stored.source.text if stored.source else stored.plan.text) is None:
        raise StudyError(
            f"the study of {out} holds Python objects, which a run does not store; "
            "extend it from the script that built it"
        )
    launch, manifest = relocate_launch(run, stored, StoredSnapshot(run.code / stored.code))
    label = f"the study in {out}"
    settings = {"name": launch.plan.name} | yaml_reader.read_value(text, label, (), classify_key)
    if launch.plan.data:
        settings["data"] = launch.plan.data.source
    for name, stage in launch.plan.stages.items() if not launch.source else ():
        settings["stages"][name]["run"] = stage.version.run  # Format 1 may omit the module.
    study = create_study(settings, {"": label}, overrides, data)
    directories = [*(launch.source.directories if launch.source else ()), *manifest.import_paths]
    study._directories = tuple(map(Path, dict.fromkeys(directories)))
    study._files = tuple(Path(manifest.get_live_path(key)) for key in manifest.study_files)
    study._run_directory, study._working_directory = run.path, Path(launch.cwd)
    if launch.cwd != stored.cwd:
        study._override_notes += (f"the project's working directory is now {launch.cwd}",)
    return study
