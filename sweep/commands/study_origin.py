"""Keep two studies with the same name from sharing the default run directory `runs/NAME`."""

import os
import sys
from pathlib import Path

from sweep.errors import StudyError
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch, StudyPlan
from sweep.study.schema import Study


def get_study_origin(study: Study, run: RunDirectory) -> str:
    """Return where `study` is defined, relative to `run`, so that a project can be moved.

    That is its file's directory. For a study built in Python it is the working directory, or the
    main script if the study has the default name.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    if study._directories:
        origin = study._directories[0]
    elif script and "name" not in study.model_fields_set:
        origin = Path(script)
    else:
        origin = Path.cwd()
    return os.path.relpath(origin.resolve(), run.path)


def _list_modules(plan: StudyPlan) -> set[str]:
    return {stage.version.run.partition(":")[0] for stage in plan.stages.values()}


def check_same_study(study: Study, plan: StudyPlan, run: RunDirectory, previous: Launch) -> None:
    """Raise StudyError if the `previous` launch of `run` was of another study than `study`.

    Format 1 stores no origin, so there the studies must share a stage's module.
    """
    if study._run_directory == run.path:
        return
    if (origin := run.read_origin()) is None:
        if _list_modules(plan) & _list_modules(previous.plan):
            return
        source = f"with the modules {', '.join(sorted(_list_modules(previous.plan)))}"
    elif origin == get_study_origin(study, run):
        return
    else:
        source = f"from {os.path.normpath(run.path / origin)}"
    raise StudyError(
        f"{run.path} holds another study named {previous.plan.name}, {source}; give this one its "
        f"own `name` or --out, or pass --out {run.path} if it is the same study"
    )
