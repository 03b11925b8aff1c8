"""Find selected trials whose files a downstream stage can no longer count on."""

from collections.abc import Collection
from pathlib import Path

from sweep.file_system import path_exists
from sweep.state.seeded_sweep import TrialNode
from sweep.state.trial_graph import TrialGraph
from sweep.store.messages import ResetRecord
from sweep.store.result_files import ResultChecker

_MAX_NOTE_COUNT = 5


def find_damaged_results(graph: TrialGraph) -> dict[TrialNode, Path]:
    """Return each upstream trial whose directory is missing, with that path.

    A missing or changed file in the directory counts only while a dependent is unfinished.
    """
    run, damaged = graph.history.run, {}
    checker = ResultChecker(run)
    for sweep in graph.sweeps:
        node = sweep.selected if sweep.children else None
        if node and (result := node.history.result) and result.has_files:
            if not result.job.directory.path.is_relative_to(run.jobs):
                continue  # `plan --reuse` has checked it in the run that holds it.
            directory = run.get_trial_directory(node.id) / result.directory_name
            is_required = any(child.state != "done" for child in sweep.children)
            is_checked = is_required or not path_exists(directory)
            if is_checked and (path := checker.find_changed_file(directory, result.name)):
                damaged[node] = path
    return damaged


def format_damage(node: TrialNode, path: Path) -> str:
    """Return the note that `node` runs again because of `path`."""
    return (
        f"{path} is missing or has changed, so {node.format_label()} and its dependents run again"
    )


def _describe_unused_damage(graph: TrialGraph, damaged: Collection[TrialNode]) -> list[str]:
    """Return a note for each other selected trial with a changed file, which no trial will read."""
    run, notes = graph.history.run, []
    checker = ResultChecker(run)
    for node in dict.fromkeys(sweep.selected for sweep in graph.sweeps):
        if node and node not in damaged and (result := node.history.result) and result.has_files:
            directory = run.get_trial_directory(node.id) / result.directory_name
            if path := checker.find_changed_file(directory, result.name):
                notes.append(
                    f"{path} is missing or has changed. The metrics of {node.format_label()} are "
                    "kept; to get its files back, use `run` with "
                    f"--redo {node.sweep.stage.name}:{node.id[:8]}"
                )
    if len(notes) > _MAX_NOTE_COUNT:
        notes[_MAX_NOTE_COUNT:] = [f"the same holds for {len(notes) - _MAX_NOTE_COUNT} more trials"]
    return notes


def list_damage_resets(graph: TrialGraph) -> tuple[list[ResetRecord], list[str]]:
    """Return the records that repeat the damaged upstream trials, and a note for each damage."""
    damaged = find_damaged_results(graph)
    notes = [format_damage(node, path) for node, path in damaged.items()]
    records = [node.history.build_reset_record() for node in damaged]
    return records, notes + _describe_unused_damage(graph, damaged)
