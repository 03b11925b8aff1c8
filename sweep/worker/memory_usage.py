"""The peak memory of a trial, with its child processes."""

import contextlib
import resource
import sys
import time

import psutil

_FIRST_SAMPLE_SECONDS, _MAX_SAMPLE_INTERVAL_SECONDS = 1, 30


def get_peak_bytes(usage: resource.struct_rusage) -> int:
    """Return the peak resident memory of the largest process that `usage` covers."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class MemorySampler:
    """Samples the total memory of a process tree, in which a shared page counts once."""

    def __init__(self) -> None:
        self.peak_bytes, self._start_time = 0, time.monotonic()
        self._sample_time = self._start_time + _FIRST_SAMPLE_SECONDS

    @property
    def peak_megabytes(self) -> int:
        """`peak_bytes` in the unit of `resources.memory`."""
        return round(self.peak_bytes / 2**20)

    def sample_if_due(self, pid: int) -> None:
        """Raise `peak_bytes` to the present memory of process `pid` and its descendants."""
        if (now := time.monotonic()) < self._sample_time:
            return
        byte_count = 0
        with contextlib.suppress(psutil.Error):
            for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_full_info()
                    byte_count += memory.pss if sys.platform == "linux" else memory.uss
        self.peak_bytes = max(self.peak_bytes, byte_count)
        interval = min((now - self._start_time) / 2, _MAX_SAMPLE_INTERVAL_SECONDS)
        self._sample_time = now + max(interval, 100 * (time.monotonic() - now))
