"""The detection of nodes that fail every trial, and the refund of the retries that they cost.

Consecutive failures make a node a suspect: it is avoided, and each of its trials gets at least one
attempt elsewhere. If one of them succeeds there, the node's failures no longer count. If all fail
there too, the trials are at fault and the node is used again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from sweep.state.history import History
from sweep.state.job_state import Attempt
from sweep.state.retry_policy import AMBIGUOUS_FAULTS, TRIAL_FAULTS
from sweep.store.messages import ResetRecord
from sweep.store.node_exclusions import NodeExclusion, read_exclusions, write_exclusions
from sweep.store.study_plan import Launch

NEW_NODE_FAILURE_COUNT = 3
"""The failed attempts that make a suspect of a node on which nothing has succeeded."""
WORKING_NODE_TRIAL_COUNT = 5
"""The distinct trials that must fail consecutively on a node that has worked before."""
START_FAILURE_COUNT = 2
"""The consecutive jobs that must fail on a node before their first trial."""
MAX_SUSPECT_COUNT = 2

type _NodeUse = tuple[str, bool]
"""A node, and whether a trial uses its GPUs: CPU trials succeed beside a broken GPU."""


class NodeExcluder:
    """Decides from a launch's attempts which nodes its jobs avoid."""

    def __init__(self, history: History, launch: Launch) -> None:
        self._history, self._launch = history, launch
        self._exclusions = read_exclusions(history.run, launch.number)
        self._stored = [item.model_copy(deep=True) for item in self._exclusions]
        self._failures: defaultdict[_NodeUse, list[Attempt]] = defaultdict(list)
        """The failed attempts since the latest success."""
        self._start_failures = Counter[str]()
        self._working_nodes: set[_NodeUse] = set()
        self._working_stages: set[str] = set()
        self._is_review_due = False

    @property
    def excluded(self) -> dict[str, NodeExclusion]:
        """The exclusions that are in force, by node."""
        return {item.node: item for item in self._exclusions if item.state != "lifted"}

    def count_suspects(self) -> int:
        """Return the number of excluded nodes whose fault is not yet confirmed."""
        return sum(item.state == "suspected" for item in self._exclusions)

    def observe_attempts(self, ended: Iterable[Attempt]) -> None:
        """Take note of the attempts that have `ended` on SLURM in this launch.

        A job of an earlier launch may still start trials.
        """
        number, start_time = self._launch.number, self._launch.started
        attempts = (
            attempt
            for attempt in ended
            if attempt.node
            and (attempt.job.config.launch == number or attempt.start_time > start_time)
        )
        for attempt in sorted(attempts, key=lambda attempt: attempt.last_message_time):
            use = str(attempt.node), bool(attempt.job.config.resources.gpu_count)
            if attempt.outcome == "done" or attempt.has_progressed:
                self._working_nodes.add(use)
                self._working_stages.add(attempt.stage)
                self._failures.pop(use, None)
                self._start_failures.pop(use[0], None)
            elif attempt.outcome in (*TRIAL_FAULTS, *AMBIGUOUS_FAULTS):
                self._failures[use].append(attempt)
            self._is_review_due = True

    def observe_start_failure(self, node: str, state: str) -> None:
        """Take note of a job that ended as `state` on `node` before its first trial."""
        self._start_failures[node] += 1
        if (count := self._start_failures[node]) >= START_FAILURE_COUNT:
            self._add_suspect(node, f"{count} jobs ended as {state} before their first trial")

    def lift_exclusions(self, *, only_suspected: bool) -> None:
        """Use the excluded nodes again; with `only_suspected`, those that are not confirmed."""
        for item in self.excluded.values():
            if item.state == "suspected" or not only_suspected:
                item.state = "lifted"
                self._start_failures.pop(item.node, None)
        self._store_exclusions()

    def review(self) -> bool:
        """Update the exclusions. Return whether the ledger now ignores more failed attempts."""
        if not self._is_review_due:
            return False
        self._find_suspects()
        for item in self.excluded.values():
            if item.state == "suspected" and self._has_evidence(item):
                item.state = "confirmed"
        if records := [r for item in self.excluded.values() for r in self._list_resets(item)]:
            self._store_exclusions()
            self._history.ledger.append(records)
            return True
        for item in self.excluded.values():
            if item.state == "suspected" and item.trials and self._is_refuted(item):
                item.state = "lifted"
        self._store_exclusions()
        self._is_review_due = False
        return False

    def _store_exclusions(self) -> None:
        if self._exclusions != self._stored:
            write_exclusions(self._history.run, self._launch.number, self._exclusions)
            self._stored = [item.model_copy(deep=True) for item in self._exclusions]

    def _add_suspect(self, node: str, cause: str) -> None:
        if node not in self.excluded and self.count_suspects() < MAX_SUSPECT_COUNT:
            self._exclusions.append(NodeExclusion(node=node, cause=cause))
            self._is_review_due = True

    def _find_suspects(self) -> None:
        """Add suspects, and their trials. Trials and stages known to fail anywhere are no sign."""
        faulty_ids = {i for item in self._exclusions if item.state == "lifted" for i in item.trials}
        stages = {a.stage for i in faulty_ids for a in self._history.trials[i].attempts[:1]}
        faulty_stages = stages - self._working_stages
        for use, attempts in self._failures.items():
            failures = [
                a for a in attempts if a.trial_id not in faulty_ids and a.stage not in faulty_stages
            ]
            trial_ids = {attempt.trial_id for attempt in failures}
            if len(trial_ids) >= WORKING_NODE_TRIAL_COUNT or (
                use not in self._working_nodes and len(failures) >= NEW_NODE_FAILURE_COUNT
            ):
                cause = failures[-1].error or failures[-1].outcome
                self._add_suspect(use[0], f"{len(failures)} consecutive attempts failed: {cause}")
            if item := self.excluded.get(use[0]):
                item.trials = sorted(trial_ids.union(item.trials))

    def _has_evidence(self, item: NodeExclusion) -> bool:
        """Return whether what failed on the node of `item` has succeeded on another."""
        if not item.trials:
            return any(node != item.node for node, _ in self._working_nodes)
        results = (self._history.trials[trial_id].result for trial_id in item.trials)
        return any(result and result.node != item.node for result in results)

    def _is_refuted(self, item: NodeExclusion) -> bool:
        """Return whether the node of `item` works again, or its trials have all failed anyway."""
        trials = (self._history.trials[trial_id] for trial_id in item.trials)
        return all(node != item.node for node, _ in self._failures) or all(
            trial.get_failure_reason(self._launch.plan.retries) for trial in trials
        )

    def _list_resets(self, item: NodeExclusion) -> list[ResetRecord]:
        """Return the records that give back the attempts that the node of `item` has cost.

        While it is only suspected, a trial that has no retry left gets its last attempt back.
        """
        records: list[ResetRecord] = []
        for trial_id in item.trials:
            trial = self._history.trials[trial_id]
            attempts = sorted(trial.counted_attempts, key=lambda attempt: attempt.start_time)
            if item.state == "suspected":
                has_failed = trial.get_failure_reason(self._launch.plan.retries)
                attempts = attempts[-1:] if has_failed else []
            names = [a.name for a in attempts if a.node == item.node and not a.has_progressed]
            if names and not trial.result:
                records.append({"e": "forgive", "trial": trial_id, "attempts": names})
        return records
