"""Validate a stage that has a `command`, before anything is queued."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from sweep.errors import StudyKeyError, suggest_name
from sweep.planning.command_template import (
    PARAMETER_PLACEHOLDERS,
    SHELL_NAMES,
    find_shell_text,
    is_named,
    list_leading_words,
    list_placeholders,
    split_command,
)
from sweep.planning.conditions import UnexpandedSweep
from sweep.store.manifest import SOURCE_SUFFIXES
from sweep.store.study_plan import CommandPlan
from sweep.store.user_modules import has_module
from sweep.study.schema import Context, Study

_PYTHON_NAMES = ("python", "python3")
_RANK_LAUNCHER = re.compile(
    r"(?:^|[\s/])(torchrun|torch\.distributed\.(?:run|launch)|accelerate launch|mpirun|srun)\s"
)


def _find_other_environment() -> str | None:
    """Return the activated Python environment, unless it is this one or conda's default one."""
    is_default = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    prefix = os.environ.get("VIRTUAL_ENV") or ("" if is_default else os.environ.get("CONDA_PREFIX"))
    if prefix and Path(prefix, "bin", "python").exists() and not Path(prefix).samefile(sys.prefix):
        return prefix
    return None


def get_search_path(environment: str | None) -> str:
    """Return PATH with the programs of `environment`, by default this Python's, in front."""
    directory = Path(environment, "bin") if environment else Path(sys.executable).parent
    return os.pathsep.join([str(directory), os.environ.get("PATH", os.defpath)])


def resolve_program(name: str, environment: str | None) -> str:
    """Return the interpreter of `environment`, by default this one, for `python`; else `name`."""
    if name not in _PYTHON_NAMES:
        return name
    return str(Path(environment, "bin", "python")) if environment else sys.executable


def _list_script_names(words: Sequence[str]) -> list[str]:
    """Return the files that `words` must find: a program's path, or an interpreter's script."""
    if not (words := list_leading_words(words)):
        return []
    names = [words[0]] if "/" in words[0] else []
    program = Path(words[0]).name
    if program.startswith(("python", "Rscript", "julia", "torchrun")) or program in SHELL_NAMES:
        operand = next((w for w in words[1:] if w in ("-c", "-m") or w[:1] != "-"), "")
        if operand.endswith(SOURCE_SUFFIXES) and find_shell_text(words) is None:
            names.append(operand)
    return [name for name in names if not list_placeholders([name])]


def _find_directory(words: Sequence[str], directories: Sequence[Path], key: str) -> Path:
    """Return the first of `directories` that has the script or module that `words` run."""
    names = _list_script_names(words)
    if module := re.match(r"python3? (?:-\w )*-m ([\w.]+)", " ".join(list_leading_words(words))):
        directories = sorted(directories, key=lambda path: not has_module(path, module[1]))
    directory = next((d for d in directories if all((d / n).is_file() for n in names)), None)
    if directory is None:
        name = next(name for name in names if not (directories[0] / name).is_file())
        hint = suggest_name(
            name, sorted(p.name for p in directories[0].glob(f"*{Path(name).suffix}"))
        )
        raise StudyKeyError(key, f"there is no file {name} in {directories[0]}; {hint}")
    return directory


def _check_program(name: str, directory: Path, environment: str | None, key: str) -> None:
    """Raise StudyKeyError unless the program `name` can be started in `directory`."""
    if list_placeholders([name]):
        return
    if "/" in name and not os.access(directory / name, os.X_OK):
        raise StudyKeyError(key, f"{name} is not executable; put its interpreter before it")
    path = get_search_path(environment)
    if "/" not in name and not shutil.which(resolve_program(name, environment), path=path):
        hint = "put its interpreter before it"
        if not (directory / name).is_file():
            hint = f"if only jobs have it, write env {name}"
        raise StudyKeyError(key, f"there is no program {name} on PATH; {hint}")


