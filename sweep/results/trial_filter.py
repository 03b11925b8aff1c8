"""Select planned, running and finished trials by the `FILTER` arguments of a command."""

import json
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

from sweep.errors import StudyError, suggest_name
from sweep.planning.nested_values import flatten_params
from sweep.planning.secrets import mask_secrets
from sweep.state.seeded_sweep import SeededSweep, TrialNode, TrialStatus
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.messages import Metrics
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import Point

_ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_OPERATOR = "(?:[<>!=]=|[<>=])"
_NAME = r"[^\s,<>!=\"'\[\]{}]+"
_ENCLOSED = r"\"[^\"]*\"|'[^']*'|\[.*?\](?!\s*[],])|\[[^][]*\]|\{[^{}]*\}"
_TERM = re.compile(
    rf"[\s,]*(?P<name>{_NAME})(?:\s*(?P<operator>{_OPERATOR})\s*"
    rf"(?P<value>(?:{_ENCLOSED}|(?![\s,]+{_NAME}\s*{_OPERATOR}).)*))?[\s,]*"
)
_ALTERNATIVE = re.compile(rf"(?:{_ENCLOSED}|[^,])+")
_MAX_FILTER_LENGTH = 2000
_MISSING: Any = object()


class TrialEntry(NamedTuple):
    """One point of one sweep. `node` is None until the sweep's inputs are selected.

    `point` is None for all the points that a searcher has yet to propose. A sweep whose
    `params_from` has yet to choose has an entry for each candidate.
    """

    sweep: SeededSweep
    point: Point | None
    node: TrialNode | None

    @property
    def is_selected(self) -> bool:
        """Whether its sweep has ended, and has selected it."""
        return self.node is not None and self.node is self.sweep.selected

    def get_status(self, graph: TrialGraph) -> str:
        """Return the status that the user sees. A failed input makes it `blocked`."""
        if self.node:
            return graph.get_status(self.node, self.sweep)
        points = [self.point] if self.point else self.sweep.plan.points or [None]
        if all(graph.is_cancelled(self.sweep, point) for point in points):
            return "cancelled"
        return "blocked" if self.sweep.state == "failed" else "waiting"

    def get_metrics(self) -> Metrics:
        """Return the metrics of its result, or else the latest that it has reported."""
        if self.node is None or not (history := self.node.history).attempts:
            return {}
        if history.result:
            return self.sweep.get_metrics(self.node)
        reported = (a for a in history.counted_attempts if a.metrics)
        latest = max(reported, key=lambda attempt: attempt.start_time, default=None)
        return (latest and latest.metrics) or {}

    def get_params(self) -> dict[str, Any]:
        """Return its parameters by dotted name, and its conditions."""
        plan = self.sweep.plan
        params = self.point.params if self.point else (plan.resolver or {}).get("fixed", {})
        if any(isinstance(value, dict) for value in params.values()):
            params = flatten_params(params)
        return params | plan.conditions


def iter_entries(graph: TrialGraph) -> Iterator[TrialEntry]:
    """Yield every trial of every sweep, in the study's order. Sweeps may share a node."""
    for sweep in graph.sweeps:
        for point, node in sweep.trials:
            yield TrialEntry(sweep, point, node)
        is_open = sweep.state != "done" or (sweep.plan.search and graph.is_cancelled(sweep, None))
        if is_open and len(sweep.trials) < sweep.plan.size:
            for planned in sweep.plan.points or [None]:
                yield TrialEntry(sweep, planned, None)


class _Comparison(NamedTuple):
    name: str
    operator: str
    text: str


def _parse_filter(text: str) -> Iterator[str | _Comparison]:
    """Yield the words and comparisons in `text`, which commas or spaces separate."""
    if len(text) > _MAX_FILTER_LENGTH:
        raise StudyError(f"a filter may have {_MAX_FILTER_LENGTH} characters; one has {len(text)}")
    position = 0
    while position < len(text) or not position:
        if not (match := _TERM.match(text, position)) or match["value"] == "":
            forms = "a stage, the start of a trial's id, NAME=VALUE, or a comparison like 'val>0.9'"
            raise StudyError(f"cannot read the filter {text!r}; give {forms}")
        position, name = match.end(), match["name"]
        if match["operator"]:
            yield _Comparison(name, match["operator"].replace("==", "="), match["value"].strip())
        else:
            yield name


def _parse_number(text: str) -> int | float | None:
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _is_written_as(value: Any, text: str) -> bool:
    """Return whether `text` is a spelling of the JSON `value`."""
    if isinstance(value, str):
        return text in (value, f'"{value}"', f"'{value}'")
    if _is_number(value):
        number = _parse_number(text)
        return number is not None and (value == number or str(value) == str(number))
    if isinstance(value, list | dict):
        return re.sub("[\\s\"']", "", json.dumps(value)) == re.sub("[\\s\"']", "", text)
    return text.lower() in (("null", "none") if value is None else (str(value).lower(),))


