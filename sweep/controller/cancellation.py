"""Take cancelled trials away from the jobs that they are assigned to."""

from sweep.controller.job_pool import JobPool
from sweep.state.trial_graph import TrialGraph


def withdraw_cancelled_trials(graph: TrialGraph, pool: JobPool) -> None:
    """Tell each job to stop its cancelled trials. A queued job with no others is cancelled."""
    for job in pool.jobs if graph.cancelled_keys else ():
        nodes = {
            index: graph.nodes.get(job.assignments[index][0]) for index in job.assigned_indices
        }
        indices = {index for index, node in nodes.items() if node and node.is_cancelled}
        if new_indices := indices - job.cancelled_indices:
            job.send({"e": "cancel", "indices": sorted(new_indices)})
        if indices and indices == job.assigned_indices and job.is_queued:
            pool.stop_job(job, cancel=True)
