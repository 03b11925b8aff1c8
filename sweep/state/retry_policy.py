"""The limits on a trial's failed attempts."""

import re
from collections.abc import Iterable

from sweep.state.job_state import Attempt

TRIAL_FAULTS = ("error", "memory", "crashed")
"""Outcomes that the trial caused. They count against `retries` regardless of progress."""
AMBIGUOUS_FAULTS = ("killed", "stalled", "input")
"""Outcomes that the trial or the cluster caused. A new checkpoint resets their count."""
MAX_INTERRUPTIONS_WITHOUT_PROGRESS = 8
"""The consecutive interruptions without a new checkpoint allowed in addition to `retries`."""
_CHILD_KILLED = re.compile(r"killed by signal: Killed|by a signal \(Killed\)|SIGKILL")
_DEVICE_MEMORY = re.compile("CUDA|HIP|MPS|XPU|RESOURCE_EXHAUSTED")


def is_out_of_host_memory(attempt: Attempt) -> bool:
    """Return whether more `resources.memory` may help `attempt`. SIGKILL has no stated cause."""
    if attempt.outcome == "memory":
        return not _DEVICE_MEMORY.search(attempt.error or "")
    return attempt.outcome == "killed" or bool(_CHILD_KILLED.search(attempt.error or ""))


def get_failure_reason(attempts: Iterable[Attempt], retries: int) -> str | None:
    """Return why a trial with `attempts`, oldest first, is not retried; None if it is."""
    fault_count = ambiguous_count = no_progress_count = 0
    for attempt in attempts:
        if attempt.outcome == "invalid":  # A retry would train again and return the same names.
            return attempt.error
        if attempt.has_progressed:
            ambiguous_count = no_progress_count = 0
        if is_out_of_host_memory(attempt) and attempt.job.config.resources.next_memory:
            continue
        if attempt.outcome in TRIAL_FAULTS:
            fault_count += 1
        elif attempt.outcome not in (None, "cancelled") and not attempt.has_progressed:
            ambiguous_count += attempt.outcome in AMBIGUOUS_FAULTS
            no_progress_count += attempt.outcome not in AMBIGUOUS_FAULTS
        if fault_count + ambiguous_count > retries:
            return attempt.error or attempt.outcome
        if no_progress_count > MAX_INTERRUPTIONS_WITHOUT_PROGRESS + retries:
            advice = "call trial.checkpoint or save in {dir}, or raise resources.time"
            return (
                f"interrupted {no_progress_count} times with no new checkpoint ({attempt.error}); "
                f"{'free some disk space' if attempt.outcome == 'disk' else advice}"
            )
    return None
