"""`Trial`, the argument of a stage function, and its inputs."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from slurm.process_group import select_device
from slurm.task import TaskEnvironment
from sweep.hashing import hash_values
from sweep.store.cache_files import build_cache_file
from sweep.store.checkpoints import decode_state, encode_state
from sweep.store.job_config import JobConfig
from sweep.store.messages import AttemptResult, Metrics, ReportMessage, RunCommand, get_input_stage
from sweep.store.run_directory import RunDirectory
from sweep.study.schema import get_watched_metric
from sweep.worker.channel import SupervisorChannel
from sweep.worker.collectives import Collectives
from sweep.worker.file_retries import retry_on_full_disk
from sweep.worker.metric_state import MetricState
from sweep.worker.metric_values import save_other_values, split_metrics
from sweep.worker.own_checkpoints import Report
from sweep.worker.status_relay import Event, Status, StatusReceiver, StatusSender
from sweep.worker.trial_files import TrialFiles
from sweep.worker.trial_result import build_result, split_returned

if TYPE_CHECKING:
    import torch


class Interrupted(BaseException):
    """Unwinds an interrupted trial, past any `except Exception` in the stage function."""


class JobContext(NamedTuple):
    """The configuration and connections of a trial's process."""

    run: RunDirectory
    config: JobConfig
    task: TaskEnvironment
    channel: SupervisorChannel
    collectives: Collectives
    files: TrialFiles


@dataclass(frozen=True)
class Input:
    """A finished, selected trial, as a downstream stage or `Results` presents it.

    Args:
        id: The trial's id.
        dir: The directory with the trial's files. It exists only if the trial used `trial.dir`.
        params: The trial's complete parameters.
        metrics: The metrics that the trial returned.
        seed: The trial's seed, or None if its stage runs once for all seeds.
    """

    id: str
    dir: Path
    params: dict[str, Any]
    metrics: dict[str, Any]
    seed: int | None = None


class _StepFlags(NamedTuple):
    """What the ranks merge at each `checkpoint` call, and once the stage function has returned."""

    is_due: bool = False
    is_interrupted: bool = False
    is_stopped: bool = False
    has_not_reported: bool = False
    has_returned: bool = False


