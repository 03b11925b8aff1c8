"""Detect stages whose code has changed since their results were computed."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from sweep.commands.changed_files import ChangeFinder, FileChange
from sweep.errors import StudyError, suggest_name
from sweep.hashing import hash_values
from sweep.planning.secrets import mask_secrets
from sweep.state.history import History
from sweep.state.job_state import Attempt, Job
from sweep.state.trial_graph import TrialGraph
from sweep.store.manifest import CONFIG_SUFFIXES, SOURCE_SUFFIXES, Manifest
from sweep.store.study_plan import CodeVersion, Launch, StagePlan, StudyPlan

_MAX_LISTED_FILE_COUNT = 8


class VersionComparison(NamedTuple):
    """The result of `compare_versions`. Its lists and keys are stage names."""

    plan: StudyPlan
    """The plan, with each stage's `CodeVersion` complete."""
    changed: list[str]
    """The stages of which an attempt used a file that has changed since the last launch."""
    outdated: dict[str, list[FileChange]]
    """The changes to what each stage's results and checkpoints were computed with."""
    undecided: dict[str, list[FileChange]]
    """Those of `outdated` whose results would be reused, which requires `--keep`."""
    continued: list[str]
    """The stages whose interrupted `--redo` is continued."""
    finder: ChangeFinder

    def format_diff(self, previous: Launch | None) -> str:
        """Return the changes in `outdated` as unified diffs, with both launches' secrets masked."""
        changes = (change for changes in self.outdated.values() for change in changes)
        diffs = dict.fromkeys(map(self.finder.format_diff, changes))
        secrets = {*self.plan.secrets, *(previous.plan.secrets if previous else ())}
        return str(mask_secrets("\n".join(diffs), secrets))


def _find_interrupted_redo(
    previous: Launch | None, history: History, redo: Collection[str]
) -> set[str]:
    """Return the stages that both `redo` and `previous` recompute, unless all of them have ended.

    Unfinished dependents do not count: `redo` would then compute nothing of what it names.
    """
    if previous is None or not (repeated := set(redo) & set(previous.redo)):
        return set()
    sweeps = TrialGraph(previous.plan, history).sweeps
    states = {sweep.state for sweep in sweeps if sweep.stage.name in repeated}
    return set() if states <= {"done", "failed"} else repeated


def list_known_versions(previous: Launch | None, history: History) -> list[CodeVersion]:
    """Return the latest version of each stage and function that the run has had, newest first.

    The jobs know of generations whose launch has been lost.
    """
    versions = {(v.stage, v.run): v for v in (previous.versions if previous else ())}
    for job in reversed(history.jobs.values()):
        for name, config in job.config.stages.items():
            known = versions.get((name, config.run))
            if known is None or known.generation < config.generation:
                fields = config.model_dump(include={"run", "code", "generation"})
                versions[name, config.run] = CodeVersion(stage=name, **fields)
    return list(versions.values())


def find_known_version(known: list[CodeVersion], stage: str, run: str) -> CodeVersion | None:
    """Return the `known` version of the function `run` in `stage`, or else in any stage."""
    matches = [version for version in known if version.run == run]
    return next(
        (version for version in matches if version.stage == stage), next(iter(matches), None)
    )


def replace_versions(plan: StudyPlan, versions: Mapping[str, CodeVersion]) -> StudyPlan:
    """Return `plan` with the `versions` of its stages, by name."""
    stages = {n: s.model_copy(update={"version": versions[n]}) for n, s in plan.stages.items()}
    return plan.model_copy(update={"stages": stages})


def may_be_alive(job: Job, *, has_controller: bool) -> bool:
    """Return whether the open `job` may be running. Only a SLURM job outlives its controller."""
    return (has_controller or job.config.on == "slurm") and not job.has_exited


