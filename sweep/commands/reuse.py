"""Choose the finished trials of another run that this one would compute in the same way."""

from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from sweep.commands.changed_files import ChangeFinder, FileChange
from sweep.commands.code_changes import (
    describe_changes,
    find_known_version,
    list_known_versions,
    may_be_alive,
    replace_versions,
)
from sweep.commands.trial_import import TrialImport
from sweep.errors import StudyError
from sweep.state.history import History
from sweep.state.job_state import Attempt
from sweep.state.seeded_sweep import SeededSweep, TrialNode
from sweep.state.trial_graph import TrialGraph
from sweep.store.manifest import Manifest
from sweep.store.messages import StopDecisionRecord
from sweep.store.result_files import ResultChecker
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import StoredSnapshot
from sweep.store.study_plan import Point, StudyPlan


class _CandidateGraph(TrialGraph):
    """A plan's graph over another run's history, in which no sweep waits for a missing trial.

    Each sweep selects the best result that the other run has. If the missing trials turn out worse,
    that choice stands, so the results made from it are candidates too.
    """

    def __init__(
        self, plan: StudyPlan, history: History, is_valid: Callable[[Attempt, str], bool]
    ) -> None:
        self._is_valid = is_valid
        self.candidates: dict[str, str] = {}
        """The stage of each valid result that a sweep has asked for, inputs before their users."""
        history.exhausted_searches.update(history.proposals)
        super().__init__(plan, history)

    def _has_final_outcome(self, node: TrialNode) -> bool:
        return True

    def _attach_node(self, sweep: SeededSweep, point: Point, trial_id: str) -> TrialNode:
        trial = self.history.trials[trial_id]
        if trial.result and trial_id not in self.candidates:
            if self._is_valid(trial.result, sweep.stage.name):
                self.candidates[trial_id] = sweep.stage.name
            else:
                trial.result = None
        return super()._attach_node(sweep, point, trial_id)


def _is_same_attempt(first: Attempt | None, second: Attempt | None) -> bool:
    """Return whether two results, which may be in different runs, are copies of one attempt."""
    if first is None or second is None:
        return False
    times = ((attempt.start_time, attempt.last_message_time) for attempt in (first, second))
    return len(set(times)) == 1