class Trial:
    """One run of a stage function: one point, at one seed and one value of each condition.

    The harness creates it and passes it to the function. With several ranks, rank 0's values
    count. All ranks call `checkpoint` at the same steps. Either all ranks or only rank 0 may call
    `report`; ranks that do not must read `should_stop` and `improved` as often as rank 0 if at all.

    Args:
        command: The trial's entry in its job's commands.
        job: The trial process's configuration and connections.

    Attributes:
        id: The hash of what the trial computes.
        stage: The stage's name.
        seed: The seed, which the global generators of Python, NumPy and torch start from.
        params: The fixed, swept and condition values.
        data: The study's prepared data path, or None.
        rank: This process's rank.
        world_size: The number of ranks.
        inputs: The selected trial of each upstream stage, by stage name. With `gather`, a list of
            them, in the order of the conditions and then of the seeds.
        restored: The state of the latest checkpoint, or None on a first start.
    """

    def __init__(self, command: RunCommand, job: JobContext) -> None:
        self.id, self.stage, self.seed = command["trial"], command["stage"], command["seed"]
        self.params = command["params"]
        self.data = Path(job.config.data) if job.config.data else None
        self.rank, self.world_size = job.task.rank, job.config.resources.ranks
        self.inputs: dict[str, Any] = {}
        self.restored: Any = None
        self._job, self._channel, self._config = job, job.channel, job.config.stages[self.stage]
        self._state = MetricState()
        self._start_time = self._save_time = time.monotonic()
        self._heartbeat_time = self._last_rung_step = -math.inf
        self._scheduler_wait_seconds, self._is_resumable = 0.0, False
        for name, source in command["inputs"].items():
            directory = job.run.get_trial_directory(source["id"]) / source["directory"]
            item = Input(
                source["id"], directory, source["params"], source["metrics"], source.get("seed")
            )
            if (stage := get_input_stage(name)) == name:
                self.inputs[stage] = item
            else:
                self.inputs.setdefault(stage, []).append(item)
        self._restore_checkpoint()
        self._has_reported = self._is_interrupted = False
        self._relay: StatusSender | StatusReceiver | None = None
        if self._config.select and self.world_size > 1 and not self._config.command:
            self._relay = (StatusReceiver if self.rank else StatusSender)(job.collectives)

    @staticmethod
    def local(  # fixed name
        params: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        inputs: Mapping[str, Any] | None = None,
        data: str | Path | None = None,
        select: Mapping[str, Any] | None = None,
        stop: Mapping[str, Any] | None = None,
        directory: str | Path | None = None,
        checkpoint_seconds: float = 60,
    ) -> Trial:
        """Create a trial to call a stage function with, in a notebook or a unit test.

        It has one rank, and a GPU if torch finds one. The global generators of Python, and of NumPy
        and torch if they are imported, are seeded with `seed`.

        Args:
            params: The value of `trial.params`.
            seed: The value of `trial.seed`.
            inputs: The value of `trial.inputs`: an `Input` by stage name.
            data: The value of `trial.data`.
            select: The stage's `select`, such as `{"metric": "val", "mode": "min"}`.
            stop: The stage's `stop`, such as `{"patience": 3}`.
            directory: Where `trial.dir` and checkpoints are kept, so that a trial with the same
                `params` and `seed` resumes. By default they are deleted with the trial.
            checkpoint_seconds: The interval between checkpoints.

        Returns:
            The trial.

        Raises:
            StudyError: `select` or `stop` is invalid.
        """
        from sweep.worker.local_trial import create_local_trial

        trial = create_local_trial(
            params or {},
            seed,
            data=data,
            select=select,
            stop=stop,
            directory=directory,
            checkpoint_seconds=checkpoint_seconds,
        )
        trial.inputs = dict(inputs or {})
        return trial

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest reported value of each metric. Only rank 0 keeps it up to date."""
        return dict(self._state.latest)

    @property
    def dir(self) -> Path:
        """The directory for this trial's files. Its path and its files outlive interruptions."""
        return self._job.files.create_output_directory()

    @cached_property
    def device(self) -> torch.device:
        """This rank's GPU if the stage has GPUs, and otherwise the CPU.

        Raises:
            RuntimeError: The stage requests a GPU, and torch finds none.
        """
        return select_device(self._job.task, self._job.config.resources)

    @property
    def selected_metric(self) -> str | None:
        """The metric that the stage's `select` names, if early stopping or a scheduler uses it."""
        return get_watched_metric(self._config.select, self._config.stop, self._config.scheduled)

    @property
    def should_stop(self) -> bool:
        """Whether `stop.patience` or a scheduler has stopped the trial, or its metric was NaN."""
        self._sync_status(Event.SHOULD_STOP_READ)
        return self._state.ending is not None

    @property
    def improved(self) -> bool:
        """Whether the last report of the selected metric was the best so far.

        Raises:
            RuntimeError: The stage has neither `stop` nor `scheduler`.
        """
        if self.selected_metric:
            self._sync_status(Event.IMPROVED_READ)
            return self._state.improved
        raise RuntimeError(f"trial.improved needs stages.{self.stage}.stop, at least `stop: {{}}`")

    def report(self, step: float, **metrics: Any) -> None:
        """Record metrics for the curves, early stopping and the scheduler.

        Args:
            step: The training step, which is also the scheduler's time.
            **metrics: Numbers, one-element tensors or short strings, by name. A nested dict gives
                dotted names, a path gives text, and None is skipped.

        Raises:
            TypeError: A value is of another type, or the selected metric is a string.
        """
        metrics, others = split_metrics(metrics)
        for name, other in others.items():
            if other is not None:
                raise TypeError(f"metric {name} must be a number or text, not {other!r:.80}")
        self._report_metrics(step, metrics)

    def checkpoint(self, state: Callable[[], Any]) -> None:  # fixed name
        """Save a checkpoint if one is due. Call it at every step.

        If the job is being stopped, this saves and does not return. It raises a `BaseException`
        that the stage must not catch, and the trial resumes later with `restored` set.

        Args:
            state: A function that returns the picklable state. It is called only to save.
        """
        if not self._is_resumable:
            self._is_resumable, self._heartbeat_time = True, -math.inf
        self._send_heartbeat()
        is_due = time.monotonic() - self._save_time >= self._job.config.checkpoint_seconds
        flags = _StepFlags(
            is_due=is_due,
            is_interrupted=self._channel.stop_request.is_set,
            is_stopped=self._state.ending == "stopped",
            has_not_reported=not self._has_reported,
        )
        flags = _StepFlags(*self._job.collectives.merge_flags(*flags))
        if flags.has_returned:
            raise RuntimeError(
                f"rank {self.rank} called trial.checkpoint after another rank had returned; "
                "call it on every rank at the same steps"
            )
        if isinstance(self._relay, StatusSender):
            self._relay.sends_reads = flags.has_not_reported
        if flags.is_stopped:
            self._state.ending = self._state.ending or "stopped"
        if flags.is_due or flags.is_interrupted:
            self._save_checkpoint(state())
        if flags.is_interrupted:
            self._is_interrupted = True
            raise Interrupted

    def cached(self, name: str, key: Any, build: Callable[[Path], None]) -> Path:  # fixed name
        """Get a file that this stage's trials share, and build it if it does not exist.

        Concurrent trials may each build the file. All of them get a complete one.

        Args:
            name: The end of the file's name.
            key: A JSON-like value with everything that the content depends on, such as input ids.
            build: A function that writes the file to the path that it is given.

        Returns:
            The file's path in the run's cache.
        """
        config, job = self._config, self._job
        key_hash = hash_values(config.signature, config.code, job.config.data_digest, key)
        path = job.run.cache / self.stage / f"{key_hash}-{Path(name).name}"
        build_cache_file(path, build)
        return path

    def _report_metrics(self, step: float, metrics: Metrics) -> None:
        state, select = self._state, self._config.select
        value = metrics.get(select.metric) if select else None
        if isinstance(value, str):
            raise TypeError(f"the selected metric must be a number, not {value!r}")
        state.step, self._has_reported = float(step), True
        if self.rank == 0:
            self._record_report(state.step, metrics, value)
        self._send_heartbeat()
        self._sync_status(Event.REPORT if value is None else Event.SELECTED_METRIC_REPORT)

    def _sync_status(self, event: Event) -> None:
        """Give this rank the `improved` and `ending` that rank 0 has at `event`."""
        if self._relay:
            state = self._state
            status = Status(state.improved, state.ending)
            state.improved, state.ending = self._relay.exchange_status(event, status)

    def _record_report(self, step: float, metrics: Metrics, value: float | None) -> None:
        """Apply a report whose selected metric is `value`, and send it if it is due."""
        state, files = self._state, self._job.files
        if files.is_used and not self._is_resumable and not self._config.command:
            report: Report = {"step": step, "metrics": metrics}
            self._replay_reports(report)
            files.own_checkpoints.log_report(report)
        if state.add_report(step, metrics, self._config.select, self._config.stop):
            rung_value = value if self._config.scheduled and state.ending is None else None
            self._send_report(step, metrics, rung_value)
            if rung_value is not None:
                self._wait_for_scheduler(step)

    def _replay_reports(self, first_report: Report | None) -> None:
        """Apply the reports that earlier attempts made before the stage's own checkpoint."""
        state, own_checkpoints = self._state, self._job.files.own_checkpoints
        for report in own_checkpoints.pop_earlier_reports(first_report):
            step, metrics = report["step"], report["metrics"]
            if state.add_report(step, metrics, self._config.select, self._config.stop):
                for name in metrics:
                    del state.unsent_steps[name]

    def _wait_for_scheduler(self, step: float) -> None:
        """At a milestone, wait for the decision on `step`: in all, 5 s plus 2% of the run time."""
        last_step, self._last_rung_step = self._last_rung_step, step
        milestones, channel = self._config.milestones, self._channel
        if milestones and not any(last_step < milestone <= step for milestone in milestones):
            return
        now = time.monotonic()
        deadline = now + 5 + 0.02 * (now - self._start_time) - self._scheduler_wait_seconds
        while (timeout := deadline - time.monotonic()) > 0 and not channel.stop_request.is_set:
            decision = channel.stop_decision
            if decision and (decision["stop"] or decision["step"] >= step):
                break
            channel.receive(timeout)
        self._scheduler_wait_seconds += time.monotonic() - now

    def _send_heartbeat(self) -> None:
        """Apply the supervisor's messages, and send it the progress at most every 0.2 s."""
        self._channel.receive()
        decision = self._channel.stop_decision
        if self.rank == 0 and decision and decision["stop"]:
            self._state.ending = self._state.ending or "stopped"
        if time.monotonic() - self._heartbeat_time > 0.2:
            self._heartbeat_time = time.monotonic()
            step = self._state.step if self.rank == 0 or self._has_reported else None
            metrics, saves = self._state.latest, self._is_resumable
            self._channel.send({"e": "heartbeat", "step": step, "metrics": metrics, "saves": saves})

    def _send_report(self, step: float, metrics: Metrics, rung_value: float | None = None) -> None:
        """Send `metrics` to the curves, and `rung_value` to the scheduler."""
        number = self._state.reports
        message: ReportMessage = {"e": "report", "number": number, "step": step, "metrics": metrics}
        if rung_value is not None:
            message["value"] = rung_value
        self._channel.send(message)
        for name in metrics:
            del self._state.unsent_steps[name]

    def _send_last_values(self) -> None:
        """Send each metric's last value, if thinning has skipped it."""
        for name, step in list(self._state.unsent_steps.items()):
            self._send_report(step, {name: self._state.latest[name]})

    def _save_checkpoint(self, state: Any) -> None:
        if self.rank == 0:
            encoded = encode_state({"state": state, "watch": asdict(self._state)})
            if self._job.files.save_checkpoint(*encoded):
                self._channel.send({"e": "saved"})
        self._save_time = time.monotonic()

    def _restore_checkpoint(self) -> None:
        """Load the latest checkpoint on every rank."""
        has_files = self._job.files.wait_for_earlier_attempts()
        latest = self._job.files.read_checkpoint() if has_files and self.rank == 0 else None
        if latest := self._job.collectives.broadcast_value(latest):
            saved = decode_state(latest[1], latest[0].path.suffix, lambda: self.device)
            self.restored, self._state = saved["state"], MetricState.from_checkpoint(saved["watch"])
            if self.rank == 0:
                self._channel.send({"e": "restored", "reports": self._state.reports})
        elif has_files and self.rank == 0:
            own_checkpoints = self._job.files.own_checkpoints
            own_checkpoints.load_earlier_attempts(self._job.files.output_directory)
            if not self._config.command:  # Here, only the harness would open a command's files.
                own_checkpoints.watch_reads()

    def _finish(self, returned: Any) -> AttemptResult:
        """Store the stage function's return value, and return the result."""
        if self._is_interrupted:  # The function has caught the exception.
            raise Interrupted
        metrics: Metrics = {}
        if self.rank == 0:
            if not self._state.reports:
                self._replay_reports(None)
            metrics, others = split_returned(returned, self._state, self._config.select)
            if others:
                retry_on_full_disk(lambda: save_other_values(others, self.dir), self._channel)
            self._send_last_values()
        if isinstance(self._relay, StatusSender):
            self._relay.close()
        self._job.collectives.merge_flags(*_StepFlags(has_returned=True))
        if isinstance(self._relay, StatusReceiver):
            self._relay.close()
        select = self._config.select if self.rank == 0 else None
        return build_result(returned, metrics, self._state, select)
