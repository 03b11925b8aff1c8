"""The export of curves, results and hyperparameters as TensorBoard event files."""

import json
import math
import re
import shutil
import struct
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sweep.planning.nested_values import flatten_params
from sweep.results.trial_rows import iter_trial_rows
from sweep.state.curves import iter_points
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.lease import is_holder_alive, read_latest_lease
from sweep.store.messages import CurvePoint, Metrics
from sweep.store.run_directory import RunDirectory

_MIN_ROUNDED_DECIMALS, _MAX_DECIMALS = 3, 12


def _count_decimals(points: list[CurvePoint]) -> int:
    """Return the number of decimals that keep the steps of `points` exact, or else distinct."""
    steps = {point["step"] for point in points if math.isfinite(point["step"])}
    for decimals in range(_MAX_DECIMALS):
        rounded = {round(step, decimals) for step in steps}
        if rounded == steps or (decimals >= _MIN_ROUNDED_DECIMALS and len(rounded) == len(steps)):
            return decimals
    return _MAX_DECIMALS


def _find_step_decimals(graph: TrialGraph, offsets: dict[Path, int]) -> Counter[str]:
    """Return `_count_decimals` by stage, over the points after `offsets`."""
    decimals: Counter[str] = Counter()
    for trial_id, points in iter_points(graph.history, offsets=dict(offsets)):
        if node := graph.nodes.get(trial_id):
            decimals |= Counter({node.sweep.stage.name: _count_decimals(points)})
    return decimals


def _iter_scalar_events(metrics: Metrics, tag: str, step: float, wall_time: float) -> Iterator[Any]:
    """Yield an event for each number in `metrics`. `tag` has `{}` in place of its name."""
    from tensorboardX.proto.event_pb2 import Event

    for name, value in metrics.items() if abs(step) < 2**63 else ():
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024):
            event = Event(wall_time=wall_time, step=round(step))
            event.summary.value.add(tag=tag.format(name), simple_value=float(value))
            yield event


def _build_hyperparameter_event(row: Mapping[str, Any]) -> Any:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.summary import hparams

    values = {"stage": row["stage"], "seed": row["seed"]}
    for name, value in (flatten_params(row["params"]) | row["conditions"]).items():
        is_scalar = isinstance(value, str | float) or (
            isinstance(value, int) and abs(value) < 2**53
        )
        key = f"param.{name}" if name in ("stage", "seed") else name
        values[key] = value if is_scalar else json.dumps(value)
    # Without an experiment's summary, TensorBoard takes the columns from all the sessions.
    _, session_start, _ = hparams(values, {})
    return Event(wall_time=time.time(), summary=session_start)


class _EventFiles:
    """The event file of each trial under `root`, whose earlier content is deleted."""

    def __init__(self, root: Path) -> None:
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        self._root, self._paths = root, dict[str, Path]()
        self._finished_ids: set[str] = set()
        self.offsets: dict[Path, int] = {}

    def update(self, graph: TrialGraph, decimals: Counter[str]) -> None:
        """Add the new trials, points and results of `graph`, with `decimals` by stage."""
        for row in (row for sweep in graph.sweeps for row in iter_trial_rows(graph, sweep)):
            if row["attempts"] and row["id"] not in self._paths:
                self._add_trial(row)
            if row["metrics"] and row["id"] not in self._finished_ids:
                self._finished_ids.add(row["id"])
                events = _iter_scalar_events(row["metrics"], "result/{}", 0, time.time())
                self._append_events(row["id"], events)
        for trial_id, points in iter_points(graph.history, offsets=self.offsets):
            if trial_id in self._paths and trial_id in graph.nodes:
                scale = 10 ** decimals[graph.nodes[trial_id].sweep.stage.name]
                tag = f"{{}} (step x {scale})" if scale > 1 else "{}"
                groups = (
                    _iter_scalar_events(p["metrics"], tag, p["step"] * scale, p["t"])
                    for p in points
                )
                self._append_events(trial_id, (event for group in groups for event in group))

    def _add_trial(self, row: Mapping[str, Any]) -> None:
        items = [("seed", row["seed"]), *row["conditions"].items(), *row["point"].items()]
        words = (f"{n}={v:.4g}" if isinstance(v, float) else f"{n}={v}" for n, v in items)
        label = re.sub(r"[^\w=.+-]+", "_", " ".join(words)).encode()[:150].decode(errors="ignore")
        directory = self._root / row["stage"] / f"{label}_{row['id'][:8]}"
        directory.mkdir(parents=True, exist_ok=True)
        self._paths[row["id"]] = directory / f"events.out.tfevents.{time.time_ns()}"
        self._append_events(row["id"], [_build_hyperparameter_event(row)])

    def _append_events(self, trial_id: str, events: Iterable[Any]) -> None:
        from tensorboardX.record_writer import masked_crc32c  # Its writer cannot append.

        with self._paths[trial_id].open("ab") as file:
            for event in events:
                content = event.SerializeToString()
                for part in (struct.pack("<Q", len(content)), content):
                    file.write(part + struct.pack("<I", masked_crc32c(part)))


def export_curves(out: str | Path, *, watch: bool = False) -> Path:
    """Write TensorBoard event files, replacing earlier ones.

    Each trial gets its hyperparameters, its reported values, and its results as `result/NAME`.
    TensorBoard's steps are integers. If a stage has fractional steps, they are multiplied by a
    power of ten that the tag states, as in `loss (step x 100)`.

    Args:
        out: The run directory.
        watch: Whether to keep adding values every 10 s until the run's controller ends.

    Returns:
        The directory `out/tensorboard`.

    Raises:
        StudyError: `out` contains no run that this release can read.
    """
    run = RunDirectory.open(out)
    root, decimals = run.path / "tensorboard", Counter[str]()
    files: _EventFiles | None = None
    while True:
        is_running = watch and is_holder_alive(run, *read_latest_lease(run))
        graph, old_decimals = load_graph(run), decimals
        decimals = old_decimals | _find_step_decimals(graph, files.offsets if files else {})
        # The last pass writes everything again, without points that a retry has since discarded.
        if files is None or not is_running or decimals != old_decimals:
            files = _EventFiles(root)
        files.update(graph, decimals)
        if not is_running:
            return root
        time.sleep(10)
