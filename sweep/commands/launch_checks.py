"""Find a study's run directory and backend, and validate the study for them."""

import contextlib
import re
from pathlib import Path
from typing import Literal

from slurm.backend import Backend, JobRejectedError
from slurm.local_backend import LocalBackend
from slurm.resources import Resources
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from slurm.variables import resolve_cluster
from sweep.controller.job_pool import CONTROLLER_JOB_COUNT
from sweep.errors import StudyError, StudyKeyError
from sweep.planning.planner import PlanWithSources, build_plan
from sweep.results.report_client import check_report
from sweep.store.run_directory import RunDirectory, list_file_numbers
from sweep.store.study_plan import Launch, StagePlan, StudyPlan
from sweep.study.schema import Study
from sweep.study.validation import add_source_location

type BackendName = Literal["local", "slurm"]


def get_working_directory(study: Study) -> Path:
    """Return the directory in which `study` is planned and its trials run."""
    return study._working_directory or Path.cwd()


def _get_default_run(study: Study) -> RunDirectory:
    if study._run_directory:
        return RunDirectory(study._run_directory)
    return RunDirectory(
        Path("runs", re.sub(r"[^\w.-]+", "-", study.name).strip(".-")[:100] or "study")
    )


def find_run(study: Study, out: str | Path | None) -> tuple[RunDirectory, Launch | None]:
    """Return the run directory `out`, by default `runs/NAME`, and its latest launch if any."""
    directory = RunDirectory(out) if out else _get_default_run(study)
    directory.check_usable()
    return directory, directory.read_launch() if list_file_numbers(directory.launches) else None


def check_study(
    study: Study, run: RunDirectory | None = None, previous: Launch | None = None
) -> PlanWithSources:
    """Plan `study` for `run` and validate its report settings. Raise StudyError if invalid."""
    run_path = (run or _get_default_run(study)).path
    with contextlib.chdir(get_working_directory(study)):
        planned = build_plan(study, run_path, previous.plan.data if previous else None)
    if study.report:
        with add_source_location(study._locations):
            check_report(planned.plan, planned.parameter_names)
    return planned


def choose_backend(
    on: BackendName | None, site: Site | None, detach: bool, previous: Launch | None
) -> tuple[BackendName, Site]:
    """Return the backend and site. After a launch on SLURM, only `on` moves a run off it."""
    if on not in (None, "local", "slurm"):
        raise StudyError(f"--on {on}: choose local or slurm")
    if on == "local" and detach:
        raise StudyError("--detach runs the controller on SLURM, so it conflicts with --on local")
    if previous and previous.on == "slurm" and on != "local":
        return "slurm", resolve_cluster(site) if site else previous.site
    if on == "slurm" or (not on and (site or detach)):
        return "slurm", resolve_cluster(site or Site())
    return "local", site or Site()


def fit_resources(stage: StagePlan, backend: Backend) -> Resources:
    """Return the first request of `stage`. Raise StudyKeyError if `backend` rejects any."""
    try:
        first, *_ = map(backend.fit_resources, stage.list_resources())
        return first
    except JobRejectedError as error:
        raise StudyKeyError(f"stages.{stage.name}.resources", str(error)) from None


def check_backend(path: Path, plan: StudyPlan, on: str, site: Site, detach: bool) -> list[str]:
    """Raise StudyError if `plan` cannot run in `path` on the backend `on`; return any warnings."""
    if plan.data and any(map(path.is_relative_to, (plan.data.path, plan.data.source))):
        raise StudyError(f"--out {path} is inside the data; name a directory outside it")
    if on == "slurm":
        if not SlurmBackend.is_available():
            raise StudyError("sbatch is not on the PATH; run this on a login node, or --on local")
        if re.search(r"[%\\'\"\n\r]", f"{path}{Path.cwd()}"):
            raise StudyError("SLURM cannot use a working or --out directory with % \\ or quotes")
        if detach and site.max_jobs <= CONTROLLER_JOB_COUNT:
            raise StudyError(f"--detach needs max_jobs above its own {CONTROLLER_JOB_COUNT} jobs")
        slurm_backend = SlurmBackend(site, "")
        try:
            slurm_backend.check_variables()
        except JobRejectedError as error:
            raise StudyError(str(error)) from None
        for stage in plan.stages.values():
            fit_resources(stage, slurm_backend)
        return []
    backend, gpu_stages = LocalBackend(), [s for s in plan.stages.values() if s.resources.gpu_count]
    names = ", ".join(stage.name for stage in gpu_stages if not fit_resources(stage, backend).gpus)
    return [f"this machine has no GPU, so {names} will run on the CPU"] if names else []
