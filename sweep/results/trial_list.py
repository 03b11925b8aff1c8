"""List a run's trials, for `fsaug trials`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sweep.errors import StudyError
from sweep.planning.secrets import mask_secrets
from sweep.results.trial_filter import TrialEntry, select_entries
from sweep.results.trial_rows import build_trial_row
from sweep.state.history import pause_garbage_collection
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.run_directory import RunDirectory
from sweep.terminal_text import escape_control_characters, format_duration, format_json

_MAX_METRIC_COUNT, _MAX_CELL_LENGTH = 8, 40


def _group_by_stage(entries: list[TrialEntry]) -> dict[str, list[TrialEntry]]:
    groups: dict[str, list[TrialEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.sweep.stage.name].append(entry)
    return groups


def _keep_best(entries: list[TrialEntry], count: int) -> list[TrialEntry]:
    """Return the `count` best finished `entries` of each stage with a `select`, best first."""
    groups = _group_by_stage(entries)
    if groups and not any(group[0].sweep.stage.select for group in groups.values()):
        advice = "filter by a metric instead, as in 'NAME>0.9'"
        raise StudyError(f"--top needs a stage with `select`, unlike {', '.join(groups)}; {advice}")
    best: list[TrialEntry] = []
    for group in groups.values():
        if select := group[0].sweep.stage.select:
            scores = ((entry.sweep.get_score(entry.node), entry) for entry in group if entry.node)
            losses = [
                (select.to_loss(score), entry) for score, entry in scores if score is not None
            ]
            best += (entry for _, entry in sorted(losses, key=lambda pair: pair[0])[:count])
    return best


def _load_entries(
    out: str | Path, filters: Sequence[str], top: int | None
) -> tuple[TrialGraph, list[TrialEntry]]:
    if top is not None and top < 1:
        raise StudyError(f"--top must be at least 1, not {top}")
    graph = load_graph(RunDirectory.open(out))
    # Until `params_from` has chosen, a sweep's points are only candidates.
    entries, undecided = [], set[SeededSweep]()
    for entry in select_entries(graph, filters):
        if entry.node or not entry.sweep.source:
            entries.append(entry)
        elif entry.sweep not in undecided:
            undecided.add(entry.sweep)
            entries.append(entry._replace(point=None))
    return graph, _keep_best(entries, top) if top else entries


@pause_garbage_collection()
def list_trials(
    out: str | Path, filters: Sequence[str] = (), *, top: int | None = None
) -> list[dict[str, Any]]:
    """List the planned, running and finished trials of a run.

    Args:
        out: The run directory.
        filters: The filters that a trial must match, such as `["train", "val>0.9"]`.
        top: The number of best trials to keep in each stage that has a `select`.

    Returns:
        What `fsaug trials --json` prints: for each trial `trial` (None until its inputs are
        selected), `stage`, `seed`, `conditions`, `status`, `selected`, `params`, `point` (the swept
        ones), `metrics` (the latest, if it is unfinished), `inputs`, `attempts`, `seconds`,
        `device_seconds`, `peak_megabytes`, `error`, `dir` and `environment`.

    Raises:
        StudyError: `out` contains no run that this release can read, or an argument is invalid.
    """
    graph, entries = _load_entries(out, filters, top)
    rows = []
    for entry in entries:
        row = build_trial_row(graph, entry, entry.get_metrics())
        attempts = entry.node.history.attempts if entry.node else []
        peak_megabytes = max((attempt.peak_megabytes for attempt in attempts), default=0)
        row |= {"selected": entry.is_selected, "peak_megabytes": peak_megabytes or None}
        rows.append({"trial": row.pop("id")} | row | {"dir": row["dir"] and str(row["dir"])})
    return rows


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if type(value) is int and abs(value) < 10**_MAX_CELL_LENGTH:
        return str(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = " ".join(escape_control_characters(text[: _MAX_CELL_LENGTH + 1]).split())
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 3]}..."


def _build_column(heading: str, name: str, rows: list[dict[str, Any]]) -> list[str]:
    return [_format_value(heading), *(_format_value(r[name]) if name in r else "" for r in rows)]


def _format_stage(graph: TrialGraph, entries: list[TrialEntry]) -> Iterator[str]:
    """Yield the lines of the table of one stage's `entries`."""
    settings = [e.sweep.plan.conditions | (e.point.values if e.point else {}) for e in entries]
    metrics, select = [entry.get_metrics() for entry in entries], entries[0].sweep.stage.select
    metric_names = list(dict.fromkeys(chain([select.metric] if select else [], *metrics)))
    setting_names = dict.fromkeys(chain(*settings))
    settings, metrics = mask_secrets([settings, metrics], graph.plan.secrets)
    histories = [entry.node.history.attempts if entry.node else [] for entry in entries]
    columns = [
        [
            "trial",
            *(e.node.id[:8] + (" *" if e.is_selected else "") if e.node else "-" for e in entries),
        ],
        ["status", *(entry.get_status(graph) for entry in entries)],
        ["seed", *(str(entry.sweep.reported_seed).lower() for entry in entries)],
        *(_build_column(name, name, settings) for name in setting_names),
        *(
            _build_column(f"metric.{name}" if name in setting_names else name, name, metrics)
            for name in metric_names[:_MAX_METRIC_COUNT]
        ),
        ["time", *(format_duration(sum(a.seconds for a in h)) if h else "" for h in histories)],
    ]
    template = "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    yield entries[0].sweep.stage.name
    yield from ((template % row).rstrip() for row in zip(*columns, strict=True))
    for sweep in (e.sweep for e in entries if e.point is None and e.sweep.plan.search):
        count = sweep.plan.size - len(sweep.trials)
        label = escape_control_characters(mask_secrets(sweep.format_label(), graph.plan.secrets))
        yield f"The searcher of {label} has {count} more points to propose."
    if len(metric_names) > _MAX_METRIC_COUNT:
        yield f"--json has {len(metric_names) - _MAX_METRIC_COUNT} more metrics."


@pause_garbage_collection()
def format_trials(
    out: str | Path, filters: Sequence[str] = (), *, top: int | None = None, as_json: bool = False
) -> str:
    """Format the trials of `list_trials` as one table for each stage.

    Args:
        out: The run directory.
        filters: The filters that a trial must match.
        top: The number of best trials to keep in each stage that has a `select`.
        as_json: Whether to format them as a JSON list instead, in which NaN is null.

    Returns:
        What `fsaug trials` prints. A selected trial has a `*`.

    Raises:
        StudyError: `out` contains no run that this release can read, or an argument is invalid.
    """
    if as_json:
        return format_json(list_trials(out, filters, top=top))
    graph, entries = _load_entries(out, filters, top)
    tables = ("\n".join(_format_stage(graph, group)) for group in _group_by_stage(entries).values())
    return "\n\n".join(tables) or f"No {'finished ' if top else ''}trial matches."
