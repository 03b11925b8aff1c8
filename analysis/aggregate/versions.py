"""Results that are averaged or compared although they ran under different library versions."""

from collections import defaultdict
from collections.abc import Iterator

from analysis.aggregate.groups import Group
from analysis.aggregate.study_index import StudyIndex
from analysis.formatting import format_list, format_seeds
from analysis.records import Seed

type _Source = tuple[str, str]
"""The names of a stage and of a library that its trials imported."""


class VersionConflicts:
    """The libraries of which the selected trials of one stage imported several versions."""

    def __init__(self, index: StudyIndex) -> None:
        self._index = index
        users: dict[_Source, dict[str, dict[Group, list[Seed]]]] = defaultdict(dict)
        for stage, groups in index.groups.items():
            for group in groups:
                for seed, sweep in group.sweeps.items():
                    for library, version in (
                        sweep.selected.libraries.items() if sweep.selected else ()
                    ):
                        seeds = users[stage, library].setdefault(version, {})
                        seeds.setdefault(group, []).append(seed)
        self._conflicts = {source: users[source] for source in users if len(users[source]) > 1}

    def describe_group(self, group: Group) -> str:
        """Name the conflicts behind the results of `group` or its ancestors, or return `""`."""
        if not self._conflicts:
            return ""
        selected = filter(None, (sweep.selected for sweep in group.sweeps.values()))
        lineage = (source for trial in selected for source in self._index.list_lineage(trial))
        sources = {(trial.stage, library) for trial in lineage for library in trial.libraries}
        return "; ".join(
            f"{library} version differs in stage {stage}: {format_list(list(versions))}"
            for (stage, library), versions in self._conflicts.items()
            if (stage, library) in sources
        )

    def iter_warnings(self) -> Iterator[str]:
        """Yield a warning for each stage with a conflict, which names the versions and seeds."""
        by_stage: dict[str, list[str]] = defaultdict(list)
        for (stage, library), versions in self._conflicts.items():
            items = [
                f"{version} {self._describe_users(stage, users)}"
                for version, users in versions.items()
            ]
            by_stage[stage].append(f"{library} {format_list(items, 4)}")
        for stage, items in by_stage.items():
            if len(items) > 3:
                items[3:] = [f"{len(items) - 3} more libraries"]
            yield (
                f"Stage {stage} ran under different library versions: {'; '.join(items)}. "
                f"Recompute it with --redo {stage}."
            )

    def _describe_users(self, stage: str, users: dict[Group, list[Seed]]) -> str:
        text = format_seeds(seed for group_seeds in users.values() for seed in group_seeds)
        if len(users) < len(self._index.groups[stage]):
            labels = [self._index.names.format_conditions(group.conditions) for group in users]
            text += f" of {format_list(labels, 3)}"
        return f"({text})"
