"""Create the `SeededSweep`s of a plan, linked to the sweeps that they depend on."""

from collections import defaultdict

from sweep.state.result_reader import ResultReader
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.selection_group import SelectionGroup
from sweep.store.messages import format_input_name
from sweep.store.study_plan import StagePlan, StudyPlan, Sweep
from sweep.study.schema import SEED


class SweepLinker:
    """Creates the sweeps of `plan`, one stage at a time and in topological order."""

    def __init__(self, plan: StudyPlan) -> None:
        self._plan = plan
        self._sweeps: dict[str, list[dict[int, SeededSweep]]] = {}
        """By stage name, sweep index and seed."""

    def create_sweeps(self, stage: StagePlan, reader: ResultReader | None) -> list[SeededSweep]:
        """Return the sweeps of `stage`, ordered by conditions and then by seed."""
        seeds, over = self._plan.get_seeds(stage), stage.select.over if stage.select else ()
        groups: defaultdict[tuple[str, int | None], SelectionGroup] = defaultdict(SelectionGroup)
        self._sweeps[stage.name] = [{} for _ in stage.sweeps]
        for plan, by_seed in zip(stage.sweeps, self._sweeps[stage.name], strict=True):
            for seed in seeds:
                parents = self._find_parents(stage, plan, seed)
                sweep = by_seed[seed] = SeededSweep(stage, plan, seed, parents, reader)
                for parent in parents.values():
                    parent.children.append(sweep)
                if stage.params_from and plan.source is not None:
                    sweep.source = self._find_sweep(stage.params_from, plan.source, seed)
                    sweep.source.followers += (sweep,)
                if over:
                    sweep.group = groups[plan.get_group_key(over), None if SEED in over else seed]
                    sweep.group.members.append(sweep)
        return [sweep for by_seed in self._sweeps[stage.name] for sweep in by_seed.values()]

    def _find_sweep(self, name: str, index: int, seed: int) -> SeededSweep:
        """Return the sweep `index` of stage `name` at `seed`, or the one that serves all seeds."""
        by_seed = self._sweeps[name][index]
        return by_seed.get(seed) or next(iter(by_seed.values()))

    def _find_parents(self, stage: StagePlan, plan: Sweep, seed: int) -> dict[str, SeededSweep]:
        parents = {}
        for name, index in plan.parents.items():
            if name not in plan.gathered:
                parents[name] = self._find_sweep(name, index, seed)
                continue
            if SEED in stage.gather:
                sweeps = [s for i in plan.gathered[name] for s in self._sweeps[name][i].values()]
            else:
                sweeps = [self._find_sweep(name, i, seed) for i in plan.gathered[name]]
            parents |= {format_input_name(name, i): sweep for i, sweep in enumerate(sweeps)}
        return parents
