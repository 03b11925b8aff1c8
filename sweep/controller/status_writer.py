"""When the controller stores its summary for `status`."""

import contextlib
import time

from sweep.state.run_status import summarise_graph
from sweep.state.status_cache import get_read_versions, write_summary
from sweep.state.trial_graph import TrialGraph

MIN_LIVE_TRIAL_COUNT = 20_000
"""While a smaller run is active, replaying its journals is faster than waiting for a summary."""


class StatusWriter:
    """Stores the summary of launch `launch_number`. A failed write is ignored."""

    def __init__(self, launch_number: int) -> None:
        self._launch_number, self._next_time = launch_number, 0.0
        self._versions: object = None

    def write_if_due(self, graph: TrialGraph) -> None:
        """Store a large run's changed summary, at most each second and for 10% of the time."""
        start_time = time.monotonic()
        if start_time >= self._next_time and len(graph.history.trials) >= MIN_LIVE_TRIAL_COUNT:
            if self._versions != (
                versions := (get_read_versions(graph.history), graph.cancelled_keys)
            ):
                self._versions = versions
                self.write(graph, is_final=False)
            self._next_time = start_time + max(1.0, 10 * (time.monotonic() - start_time))

    def write(self, graph: TrialGraph, *, is_final: bool) -> None:
        """Store the summary of `graph`."""
        summary = summarise_graph(graph)
        with contextlib.suppress(OSError):
            write_summary(graph, self._launch_number, summary, is_final=is_final)
