"""A run's status as JSON-like values."""

import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from sweep.state.history import pause_garbage_collection
from sweep.state.seeded_sweep import SeededSweep, TrialNode
from sweep.state.status_cache import read_summary
from sweep.state.time_left import estimate_seconds_left
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.lease import is_holder_alive, read_latest_lease
from sweep.store.node_exclusions import read_excluded_nodes
from sweep.store.run_directory import RunDirectory

COUNT_KEYS = ("done", "stopped", "diverged", "failed", "running", "waiting", "blocked", "cancelled")


def _describe_trial(node: TrialNode) -> dict[str, Any]:
    return {"trial": node.id, "stage": node.sweep.stage.name, "label": node.format_label()}


def _describe_running_trial(node: TrialNode) -> dict[str, Any]:
    attempt = next(attempt for attempt in node.history.attempts if attempt.outcome is None)
    return _describe_trial(node) | {
        "job": attempt.job.id,
        "attempt": len(node.history.attempts),
        "step": attempt.step,
        "metrics": attempt.metrics or {},
        "silent_seconds": round(max(0.0, time.time() - attempt.last_message_time)),
    }


def _count_unexpanded_trials(graph: TrialGraph, sweep: SeededSweep) -> Counter[str]:
    """Return, by status, the trials of `sweep` that have no id."""
    count = sweep.plan.size - len(sweep.trials)
    if sweep.plan.search:
        cancelled_count = count if graph.is_cancelled(sweep, None) else 0
    else:
        points = sweep.plan.points if graph.cancelled_keys else ()
        cancelled_count = min(count, sum(graph.is_cancelled(sweep, point) for point in points))
    key = "blocked" if sweep.state == "failed" else "waiting"
    other_count = 0 if sweep.state == "done" else count - cancelled_count
    return Counter({"cancelled": cancelled_count, key: other_count})


def _measure_stages(graph: TrialGraph) -> tuple[dict[str, float], Counter[str]]:
    """Return, by stage, the mean seconds of the finished trials and the peak memory of all."""
    durations: defaultdict[str, list[float]] = defaultdict(list)
    peaks = Counter[str]()
    for node in graph.nodes.values():
        stage, seconds = node.sweeps[0].stage.name, 0.0
        for attempt in node.history.counted_attempts:
            seconds += attempt.last_message_time - attempt.start_time
            if attempt.peak_megabytes > peaks[stage]:
                peaks[stage] = attempt.peak_megabytes
        if node.history.result:
            durations[stage].append(seconds)
    return {stage: max(0.0, sum(d) / len(d)) for stage, d in durations.items()}, peaks


def summarise_graph(graph: TrialGraph) -> dict[str, Any]:
    """Return the part of `status` that does not depend on the controller's lease."""
    counts: dict[str, Counter[str]] = {name: Counter() for name in graph.plan.stages}
    running, failures, problems = [], [], graph.history.describe_lost_results()
    for sweep in graph.sweeps:
        if len(sweep.trials) < sweep.plan.size:
            counts[sweep.stage.name].update(_count_unexpanded_trials(graph, sweep))
        if sweep.state == "failed" and any(node.history.result for _, node in sweep.trials):
            metric = sweep.stage.select and sweep.stage.select.metric
            cause = f"no trial has a finite {metric}"
            if sweep.group and (select := sweep.stage.select):
                cause = f"no setting has a finite {metric} for every {' and '.join(select.over)}"
            problems.append(f"{sweep.format_label()}: {cause}")
    for node in graph.nodes.values():
        trial_status = node.result_status or graph.get_status(node)
        counts[node.sweeps[0].stage.name][trial_status] += 1
        if trial_status == "failed":
            failures.append(_describe_trial(node) | {"cause": graph.get_failure_reason(node)})
        elif trial_status == "running":
            running.append(node)
    if not graph.has_ended:
        state = "running"
    elif any(counter["cancelled"] for counter in counts.values()):
        state = "stopped"
    else:
        is_finished = not failures and all(sweep.state == "done" for sweep in graph.sweeps)
        state = "finished" if is_finished else "failed"
    (mean_seconds, peaks), jobs = _measure_stages(graph), graph.history.open_jobs.values()
    waiting_counts = {name: counter["waiting"] for name, counter in counts.items()}
    return {
        "name": graph.plan.name,
        "state": state,
        "stages": [
            {"name": name, "total": counter.total()}
            | {key: counter[key] for key in COUNT_KEYS}
            | {"mean_seconds": mean_seconds.get(name), "peak_megabytes": peaks[name] or None}
            for name, counter in counts.items()
        ],
        "running": list(map(_describe_running_trial, running)),
        "failures": failures,
        "problems": problems,
        "jobs": {
            "queued": sum(job.is_queued for job in jobs),
            "running": sum(not job.is_queued and not job.has_exited for job in jobs),
        },
        "device_hours": sum(job.device_seconds for job in graph.history.jobs.values()) / 3600,
        "seconds_left": estimate_seconds_left(graph, mean_seconds, waiting_counts, running),
    }


def load_summary(run: RunDirectory, *, has_controller: bool) -> dict[str, Any]:
    """Return `summarise_graph` of `run`: the stored one if it is current."""
    with pause_garbage_collection():
        return read_summary(run, has_controller=has_controller) or summarise_graph(load_graph(run))


def status(out: str | Path) -> dict[str, Any]:  # fixed name
    """Read a run's status.

    Args:
        out: The run directory.

    Returns:
        What `fsaug status --json` prints: `name`, `state`, `stages` (trial counts by status,
        `mean_seconds` and `peak_megabytes`), `running`, `failures`, `problems`, `jobs`,
        `device_hours`, `seconds_left`, `excluded_nodes` (the cause by node), `directory` and
        `note`. `state` is `running`, `stopped` (it needs `resume`), `finished` or `failed`.

    Raises:
        StudyError: `out` contains no run that this release can read.
    """
    run = RunDirectory.open(out)
    number, holder = read_latest_lease(run)
    has_controller = is_holder_alive(run, number, holder)
    summary = load_summary(run, has_controller=has_controller)
    if not has_controller:
        summary["seconds_left"] = None
    if has_controller or summary["state"] == "running":
        summary["state"] = "running" if has_controller else "stopped"
    summary["excluded_nodes"] = read_excluded_nodes(run)
    return summary | {"directory": str(run.path), "note": holder.note}