def plan_command(study: Study, name: str) -> CommandPlan:
    """Return the plan of the `command` of the stage `name`, or raise StudyKeyError."""
    stage, key = study.stages[name], f"stages.{name}"
    try:
        words = split_command(stage.command or "")
    except ValueError as error:
        raise StudyKeyError(f"{key}.command", str(error)) from None
    directory = _find_directory(words, [*study._directories, Path.cwd()], f"{key}.command")
    environment = _find_other_environment()
    _check_program(words[0], directory, environment, f"{key}.command")
    if stage.metrics and stage.metrics.file and "dir" not in list_placeholders(words):
        message = (
            f"the script must write {stage.metrics.file} in {{dir}}; pass that, like --out={{dir}}"
        )
        raise StudyKeyError(f"{key}.command", message)
    if stage.select and stage.metrics and (groups := stage.metrics.group_names):
        metric = stage.select.metric
        if metric not in groups:
            message = f"metrics.pattern has no group {metric}; {suggest_name(metric, groups)}"
            raise StudyKeyError(f"{key}.select.metric", message)
    return CommandPlan(
        words=words,
        metrics=stage.metrics,
        directory=str(directory),
        grace=stage.grace,
        environment=environment,
    )


def _check_rank_launcher(command: CommandPlan, rank_count: int, key: str) -> None:
    """Raise StudyKeyError if each of `rank_count` ranks would start ranks of its own."""
    if rank_count > 1 and (match := _RANK_LAUNCHER.search(" ".join(command.words))):
        message = f"each of the {rank_count} ranks runs this command; replace {match[1]} by python"
        raise StudyKeyError(f"{key}.command", message)


def _check_placeholders(
    command: CommandPlan, parameters: Sequence[str], context: Context, key: str
) -> None:
    """Raise StudyKeyError unless each placeholder has one value in a sweep with `parameters`."""
    properties = ["dir", "seed", "id", *PARAMETER_PLACEHOLDERS]
    properties += [f"inputs.{name}" for name in context.upstream]
    properties += ["data"] if context.data else []
    for name in list_placeholders(command.words):
        is_parameter = any(is_named(parameter, [name]) for parameter in parameters)
        if is_parameter == (name in properties):
            if is_parameter:
                message = f"{{{name}}} is built in, and also a parameter; rename the parameter"
            elif name == "data":
                message = "{data} needs the study's data key"
            elif name.startswith("inputs."):
                message = f"{{{name}}} needs a stage that is under needs, or upstream of one"
            else:
                hint = suggest_name(name, [*parameters, *properties])
                message = f"unknown placeholder {{{name}}} (the text is {{{{{name}}}}}); {hint}"
            raise StudyKeyError(f"{key}.command", message)
    shell_index = find_shell_text(command.words)
    for index, word in enumerate(command.words):
        for name in set(list_placeholders([word])).intersection(PARAMETER_PLACEHOLDERS):
            if index != shell_index and word != f"{{{name}}}":
                message = f"{{{name}}} gives several arguments, so it must stand alone"
                raise StudyKeyError(f"{key}.command", message)


def _check_parameters_are_passed(command: CommandPlan, sweep: UnexpandedSweep) -> None:
    """Raise StudyKeyError for a parameter of `sweep` that the script would never receive."""
    names = list_placeholders(command.words)
    if set(names).isdisjoint(PARAMETER_PLACEHOLDERS):
        for parameter in (*sweep.fixed, *sweep.space):
            is_label = parameter in sweep.conditions and sweep.parents  # It may choose an input.
            is_passed = any(is_named(n, [parameter]) for n in names) or is_named(parameter, names)
            if not is_passed and not is_label:
                raise StudyKeyError(
                    f"{sweep.origins[parameter]}.{parameter}",
                    f"the command does not pass it on; add {{args}} or {{{parameter}}} to it",
                )


def check_sweep(command: CommandPlan, sweep: UnexpandedSweep, context: Context, key: str) -> None:
    """Raise StudyKeyError if `command` cannot run the trials of `sweep`, in the stage at `key`."""
    _check_rank_launcher(command, context.ranks, key)
    _check_placeholders(command, [*sweep.conditions, *sweep.fixed, *sweep.space], context, key)
    _check_parameters_are_passed(command, sweep)
