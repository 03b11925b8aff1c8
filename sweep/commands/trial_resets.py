"""Choose the trials that a launch runs again under the same ids."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sweep.commands.code_changes import (
    VersionComparison,
    compare_versions,
    format_continued_redo,
    may_be_alive,
)
from sweep.errors import StudyError, suggest_name
from sweep.planning.planner import PlanWithSources
from sweep.results.trial_filter import TrialFilter, iter_entries
from sweep.state.history import History
from sweep.state.trial_graph import TrialGraph
from sweep.store.messages import ResetRecord
from sweep.store.study_plan import Launch
from sweep.store.usage import InputChangedError


class RedoResult(NamedTuple):
    """The result of `apply_redo`."""

    comparison: VersionComparison
    resets: list[ResetRecord]
    notes: list[str]


def list_failure_resets(
    history: History, retries: int, stages: Collection[str], restarted: Collection[str] = ()
) -> list[ResetRecord]:
    """Return the records that retry the failed trials of `stages`; in `restarted`, without files.

    A trial that was refused a changed input runs again too, since that may have been restored.
    A checkpoint that it saved meanwhile is not used.
    """
    records, prefix = [], InputChangedError.__name__
    for trial in history.trials.values():
        if reason := trial.get_failure_reason(retries):
            stage, is_refused = trial.attempts[-1].stage, reason.startswith(prefix)
            refused = (a for a in trial.counted_attempts if (a.error or "").startswith(prefix))
            discard = stage in restarted and not any(a.has_progressed for a in trial.attempts)
            discard |= is_refused and any(attempt.has_progressed for attempt in refused)
            if stage in stages or is_refused:
                records.append(trial.build_reset_record(discard=discard))
    return records


def list_unfinished_resets(launch: Launch | None, history: History) -> list[ResetRecord]:
    """Return the resets of `launch` whose trials have not ended since. `history` must have them."""
    if launch is None:
        return []
    pairs = ((record, history.trials[record["trial"]]) for record in launch.resets)
    retries = launch.plan.retries
    return [r for r, trial in pairs if not (trial.result or trial.get_failure_reason(retries))]


def _match_trials(graph: TrialGraph, text: str) -> list[str]:
    """Return the ids of the started trials that `--redo STAGE:FILTER` names in `text`."""
    stage, _, expression = text.partition(":")
    try:
        if stage not in graph.plan.stages:
            raise StudyError(f"there is no such stage; {suggest_name(stage, graph.plan.stages)}")
        trial_filter = TrialFilter([expression], graph)
    except StudyError as error:
        raise StudyError(f"--redo {text}: {error}") from None
    entries = (entry for entry in iter_entries(graph) if entry.sweep.stage.name == stage)
    nodes = (entry.node for entry in entries if entry.node and trial_filter.matches(entry))
    return [node.id for node in nodes if node.history.attempts]


def _list_discard_resets(
    history: History, trial_ids: Iterable[str], *, has_controller: bool
) -> list[ResetRecord]:
    """Return the records that discard the trials `trial_ids`, and all that was made from them."""
    trials = {trial_id: history.trials[trial_id] for trial_id in trial_ids}
    for trial_id, trial in trials.items():
        if trial.job and may_be_alive(trial.job, has_controller=has_controller):
            raise StudyError(
                f"--redo: trial {trial_id} is running or queued; wait for it, or first run "
                f"`fsaug cancel {history.run.path}`"
            )
    dependents = (
        trial
        for trial_id, trial in history.trials.items()
        if trial_id not in trials and any(input_id in trials for input_id, _ in trial.inputs)
    )
    started = (trial for trial in [*trials.values(), *dependents] if trial.attempts)
    return [trial.build_reset_record(discard=True) for trial in started]


def apply_redo(
    planned: PlanWithSources,
    previous: Launch | None,
    history: History,
    redo: Collection[str],
    *,
    has_controller: bool = False,
) -> RedoResult:
    """Compare the code with that of the results which remain after `redo`.

    Each item of `redo` is `STAGE` or `STAGE:FILTER`. `history` assumes the returned resets.
    """

    def compare_code() -> VersionComparison:
        stages = [text for text in redo if ":" not in text]
        arguments = planned.plan, planned.manifest, previous, history, stages
        return compare_versions(*arguments, has_controller=has_controller)

    comparison, trial_ids = compare_code(), []
    notes = list(map(format_continued_redo, comparison.continued))
    if not (texts := [text for text in redo if ":" in text]):
        return RedoResult(comparison, [], notes)
    graph = TrialGraph(comparison.plan, history)
    unfinished = {r["trial"] for r in list_unfinished_resets(previous, history) if "discard" in r}
    for text in texts:
        stage, interrupted = text.partition(":")[0], []
        if previous and text in previous.redo:
            nodes = (graph.nodes[trial_id] for trial_id in unfinished & graph.nodes.keys())
            interrupted = [node.id for node in nodes if node.sweep.stage.name == stage]
        used = (a for key in interrupted for a in history.trials[key].counted_attempts)
        if interrupted and not comparison.finder.find_attempt_changes(used):
            notes.append(format_continued_redo(text))
        elif matches := {*interrupted, *_match_trials(graph, text)}:
            notes.append(f"--redo {text}: {len(matches)} trials run again, as do their dependents")
            trial_ids += sorted(matches)
        else:
            raise StudyError(f"--redo {text}: no trial that has started matches")
    resets = _list_discard_resets(history, trial_ids, has_controller=has_controller)
    history.assume_resets(resets)
    return RedoResult(compare_code(), resets, notes)
