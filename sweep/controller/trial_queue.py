"""One stage's queue of ready trials, with the statistics of its finished ones."""

import heapq
import itertools
import time
from collections import Counter, defaultdict

from slurm.resources import Resources
from sweep.hashing import hash_values
from sweep.state.seeded_sweep import TrialNode

HALTING_FAILURE_COUNT = 8
"""A stage is halted when this many of its trials have failed and none has succeeded."""
_OVERHEAD_SECONDS = 0.001


class TrialQueue:
    """A priority queue of the trials of one stage that are ready and unassigned, by request."""

    def __init__(self) -> None:
        self.ready: dict[str, TrialNode] = {}
        self.max_seconds: float | None = None
        self.first_pop_time: float | None = None
        self.success_count = 0
        self.failures: list[TrialNode] = []
        self.counts: Counter[Resources] = Counter()
        """The number of ready trials with each request."""
        self._requests: dict[str, Resources] = {}
        self._heaps: defaultdict[Resources, list[tuple[int, str, int, str]]] = defaultdict(list)
        self._sequence = itertools.count()
        self._total_seconds, self._timed_count = 0.0, 0

    def add(self, node: TrialNode, resources: Resources) -> None:
        """Add `node`. Started trials come first, and those reset after a failure last.

        Within a priority the order is a hash of the swept values, so the first are a fair sample.
        """
        self.discard(node.id)
        trial, self.ready[node.id], self._requests[node.id] = node.history, node, resources
        self.counts[resources] += 1
        is_reset = trial.ignored_attempts and not trial.counted_attempts
        priority = 2 if is_reset else int(not trial.attempts)
        sort_key = hash_values(node.point.values, node.sweep.plan.conditions)
        heapq.heappush(self._heaps[resources], (priority, sort_key, next(self._sequence), node.id))

    def discard(self, trial_id: str) -> None:
        """Remove the trial `trial_id`, if it is ready."""
        if self.ready.pop(trial_id, None):
            self.counts[self._requests.pop(trial_id)] -= 1

    def clear(self) -> None:
        """Remove every trial. The statistics of the finished ones are kept."""
        for container in (self.ready, self.counts, self._requests, self._heaps):
            container.clear()

    def pop(self, resources: Resources, count: int) -> list[TrialNode]:
        """Remove and return the next `count` trials that request `resources`."""
        self.first_pop_time = self.first_pop_time or time.monotonic()
        nodes: list[TrialNode] = []
        while len(nodes) < count:
            trial_id = heapq.heappop(self._heaps[resources])[-1]
            if self._requests.get(trial_id) == resources:
                nodes.append(self.ready[trial_id])
                self.discard(trial_id)
        return nodes

    def record_duration(self, seconds: float) -> None:
        """Add a finished trial's duration to the statistics."""
        seconds += _OVERHEAD_SECONDS
        self._total_seconds += seconds
        self._timed_count += 1
        self.max_seconds = max(self.max_seconds or 0.0, seconds)

    def estimate_seconds(self, min_seconds: float) -> float | None:
        """Return the mean trial duration, at least `min_seconds`; None if no trial has finished."""
        count = self._timed_count
        return max(self._total_seconds / count, min_seconds) if count else None

    @property
    def has_only_failures(self) -> bool:
        """Whether `HALTING_FAILURE_COUNT` trials have failed and none has succeeded."""
        return len(self.failures) >= HALTING_FAILURE_COUNT and not self.success_count
