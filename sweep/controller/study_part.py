"""The part of a study that `--only` names."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from sweep.errors import StudyError
from sweep.results.trial_filter import iter_entries, select_entries
from sweep.state.seeded_sweep import SeededSweep, TrialNode
from sweep.state.trial_graph import TrialGraph
from sweep.store.study_plan import Point


def _get_point_key(point: Point) -> str:
    return point.key + point.key_order


class StudyPart:
    """The trials that a controller may assign.

    `points` has the keys of the included points of each included sweep, or None for all of them.
    They are known before the trials' ids, and stay the same while the run proceeds. Without
    `points`, the part is the whole study.
    """

    def __init__(self, points: Mapping[str, Sequence[str] | None] | None) -> None:
        self._is_whole = points is None
        self._points = {k: None if v is None else set(v) for k, v in (points or {}).items()}

    @classmethod
    def from_filters(cls, graph: TrialGraph, filters: Sequence[str]) -> Self:
        """Return the trials that match `filters`, and every trial that selects one of their inputs.

        Raises:
            StudyError: A filter is invalid, or no trial matches.
        """
        matches: dict[SeededSweep, list[Point | None]] = {}
        for entry in select_entries(graph, filters):
            matches.setdefault(entry.sweep, []).append(entry.point)
        if not matches:
            raise StudyError(f"--only {' '.join(filters)}: no trial of the study matches")
        entry_counts = Counter(entry.sweep for entry in iter_entries(graph))
        points: dict[str, list[str] | None] = {}
        for sweep, group in matches.items():
            awaits_searcher = sweep.source and sweep.source.plan.search and not sweep.trials
            is_whole = len(group) == entry_counts[sweep] or not all(group) or awaits_searcher
            keys = [_get_point_key(point) for point in group if point]
            points[sweep.get_plan_key(None)] = None if is_whole else keys
        pending = [d for sweep in matches for d in (*sweep.parents.values(), sweep.source) if d]
        ancestors: set[SeededSweep] = set()
        while pending:
            if (sweep := pending.pop()) not in ancestors:
                ancestors.add(sweep)
                pending += sweep.list_dependencies()
        return cls(points | {sweep.get_plan_key(None): None for sweep in ancestors})

    def dump(self) -> dict[str, list[str] | None] | None:
        """Return the argument of the constructor."""
        if self._is_whole:
            return None
        return {k: None if v is None else sorted(v) for k, v in self._points.items()}

    def includes(self, node: TrialNode) -> bool:
        """Return whether one of the sweeps of `node` includes it."""
        if self._is_whole:
            return True
        groups = (self._points.get(sweep.get_plan_key(None), ()) for sweep in node.sweeps)
        return any(keys is None or _get_point_key(node.point) in keys for keys in groups)

    def _iter_sweeps(self, graph: TrialGraph) -> Iterator[tuple[SeededSweep, list[TrialNode], int]]:
        """Yield each sweep, its included trials, and the number of those that have no id yet."""
        for sweep in graph.sweeps:
            keys = None if self._is_whole else self._points.get(sweep.get_plan_key(None), set())
            nodes = [n for p, n in sweep.trials if keys is None or _get_point_key(p) in keys]
            if sweep.state == "done" or (keys is not None and sweep.trials):
                yield sweep, nodes, 0
            else:
                size = sweep.plan.size
                yield sweep, nodes, size - len(nodes) if keys is None else min(size, len(keys))

    def count_remaining(self, graph: TrialGraph) -> Counter[str]:
        """Return the number of included trials that remain to run, by stage."""
        counts, remaining = Counter[str](), set[TrialNode]()
        for sweep, nodes, unnamed_count in self._iter_sweeps(graph):
            counts[sweep.stage.name] += 0 if sweep.state == "failed" else unnamed_count
            remaining.update(node for node in nodes if not node.has_ended)
        return counts + Counter(node.sweep.stage.name for node in remaining)

    def has_ended(self, graph: TrialGraph) -> bool:
        """Return whether no included trial remains to run."""
        return not self.count_remaining(graph)

    def has_succeeded(self, graph: TrialGraph) -> bool:
        """Return whether every included trial has a result."""
        return all(
            not unnamed_count and all(node.history.result for node in nodes)
            for _, nodes, unnamed_count in self._iter_sweeps(graph)
        )
