"""Gives every rank the `should_stop` and `improved` of rank 0, which never waits for the others.

Rank 0 sends its status at each report and at each read of those properties. A rank that reports
takes the status of rank 0's matching report. A rank that has not reported takes, at its n-th read
of a property, the status of rank 0's n-th read.
"""

import threading
from enum import IntEnum
from queue import SimpleQueue
from typing import NamedTuple

from sweep.worker.collectives import Collectives

_ENDINGS = (None, "patience", "diverged", "stopped")


class Event(IntEnum):
    """The call at which rank 0 sent a status."""

    REPORT = 0
    SELECTED_METRIC_REPORT = 1
    SHOULD_STOP_READ = 2
    IMPROVED_READ = 3
    FINISH = 4


class Status(NamedTuple):
    """Whether the latest report was the best, and why the trial should stop."""

    improved: bool
    ending: str | None


class StatusSender:
    """Rank 0's end of the relay, for one trial."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self.sends_reads = True
        """False once every rank is known to report."""

    def exchange_status(self, event: Event, status: Status) -> Status:
        """Send `status` to the other ranks without waiting, and return it."""
        if self.sends_reads or event not in (Event.SHOULD_STOP_READ, Event.IMPROVED_READ):
            self._collectives.send_integers([event, status.improved, _ENDINGS.index(status.ending)])
        return status

    def close(self) -> None:
        """Tell the other ranks that the stage function has returned."""
        self.exchange_status(Event.FINISH, Status(False, None))


class StatusReceiver:
    """Another rank's end of the relay. A thread receives, because the rank may never ask."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives, self._has_reported = collectives, False
        self._error: Exception | None = None
        reports: SimpleQueue[tuple[int, ...] | None] = SimpleQueue()
        self._queues = {
            Event.REPORT: reports,
            Event.SELECTED_METRIC_REPORT: reports,
            Event.SHOULD_STOP_READ: SimpleQueue(),
            Event.IMPROVED_READ: SimpleQueue(),
        }
        self._thread = threading.Thread(target=self._receive_messages, daemon=True)
        self._thread.start()

    def _receive_messages(self) -> None:
        # Equal messages share one tuple, because a queue may grow for the whole trial.
        distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
        try:
            while (message := self._collectives.receive_integers())[0] != Event.FINISH:
                self._queues[Event(message[0])].put(distinct.setdefault(message, message))
        except Exception as error:
            self._error = error
        for queue in self._queues.values():
            queue.put(None)

    def exchange_status(self, event: Event, status: Status) -> Status:
        """Wait for rank 0's status at `event`; return this rank's `status` if there is none."""
        if event in (Event.REPORT, Event.SELECTED_METRIC_REPORT):
            self._has_reported = True
        elif self._has_reported:
            return status
        queue = self._queues[event]
        while message := queue.get():
            sent_event, improved, ending_index = message
            # Between two reports of the selected metric, rank 0 may report more than this rank.
            if event != Event.SELECTED_METRIC_REPORT or sent_event == event:
                return Status(bool(improved), _ENDINGS[ending_index] or status.ending)
        queue.put(None)
        if self._error:
            raise self._error
        return status

    def close(self) -> None:
        """Wait until the stage function has returned on rank 0."""
        self._thread.join()
