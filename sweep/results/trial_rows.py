"""The row of each trial, from which both `Results.trials` and the report are built."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweep.planning.secrets import mask_secrets
from sweep.results.trial_filter import TrialEntry
from sweep.state.history import TrialHistory
from sweep.state.job_state import Attempt
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.trial_graph import TrialGraph
from sweep.store.messages import Metrics


def get_output_directory(graph: TrialGraph, result: Attempt) -> Path:
    """Return the path of the `trial.dir` of `result`, which need not exist."""
    return graph.history.run.get_trial_directory(result.trial_id) / result.directory_name


def get_conditions(graph: TrialGraph, sweep: SeededSweep) -> dict[str, Any]:
    """Return the conditions of `sweep`, with secrets masked.

    A masked value gets the secret's number, so that its sweeps remain distinct.
    """
    secrets, conditions = graph.plan.secrets, dict(sweep.plan.conditions)
    for name, value in conditions.items() if secrets else ():
        if (masked := mask_secrets(value, secrets)) != value:
            number = next(i for i, secret in enumerate(secrets, 1) if secret in str(value))
            conditions[name] = f"{masked} {number}"
    return conditions


def build_trial_row(graph: TrialGraph, entry: TrialEntry, metrics: Metrics) -> dict[str, Any]:
    """Return the row of `entry` and its `metrics`, with the keys of the report's `records.Trial`.

    A secret is masked wherever it recurs, as in an error or in a stage without a parameter model.
    """
    (sweep, point, node), secrets = entry, graph.plan.secrets
    history = node.history if node else TrialHistory()
    attempts, result = history.attempts, history.result
    has_files = result and result.has_files and not history.is_cleaned
    if secrets:
        texts = {name: value for name, value in metrics.items() if isinstance(value, str)}
        metrics = metrics | mask_secrets(texts, secrets)
    return {
        "id": node and node.id,
        "stage": sweep.stage.name,
        "seed": sweep.reported_seed,
        "conditions": get_conditions(graph, sweep),
        "status": entry.get_status(graph),
        "point": mask_secrets(point.values, secrets) if point else {},
        "params": mask_secrets(point.params, secrets) if point else {},
        "metrics": metrics,
        "inputs": {name: source.id for name, source in sweep.get_inputs().items()},
        "seconds": sum(attempt.seconds for attempt in attempts),
        "device_seconds": sum(attempt.device_seconds for attempt in attempts),
        "attempts": len(attempts),
        "error": mask_secrets(node and graph.get_failure_reason(node), secrets),
        "dir": get_output_directory(graph, result) if result and has_files else None,
        "environment": (result and result.environment) or {},
    }


def iter_trial_rows(graph: TrialGraph, sweep: SeededSweep) -> Iterator[dict[str, Any]]:
    """Yield the row of each trial of `sweep` that has an id, with the metrics of its result."""
    for point, node in sweep.trials:
        yield build_trial_row(graph, TrialEntry(sweep, point, node), sweep.get_metrics(node))