class ReuseSource:
    """The run at `path`, which is only read, as a source of results for the project `manifest`.

    Raises:
        StudyError: `path` holds no readable run, or is the `target` itself.
    """

    def __init__(self, path: str | Path, target: RunDirectory, manifest: Manifest) -> None:
        try:
            self._run = RunDirectory.open(path)
            self._launch = self._run.read_launch()
            anchor = StoredSnapshot(self._run.code / self._launch.code).manifest.anchor
        except StudyError as error:
            raise StudyError(f"--reuse: {error}") from None
        if self._run.path == target.path:
            raise StudyError(f"--reuse {path} is this run's own directory; name another with --out")
        self._history = History.load(self._run)
        self._history.assume_resets(self._launch.resets)
        self._versions = list_known_versions(self._launch, self._history)
        is_other_project = anchor != manifest.anchor
        self._finder = ChangeFinder(self._history, manifest, is_other_project=is_other_project)
        self._checker = ResultChecker(self._run)
        self._builders: dict[tuple[str, int], list[Attempt]] = {}
        self._builder_changes: dict[tuple[str, int], set[FileChange]] = {}
        self._rejections: Counter[tuple[str, str]] = Counter()
        """The number of results that are not taken, by stage and reason."""
        self.notes: list[str] = []

    def _get_generation(self, plan: StudyPlan, stage: str) -> int:
        version = find_known_version(self._versions, stage, plan.stages[stage].version.run)
        return version.generation if version else 0

    def adopt_generations(self, plan: StudyPlan, history: History) -> StudyPlan:
        """Return `plan` with the source's `--redo` generations, which are part of its trials' ids.

        A function that has a result in the target's `history` keeps its own.
        """
        results = filter(None, (trial.result for trial in history.trials.values()))
        functions = {result.job.config.stages[result.stage].run for result in results}
        versions = {name: stage.version for name, stage in plan.stages.items()}
        for name, version in versions.items():
            generation = self._get_generation(plan, name)
            if version.run not in functions and generation > version.generation:
                versions[name] = version.model_copy(update={"generation": generation, "kept": ()})
        return replace_versions(plan, versions)

    def _get_builder_key(self, result: Attempt) -> tuple[str, int] | None:
        """Return the key in `_builders` of the attempts that may have built a file for `result`."""
        if ("shared", "", "") not in (self._finder.usage.get_entries(result) or ()):
            return None
        config = result.job.config.stages[result.stage]
        if (key := (config.run, config.generation)) not in self._builders:
            attempts = (a for trial in self._history.trials.values() for a in trial.attempts)
            done = ((a, a.job.config.stages[a.stage]) for a in attempts if a.outcome == "done")
            self._builders[key] = [a for a, c in done if (c.run, c.generation) == key]
            self._builder_changes[key] = self._finder.find_attempt_changes(self._builders[key])
        return key

    def _find_changes(self, trial_id: str) -> set[FileChange]:
        """Return how the project differs from what the source's trial has used."""
        attempts = self._history.trials[trial_id].list_contributing_attempts()
        keys = filter(None, (self._get_builder_key(a) for a in attempts if a.outcome == "done"))
        changes = self._finder.find_attempt_changes(attempts)
        return changes.union(*(self._builder_changes[key] for key in keys))

    def _has_damaged_files(self, result: Attempt) -> bool:
        if not result.has_files or self._history.trials[result.trial_id].is_cleaned:
            return False
        directory = self._run.get_trial_directory(result.trial_id) / result.directory_name
        return self._checker.find_changed_file(directory, result.name) is not None

    def _find_candidates(
        self, plan: StudyPlan, excluded_stages: Collection[str]
    ) -> tuple[dict[str, str], dict[str, bool]]:
        """Return the stage of each valid result by id, and which scheduler groups are valid."""
        decisions = self._history.stop_decisions
        members = {key: {record["trial"] for record in group} for key, group in decisions.items()}
        is_current = {key: not any(map(self._find_changes, ids)) for key, ids in members.items()}
        misjudged_ids = set[str]().union(*(members[key] for key in members if not is_current[key]))
        generations = {name: self._get_generation(plan, name) for name in plan.stages}

        def is_valid(result: Attempt, stage: str) -> bool:
            if stage in excluded_stages:
                reason = "--redo names the stage"
            elif result.job.config.stages[result.stage].generation < generations[stage]:
                reason = "--redo has replaced them there"
            elif changes := self._find_changes(result.trial_id):
                reason = f"their code differs: {describe_changes(changes)}"
            elif result.ending == "stopped" and result.trial_id in misjudged_ids:
                reason = "they were stopped in a comparison with trials whose code differs"
            elif self._has_damaged_files(result):
                reason = "their files are missing or have changed"
            else:
                return True
            self._rejections[stage, reason] += 1
            return False

        return _CandidateGraph(plan, self._history, is_valid).candidates, is_current

    def _choose_trials(self, candidates: dict[str, str], target: History) -> dict[str, str]:
        """Return the `candidates` that `target` lacks, and whose inputs it will have."""
        trials, chosen = self._history.trials, dict[str, str]()
        for trial_id, stage in candidates.items():
            own = target.trials[trial_id]
            if own.job and may_be_alive(own.job, has_controller=False):
                self._rejections[stage, "a job of this run holds them"] += 1
            elif any(attempt.outcome == "done" for attempt in own.attempts):
                continue
            elif all(
                key in chosen or _is_same_attempt(trials[key].result, target.trials[key].result)
                for key, _ in trials[trial_id].inputs
            ):
                chosen[trial_id] = stage
            else:
                self._rejections[stage, "this run has computed their inputs itself"] += 1
        return chosen

    def _list_decisions(
        self, chosen: Collection[str], is_current: dict[str, bool], target: History
    ) -> list[StopDecisionRecord]:
        """Return the stop decisions on `chosen`, and on the trials that they were compared with."""
        records: list[StopDecisionRecord] = []
        for key, group in self._history.stop_decisions.items():
            if any(record["trial"] in chosen for record in group):
                own_ids = {record["trial"] for record in target.stop_decisions[key]}
                records += (
                    record
                    for record in group
                    if record["trial"] in chosen
                    or (is_current[key] and record["trial"] not in own_ids)
                )
        return records

    def plan_import(
        self, plan: StudyPlan, target: History, excluded_stages: Collection[str]
    ) -> TrialImport | None:
        """Return the import of the results that `plan` can use in `target`, and set `notes`."""
        candidates, is_current = self._find_candidates(plan, excluded_stages)
        chosen, prefix = self._choose_trials(candidates, target), f"--reuse {self._run.path}:"
        counts = ", ".join(f"{n} of {stage}" for stage, n in Counter(chosen.values()).items())
        summary = f"{prefix} took {len(chosen)} trials" + (f": {counts}" if counts else "")
        if not candidates and not self._rejections:
            digests = {data and data.digest for data in (plan.data, self._launch.plan.data)}
            summary += (
                ", because its data differs" if len(digests) > 1 else ", because no id matches"
            )
        self.notes = [summary] + [
            f"{prefix} {count} of {stage} are not taken, because {reason}"
            for (stage, reason), count in self._rejections.items()
        ]
        if not chosen:
            return None
        decisions = self._list_decisions(chosen, is_current, target)
        trial_import = TrialImport(self._history, target, chosen, decisions)
        for trial_id in chosen:
            result = self._history.trials[trial_id].result
            if result and (key := self._get_builder_key(result)):
                trial_import.add_shared_usage(result, self._builders[key], self._finder.usage)
        return trial_import
