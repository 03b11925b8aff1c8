"""Work out what `run` would launch. `plan` shows the same draft."""

from collections.abc import Collection
from pathlib import Path

from slurm.site import Site
from sweep.commands import handover, launch_checks
from sweep.commands.code_changes import format_code_change_error, list_known_versions
from sweep.commands.launch_changes import list_study_changes
from sweep.commands.reuse import ReuseSource
from sweep.commands.stored_study import build_study_source
from sweep.commands.study_origin import check_same_study
from sweep.commands.trial_resets import apply_redo, list_failure_resets, list_unfinished_resets
from sweep.commands.upstream_files import list_damage_resets
from sweep.controller.study_part import StudyPart
from sweep.errors import StudyError
from sweep.state.history import History
from sweep.state.trial_graph import TrialGraph
from sweep.store.lease import require_no_controller
from sweep.store.messages import ResetRecord
from sweep.store.project_files import describe_commit
from sweep.store.snapshot import write_snapshot
from sweep.store.study_plan import Launch
from sweep.study.schema import Study


def _list_items(value: Path | Collection[str | Path]) -> list[str]:
    """Return the distinct items of an argument for which one string or path is allowed too."""
    return list(dict.fromkeys(map(str, [value] if isinstance(value, str | Path) else value)))


class LaunchDraft:
    """A launch of `study` in the run directory `out`, before it is stored.

    The constructor, `prepare` and `check_launchable` write nothing, and raise StudyError for
    invalid arguments.
    """

    def __init__(
        self,
        study: Study,
        out: str | Path | None,
        on: launch_checks.BackendName | None,
        site: Site | None,
        detach: bool = False,
    ) -> None:
        self.study, (self.directory, self.previous) = study, launch_checks.find_run(study, out)
        self.on, self.site = launch_checks.choose_backend(on, site, detach, self.previous)
        self._planned = launch_checks.check_study(study, self.directory, self.previous)
        if self.previous and not out:
            check_same_study(study, self._planned.plan, self.directory, self.previous)
        self.notes = list(study._override_notes)
        if self.previous:
            changes = list_study_changes(self.previous.plan, self._planned.plan)
            self.notes += (f"since launch {self.previous.number}, {line}" for line in changes)
        self._resets: list[ResetRecord] = []

    def reload_history(self) -> None:
        """Read `history`, and make it assume the resets that the ledger may lack."""
        self.history = History.load(self.directory)
        self.history.assume_resets(
            [*(self.previous.resets if self.previous else ()), *self._resets]
        )

    def prepare(
        self,
        redo: Collection[str],
        only: Collection[str],
        reuse: Path | Collection[str | Path],
        *,
        keep: bool = False,
        retry_failed: bool = False,
    ) -> None:
        """Compare the study with the run, under the arguments of `run`."""
        planned, previous = self._planned, self.previous
        self._redo, self._only = _list_items(redo), tuple(_list_items(only))
        self._keep, self._retry_failed = keep, retry_failed
        self.has_controller = handover.has_live_controller(self.directory)
        self.reload_history()
        self._resets += list_unfinished_resets(previous, self.history)
        self.comparison, resets, notes = apply_redo(
            planned, previous, self.history, self._redo, has_controller=self.has_controller
        )
        self._resets += resets
        self.notes += notes
        self.plan = self.comparison.plan
        paths = _list_items(reuse)
        self._sources = [ReuseSource(path, self.directory, planned.manifest) for path in paths]
        for source in self._sources:
            self.plan = source.adopt_generations(self.plan, self.history)
        self.part = StudyPart(None)
        if self._only:
            self.part = StudyPart.from_filters(TrialGraph(self.plan, self.history), self._only)
        old, new = previous and previous.plan.data, self.plan.data
        if old and new and old.digest != new.digest:
            self.notes.append(f"the data {new.source} has changed, so its trials run again")

    def check_launchable(self, *, detach: bool) -> None:
        """Raise StudyError unless the backend and any running controller can take the launch."""
        directory = self.directory
        if self.has_controller and self.previous:
            settings = self.on, self.site, self._only, bool(self._sources)
            handover.check_handover(directory, self.previous, *settings)
        elif self.has_controller:  # Another `run` has yet to store the first launch.
            require_no_controller(directory)
            self.has_controller = False
        if self.comparison.undecided and not self._keep:
            raise StudyError(format_code_change_error(self.comparison.undecided))
        self.notes += launch_checks.check_backend(
            directory.path, self.plan, self.on, self.site, detach
        )

    def _list_redone_stages(self) -> list[str]:
        return [text for text in self._redo if ":" not in text]

    def copy_reused_trials(self) -> list[str]:
        """Copy the trials of `reuse` under the lease; return a line for each source of any."""
        lines = []
        for source in self._sources:
            trial_import = source.plan_import(self.plan, self.history, self._list_redone_stages())
            self.notes += source.notes
            if trial_import:
                trial_import.commit()
                lines.append(source.notes[0])
                self.reload_history()
        return lines

    def assume_reused_trials(self) -> None:
        """Make `history` show the results of `reuse` as its own, without copying them."""
        for source in self._sources:
            if trial_import := source.plan_import(
                self.plan, self.history, self._list_redone_stages()
            ):
                trial_import.assume()
            self.notes += (note.replace(": took ", ": would take ") for note in source.notes)

    def build_graph(self) -> TrialGraph:
        """Return the graph in which failed trials are reset, as far as the launch retries them."""
        plan, changed = self.plan, self.comparison.changed
        # The failures of a stage whose code has changed may have been fixed.
        stages, restarted = (
            plan.stages if self._retry_failed else changed,
            () if self._keep else changed,
        )
        resets = list_failure_resets(self.history, plan.retries, stages, restarted)
        if self._only and self._retry_failed:
            nodes = TrialGraph(plan, self.history).nodes.values()
            excluded = {
                n.id
                for n in nodes
                if n.sweep.stage.name not in changed and not self.part.includes(n)
            }
            resets = [record for record in resets if record["trial"] not in excluded]
        self.history.assume_resets(resets)
        self._resets += resets
        return TrialGraph(plan, self.history)

    def build_launch(self, *, detach: bool) -> Launch:
        """Write the snapshot, and return the launch without its number and description."""
        plan, manifest, graph = self.plan, self._planned.manifest, self.build_graph()
        damage_resets, notes = list_damage_resets(graph)
        self.notes += notes
        if self._only and not damage_resets and self.part.has_ended(graph):
            self.notes.append("each trial of --only has ended; see --retry-failed and --redo")
        source = build_study_source(self.study, self._planned)
        if self.has_controller:
            manifest = handover.link_output_files(manifest, self.comparison.finder.usage.outputs)
        versions = {(name, stage.version.run): stage.version for name, stage in plan.stages.items()}
        for version in list_known_versions(self.previous, self.history):
            versions.setdefault((version.stage, version.run), version)
        return Launch(
            number=0,
            started=0,
            plan=plan,
            versions=list(versions.values()),
            redo=tuple(sorted(self._redo)),
            resets=(*self._resets, *damage_resets),
            only=self._only,
            part=self.part.dump(),
            source=source,
            on=self.on,
            site=self.site,
            detach=detach,
            code=write_snapshot(self.directory.code, manifest),
            cwd=str(launch_checks.get_working_directory(self.study)),
            directory=str(self.directory.path),
            commit=describe_commit(Path(manifest.anchor)),
        )
