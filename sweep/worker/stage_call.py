"""The arguments of a stage function, and the outcome of a call that raised."""

import contextlib
import re
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from slurm.task import STOP_SIGNALS
from sweep.file_system import is_transient_error
from sweep.planning.model_input import build_model
from sweep.planning.nested_values import decode_keys
from sweep.planning.parameters import get_parameter_model
from sweep.store.messages import AttemptResult, Outcome, RunCommand
from sweep.store.usage import UpstreamDamagedError
from sweep.worker.command_metrics import InvalidMetricsError
from sweep.worker.command_stage import CommandError
from sweep.worker.environment import describe_environment
from sweep.worker.trial import Interrupted, JobContext, Trial

_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|can't allocate memory")
_PEER_DISCONNECTED = re.compile(
    "DistNetworkError|Connection (closed|reset) by peer|remote process exited|gloo.*(Broken pipe"
    "|Read error|Connection refused)"
)


def create_arguments(
    function: Callable[..., Any], command: RunCommand, job: JobContext
) -> tuple[Trial, *tuple[Any, ...]]:
    """Return the `Trial` of `command`, and the parameter model if `function` takes one."""
    model = get_parameter_model(function)
    get_parameter_model.cache_clear()  # It would keep the module alive at the exit.
    command["params"] = decode_keys(command["params"])
    for source in command["inputs"].values():
        source["params"] = decode_keys(source["params"])
    trial = Trial(command, job)
    if model is None:
        return (trial,)
    return trial, build_model(model, command.get("model_input", trial.params))


def _classify_error(error: BaseException, trace: str, job: JobContext) -> Outcome:
    """Return the outcome of a trial that raised `error`, whose formatted traceback is `trace`."""
    summary = "".join(traceback.format_exception_only(error))
    if isinstance(error, Interrupted):
        return "interrupted"
    if isinstance(error, CommandError) and error.signal_number in STOP_SIGNALS:
        return "interrupted"
    if isinstance(error, InvalidMetricsError):
        return "invalid"
    if isinstance(error, UpstreamDamagedError):
        return "input"
    if job.config.resources.ranks > 1 and _PEER_DISCONNECTED.search(summary):
        return "interrupted"
    if is_transient_error(error):
        return "disk"
    # The full disk may be another one, such as /dev/shm, and some libraries hide the cause.
    free = shutil.disk_usage(job.run.path).free
    if "Disk quota exceeded" in trace or free < (2**30 if "No space left" in trace else 2**16):
        return "disk"
    return "memory" if _OUT_OF_MEMORY.search(summary) else "error"


def describe_error(error: BaseException, job: JobContext) -> AttemptResult:
    """Print the traceback of `error`, and return the result of the trial that raised it."""
    trace = "".join(traceback.format_exception(error))
    message = f"{type(error).__name__}: {error}".strip(": ")
    if isinstance(error, CommandError | InvalidMetricsError):
        message, trace = str(error), f"{error}\n"
    outcome = _classify_error(error, trace, job)
    if not isinstance(error, Interrupted):
        with contextlib.suppress(OSError, ValueError):
            print(trace, end="", file=sys.stderr)
    result: AttemptResult = {"outcome": outcome, "error": message[:500]}
    if isinstance(error, UpstreamDamagedError):
        result["input"] = error.trial_id
    return result


def send_environment(job: JobContext) -> None:
    """On rank 0, send the host, the device and the Python version to the supervisor."""
    if job.task.rank == 0:
        values = describe_environment(job.task)
        job.channel.send({"e": "environment", "t": round(time.time(), 3), "values": values})
