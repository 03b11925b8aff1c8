"""Write a run directory as jobs would, without starting a process for each trial."""

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sweep
from slurm.backend import Batch
from slurm.local_backend import LocalBackend
from sweep.controller.job_pool import JobPool
from sweep.controller.trial_controller import _build_run_command
from sweep.planning.planner import build_plan
from sweep.state.job_state import Job
from sweep.state.seeded_sweep import TrialNode
from sweep.state.trial_graph import load_graph
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import write_snapshot
from sweep.store.study_plan import Launch

type Simulation = Callable[[TrialNode], dict[str, Any] | None]
"""Returns the keys of a trial's `EndRecord` that differ from a success, and optionally `seconds`
and `output`. An `outcome` of None leaves the trial running, and None leaves it waiting."""

TRIALS_PER_JOB = 500


class _IdleBackend(LocalBackend):
    def submit(self, batch: Batch) -> list[str]:
        return [f"host:{index}:0" for index in range(len(batch.arguments))]


def write_launch(study: sweep.Study, out: Path) -> RunDirectory:
    """Store `study` as the first launch of `out`, with no trial started."""
    run = RunDirectory(out)
    planned = build_plan(study, run.path, None)
    run.write_marker()
    launch = Launch(
        number=1,
        started=time.time(),
        plan=planned.plan,
        versions=[stage.version for stage in planned.plan.stages.values()],
        on="local",
        site=sweep.Site(),
        detach=False,
        code=write_snapshot(run.code, planned.manifest),
        cwd=str(Path.cwd()),
    )
    run.write_launch(launch)
    return run


def _write_journal(job: Job, trials: Sequence[tuple[TrialNode, dict[str, Any]]]) -> None:
    """Write the journal and the log in which `job` runs `trials`, and accept their results."""
    now, log = time.time(), bytearray()
    records: list[Any] = [{"e": "hello", "t": now}]
    accepted: list[Any] = []
    for index, (node, keys) in enumerate(trials):
        end = {"outcome": "done", "metrics": {}, "ending": "done", "files": False} | keys
        seconds, common = end.pop("seconds", 1.0), {"t": now, "ticket": index}
        start = {"t": now - seconds, "slot": 0, "log": len(log), "trial": node.id}
        records.append({"e": "start"} | common | start)
        log += end.pop("output", "").encode()
        if end["outcome"] is None:
            records.append({"e": "progress", "step": 1, "metrics": end["metrics"]} | common)
        else:
            records.append({"e": "end", "log": len(log), "busy": seconds} | common | end)
        if end["outcome"] == "done":
            name = job.directory.get_attempt_name(0, index)
            accepted.append({"e": "accept", "trial": node.id, "attempt": name})
    job.directory.get_log_path(0, 0, 0).write_bytes(log)
    job.directory.open_journal(0, 0).append(records, durable=False)
    job.directory.get_run_directory().open_ledger().append(accepted, durable=False)
    if all(keys.get("outcome", "done") for _, keys in trials):
        job.send({"e": "closed", "state": "COMPLETED"})


def write_trials(run: RunDirectory, simulate: Simulation) -> None:
    """Record one attempt, as `simulate` describes it, of each trial that is or becomes ready."""
    visited_ids: set[str] = set()
    while True:
        graph = load_graph(run)
        nodes = [n for n in graph.nodes.values() if n.id not in visited_ids and not n.has_ended]
        visited_ids.update(node.id for node in nodes)
        if not (trials := [(n, keys) for n in nodes if (keys := simulate(n)) is not None]):
            return
        pool = JobPool(graph.history, run.read_launch(), _IdleBackend())
        for batch in itertools.batched(trials, TRIALS_PER_JOB):
            commands = [_build_run_command(node, None) for node, _ in batch]
            pool.submitter.submit(sweep.Resources(gpus=0), [commands])
            _write_journal(list(graph.history.jobs.values())[-1], batch)
