"""Run one trial of a study in the foreground, without changing the run directory."""

import contextlib
import copy
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sweep.commands.code_changes import VersionComparison, compare_versions, describe_changes
from sweep.commands.launch_checks import check_study, find_run, get_working_directory
from sweep.errors import StudyError
from sweep.hashing import hash_values
from sweep.planning.input_files import InputHasher
from sweep.planning.nested_values import decode_keys
from sweep.planning.parameters import get_parameter_model
from sweep.planning.secrets import mask_secrets
from sweep.results.trial_filter import TrialEntry, select_entries
from sweep.results.trial_rows import get_output_directory
from sweep.state.history import History, TrialHistory
from sweep.state.seeded_sweep import SeededSweep, TrialNode
from sweep.state.trial_graph import TrialGraph
from sweep.store.job_config import StageConfig
from sweep.store.messages import get_input_stage
from sweep.store.study_plan import Point
from sweep.store.user_modules import import_from
from sweep.study.schema import Study
from sweep.worker.foreground import run_in_foreground
from sweep.worker.local_trial import LocalTrial, build_local_command, format_metrics
from sweep.worker.trial import Input


def _print_note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _get_params(point: Point) -> dict[str, Any]:
    params: dict[str, Any] = decode_keys(copy.deepcopy(point.command_params))
    return params


def _get_first_point(sweep: SeededSweep) -> Point:
    """Return the first point of `sweep`, which its searcher may have to propose."""
    if points := [point for point, _ in sweep.trials] or sweep.plan.points:
        return points[0]
    from sweep.planning import ray_tune

    stage = sweep.stage
    searcher = ray_tune.SearcherAdapter(sweep.plan, stage.select.metric if stage.select else None)
    model = None if stage.command else get_parameter_model(pkgutil.resolve_name(stage.version.run))
    return searcher.resolver.resolve_point(model, searcher.ask(0) or {}, InputHasher(), set())


class _TrialSequence:
    """Runs a trial in `directory`, after one trial of each upstream sweep that has no result."""

    def __init__(
        self, graph: TrialGraph, comparison: VersionComparison, directory: Path, *, debug: bool
    ) -> None:
        self._code_changes = comparison.undecided
        self._graph, self._directory, self._debug = graph, directory, debug
        self._inputs: dict[SeededSweep, Input] = {}

    def run_trial(self, sweep: SeededSweep, point: Point, node: TrialNode | None) -> Input:
        """Run `point` of `sweep`, whose node is `node` if its id is known, and return it."""
        plan, stage = self._graph.plan, sweep.stage
        for parent in sweep.parents.values():
            self._prepare_input(parent)
        trial_id = node.id if node else hash_values(sweep.format_label(), point.key)
        label = TrialNode(trial_id, point, [sweep], TrialHistory()).format_label()
        _print_note(f"Trying {mask_secrets(label, plan.secrets)}")
        if sweep.source and not sweep.source.selected:
            _print_note(
                f"Stage {stage.params_from} has chosen no setting yet; this is a candidate."
            )
        if stage.resources.ranks > 1:
            _print_note(f"It runs on 1 rank in place of {stage.resources.ranks}.")
        trial = LocalTrial(
            build_local_command(trial_id, stage.name, sweep.seed, _get_params(point)),
            StageConfig.from_plan(stage),
            self._directory,
            data=plan.data.path if plan.data else None,
            checkpoint_seconds=plan.checkpoint_seconds,
            has_gpu=stage.resources.gpu_count > 0,
        )
        trial.channel.prints_reports = not stage.command
        for name, ancestor in sweep.get_ancestors().items():
            if (stage_name := get_input_stage(name)) == name:
                trial.inputs[name] = self._inputs[ancestor]
            else:
                trial.inputs.setdefault(stage_name, []).append(self._inputs[ancestor])
        metrics = run_in_foreground(trial, stage, point, debug=self._debug)
        _print_note(f"Result: {format_metrics(metrics) or 'no metrics'}")
        return Input(trial_id, trial.dir, _get_params(point), metrics, sweep.reported_seed)

    def _prepare_input(self, sweep: SeededSweep) -> None:
        """Give `sweep` and its ancestors a selected trial: a stored one, or else a new one."""
        if sweep in self._inputs:
            return
        node = sweep.selected or sweep.find_best()
        if node and (result := node.history.result) and not node.history.is_cleaned:
            for parent in sweep.parents.values():
                self._prepare_input(parent)
            note = f"Using the stored result {node.id} of {sweep.format_label()}"
            if changes := self._code_changes.get(sweep.stage.name):
                note += f", which predates the changes to {describe_changes(changes)}"
            _print_note(note)
            directory, params = get_output_directory(self._graph, result), _get_params(node.point)
            source = Input(node.id, directory, params, sweep.get_metrics(node), sweep.reported_seed)
        else:
            source = self.run_trial(sweep, point := _get_first_point(sweep), None)
            node = TrialNode(source.id, point, [sweep], TrialHistory())
        self._inputs[sweep], sweep.selected = source, node


def _choose_entry(graph: TrialGraph, filters: Sequence[str]) -> TrialEntry:
    """Return the first trial that matches `filters`, preferring one whose inputs exist."""
    try:
        if not (entries := select_entries(graph, filters)):
            raise StudyError(f"no trial matches {' '.join(filters)}")
    except StudyError as error:
        if not any("=" in text for text in filters):
            raise
        hint = "A filter only selects a trial; to set a value, write stages.STAGE.params.NAME=VALUE"
        raise StudyError(f"{error}\n{hint}") from None
    return min(entries, key=lambda entry: entry.node is None)


def try_trial(
    study: Study,
    filters: Sequence[str] = (),
    out: str | Path | None = None,
    *,
    pdb: bool = False,
    directory: str | Path | None = None,
) -> dict[str, Any]:
    """Run one trial in this process, on the live code. The run directory is only read.

    Its inputs are the run's stored results. An upstream sweep without one runs its first point.

    Args:
        study: The study.
        filters: The first trial that matches all of these runs, such as `["fit", "lr=0.1"]`.
        out: The run directory. The default is `runs/NAME`, which need not exist.
        pdb: Whether an uncaught exception opens the debugger.
        directory: Where the trial's files are kept. By default they are deleted at the end.

    Returns:
        The trial's metrics.

    Raises:
        StudyError: The study or a filter is invalid, or no trial matches.
        RunError: The trial has failed.
    """
    run, previous = find_run(study, out)
    history, planned = History.load(run), check_study(study, run, previous)
    comparison = compare_versions(planned.plan, planned.manifest, previous, history, ())
    graph = TrialGraph(comparison.plan, history)
    sweep, point, node = _choose_entry(graph, [filters] if isinstance(filters, str) else filters)
    with contextlib.ExitStack() as stack:
        if directory:
            Path(directory).mkdir(parents=True, exist_ok=True)
            path = tempfile.mkdtemp(prefix="try-", dir=Path(directory).resolve())
        else:
            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="fsaug-"))
        stack.enter_context(contextlib.chdir(get_working_directory(study)))
        stack.enter_context(import_from(list(map(Path, planned.manifest.import_paths))))
        sequence = _TrialSequence(graph, comparison, Path(path), debug=pdb)
        result = sequence.run_trial(sweep, point or _get_first_point(sweep), node)
    if directory:
        _print_note(f"Its files are in {result.dir}")
    return result.metrics
