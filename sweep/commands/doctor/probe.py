"""The task of the doctor's job. Each rank records what it observes in a file of its own."""

import importlib.metadata
import os
import platform
import signal
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from slurm.backend import Batch, JobRejectedError, SlurmUnreachableError
from slurm.gpus import list_visible_gpus
from slurm.process_group import init_process_group, select_device
from slurm.resources import Resources
from slurm.site import Site
from slurm.slurm_backend import SlurmBackend
from slurm.task import WARNING_SIGNALS, TaskEnvironment, read_task_environment
from sweep.atomic_write import write_file
from sweep.file_system import path_exists, read_file

REQUEST_NAME, TOKEN_NAME = "request.json", "token"
_FILE_TIMEOUT_SECONDS = 300
_SIGNAL_TIMEOUT_SECONDS = 20


class ProbeRequest(BaseModel):
    """What the job checks. `site` is None in a local job."""

    site: Site | None
    resources: Resources
    paths: list[str]


class Observations(BaseModel):
    """One rank's observations so far. An error is None before its check, and empty if it passed."""

    node: str
    versions: dict[str, str]
    missing_paths: list[str]
    visible_gpu_count: int
    has_token: bool = False
    signal_error: str | None = None
    sbatch_error: str | None = None
    gpu_error: str | None = None
    gpu_name: str = ""
    collective_error: str | None = None


def list_versions() -> dict[str, str]:
    """Return the versions of Python and of each installed distribution."""
    versions = {d.name: d.version for d in reversed(list(importlib.metadata.distributions()))}
    return versions | {"python": platform.python_version()}


def read_observations(directory: Path, rank: int) -> Observations | None:
    """Return the observations of `rank`; None before it has written any."""
    path = directory / f"rank-{rank}.json"
    return Observations.model_validate_json(read_file(path)) if path_exists(path) else None


def _wait_until(condition: Callable[[], object], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _read_when_visible(path: Path) -> str:
    _wait_until(lambda: path_exists(path), _FILE_TIMEOUT_SECONDS)
    return read_file(path).decode()


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def _check_sbatch(site: Site, directory: Path) -> str:
    """Return why this node cannot submit a detached controller's job; empty if it can."""
    resources = Resources(**site.controller.model_dump(include={"time", "memory"}))
    batch = Batch("fsaug-doctor-controller", resources, "", [""], directory, directory, directory)
    try:
        SlurmBackend(site, batch.name).test_controller_submission(batch)
    except (JobRejectedError, SlurmUnreachableError) as error:
        return str(error)
    return ""


def _check_gpu(task: TaskEnvironment, resources: Resources) -> str:
    """Compute on the GPU of `task`, and return its name."""
    import torch

    device = select_device(task, resources)
    if (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum().item() != 8**3:
        raise RuntimeError(f"a matrix product on {device} is wrong")
    return torch.cuda.get_device_name(device)


def _check_collective(task: TaskEnvironment, resources: Resources, directory: Path) -> None:
    """Sum a tensor over the ranks, on their GPUs if `resources` has any."""
    import torch
    import torch.distributed as dist

    path = directory / "address"
    init_process_group(
        task, resources, lambda text: write_file(path, text), lambda: _read_when_visible(path)
    )
    total = torch.tensor(task.rank + 1, device=select_device(task, resources))
    dist.all_reduce(total)
    if total.item() != sum(range(resources.ranks + 1)):
        raise RuntimeError(f"all_reduce returned {total.item()}")
    dist.destroy_process_group()


def run_probe(argument: str) -> int:
    """Run the checks that the directory `argument` requests, and return the task's exit status."""
    signals: list[int] = []
    for number in WARNING_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    directory, task = Path(argument), read_task_environment()
    request = ProbeRequest.model_validate_json(_read_when_visible(directory / REQUEST_NAME))
    resources, visible = request.resources, os.environ.get("CUDA_VISIBLE_DEVICES")
    observed = Observations(
        node=task.node or platform.node(),
        versions=list_versions(),
        missing_paths=[path for path in request.paths if not Path(path).exists()],
        visible_gpu_count=len(visible.split(",") if visible else list_visible_gpus()),
    )

    def record(**changes: object) -> None:
        for name, value in changes.items():
            setattr(observed, name, value)
        write_file(directory / f"rank-{task.rank}.json", observed.model_dump_json())

    # The first look makes NFS cache the token's absence, as it would a job's next command.
    record(has_token=path_exists(directory / TOKEN_NAME))
    record(has_token=bool(_read_when_visible(directory / TOKEN_NAME)))
    is_signalled = task.rank > 0 or _wait_until(lambda: signals, _SIGNAL_TIMEOUT_SECONDS)
    record(signal_error="" if is_signalled else f"none came in {_SIGNAL_TIMEOUT_SECONDS} s")
    if request.site and task.rank == 0:
        record(sbatch_error=_check_sbatch(request.site, directory))
    try:
        record(gpu_name=_check_gpu(task, resources) if resources.gpu_count else "", gpu_error="")
    except Exception as error:
        record(gpu_error=_format_error(error))

    def list_gpu_errors() -> list[str | None]:
        peers = (read_observations(directory, rank) for rank in range(resources.ranks))
        return [peer.gpu_error if peer else None for peer in peers]

    _wait_until(lambda: None not in list_gpu_errors(), _FILE_TIMEOUT_SECONDS)
    if any(list_gpu_errors()):
        resources = resources.model_copy(update={"gpus": 0})
    try:
        _check_collective(task, resources, directory)
        record(collective_error="")
    except Exception as error:
        record(collective_error=_format_error(error))
    return 0
