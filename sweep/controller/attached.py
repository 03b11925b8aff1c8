"""Run the controller in the calling process."""

import signal
import threading

from sweep.controller.control_loop import run_control_loop
from sweep.results.progress import ProgressDisplay
from sweep.store.lease import Lease
from sweep.store.study_plan import Launch


def run_attached(lease: Lease, launch: Launch, *, quiet: bool) -> str:
    """Run `launch` to its end, release `lease`, and return the report's table.

    A first SIGINT or SIGTERM raises KeyboardInterrupt between two steps, and a second one at once.
    """
    received_signals: list[int] = []

    def check_signals() -> bool:
        if received_signals:
            raise KeyboardInterrupt
        return True

    def handle_signal(number: int, _: object) -> None:
        check_signals()
        received_signals.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        with ProgressDisplay(quiet=quiet) as display:
            table = run_control_loop(lease, launch, display, check_signals)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    lease.end(released=True, note="")
    return table or ""
