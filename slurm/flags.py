"""Flags of sbatch and srun: their validation, and which of them exclude each other."""

import re
import shlex
from typing import Any

from slurm.resources import parse_seconds

Flags = dict[str, str | bool]
"""Values by long name. False leaves a flag out; True is a switch or a computed value."""

RESERVED_FLAGS = ("array", "dependency", "error", "job-name", "output", "wait", "wrap")
"""The flags by which the harness identifies, orders and follows its jobs."""
MEMORY_FLAGS = ("mem", "mem-per-cpu", "mem-per-gpu")
GPU_COUNT_FLAGS = ("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
TASK_COUNT_FLAGS = ("nodes", "ntasks", "ntasks-per-node")
_ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node"}


def normalise_flags(flags: Any) -> Any:
    """Return `flags`, a mapping or a list of `--name=value`, by long name with string values."""
    if isinstance(flags, str):
        flags = shlex.split(flags)
    if isinstance(flags, list) and all(str(item).startswith("--") for item in flags):
        parts = (item.partition("=") for item in flags)
        flags = {name: value if separator else True for name, separator, value in parts}
    if not isinstance(flags, dict):
        raise ValueError("write flags as a mapping, like {exclude: node7, exclusive: true}")
    normalised = {}
    for key, value in flags.items():
        name = str(key).removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"{key!r} is not the long name of a flag")
        if value is None or isinstance(value, dict):
            raise ValueError(f"--{name} needs a value, or true, or false to leave it out")
        if isinstance(value, list):
            value = ",".join(map(str, value))
        normalised[_ALIASES.get(name, name)] = value if isinstance(value, bool) else str(value)
    return normalised


def validate_sbatch_flags(flags: Flags) -> Flags:
    """Return `flags`. Raise ValueError if the harness cannot run a job with them."""
    for name, value in flags.items():
        if name in RESERVED_FLAGS and (name, value) != ("array", False):
            raise ValueError(f"--{name} cannot be set: the harness tracks its jobs by it")
        if not isinstance(value, str):
            continue
        if name == "time" and not parse_seconds(value):
            raise ValueError("--time must be above 0; write `time: false` to leave it out")
        if name in TASK_COUNT_FLAGS and not value.isdecimal():
            raise ValueError(f"--{name} must be one whole number, not {value}")
        if name == "signal" and not re.fullmatch(r"(R:)?(SIG)?USR[12](@\d+)?", value):
            raise ValueError(f"--signal must be USR1 or USR2, like USR2@300, not {value}")
        if name == "clusters" and ("," in value or value == "all"):
            raise ValueError(f"a run uses one cluster, not {value}")
    if len(names := [name for name in MEMORY_FLAGS if flags.get(name)]) > 1:
        raise ValueError(f"--{names[0]} and --{names[1]} exclude each other; keep one")
    return flags


def requests_gpus(name: str, value: str | bool) -> bool:
    """Return whether the flag `name` with `value` sets a job's GPU count."""
    if name in ("gres", "tres-per-task") and isinstance(value, str):
        return bool(re.search(r"(^|[,/:])gpu($|[,:=])", value))
    return name in GPU_COUNT_FLAGS and bool(value)


def is_conflict(first: tuple[str, str | bool], second: tuple[str, str | bool]) -> bool:
    """Return whether two flags, as `(name, value)`, state the same request in different ways."""
    if first[0] == second[0] or not (first[1] and second[1]):
        return False
    if requests_gpus(*first) or requests_gpus(*second):
        return requests_gpus(*first) and requests_gpus(*second)
    pair = {first[0], second[0]}
    return pair <= set(MEMORY_FLAGS) or pair == {"cpus-per-task", "cpus-per-gpu"}


def merge_flags(base: Flags, overrides: Flags) -> Flags:
    """Return `base` and `overrides`, without the flags of `base` that conflict with an override.

    A `gres` without GPUs in `overrides` is added to the GPUs of the `gres` in `base`.
    """
    merged = {
        name: value
        for name, value in base.items()
        if not any(is_conflict((name, value), override) for override in overrides.items())
    }
    old, new = merged.get("gres"), overrides.get("gres")
    merged |= overrides
    if isinstance(old, str) and isinstance(new, str) and not requests_gpus("gres", new):
        gpus = [item for item in old.split(",") if requests_gpus("gres", item)]
        merged["gres"] = ",".join([*gpus, new])
    return merged
