"""How stop signals reach a trial's process."""

import os
import resource
import signal
from typing import Any

from slurm.task import STOP_SIGNALS, WARNING_SIGNALS
from sweep.worker.channel import SupervisorChannel
from sweep.worker.child_signals import protect_children


class StopSignals:
    """Installs a trial's signal handlers, and detects the handlers that its own code installs.

    SLURM's warning signal is ignored, which every child process inherits. The supervisor receives
    it too, and tells the trial.
    """

    def __init__(self) -> None:
        self._set_handler = signal.signal
        self._channel: SupervisorChannel | None = None
        self._pid: int | None = None
        self._has_user_handler = False
        # Replaced in the fork server, before a library can import the function by name.
        signal.signal = self._record_handler
        os.register_at_fork(after_in_child=self._reset_handlers)
        for number in WARNING_SIGNALS:
            self._set_handler(number, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._set_handler(number, self._request_stop)

    def attach_trial(self, channel: SupervisorChannel) -> None:
        """Make SIGTERM and SIGINT set the stop request of `channel`, in this process."""
        self._channel, self._pid = channel, os.getpid()
        protect_children(is_child=False)

    def can_end_early(self) -> bool:
        """Return whether a signal could have made the stage function return before it finished.

        That takes a handler of its own, or a child process, which SLURM signals directly.
        """
        if self._has_user_handler or resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss:
            return True
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    def _request_stop(self, *_: Any) -> None:
        if self._channel:
            self._channel.stop_request.set(is_final=True)

    def _reset_handlers(self) -> None:
        """Let a trial's forked child, such as a worker, end when its parent terminates it."""
        if self._channel and signal.getsignal(signal.SIGTERM) == self._request_stop:
            self._set_handler(signal.SIGTERM, signal.SIG_DFL)

    def _record_handler(self, signalnum: int, handler: Any) -> Any:
        previous = self._set_handler(signalnum, handler)
        is_new = signalnum in STOP_SIGNALS and not self._has_user_handler
        if is_new and self._channel and os.getpid() == self._pid:
            self._has_user_handler = True
            self._channel.send({"e": "handler"})
        return previous
