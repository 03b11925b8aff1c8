"""Give a new launch to the controller of a running study.

The launch's file is the only message. The controller looks for the next number between its steps,
and confirms it in its lease. If it ends first, the launch is there for whoever takes the lease.
"""

import contextlib
import filecmp
import math
import time
from pathlib import Path

from slurm.backend import SlurmUnreachableError
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from sweep.errors import RunError, StudyError
from sweep.store import lease as leases
from sweep.store.lease import LeaseHolder
from sweep.store.manifest import Manifest
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Launch
from sweep.store.user_modules import HARNESS_ROOT

_CONFIRMATION_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.2


def has_live_controller(run: RunDirectory) -> bool:
    """Return whether the holder of the latest lease of `run` is running or queued."""
    return leases.is_holder_alive(run, *leases.read_latest_lease(run), math.inf)


def _has_same_harness(snapshot: Path) -> bool:
    paths = (path for name in ("sweep", "slurm") for path in (HARNESS_ROOT / name).rglob("*.py"))
    names = [str(path.relative_to(HARNESS_ROOT)) for path in paths]
    return filecmp.cmpfiles(HARNESS_ROOT, snapshot, names, shallow=False)[0] == names


def check_handover(
    run: RunDirectory, running: Launch, on: str, site: Site, only: tuple[str, ...], has_reuse: bool
) -> None:
    """Raise StudyError unless the controller of `running` can take a launch with these settings."""
    original = Path(running.directory or run.path)
    if original.is_dir() and not original.samefile(run.path):
        raise StudyError(
            f"{run.path} was copied while {original} was running, and names that run's controller "
            f"and jobs; wait for it, or take its trials with --reuse {original} in a new directory"
        )
    if not _has_same_harness(run.code / running.code):
        cause = "runs another version of fsaug"
    elif (on, site.cluster) != (running.on, running.site.cluster):
        cause = "cannot move its jobs to another backend or cluster"
    elif only and only != running.only:
        cause = "would abandon the trials outside --only"
    elif has_reuse:
        cause = "cannot take trials from --reuse"
    else:
        return
    raise StudyError(
        f"{run.path} already has a controller, which {cause}; wait for it, or end it with "
        "`fsaug cancel`, which keeps results and checkpoints"
    )


def link_output_files(manifest: Manifest, output_keys: set[str]) -> Manifest:
    """Return `manifest` with links to the files that running trials may be writing."""
    for key in filter(manifest.get_hash, output_keys):
        name, _, relative = key.partition("/")
        tree = manifest.trees[name]
        del tree.files[relative], tree.modes[relative]
        tree.links[relative] = ""
    return manifest


def _is_queued(holder: LeaseHolder, launch: Launch) -> bool:
    """Return whether the detached `holder` has a pending job and no running one."""
    with contextlib.suppress(SlurmUnreachableError):
        jobs = SlurmBackend(launch.site, holder.job_name).list_jobs() if holder.job_name else []
        return {job.phase for _, job in jobs} - {"ended"} == {"pending"}
    return False


def wait_for_confirmation(run: RunDirectory, launch: Launch) -> str | None:
    """Wait until the controller of `run` has the stored `launch`, and return a note on that.

    Return None if it has ended without it.

    Raises:
        RunError: The run was cancelled meanwhile.
    """
    deadline = time.monotonic() + _CONFIRMATION_TIMEOUT_SECONDS + launch.site.file_delay
    while True:
        number, holder = leases.read_latest_lease(run)
        is_alive = leases.is_holder_alive(run, number, holder, math.inf)
        is_queued = is_alive and _is_queued(holder, launch)
        if leases.read_latest_lease(run) != (number, holder):
            continue
        if holder.note == "cancelled":
            raise RunError(f"{leases.SUPERSEDED_MESSAGE}; `fsaug resume {run.path}` runs the plan")
        if not is_alive and not (holder.released and holder.launch >= launch.number):
            return None
        if holder.launch >= launch.number:
            return f"the running controller has launch {launch.number}"
        if is_queued:
            return (
                f"the controller's job is queued, and takes launch {launch.number} when it starts"
            )
        if time.monotonic() > deadline:
            return (
                f"launch {launch.number} is stored, but the controller has not confirmed it; "
                "if `fsaug status` shows that the run has stopped, use `fsaug resume`"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
