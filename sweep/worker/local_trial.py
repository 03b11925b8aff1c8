"""A trial that runs in the caller's process, with no job around it."""

import math
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurm.resources import Resources
from slurm.task import StopRequest, TaskEnvironment
from sweep.hashing import hash_values
from sweep.store.job_config import JobConfig, StageConfig
from sweep.store.messages import Metrics, ReportMessage, RunCommand, RunnerMessage
from sweep.store.run_directory import RunDirectory
from sweep.study.schema import Select, Stop, resolve_select
from sweep.study.validation import validate_model
from sweep.worker.channel import SupervisorChannel
from sweep.worker.collectives import Collectives
from sweep.worker.directory_lease import DirectoryLease
from sweep.worker.seeding import seed_generators
from sweep.worker.trial import JobContext, Trial
from sweep.worker.trial_files import TrialFiles

if TYPE_CHECKING:
    import torch

_ATTEMPT_NAME = "1-0.0.0"


def format_metrics(metrics: Metrics) -> str:
    """Return `metrics` on one line."""
    items = metrics.items()
    return " ".join(f"{n}={v:.6g}" if isinstance(v, float) else f"{n}={v}" for n, v in items)


class LocalChannel(SupervisorChannel):
    """Stands in for the supervisor: it keeps the reports, and never asks the trial to stop."""

    def __init__(self) -> None:
        self.stop_request, self.stop_decision = StopRequest(), None
        self.reports: list[ReportMessage] = []
        self.prints_reports = False
        self._print_time = -math.inf

    def send(self, message: RunnerMessage) -> None:
        """Keep `message` if it is a report. With `prints_reports`, print one each second."""
        if message["e"] == "report":
            self.reports.append(message)
            if self.prints_reports and time.monotonic() - self._print_time >= 1:
                self._print_time = time.monotonic()
                text = format_metrics(message["metrics"])
                print(f"step {message['step']:.12g}: {text}", file=sys.stderr, flush=True)

    def receive(self, timeout: float = 0) -> None:
        """Do nothing, since no message can arrive."""


class LocalTrial(Trial):
    """A trial on one rank, whose files and checkpoints are in `directory`.

    Args:
        command: Its id, stage, seed and parameters. The caller sets `inputs` afterwards.
        stage: The stage's settings. Its scheduler, if any, never stops the trial.
        directory: The directory that stands in for a run directory.
        data: The value of `trial.data`.
        checkpoint_seconds: The interval between checkpoints.
        has_gpu: Whether `device` is a GPU if torch finds one.
    """

    def __init__(
        self,
        command: RunCommand,
        stage: StageConfig,
        directory: Path,
        *,
        data: str | None = None,
        checkpoint_seconds: float = 60,
        has_gpu: bool = True,
    ) -> None:
        self.channel, self._has_gpu, run = LocalChannel(), has_gpu, RunDirectory(directory)
        settings: dict[str, Any] = {
            "resources": Resources(),
            "data": data,
            "data_digest": data,
            "checkpoint_seconds": checkpoint_seconds,
            "stages": {command["stage"]: stage},
        }
        lease = DirectoryLease(run.path / command["trial"], _ATTEMPT_NAME, 0)
        job = JobContext(
            run,
            JobConfig.model_construct(**settings),
            TaskEnvironment(),
            self.channel,
            Collectives(0, [], []),
            TrialFiles(lease, self.channel),
        )
        super().__init__(command, job)

    @cached_property
    def device(self) -> torch.device:
        """The first GPU if the trial may use one and torch finds it, and otherwise the CPU."""
        import torch

        has_gpu = self._has_gpu and torch.cuda.is_available()
        return torch.device("cuda", 0) if has_gpu else torch.device("cpu")

    def _wait_for_scheduler(self, step: float) -> None:
        """Return at once: there are no other trials to compare with."""


def build_local_command(trial_id: str, stage: str, seed: int, params: dict[str, Any]) -> RunCommand:
    """Return the command of a `LocalTrial`."""
    return {
        "e": "run",
        "trial": trial_id,
        "stage": stage,
        "seed": seed,
        "params": params,
        "files": (),
        "inputs": {},
        "longest": None,
    }


def create_local_trial(
    params: Mapping[str, Any],
    seed: int,
    *,
    data: str | Path | None,
    select: Mapping[str, Any] | None,
    stop: Mapping[str, Any] | None,
    directory: str | Path | None,
    checkpoint_seconds: float,
) -> LocalTrial:
    """Return the trial that `Trial.local` describes."""
    stop_rule = None if stop is None else validate_model(Stop, stop, "stop")
    selection = None if select is None else validate_model(Select, select, "select")
    stage = StageConfig.model_construct(
        run="",
        signature="",
        code="",
        generation=0,
        select=resolve_select(selection, stop_rule),
        stop=stop_rule,
        scheduled=False,
        stall=None,
        memory=0,
    )
    command = build_local_command(hash_values(repr(params), seed), "local", seed, dict(params))
    path = Path(directory or tempfile.mkdtemp(prefix="fsaug-"))
    data_path = None if data is None else str(Path(data).resolve())
    trial = LocalTrial(command, stage, path, data=data_path, checkpoint_seconds=checkpoint_seconds)
    if not directory:
        weakref.finalize(trial, shutil.rmtree, path, ignore_errors=True)
    seed_generators(seed)
    return trial
