"""Calls of SLURM's commands, and the meaning of what they print."""

import os
import re
import subprocess
from collections.abc import Mapping

from slurm.backend import (
    JobRejectedError,
    JobStatus,
    SlurmUnreachableError,
    SubmissionDeferredError,
)

SQUEUE_FORMAT = "%i|%T|%r|%P|%N|%j"
_TIMEOUT_SECONDS = 120
_UNREACHABLE = re.compile(
    "unable to contact|timed out|connection|zero bytes|transport endpoint|communication"
    "|unknown reason|unexpected message|message (send|receive) failure",
    re.IGNORECASE,
)
"""Errors after which the job may exist."""
_UNAVAILABLE = re.compile(
    "inactive or drain|submissions disabled|authentication|munge|invalid user id|rate limit"
    "|standby|backup controller|(try again|retry) (later|momentarily)",
    re.IGNORECASE,
)
_QUEUE_FULL = re.compile("MaxSubmit|GrpSubmit|temporarily|queue full|I/O error writing", re.I)
_UNSCHEDULABLE = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|AccountNotAllowed"
    r"|QOSNotAllowed|MaxMemPerLimit|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
)
_HELD_BY_SLURM = re.compile("requeued.held|JobHoldMaxRequeue")
"""Reasons of a job that SLURM itself has held, and that nobody is expected to release."""
_ENDED_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"),
}
_PENDING_STATES = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}


def call_command(
    command: list[str], environment: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    """Run `command`. Raise SlurmUnreachableError if it cannot start, times out or is killed."""
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            env=environment,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        raise SlurmUnreachableError(f"{command[0]}: {error}") from error
    if process.returncode < 0:  # A detached controller's time-limit warning does this.
        raise SlurmUnreachableError(f"{command[0]} was killed by signal {-process.returncode}")
    return process


def read_command_output(cluster: str, program: str, *arguments: str) -> str:
    """Return the output of `program` on `cluster`, if any. Raise SlurmUnreachableError on failure.

    It runs without the variables that filter its output, such as SQUEUE_STATES.
    """
    prefixes = ("SQUEUE_", "SCANCEL_", "SACCT_", "SINFO_", "SLURM_CLUSTERS")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
    options = [f"--clusters={cluster}"] if cluster else []
    process = call_command([program, *options, *arguments], environment)
    if process.returncode:
        raise SlurmUnreachableError(process.stderr.strip() or process.stdout.strip())
    return process.stdout


def parse_squeue_line(line: str) -> tuple[str, JobStatus] | None:
    """Return the name and status in a `line` of `SQUEUE_FORMAT`; None for a banner or a header."""
    if len(fields := line.split("|", 5)) < 6:
        return None
    job_id, state, reason, partitions, nodes, name = fields
    status = JobStatus(job_id, "running", state, reason, nodes=nodes)
    if state in _ENDED_STATES or _HELD_BY_SLURM.search(reason):
        return name, status._replace(phase="ended")
    if state in _PENDING_STATES:
        # With several partitions, the reason is only that of the last one tried.
        is_unschedulable = "," not in partitions and bool(_UNSCHEDULABLE.fullmatch(reason))
        return name, status._replace(phase="pending", is_unschedulable=is_unschedulable)
    return name, status._replace(phase="ending") if state == "COMPLETING" else status


def is_queue_full(message: str, *, has_other_jobs: bool) -> bool:
    """Return whether sbatch's `message` reports a limit on the number of jobs.

    Some versions do not name the limit. With `has_other_jobs`, it may be that one.
    """
    is_unnamed = "job submit limit" in message and not _UNSCHEDULABLE.search(message)
    return bool(_QUEUE_FULL.search(message)) or (is_unnamed and has_other_jobs)


def classify_sbatch_error(process: subprocess.CompletedProcess[str]) -> Exception:
    """Return the exception for an sbatch `process` that printed no job id.

    The exit status does not tell. A site's wrapper may refuse on stdout, after a banner.
    """
    lines = f"{process.stdout.strip()}\n{process.stderr.strip()}".strip().splitlines()
    message = "\n".join(lines[-20:]) or f"sbatch exited with status {process.returncode}"
    cause = process.stderr.strip() or message
    if _UNREACHABLE.search(cause):
        return SlurmUnreachableError(message)
    return (SubmissionDeferredError if _UNAVAILABLE.search(cause) else JobRejectedError)(message)
