"""The settings that stages choose over their seeds, and that `params_from` runs again."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from analysis.aggregate.overrides import format_override
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import make_conditions_key
from analysis.formatting import format_list, format_seeds
from analysis.records import Stage


class Choice(NamedTuple):
    """The swept values `point` that were chosen for `conditions`."""

    conditions: Mapping[str, Any]
    point: Mapping[str, Any]
    is_provisional: bool


def has_one_setting(index: StudyIndex, stage: Stage) -> bool:
    """Return whether all seeds of `stage` run one setting, chosen by it or by its source."""
    source = index.stages.get(stage.params_from or "")
    sweeps = (sweep for group in index.groups[stage.name] for sweep in group.sweeps.values())
    if source and all(sweep.record.size == 1 for sweep in sweeps):
        return has_one_setting(index, source)
    return "seed" in stage.select_over or (
        len(index.seeds[stage.name]) == 1
        and any(other.params_from == stage.name for other in index.study.stages)
    )


def list_choices(index: StudyIndex, stage: Stage) -> list[Choice]:
    """Return the choices so far of `stage`, if it selects one setting for all of its seeds.

    A condition with a single point is listed if another condition has several.
    """
    choices: dict[Any, Choice] = {}
    sweeps = (sweep for group in index.groups[stage.name] for sweep in group.sweeps.values())
    has_alternatives = any(len(sweep.trials) > 1 for sweep in sweeps)
    is_choosing = stage.select_metric and has_one_setting(index, stage)
    for group in index.groups[stage.name] if is_choosing else ():
        sweep = next(iter(group.sweeps.values()))
        conditions = {n: v for n, v in group.conditions.items() if n not in stage.select_over}
        if sweep.selected and has_alternatives:
            choice = Choice(conditions, sweep.selected.point, sweep.is_provisional)
            choices.setdefault(make_conditions_key(conditions), choice)
    return list(choices.values())


def describe_choice(index: StudyIndex, stage: Stage) -> str:
    """Return the sentence that says how `stage` chose one setting for all of its seeds."""
    scopes = [] if index.runs_once(stage.name) else [format_seeds(index.seeds[stage.name])]
    scopes += [f"every {index.names(name)}" for name in stage.select_over if name != "seed"]
    extreme = "lowest" if stage.select_mode == "min" else "highest"
    metric = index.names(stage.select_metric)
    criterion = f"mean {metric} over {format_list(scopes)}" if scopes else metric
    return f"Stage {stage.name} chose the setting with the {extreme} {criterion}."


def iter_seed_warnings(index: StudyIndex, stage: str) -> Iterator[str]:
    """Yield a warning for each stage that chose parameters of `stage` on one of its seeds."""
    source = index.stages[stage]
    while source.params_from:
        source = index.stages[source.params_from]
        shared = set(index.seeds[source.name]).intersection(index.seeds[stage]) - {None}
        if shared and source.select_metric:
            first = 1 + max(seed or 0 for seeds in index.seeds.values() for seed in seeds)
            seeds = list(range(first, first + len(index.seeds[source.name])))
            yield (
                f"Stage {source.name} chose the parameters of stage {stage} on "
                f"{format_seeds(shared)}, which makes the results there optimistic. Tune on others "
                f"with {format_override(f'stages.{source.name}.seeds', seeds)}"
            )
