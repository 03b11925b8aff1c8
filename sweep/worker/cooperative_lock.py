"""The lock under which the trials of a shared process run, one at a time."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait

from sweep.worker.channel import SupervisorChannel


class CooperativeLock:
    """A first-in, first-out lock. Standard output and error go to the log of its holder."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._queue: collections.deque[threading.Event] = collections.deque()
        """The holder, then the threads that wait."""

    def acquire(self, log_descriptor: int) -> None:
        """Wait for every thread that asked earlier, then send output to `log_descriptor`."""
        granted = threading.Event()
        with self._guard:
            self._queue.append(granted)
            if len(self._queue) == 1:
                granted.set()
        granted.wait()
        for descriptor in (1, 2):
            os.dup2(log_descriptor, descriptor)

    def release(self) -> None:
        """Pass the lock to the thread that has waited longest."""
        with self._guard:
            self._queue.popleft()
            if self._queue:
                self._queue[0].set()

    @contextlib.contextmanager
    def hold(self, log_descriptor: int) -> Iterator[None]:
        """Hold the lock within the block."""
        self.acquire(log_descriptor)
        try:
            yield
        finally:
            self.release()


class YieldingChannel(SupervisorChannel):
    """A channel that lets the other trials run, at each `trial.report` and `trial.checkpoint`."""

    def __init__(self, pipe: Connection, lock: CooperativeLock, log_descriptor: int) -> None:
        super().__init__(pipe)
        self._lock, self._log_descriptor = lock, log_descriptor

    def receive(self, timeout: float = 0) -> None:
        """Release the lock for up to `timeout` seconds, then handle all available messages."""
        self._lock.release()
        if timeout:
            wait([self._pipe], timeout)
        self._lock.acquire(self._log_descriptor)
        super().receive()
