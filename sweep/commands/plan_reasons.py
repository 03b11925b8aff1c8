"""Explain why each trial of a plan is not done."""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import islice
from typing import Any, NamedTuple

from sweep.state.job_state import Job
from sweep.state.seeded_sweep import SeededSweep, TrialNode
from sweep.state.trial_graph import TrialGraph
from sweep.store.job_directory import JobDirectory
from sweep.store.messages import RunCommand

_MAX_COMPARED_COUNT = 50
"""The number of stored trials among which the one with the nearest parameters is sought."""


class _StoredTrial(NamedTuple):
    """The command of a finished trial, and the job that ran it."""

    command: RunCommand
    job: Job


def _list_differing_names(params: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [name for name in params | other if repr(params.get(name)) != repr(other.get(name))]


class ReasonFinder:
    """Compares unfinished trials with the finished ones that the plan no longer has."""

    def __init__(self, graph: TrialGraph, outdated_stages: Collection[str]) -> None:
        self._graph, self._outdated_stages = graph, outdated_stages
        self._replaced: defaultdict[tuple[str, int], dict[str, _StoredTrial]] = defaultdict(dict)
        """By stage and seed, then by parameters."""
        trials = graph.history.trials
        results = (t.result for key, t in trials.items() if t.result and key not in graph.nodes)
        for job in dict.fromkeys(result.job for result in results):
            for command in JobDirectory(job.directory.path).commands.read():
                is_replaced = command["e"] == "run" and command["trial"] not in graph.nodes
                if command["e"] == "run" and is_replaced and trials[command["trial"]].result:
                    group = self._replaced[command["stage"], command["seed"]]
                    group[repr(command["params"])] = _StoredTrial(command, job)

    def count_reasons(self, stage: str) -> dict[str, int]:
        """Return the number of trials of `stage` that remain to run, by reason."""
        counts: Counter[str] = Counter()
        for sweep in self._graph.sweeps:
            if sweep.stage.name == stage and sweep.state in ("waiting", "running"):
                counts[self._explain_sweep(sweep)] += sweep.plan.size - len(sweep.trials)
        for node in self._graph.nodes.values():
            if node.sweep.stage.name == stage and not node.has_ended:
                counts[self._explain_trial(node)] += 1
        return dict((+counts).most_common())

    def _explain_sweep(self, sweep: SeededSweep) -> str:
        """Return the reason for the trials of `sweep` that have no id yet."""
        if sweep.state != "waiting" or not self._replaced[sweep.stage.name, sweep.seed]:
            return "new"
        return "changed code" if sweep.stage.name in self._outdated_stages else "changed ancestor"

    def _explain_trial(self, node: TrialNode) -> str:
        if node.history.attempts:
            has_finished = any(attempt.outcome == "done" for attempt in node.history.attempts)
            return "discarded result" if has_finished else "unfinished"
        sweep, params = node.sweep, node.point.command_params
        if not (replaced := self._replaced[sweep.stage.name, sweep.seed]):
            return "new"
        if (stored := replaced.get(repr(params))) is None:
            nearest = (s.command["params"] for s in islice(replaced.values(), _MAX_COMPARED_COUNT))
            if names := min((_list_differing_names(params, other) for other in nearest), key=len):
                return f"changed parameter {', '.join(names)}"
            return "changed order of parameters"
        command, config, data = stored.command, stored.job.config, self._graph.plan.data
        old, new = config.stages[sweep.stage.name], sweep.stage.version
        hashes = [
            [value.partition(":")[0] for _, value in files]
            for files in (command["files"], node.point.files)
        ]
        if config.data_digest != (data and data.digest) or hashes[0] != hashes[1]:
            return "changed data"
        if old.run != new.run or (
            old.generation != new.generation and new.stage in self._outdated_stages
        ):
            return "changed code"
        if old.generation != new.generation:
            return "--redo"
        inputs = {name: source.id for name, source in sweep.get_inputs().items()}
        if inputs != {name: source["id"] for name, source in command["inputs"].items()}:
            return "changed ancestor"
        return "changed stopping rule"
