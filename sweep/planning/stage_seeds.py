"""The seeds on which each stage runs, and whether the stages that it uses can serve them."""

from sweep.errors import StudyKeyError
from sweep.study.schema import SEED, Study


def list_stage_seeds(study: Study, name: str) -> list[int]:
    """Return the seeds of the stage `name`; an empty list if it runs once for all seeds."""
    stage = study.stages[name]
    if stage.seeds == "none" or SEED in stage.gather:
        return []
    return stage.seeds or study.seeds


def _describe_missing_seeds(study: Study, name: str, other: str) -> str | None:
    """Say which seed of the stage `name` the stage `other` lacks; None if it serves them all."""
    seeds, other_seeds = list_stage_seeds(study, name), set(list_stage_seeds(study, other))
    if other_seeds and not seeds:
        return f"{name} runs once, but {other} runs for each seed"
    missing = [seed for seed in seeds if other_seeds and seed not in other_seeds]
    return f"{name} has seed {missing[0]}, which {other} lacks" if missing else None


def check_needed_seeds(study: Study, name: str, need: str, key: str) -> None:
    """Raise StudyKeyError at `key` unless each trial of the stage `name` has inputs from `need`."""
    stage, needed = study.stages[name], study.stages[need]
    if SEED in stage.gather or not (cause := _describe_missing_seeds(study, name, need)):
        return
    advice = f"add gather: [seed] to {name}, or seeds: none to {need}"
    if list_stage_seeds(study, name):
        advice = f"give {need} every seed of {name}, or seeds: none"
    if needed.select:
        advice += f"; to take only its chosen parameters, use params_from: {need}"
    raise StudyKeyError(key, f"{cause}; {advice}")


def check_stage_seeds(study: Study, name: str) -> None:
    """Raise StudyKeyError if `select.over` or `params_from` of stage `name` lacks seeds."""
    stage, key = study.stages[name], f"stages.{name}"
    if stage.select and SEED in stage.select.over and not list_stage_seeds(study, name):
        raise StudyKeyError(f"{key}.select.over", f"{name} runs once, so it has no seeds")
    if (source := stage.params_from) is None or len(list_stage_seeds(study, source)) < 2:
        return
    select = study.stages[source].select
    if not (select and SEED in select.over) and (
        cause := _describe_missing_seeds(study, name, source)
    ):
        raise StudyKeyError(
            f"{key}.params_from",
            f"{cause}, and {source} chooses for each seed separately; "
            f"add over: [seed] to the select of {source}",
        )
