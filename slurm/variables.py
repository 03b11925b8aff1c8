"""The user's `SBATCH_*` and `SUBMITIT_*` variables, and the environment that sbatch runs in."""

import os
import re

from slurm.backend import JobRejectedError
from slurm.flags import RESERVED_FLAGS, Flags, is_conflict, validate_sbatch_flags
from slurm.site import Site

WARNING_SIGNAL_VARIABLE = "SUBMITIT_PREEMPT_SIGNAL"
_FLAG_NAMES = {"array-inx": "array", "mem-per-node": "mem", "timelimit": "time"}
"""By the lower-case suffix of the variable, where the two differ."""
_CONVERTED_FLAGS = re.compile(
    "account|clusters|constraint|exclusive|partition|qos|reservation|signal|time"
    "|mem(-per-.*)?|.*(gpu|gres|tres).*"
)
"""Flags that depend on the kind of job. sbatch itself reads the variables of all others."""
_ENCLOSING_JOB_VARIABLES = re.compile(
    r"(SLURMD?|SRUN)_(?!(CONF|CONF_SERVER|JWT|MPI_TYPE|UMASK)$).*|SUBMITIT_(EXECUTOR|FOLDER)"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|FSAUG_LOCAL_RANK|CUDA_VISIBLE_DEVICES"
)


def _get_flag_name(variable: str) -> str | None:
    """Return the sbatch flag that `variable` sets, or None."""
    if not variable.startswith("SBATCH_") and variable != "SLURM_CLUSTERS":
        return None
    suffix = variable.partition("_")[2].lower().replace("_", "-")
    return _FLAG_NAMES.get(suffix, suffix)


def _is_converted(variable: str) -> bool:
    return bool(_CONVERTED_FLAGS.fullmatch(_get_flag_name(variable) or ""))


def read_variable_flags(site: Site) -> Flags:
    """Return the flags that the user's variables set, of those that depend on the kind of job.

    Raise JobRejectedError, with the variable's name, if one cannot be obeyed or contradicts `site`.
    """
    flags, site_flags = Flags(), site.get_flags()
    for variable, text in sorted(os.environ.items()):
        if (name := _get_flag_name(variable)) is None or not (text or name in RESERVED_FLAGS):
            continue
        value = True if name == "exclusive" and text not in ("user", "mcs", "topo") else text
        try:
            validate_sbatch_flags(flags | {name: value})
            if not text.isprintable():
                raise ValueError("it must be one line of printable text")
            if name == "clusters" and not site_flags.get(name):  # See `resolve_cluster`.
                raise ValueError("this run was launched on the default cluster")
            for other in [*site_flags.items(), *flags.items()]:
                is_same = other[1] == value or (other[1] is True and not _is_converted(variable))
                if is_conflict((name, value), other) or (other[0] == name and not is_same):
                    source = "the site file" if other[0] in site_flags else "another variable"
                    raise ValueError(f"{source} sets {other[0]}: {other[1]}")
        except ValueError as error:
            raise JobRejectedError(f"{variable}={text}: {error}; unset the variable") from None
        if _is_converted(variable):
            flags[name] = value
    if (signal_name := os.environ.get(WARNING_SIGNAL_VARIABLE)) is not None:
        stated = (site_flags | flags).get("signal", signal_name)
        if signal_name not in ("USR1", "USR2") or signal_name not in str(stated):
            raise JobRejectedError(
                f"{WARNING_SIGNAL_VARIABLE}={signal_name}: it must be USR1 or USR2, and agree "
                "with --signal if that is set; unset the variable"
            )
    return flags


def resolve_cluster(site: Site) -> Site:
    """Return `site`, with `cluster` set if its flags or the user's variables name one.

    A launch stores the result, so that commands in another shell ask the same cluster.
    """
    names = site.get_flags().get("clusters"), *map(os.getenv, ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"))
    return site.model_copy(update={"cluster": next(filter(None, names), None)})


def get_sbatch_environment() -> dict[str, str]:
    """Return this environment, without an enclosing job's variables and those written as flags."""
    return {
        variable: value
        for variable, value in os.environ.items()
        if not _ENCLOSING_JOB_VARIABLES.fullmatch(variable) and not _is_converted(variable)
    }


def get_forwarded_variables(*, submits_jobs: bool) -> dict[str, str]:
    """Return the variables that a job needs even with `--export=NONE`."""
    prefixes = ("FSAUG_CACHE", *(("SBATCH_", WARNING_SIGNAL_VARIABLE) if submits_jobs else ()))
    return {n: v for n, v in os.environ.items() if n.startswith(prefixes) and n.isidentifier()}
