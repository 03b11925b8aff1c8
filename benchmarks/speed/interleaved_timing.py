"""Time the baseline and the candidate in two processes that alternate on one device.

Alternating distributes background load over both. Separate processes have separate allocators and
peak memory.
"""

import gc
import multiprocessing
import pkgutil
import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from benchmarks.speed.workload import TimedSection, Workload

_sections: Iterator[TimedSection]  # of the side that this process runs
_section: TimedSection | None


@dataclass
class Cost:
    """The seconds of each case and the peak memory of one implementation."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by case
    peak_bytes: int = 0


def create_process(max_count: int = 1) -> ProcessPoolExecutor:
    """Return an executor with up to `max_count` spawned processes."""
    return ProcessPoolExecutor(max_count, multiprocessing.get_context("spawn"))


def call_by_name(function: str, *arguments: Any) -> Any:
    """Call `function`, given as `module:name`, so that only the calling process imports it."""
    return pkgutil.resolve_name(f"benchmarks.speed.{function}")(*arguments)


def read_clock(device: str) -> float:
    """Return the time in seconds, after waiting for the work queued on `device`."""
    import torch

    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def get_peak_bytes(device: str) -> int:
    """Return this process's peak memory use on `device`."""
    import torch

    if device != "cpu":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _start_sections(function: str, *arguments: Any) -> None:
    global _sections
    _sections = call_by_name(function, *arguments)


def _prepare_section() -> bool:
    global _section
    gc.collect()
    _section = next(_sections, None)
    return _section is not None


def _run_section(device: str) -> tuple[str, float]:
    assert _section is not None
    start_time = read_clock(device)
    _section.run()
    return _section.case, (read_clock(device) - start_time) * _section.weight


def time_interleaved(functions: list[str], work: Workload, *arguments: Any) -> list[Cost]:
    """Return the cost of each of `functions`, which yield sections for `work` and `arguments`."""
    sides = [(create_process(), Cost()) for _ in functions]
    try:
        for (process, _), function in zip(sides, functions, strict=True):
            process.submit(_start_sections, function, work, *arguments).result()
        running = True
        while running:
            running = False
            for process, cost in sides:
                if process.submit(_prepare_section).result():
                    case, seconds = process.submit(_run_section, work.device).result()
                    cost.seconds[case] += seconds
                    running = True
        for process, cost in sides:
            cost.peak_bytes = process.submit(get_peak_bytes, work.device).result()
    finally:
        for process, _ in sides:
            process.shutdown()
    return [cost for _, cost in sides]