def _list_possible_uses(history: History, running: Launch | None) -> set[tuple[str, str, int]]:
    """Return the snapshot, function and generation of the trials that may yet use any of the code.

    Those are the trials of live jobs, and those that the controller of `running` may start.
    """
    uses = {
        (job.config.code, job.config.stages[name].run, job.config.stages[name].generation)
        for job in history.open_jobs.values()
        if may_be_alive(job, has_controller=running is not None)
        for _, name in job.list_assignments()
    }
    if running:
        sweeps = TrialGraph(running.plan, history).sweeps
        versions = (s.stage.version for s in sweeps if s.state in ("waiting", "running"))
        uses |= {(running.code, version.run, version.generation) for version in versions}
    return uses


class _StageComparer:
    """Finds the changes that affect each stage of a plan that has the stored generations."""

    def __init__(
        self, plan: StudyPlan, history: History, finder: ChangeFinder, running: Launch | None
    ) -> None:
        self._history, self._finder, self._graph = history, finder, TrialGraph(plan, history)
        self._possible_uses = _list_possible_uses(history, running)
        self._attempts: dict[tuple[str, int], list[Attempt]] = {}
        """By function and generation."""
        for trial in history.trials.values():
            for attempt in trial.attempts:
                config = attempt.job.config.stages[attempt.stage]
                self._attempts.setdefault((config.run, config.generation), []).append(attempt)

    def _is_reusable(self, attempt: Attempt) -> bool:
        """Return whether `attempt` has left a result, or files that the trial would resume from."""
        trial = self._history.trials[attempt.trial_id]
        if attempt is trial.result:
            return True
        if attempt.name in trial.ignored_attempts:
            return trial.has_kept_checkpoint(attempt)
        if trial.result or attempt.has_progressed:
            return True
        has_files = self._history.run.get_trial_directory(attempt.trial_id).exists()
        return has_files and not trial.get_failure_reason(self._graph.plan.retries)

    def find_recent_changes(self, version: CodeVersion) -> set[FileChange]:
        """Return the changes to what any attempt under the label `version.code` has used."""
        groups = (group for (run, _), group in self._attempts.items() if run == version.run)
        attempts = (a for group in groups for a in group if a.code == version.code)
        return self._finder.find_attempt_changes(attempts)

    def find_outdating_changes(self, stage: StagePlan) -> set[FileChange]:
        """Return the changes to what `stage` may reuse: results, checkpoints and queued jobs."""
        version, usage = stage.version, self._finder.usage
        attempts = self._attempts.get((version.run, version.generation), [])
        reusable = list(filter(self._is_reusable, attempts))
        sweeps = [sweep for sweep in self._graph.sweeps if sweep.stage is stage]
        if any(("shared", "", "") in (usage.get_entries(a) or ()) for a in reusable):
            reusable += [attempt for attempt in attempts if attempt.outcome == "done"]
        elif not stage.scheduler and all(len(s.trials) == s.plan.size for s in sweeps):
            reusable = [attempt for attempt in reusable if attempt.trial_id in self._graph.nodes]
        changes = self._finder.find_attempt_changes(reusable)
        for snapshot, run, generation in self._possible_uses:
            if (run, generation) == (version.run, version.generation):
                possible = self._finder.find_changes(snapshot, None)
                changes.update(
                    c
                    for c in possible
                    if c.old and c.path.endswith(SOURCE_SUFFIXES + CONFIG_SUFFIXES)
                )
        return changes


def _hash_change(change: FileChange) -> str:
    """Return the value in `CodeVersion.kept` that accepts `change`, wherever the project is."""
    return hash_values(Path(change.path).name, change.old, change.new)


