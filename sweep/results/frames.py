"""The pandas frames of `Results`. Every value keeps its type."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sweep.planning.nested_values import flatten_params
from sweep.planning.secrets import mask_secrets
from sweep.results.trial_rows import iter_trial_rows
from sweep.state.curves import iter_points
from sweep.state.trial_graph import TrialGraph
from sweep.state.usage_index import UsageIndex
from sweep.store.messages import Metrics

if TYPE_CHECKING:
    import pandas

_TRIAL_COLUMNS = ("trial", "stage", "seed", "status", "selected", "attempts", "seconds", "dir")
_CURVE_COLUMNS = ("trial", "stage", "seed", "step")


def _choose_dtype(values: Sequence[Any]) -> str:
    """Return the pandas type that holds `values` unchanged. None stands for a missing value."""
    types = set(map(type, values))
    has_missing = type(None) in types
    types.discard(type(None))
    if types == {bool}:
        return "boolean" if has_missing else "bool"
    if types == {int} and all(value is None or value.bit_length() < 64 for value in values):
        return "Int64" if has_missing else "int64"
    if types == {float} or (
        types == {int, float} and all(type(v) is not int or abs(v) <= 2**53 for v in values)
    ):
        return "float64"
    return "str" if types == {str} else "object"


def build_frame(rows: Sequence[Mapping[str, Any]], names: Sequence[str] = ()) -> pandas.DataFrame:
    """Return `rows` as a frame whose first columns are `names`."""
    import pandas

    series = {}
    for name in dict.fromkeys([*names, *(name for row in rows for name in row)]):
        values = [row.get(name) for row in rows]
        series[name] = pandas.Series(values, dtype=_choose_dtype(values))
    return pandas.DataFrame(series)


def _add_prefix(values: Mapping[str, Any], prefix: str, used: Collection[str]) -> dict[str, Any]:
    return {f"{prefix}.{name}" if name in used else name: v for name, v in values.items()}


def _iter_rows(graph: TrialGraph) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each trial's row, and its parameters, conditions and ancestors' swept parameters."""
    usage = UsageIndex(graph.history)
    for sweep in graph.sweeps:
        inherited = {
            f"{stage}.{name}": mask_secrets(value, graph.plan.secrets)
            for stage, node in sweep.get_inputs().items()
            for name, value in node.point.values.items()
        }
        for row in iter_trial_rows(graph, sweep):
            row |= {"trial": row["id"], "selected": graph.nodes[row["id"]] is sweep.selected}
            libraries = usage.get_libraries(graph.nodes[row["id"]].history.result)
            row["environment"] = row["environment"] | libraries
            params = flatten_params(row["params"]) | row["conditions"]
            yield row, params | _add_prefix(inherited, "inputs", params)


def build_trial_frame(graph: TrialGraph) -> pandas.DataFrame:
    """Return the frame `Results.trials`."""
    trials, fixed_names = list(_iter_rows(graph)), (*_TRIAL_COLUMNS, "environment")
    used_names = {*fixed_names, *(name for row, _ in trials for name in row["metrics"])}
    rows = [
        {name: row[name] for name in _TRIAL_COLUMNS}
        | {"environment": row["environment"] or None}
        | _add_prefix(params, "param", used_names)
        | _add_prefix(row["metrics"], "metric", fixed_names)
        for row, params in trials
    ]
    return build_frame(rows, fixed_names)


def build_curve_frame(graph: TrialGraph) -> pandas.DataFrame:
    """Return the frame `Results.curves`. For a repeated step, the later values count."""
    curves: dict[str, dict[float, Metrics]] = defaultdict(dict)
    for trial_id, points in iter_points(graph.history):
        for point in points if trial_id in graph.nodes else ():
            curves[trial_id].setdefault(point["step"], {}).update(point["metrics"])
    steps = []
    for trial_id in list(curves):
        for step, metrics in sorted(curves.pop(trial_id).items()):
            texts = {name: value for name, value in metrics.items() if isinstance(value, str)}
            masked = metrics | mask_secrets(texts, graph.plan.secrets) if texts else metrics
            steps.append(
                {"trial": trial_id, "step": step} | _add_prefix(masked, "metric", _CURVE_COLUMNS)
            )
    step_frame, trials = build_frame(steps, ("trial", "step")), {}
    used_names, reported_ids = {*_CURVE_COLUMNS, *step_frame}, set(step_frame["trial"])
    rows = list(_iter_rows(graph))
    used_names.update(name for row, _ in rows for name in row["metrics"])  # as in `trials`
    for row, params in rows:
        if row["id"] in reported_ids and row["id"] not in trials:
            keys = {name: row[name] for name in _CURVE_COLUMNS[:3]}
            trials[row["id"]] = keys | _add_prefix(params, "param", used_names)
    frame = step_frame.merge(build_frame(list(trials.values()), _CURVE_COLUMNS[:3]), on="trial")
    return frame[list(dict.fromkeys([*_CURVE_COLUMNS, *frame]))]
