"""A run's results, for Python code."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweep.planning.nested_values import decode_keys
from sweep.results.best_setting import BestSetting, find_best_setting
from sweep.results.frames import build_curve_frame, build_frame, build_trial_frame
from sweep.results.report_client import ReportRequest
from sweep.results.trial_rows import get_output_directory
from sweep.state.run_status import load_summary
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.trial_graph import TrialGraph, load_graph
from sweep.store.run_directory import RunDirectory
from sweep.store.study_plan import StudyPlan
from sweep.worker.trial import Input

if TYPE_CHECKING:
    import pandas


def _is_same_value(first: Any, second: Any) -> bool:
    """Return whether two values, which may be NumPy's, are equal. A boolean equals no number."""
    return bool(first == second) and (type(first).__name__ == "bool") == (
        type(second).__name__ == "bool"
    )


class Results:
    """The results of a run, which are read from its directory on first use.

    Args:
        out: The run directory.
        table: The value of the attribute `table`.
        controller_job: The value of the attribute `controller_job`.

    Attributes:
        dir: The absolute path of the run directory.
        table: The report's main table as text if this call wrote the report, and otherwise empty.
        report_dir: The directory of the report's files.
        controller_job: The id of the SLURM job that this call detached the run to, or None.
        is_handed_over: Whether this call gave its plan to a running controller, and did not wait.
        is_part_ok: After a run with `only`, whether each of its trials has a result; else None.

    Raises:
        StudyError: `out` contains no run that this release can read.
    """

    def __init__(
        self, out: str | Path, *, table: str = "", controller_job: str | None = None
    ) -> None:
        self._run = RunDirectory.open(out)
        self.dir, self.table, self.controller_job = self._run.path, table, controller_job
        self.report_dir, self._request = self._run.report, ReportRequest([self.dir])
        self.is_handed_over = False
        self.is_part_ok: bool | None = None

    @cached_property
    def _graph(self) -> TrialGraph:
        return load_graph(self._run)

    @cached_property
    def _plan(self) -> StudyPlan:
        return self._run.read_launch().plan

    @cached_property
    def ok(self) -> bool:
        """Whether every sweep has a selected trial and no trial has failed or is cancelled."""
        return bool(load_summary(self._run, has_controller=False)["state"] == "finished")

    @cached_property
    def trials(self) -> pandas.DataFrame:
        """A frame with a row for each trial, and its conditions, parameters and metrics as columns.

        The fixed columns are `trial`, `stage`, `seed`, `status`, `selected`, `attempts`, `seconds`,
        `dir` and `environment`. A parameter named like a metric or a fixed column gets the prefix
        `param.`, and a metric named like a fixed column `metric.`. The swept parameters of each
        ancestor's selected trial are in columns named `STAGE.PARAMETER`. Integers and booleans
        with missing values have pandas' nullable types.
        """
        return build_trial_frame(self._graph)

    @cached_property
    def curves(self) -> pandas.DataFrame:
        """A frame with a row for each trial and reported step.

        The columns are `trial`, `stage`, `seed`, `step`, the metrics, and the conditions and
        parameters as in `trials`. A trial that several sweeps share has its first sweep's.
        """
        return build_curve_frame(self._graph)

    @cached_property
    def summary(self) -> pandas.DataFrame:
        """The rows of the report's `summary.csv`: n, mean and std over each seed's selected trial.

        They are computed from the run's current state, and no file is written.
        """
        header, rows = self._request.compute_summary()
        numbers = dict.fromkeys(["mean", "std", "ci_low", "ci_high"], float)
        return build_frame(rows, header).astype(numbers)

    @property
    def functions(self) -> dict[str, str]:
        """The `module:function` of each stage, by stage name."""
        return {name: stage.version.run for name, stage in self._plan.stages.items()}

    @property
    def data(self) -> Path | None:
        """The path that the stages received as `trial.data`, or None."""
        return Path(data.path) if (data := self._plan.data) else None

    def choices(self, stage: str) -> list[tuple[dict[str, Any], Input]]:  # fixed name
        """List the trials of a stage that have been selected so far.

        Args:
            stage: The stage's name.

        Returns:
            For each selected trial, a dict of its `seed` and conditions, and the trial.
        """
        return [
            ({"seed": sweep.reported_seed, **sweep.plan.conditions}, self._get_selected(sweep))
            for sweep in self._graph.sweeps
            if sweep.stage.name == stage and sweep.selected
        ]

    def selected(
        self, stage: str, seed: int | None = None, **conditions: Any
    ) -> Input:  # fixed name
        """Get the trial that was selected for one seed and one value of each condition.

        Args:
            stage: The stage's name.
            seed: One of the stage's seeds. It may be left out if there is only one.
            **conditions: Enough condition values to identify one sweep of the stage.

        Returns:
            The selected trial.

        Raises:
            KeyError: The arguments match no sweep or several, or the sweep has no selected trial.
        """
        matches = self._find_sweeps(stage, conditions)
        sweeps = [s for s in matches if seed is None or s.reported_seed in (None, seed)]
        if len(sweeps) != 1:
            labels = "; ".join(sweep.format_label() for sweep in sweeps[:10]) or "none"
            raise KeyError(f"{stage}, seed {seed} and {conditions} must match one sweep: {labels}")
        return self._get_selected(sweeps[0])

    def find_best_setting(self, stage: str, **conditions: Any) -> BestSetting:
        """Find the setting with the best mean over the stage's seeds, as `select.over` does.

        Args:
            stage: The stage's name.
            **conditions: A value of each of its conditions, except those in `select.over`.

        Returns:
            The best of the settings that have run to their end on every seed.

        Raises:
            KeyError: The conditions match no sweep or several, the stage has no `select`, its seeds
                have different settings, or no setting has finished on all of them.
        """
        sweeps = self._find_sweeps(stage, conditions)
        over = sweeps[0].stage.select.over if sweeps and sweeps[0].stage.select else ()
        choices = {sweep.plan.get_group_key(over): sweep.plan.conditions for sweep in sweeps}
        if len(choices) != 1:
            labels = "; ".join(map(str, list(choices.values())[:10])) or "none"
            raise KeyError(f"{stage} and {conditions} must match one set of conditions: {labels}")
        return find_best_setting(sweeps)

    def _find_sweeps(self, stage: str, conditions: dict[str, Any]) -> list[SeededSweep]:
        sweeps = [sweep for sweep in self._graph.sweeps if sweep.stage.name == stage]
        for name, value in conditions.items():
            sweeps = [s for s in sweeps if _is_same_value(s.plan.conditions.get(name), value)]
        return sweeps

    def _get_selected(self, sweep: SeededSweep) -> Input:
        if (node := sweep.selected) is None or (result := node.history.result) is None:
            raise KeyError(f"{sweep.format_label()} has no selected trial: it is {sweep.state}")
        directory = get_output_directory(self._graph, result)
        params = decode_keys(node.point.command_params)
        return Input(node.id, directory, params, sweep.get_metrics(node), sweep.reported_seed)


def report(
    out: str | Path,
    *others: str | Path,
    overrides: Sequence[str] = (),
    to: str | Path | None = None,
) -> Results:
    """Write the report of a running or finished study, or one that compares several runs.

    Args:
        out: The run directory.
        *others: Run directories to compare with it.
        overrides: Strings of the form `report.KEY=VALUE`, which apply to this report only.
        to: The directory to write to. The default is `out/report`, or `out/comparisons/OTHERS`,
            or a new temporary directory if `out` is read-only.

    Returns:
        The results of `out`. Their `table`, `report_dir` and `summary` are those of this report.

    Raises:
        StudyError: A directory contains no run that this release can read, or an override is
            invalid.
        RunError: The report could not be written.
    """
    request = ReportRequest([RunDirectory.open(path).path for path in (out, *others)], overrides)
    directory = request.choose_directory() if to is None else Path(to).expanduser().resolve()
    results = Results(out, table=request.write_files(directory))
    results.report_dir, results._request = directory, request
    return results
