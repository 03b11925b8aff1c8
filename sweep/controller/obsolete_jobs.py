"""Stop the jobs of earlier launches, once their trials are of no use to the present one."""

from collections.abc import Collection

from sweep.controller.job_pool import JobPool
from sweep.state.job_state import Job
from sweep.state.trial_graph import TrialGraph


def _may_be_required(
    graph: TrialGraph, job: Job, trial_id: str, stage: str, waiting_signatures: Collection[str]
) -> bool:
    """Return whether `graph` has the trial, or will have it if the same inputs are selected again.

    `waiting_signatures` are those of the stages in which a sweep has no trial ids yet.
    """
    if node := graph.nodes.get(trial_id):
        return not node.has_ended
    trial, configs = graph.history.trials[trial_id], [job.config.stages[stage]]
    if trial.has_outdated_inputs:
        return False
    for input_id, _ in trial.inputs:
        if input_id not in graph.nodes and (result := graph.history.trials[input_id].result):
            configs.append(result.job.config.stages[result.stage])
    return all(config.signature in waiting_signatures for config in configs)


def stop_obsolete_jobs(pool: JobPool, graph: TrialGraph) -> None:
    """Interrupt each job that is damaged or holds no useful trial.

    A job that holds some useful trials finishes those that are running, and releases the rest.
    """
    for job in pool.jobs:
        if job.is_damaged:
            pool.stop_job(job, cancel=True)
    number = pool.launch.number
    if not (jobs := [j for j in pool.jobs if j.config.launch != number and not j.has_exited]):
        return
    names = {sweep.stage.name for sweep in graph.sweeps if sweep.state == "waiting"}
    signatures = {graph.plan.stages[name].signature for name in names}
    for job in jobs:
        assignments = job.list_assignments()
        useful_count = sum(_may_be_required(graph, job, *item, signatures) for item in assignments)
        if useful_count < len(assignments) or not (assignments or pool.is_compatible(job)):
            pool.stop_job(job, cancel=not useful_count)