def compare_versions(
    plan: StudyPlan,
    manifest: Manifest,
    previous: Launch | None,
    history: History,
    redo: Collection[str],
    *,
    has_controller: bool = False,
) -> VersionComparison:
    """Compare what the stored attempts have used with the live files of `manifest`.

    A renamed stage is identified by its function. Repeating an interrupted `redo` continues it.
    The returned plan accepts the undecided changes, so launch it only under `--keep`.
    """
    if unknown := sorted(set(redo) - plan.stages.keys()):
        hint = suggest_name(unknown[0], plan.stages)
        raise StudyError(f"--redo {unknown[0]}: there is no such stage; {hint}")
    known, versions = list_known_versions(previous, history), {}
    content_hash = hash_values(manifest.list_signatures())
    for name, stage in plan.stages.items():
        new = stage.version.model_copy(
            update={"code": hash_values(stage.version.run, content_hash)}
        )
        old = find_known_version(known, name, stage.version.run) or new
        versions[name] = old.model_copy(update={"stage": name})
    for old_stage in previous.plan.stages.values() if previous else ():
        # Ids would change if the name left them, though no code that a trial used has changed.
        if old_stage.reads_name and (same := plan.stages.get(old_stage.name)):
            stages = plan.stages | {same.name: same.model_copy(update={"reads_name": True})}
            plan = plan.model_copy(update={"stages": stages})
    plan, finder = replace_versions(plan, versions), ChangeFinder(history, manifest)
    comparer, result = (
        _StageComparer(plan, history, finder, previous if has_controller else None),
        VersionComparison(plan, [], {}, {}, [], finder),
    )
    interrupted, recomputed = _find_interrupted_redo(previous, history, redo), set()
    for name, stage in plan.stages.items():
        version = stage.version
        if recent := comparer.find_recent_changes(version):
            code = hash_values(version.code, content_hash, sorted(map(_hash_change, recent)))
            version = version.model_copy(update={"code": code})
            result.changed.append(name)
        changes = comparer.find_outdating_changes(stage)
        if changes := {change for change in changes if _hash_change(change) not in version.kept}:
            result.outdated[name] = sorted(changes)
        if name in interrupted and not changes:
            result.continued.append(name)
        elif name in redo and (
            generations := [v.generation for v in known if v.run == version.run]
        ):
            version = version.model_copy(update={"generation": max(generations) + 1, "kept": ()})
            recomputed.add(name)
        elif all(sweep.parents.keys() & recomputed for sweep in stage.sweeps):
            recomputed.add(name)
        elif changes:
            result.undecided[name] = result.outdated[name]
            kept = tuple(sorted({*version.kept, *map(_hash_change, changes)}))
            version = version.model_copy(update={"kept": kept})
        versions[name] = version
    return result._replace(plan=replace_versions(plan, versions))


def format_continued_redo(stage: str) -> str:
    """Return the note that `--redo` of `stage` does not start again."""
    return (
        f"continuing the interrupted --redo {stage} with its results and checkpoints, since "
        f"no file that they used has changed; to start again, repeat it once it has finished"
    )


def _describe_change(change: FileChange) -> str:
    path = min(change.path, os.path.relpath(change.path), key=len)
    if change.old == "unreadable":
        return f"{path} (the snapshot is missing or damaged)"
    return path + (" (added)" if not change.old else " (deleted)" if not change.new else "")


def describe_changes(changes: Iterable[FileChange]) -> str:
    """Return the first few paths of `changes` on one line."""
    names = sorted(set(map(_describe_change, changes)))
    if (hidden_count := len(names) - _MAX_LISTED_FILE_COUNT) > 0:
        names[_MAX_LISTED_FILE_COUNT:] = [f"and {hidden_count} more"]
    return ", ".join(names)


def format_code_change_error(changes: Mapping[str, list[FileChange]]) -> str:
    """Return the message that asks for `--keep` or `--redo` for the stages in `changes`."""
    flags = " ".join(f"--redo {name}" for name in changes)
    names = describe_changes(change for group in changes.values() for change in group)
    return (
        f"the code of {', '.join(changes)} has changed since its results were computed: "
        f"{names}; add --keep to use them as they are, or {flags} to compute them "
        "again. `fsaug plan --diff` shows the changes"
    )
