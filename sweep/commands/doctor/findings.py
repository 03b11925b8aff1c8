"""The doctor's conclusions from a job's observations, each with what to put in the site file."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from sweep.commands.doctor.probe import Observations, ProbeRequest, list_versions

_REFUSAL_ADVICE = {
    "partition": "partition: NAME   # one that `sinfo -s` lists",
    "account|project|allocation": "account: NAME   # `sacctmgr show assoc user=$USER` lists yours",
    "qos": "qos: NAME",
    "feature|constraint": "constraint: NAME",
    r"mem.per.cpu|memory (by|per) cpu": "flags: {mem-per-cpu: true}",
    r"mem.per.gpu": "flags: {mem-per-gpu: true}",
    r"--mem(?!-)|memory": "flags: {mem: false}",
    r"gpus.per.node": "flags: {gpus-per-node: true}",
    r"gpus.per.task": "flags: {gpus-per-task: true}",
    "gres|generic resource": "flags: {gres: false}   # with node_gpus: N; or gpus-per-node: true",
    "gpu.*type|type.*gpu": "gpu_type: NAME",
    r"--ntasks(?!-)": "flags: {ntasks: true}",
}
_ENVIRONMENT_ADVICE = "setup: [module load NAME]   # or python: LAUNCHER, for a container"
_FILE_LATENCY_SECONDS = 3
"""The part of a file's round trip that polling and a busy node explain."""


class Finding(NamedTuple):
    """The result of one check of `doctor`.

    Args:
        check: The check's name, such as `GPU`.
        level: `ok`, `warning` or `error`. After an error, runs that need this will fail.
        detail: What was observed.
        advice: What to do. Mostly lines for the site file.
    """

    check: str
    level: Literal["ok", "warning", "error"]
    detail: str
    advice: str = ""


def advise_on_refusal(message: str) -> str:
    """Return the lines of a site file that may cure what sbatch's or squeue's `message` names."""
    return "\n".join(a for text, a in _REFUSAL_ADVICE.items() if re.search(text, message, re.I))


def diagnose_early_end(state: str, log_tail: str, *, has_started: bool) -> Finding:
    """Return the finding for a job that ended as `state` before its last check."""
    advice = _ENVIRONMENT_ADVICE
    if has_started:
        advice = "if `python` names a script, make it `exec` Python, so that signals reach Python"
    elif log_tail.startswith("(nothing"):
        advice = "run fsaug in a directory that the compute nodes share, such as your scratch space"
    return Finding("job", "error", f"it ended as {state}, and printed:\n{log_tail}", advice)


def diagnose_environment(ranks: Sequence[Observations]) -> Finding:
    """Compare the Python and the libraries of `ranks` with those of this process."""
    expected = list_versions()
    differences = {
        f"{name} {rank.versions.get(name, 'is missing')} on {rank.node} ({version} here)"
        for rank in ranks
        for name, version in expected.items()
        if rank.versions.get(name) != version
    }
    if differences:
        detail = "; ".join(sorted(differences, key=lambda text: "is missing" in text)[:5])
        return Finding("environment", "warning", detail, _ENVIRONMENT_ADVICE)
    return Finding("environment", "ok", f"Python {expected['python']} and the same libraries")


def diagnose_files(request: ProbeRequest, ranks: Sequence[Observations], seconds: float) -> Finding:
    """Judge the paths that `ranks` miss, and the `seconds` of a file's round trip."""
    if missing := sorted({f"{path} on {r.node}" for r in ranks for path in r.missing_paths}):
        advice = "move it to a shared file system (FSAUG_CACHE sets the cache), or mount it"
        return Finding("shared files", "error", f"missing: {', '.join(missing)}", advice)
    detail = f"a file reached the job and was answered in {seconds:.1f} s"
    if request.site and seconds > request.site.file_delay + _FILE_LATENCY_SECONDS:
        return Finding("shared files", "error", detail, f"file_delay: {math.ceil(2 * seconds)}s")
    return Finding("shared files", "ok", detail)


def diagnose_gpus(
    request: ProbeRequest, ranks: Sequence[Observations], *, is_required: bool
) -> Iterator[Finding]:
    """Judge the GPUs of `ranks`. Unless a GPU `is_required`, a failure is only a warning."""
    resources, site = request.resources, request.site
    if failed := next((rank for rank in ranks if rank.gpu_error), None):
        advice = "setup: [module load cuda]   # or gpu_type: NAME, or --nv for a container"
        detail = f"on {failed.node}: {failed.gpu_error}"
        yield Finding("GPU", "error" if is_required else "warning", detail, advice)
    elif resources.gpu_count:
        yield Finding("GPU", "ok", ", ".join(sorted({rank.gpu_name for rank in ranks})))
    required_count = resources.gpu_count * resources.ranks // resources.nodes
    if site and not site.node_gpus and ranks[0].visible_gpu_count > required_count > 0:
        count = ranks[0].visible_gpu_count
        detail = f"the job needs {required_count} GPUs on a node and sees {count}"
        advice = f"node_gpus: {count}   # only if jobs get whole nodes"
        yield Finding("whole nodes", "warning", detail, advice)


def diagnose_signal(first_rank: Observations) -> Finding:
    """Judge whether the warning signal reached `first_rank`."""
    if error := first_rank.signal_error:
        advice = "if `python` names a launcher, make it pass signals on to Python"
        return Finding("signals", "error", error, advice)
    return Finding("signals", "ok", "the time-limit warning reaches the job")


def diagnose_detach(first_rank: Observations) -> Finding:
    """Judge whether the node of `first_rank` could submit a detached controller's job."""
    if error := first_rank.sbatch_error:
        advice = "run without --detach, on a login node, under tmux or nohup"
        if lines := advise_on_refusal(error):
            advice = f"{advice}; or set under `cpu` or `controller`:\n{lines}"
        return Finding("--detach", "warning", f"on {first_rank.node}: {error}", advice)
    return Finding("--detach", "ok", f"{first_rank.node} can submit the controller's job")


def diagnose_collective(request: ProbeRequest, ranks: Sequence[Observations]) -> Finding:
    """Judge the all-reduce between `ranks`. One that has not returned has timed out."""
    if errors := [rank.collective_error for rank in ranks if rank.collective_error != ""]:
        advice = "setup: [export GLOO_SOCKET_IFNAME=NAME NCCL_SOCKET_IFNAME=NAME]"
        return Finding("collective", "error", next(filter(None, errors), "timed out"), advice)
    has_gpus = request.resources.gpu_count and not any(rank.gpu_error for rank in ranks)
    nodes = ", ".join(sorted({rank.node for rank in ranks}))
    detail = (
        f"all_reduce between {len(ranks)} ranks on {nodes}, by {'NCCL' if has_gpus else 'gloo'}"
    )
    return Finding("collective", "ok", detail)