class TrialFilter:
    """The trials that `filters` describe, in any graph of the same study.

    Stages, ids, and the values given for one name are alternatives. Everything else must all hold.
    A trial that lacks a name matches no comparison with it.

    Raises:
        StudyError: A filter is malformed, or `graph` has no such stage, id, name or text value.
    """

    def __init__(self, filters: Iterable[str], graph: TrialGraph) -> None:
        filters = [filters] if isinstance(filters, str) else filters
        self._graph, self._secrets = graph, graph.plan.secrets
        self._stages: set[str] = set()
        self._id_prefixes: tuple[str, ...] = ()
        self._tests: list[tuple[str, Callable[[Any], bool]]] = []
        alternatives: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for term in (term for text in filters for term in _parse_filter(text)):
            if isinstance(term, str):
                self._add_word(term)
            elif term.operator in _ORDERINGS:
                self._add_ordering(self._resolve_name(term.name), term)
            else:
                alternatives[self._resolve_name(term.name), term.operator].append(term.text)
        for (key, symbol), texts in alternatives.items():
            self._add_equality(key, texts, is_negated=symbol == "!=")

    @property
    def depends_on_results(self) -> bool:
        """Whether a trial can start or cease to match while the study runs."""
        keys = (key for key, _ in self._tests if key not in ("stage", "seed"))
        return any(not key.startswith("param.") for key in keys)

    def matches(self, entry: TrialEntry, graph: TrialGraph | None = None) -> bool:
        """Return whether `entry` of `graph`, by default the constructor's, passes every filter."""
        if self._stages and entry.sweep.stage.name not in self._stages:
            return False
        if self._id_prefixes and not (entry.node and entry.node.id.startswith(self._id_prefixes)):
            return False
        for key, test in self._tests:
            value = _get_value(graph or self._graph, entry, key)
            if value is _MISSING or not test(value):
                return False
        return True

    def list_suggestions(self, prefix: str) -> list[str]:
        """Return the filters that may follow `prefix`, if they need no quotes in a shell."""
        name, has_operator, _ = prefix.partition("=")
        if has_operator:
            values = mask_secrets(
                self._list_distinct_values(self._resolve_name(name)), self._secrets
            )
            texts = [f"{name}={_format_value(value)}" for value in values]
        else:
            names = (name for name, key in self._keys.items() if not key.startswith("metric."))
            texts = [*self._graph.plan.stages, *(f"{name}=" for name in names)]
            texts += self._graph.nodes if len(prefix) > 1 else ()
        return [text for text in texts if re.fullmatch(r"[\w./=+-]+", text)]

    def _add_word(self, word: str) -> None:
        stages = self._graph.plan.stages
        if word in stages:
            self._stages.add(word)
        elif any(trial_id.startswith(word) for trial_id in self._graph.nodes):
            self._id_prefixes += (word,)
        elif word in _STATUSES:
            raise StudyError(f"there is no stage {word}; did you mean status={word}?")
        elif word in self._keys:
            advice = f"write {word}=VALUE, or a comparison in quotes, like '{word}>0.9'"
            raise StudyError(f"the filter {word} has no value; {advice}")
        else:
            hint = suggest_name(word, stages)
            raise StudyError(f"{word} is no stage, and no trial's id starts with it; {hint}")

    @cached_property
    def _entries(self) -> list[TrialEntry]:
        return list(iter_entries(self._graph))

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The key for `_get_value` of each name. A short name goes to the last that claims it."""
        graph, metrics, params = self._graph, dict[str, Any](), dict[str, Any]()
        inputs: dict[str, Any] = {}
        for sweep, point, node in self._entries:
            if point and sweep.children:
                inputs |= {f"{sweep.stage.name}.{name}": None for name in point.values}
            for attempt in node.history.attempts if node else ():
                metrics |= attempt.metrics or {}
        for entry in {id(e.point or e.sweep.plan): e for e in self._entries}.values():
            params |= entry.get_params()
        for sweep in graph.sweeps:
            params |= (sweep.plan.resolver or {}).get("origins", {})
        metrics |= {s.select.metric: None for s in graph.plan.stages.values() if s.select}
        groups = {"inputs": inputs, "metric": metrics, "param": params}
        keys = {name: f"{kind}.{name}" for kind, names in groups.items() for name in names}
        return keys | {name: name for name in _FIXED_VALUES}

    def _resolve_name(self, name: str) -> str:
        if name in _FIXED_VALUES:
            return name
        if name in self._keys:
            return self._keys[name]
        if name.startswith(("param.", "metric.", "inputs.")) and self._list_values(name):
            return name
        hint = suggest_name(name, self._keys)
        raise StudyError(f"no trial has a parameter, condition or metric named {name}; {hint}")

    def _list_values(self, key: str) -> list[Any]:
        values = (_get_value(self._graph, entry, key) for entry in self._entries)
        return [value for value in values if value is not _MISSING]

    def _list_distinct_values(self, key: str) -> list[Any]:
        return _FIXED_CHOICES.get(key) or list(
            {repr(v): v for v in self._list_values(key)}.values()
        )

    def _add_ordering(self, key: str, term: _Comparison) -> None:
        if (limit := _parse_number(term.text)) is None or limit != limit:
            raise StudyError(f"{''.join(term)}: {term.operator} needs a number on its right")
        compare = _ORDERINGS[term.operator]
        self._tests.append((key, lambda value: _is_number(value) and compare(value, limit)))

    def _add_equality(self, key: str, texts: list[str], *, is_negated: bool) -> None:
        """Add a test for the values in `texts`, each of which may list several with commas."""
        distinct = self._list_distinct_values(key)
        spellings: list[str] = []
        rounded: set[float] = set()
        for text in texts:
            is_whole = any(_is_written_as(value, text) for value in distinct)
            for part in [text] if is_whole else map(str.strip, _ALTERNATIVE.findall(text)):
                spellings.append(part)
                if not any(_is_written_as(value, part) for value in distinct):
                    rounded |= self._find_rounded_values(key, part, distinct)

        def test(value: Any) -> bool:
            is_equal = any(_is_written_as(value, text) for text in spellings)
            return is_negated != (is_equal or (isinstance(value, float) and value in rounded))

        self._tests.append((key, test))

    def _find_rounded_values(self, key: str, text: str, values: list[Any]) -> set[float]:
        """Return the `values` that commands print as `text`, which equals none of them."""
        if (number := _parse_number(text)) is not None and any(map(_is_number, values)):
            floats = (v for v in values if isinstance(v, float) and math.isfinite(v))
            return {value for value in floats if float(f"{value:.4g}") == number}
        if values and not key.startswith("metric."):
            name, masked = key.removeprefix("param."), mask_secrets(values, self._secrets)
            hint = suggest_name(text, map(_format_value, masked))
            raise StudyError(f"no trial has {name}={text}; {hint}")
        return set()


_STATUSES = [*get_args(TrialStatus.__value__), "blocked"]
_FIXED_CHOICES: dict[str, list[Any]] = {"status": _STATUSES, "selected": [True, False]}
_FIXED_VALUES: dict[str, Callable[[TrialGraph, TrialEntry], Any]] = {
    "stage": lambda _, entry: entry.sweep.stage.name,
    "seed": lambda _, entry: entry.sweep.reported_seed,
    "status": lambda graph, entry: entry.get_status(graph),
    "selected": lambda _, entry: entry.is_selected,
    "attempts": lambda _, entry: len(entry.node.history.attempts) if entry.node else 0,
    "seconds": lambda _, e: sum(a.seconds for a in e.node.history.attempts) if e.node else 0,
}


def _get_value(graph: TrialGraph, entry: TrialEntry, key: str) -> Any:
    """Return the value of a fixed name, `param.NAME`, `metric.NAME` or `inputs.STAGE.NAME`."""
    kind, _, name = key.partition(".")
    if kind == "param":
        sweep, point, _ = entry
        value = sweep.plan.conditions.get(name, point.params.get(name, {}) if point else {})
        return entry.get_params().get(name, _MISSING) if isinstance(value, dict) else value
    if kind == "metric":
        return entry.get_metrics().get(name, _MISSING)
    if kind == "inputs":
        stage, _, name = name.partition(".")
        node = entry.sweep.get_inputs().get(stage)
        return node.point.values.get(name, _MISSING) if node else _MISSING
    return _FIXED_VALUES[key](graph, entry)


def suggest_filters(out: str | Path, prefix: str) -> list[str]:
    """List the filters of a run that start with some text, for shell completion.

    Args:
        out: The run directory.
        prefix: What has been typed of the filter.

    Returns:
        Stages, names with `=`, and trial ids; after `NAME=`, that name with each of its values.

    Raises:
        StudyError: `out` contains no run that this release can read, or no trial has the name.
    """
    graph = load_graph(RunDirectory.open(out))
    return [
        text for text in TrialFilter((), graph).list_suggestions(prefix) if text.startswith(prefix)
    ]


def select_entries(graph: TrialGraph, filters: Sequence[str]) -> list[TrialEntry]:
    """Return the entries of `graph` that match `filters`. Raise StudyError as `TrialFilter`."""
    return list(filter(TrialFilter(filters, graph).matches, iter_entries(graph)))


def select_nodes(graph: TrialGraph, filters: Sequence[str]) -> list[TrialNode]:
    """Return each trial that has an id and matches `filters` in one of its sweeps, once."""
    return list(dict.fromkeys(e.node for e in select_entries(graph, filters) if e.node))
