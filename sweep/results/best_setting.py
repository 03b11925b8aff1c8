"""The setting with the best mean over a stage's seeds, as `select.over` would choose it."""

from statistics import mean, stdev
from typing import Any, NamedTuple

from sweep.planning.nested_values import decode_keys
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.selection_group import SelectionGroup


class BestSetting(NamedTuple):
    """One setting of a stage, and its selected metric over the seeds that it was chosen on.

    Choosing it makes `mean` optimistic, so publish a result on other seeds or on test data.

    Attributes:
        values: The swept parameters.
        params: Every parameter, as the first seed's trial received them.
        mean: The mean of the selected metric.
        std: Its sample standard deviation; None with one trial.
        trials: The id of its trial at each seed.
        is_complete: Whether every trial of every setting has a result.
    """

    values: dict[str, Any]
    params: dict[str, Any]
    mean: float
    std: float | None
    trials: list[str]
    is_complete: bool


def find_best_setting(sweeps: list[SeededSweep]) -> BestSetting:
    """Return the best setting of `sweeps`, one for each seed, and of their fellow members.

    Raises:
        KeyError: They have no `select`, their settings differ, or none has finished in all.
    """
    members = list(dict.fromkeys(member for sweep in sweeps for member in sweep.members))
    stage = members[0].stage
    if stage.select is None:
        raise KeyError(f"stage {stage.name} has no `select` to rank its settings by")
    peers = [sweep for sweep in members if sweep.plan.conditions == members[0].plan.conditions]
    for trials in zip(*(sweep.trials for sweep in peers), strict=False):
        if len({point.key for point, _ in trials}) > 1:
            raise KeyError(
                f"the seeds of {stage.name} have run different settings, as a searcher's do; "
                "add `over: [seed]` to its `select`"
            )
    if (index := SelectionGroup(members).find_best_index()) is None:
        raise KeyError(f"no setting of {stage.name} has run to its end on every seed")
    point, nodes = members[0].trials[index][0], [member.trials[index][1] for member in members]
    scores = [member.get_score(node) or 0 for member, node in zip(members, nodes, strict=True)]
    return BestSetting(
        values=dict(point.values),
        params=decode_keys(point.command_params),
        mean=mean(scores),
        std=stdev(scores) if len(scores) > 1 else None,
        trials=[node.id for node in nodes],
        is_complete=all(member.is_complete for member in members),
    )
