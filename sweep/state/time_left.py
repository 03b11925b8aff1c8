"""Estimate the time until a run ends, from the durations of its finished trials."""

import time
from collections import defaultdict
from collections.abc import Mapping

from sweep.state.seeded_sweep import TrialNode
from sweep.state.trial_graph import TrialGraph


def estimate_seconds_left(
    graph: TrialGraph,
    mean_seconds: Mapping[str, float],
    waiting_counts: Mapping[str, int],
    running_nodes: list[TrialNode],
) -> float | None:
    """Return the seconds left in the stages that have `mean_seconds`; None if those have no work.

    It assumes that as many trials as now keep running at once, and no time in SLURM's queue.
    """
    now, work = time.time(), {s: mean * waiting_counts[s] for s, mean in mean_seconds.items()}
    longest = {stage: mean for stage, mean in mean_seconds.items() if waiting_counts[stage]}
    for node in running_nodes:
        if (stage := node.sweep.stage.name) in mean_seconds:
            attempts = node.history.counted_attempts
            used = sum(a.seconds if a.outcome else now - a.start_time for a in attempts)
            remaining = max(0.0, mean_seconds[stage] - used)
            work[stage] += remaining
            longest[stage] = max(longest.get(stage, 0.0), remaining)
    if not longest:
        return None
    needs: defaultdict[str, set[str]] = defaultdict(set)
    for sweep in graph.sweeps:
        if sweep.state == "waiting":
            upstream = filter(None, [*sweep.parents.values(), sweep.source])
            needs[sweep.stage.name].update(other.stage.name for other in upstream)
    chain_seconds: dict[str, float] = {}
    for stage in graph.plan.stages:
        start = max((chain_seconds[name] for name in needs[stage]), default=0.0)
        chain_seconds[stage] = start + longest.get(stage, 0.0)
    jobs = (job for job in graph.history.open_jobs.values() if not job.is_queued)
    slot_count = sum(min(job.config.resources.pack, len(job.assigned_indices)) for job in jobs)
    return max(sum(work.values()) / max(1, slot_count), *chain_seconds.values())
