"""Keeps a trial's Python children alive through SLURM's SIGTERM, until the trial has saved.

SLURM signals every process of a job, and a data loader fails when one of its workers dies. Ignoring
the signal is not enough: torch's workers install a handler, and `terminate` must still work. So
a child blocks it, and a thread delivers it or not according to its sender.
"""

import _thread
import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

SENDERS_VARIABLE = "FSAUG_SLURM_PIDS"
"""The pids that SLURM's signals come from. It is set only in a trial on SLURM."""
_WAKEUP_SIGNAL = signal.SIGURG
"""Interrupts the main thread's system call, so that it runs a pending handler."""


@contextlib.contextmanager
def _unblock_termination() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_loader_worker() -> bool:
    module = sys.modules.get("torch.utils.data")
    return bool(hasattr(module, "get_worker_info") and module and module.get_worker_info())


def _deliver_signals(senders: list[str], inherited_handler: Any, main_thread: int) -> None:
    """Deliver each SIGTERM, except one from `senders` that the process has no handler for."""
    while True:
        sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
        handler = signal.getsignal(signal.SIGTERM)
        if str(sender) in senders and (handler is inherited_handler or not callable(handler)):
            continue
        if sender == os.getppid() and _is_loader_worker():
            os._exit(0)  # As torch's handler does, which would see this process as the sender.
        with _unblock_termination():
            signal.raise_signal(signal.SIGTERM)
        signal.pthread_kill(main_thread, _WAKEUP_SIGNAL)


def _start_delivery(senders: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(_WAKEUP_SIGNAL, lambda *_: None)
    arguments = senders, signal.getsignal(signal.SIGTERM), _thread.get_ident()
    _thread.start_new_thread(_deliver_signals, arguments)  # `threading` does not list it.


def _unblock_during(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_unblocked(*arguments: Any, **options: Any) -> Any:
        with _unblock_termination():
            return function(*arguments, **options)

    return call_unblocked


def protect_children(*, is_child: bool) -> None:
    """On SLURM, protect the processes that this one forks, and with `is_child` this one too."""
    if not (senders := os.environ.get(SENDERS_VARIABLE, "").split()):
        return
    os.register_at_fork(after_in_child=lambda: _start_delivery(senders))
    # Another program would inherit the blocked signal, but no thread to deliver it.
    subprocess.Popen.__init__ = _unblock_during(subprocess.Popen.__init__)  # type: ignore[method-assign]
    os.system = _unblock_during(os.system)
    if is_child:
        _start_delivery(senders)
