"""The entry point of every task, on SLURM and locally, with its environment and stop signals."""

import os
import pkgutil
import signal
import sys
import threading
from typing import NamedTuple, Self

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""SLURM sends one of these before a time limit or a preemption."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *WARNING_SIGNALS)
STACK_DUMP_SIGNAL = signal.SIGQUIT
"""Makes a trial print the stack of each of its threads."""


class TaskEnvironment(NamedTuple):
    """A task's rank, restart count and node."""

    rank: int = 0
    local_rank: int = 0
    restart: int = 0
    """How many times SLURM has requeued this job."""
    node: str | None = None
    """SLURM's name for this node; None in a local job."""


def read_task_environment() -> TaskEnvironment:
    """Return the calling task's environment, from the variables that its backend has set."""
    if "FSAUG_LOCAL_RANK" in os.environ:
        rank = int(os.environ["FSAUG_LOCAL_RANK"])
        return TaskEnvironment(rank, rank)
    rank, local_rank = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_LOCALID"])
    restart = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return TaskEnvironment(rank, local_rank, restart, os.environ["SLURMD_NODENAME"])


class StopRequest:
    """A flag that a signal or a message sets to stop this process.

    A signal handler only sets the flag: it may run late, or during a collective, so the
    checkpoint is saved at the next step boundary.
    """

    def __init__(self) -> None:
        self.is_set = False
        self.is_final = False
        """The process must end now. False for a time-limit warning."""

    def register_handlers(self) -> Self:
        """Make each of `STOP_SIGNALS` set this request, and return it."""
        for number in STOP_SIGNALS:
            signal.signal(
                number, lambda number, _: self.set(is_final=number not in WARNING_SIGNALS)
            )
        return self

    def set(self, *, is_final: bool) -> None:
        """Set the request. A final request stays final."""
        self.is_set = True
        self.is_final |= is_final


def run_entry_point(entry_point: str, argument: str) -> None:
    """Call the `module:function` `entry_point` with `argument`; exit if it returns non-zero."""
    if exit_status := pkgutil.resolve_name(entry_point)(argument):
        sys.exit(exit_status)


def _stop_on_parent_exit() -> None:
    """Send SIGTERM to this local task when its controller exits, which closes its stdin."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_on_parent_exit, daemon=True).start()
    run_entry_point(*sys.argv[1:])
