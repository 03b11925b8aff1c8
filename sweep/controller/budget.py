"""The study's `budget`, past which no new trial starts."""

from sweep.controller.job_pool import JobPool
from sweep.state.job_state import Job
from sweep.state.seeded_sweep import TrialNode


class BudgetGuard:
    """Compares the device-hours of all jobs of a run with the budget of the launch of `pool`."""

    def __init__(self, pool: JobPool) -> None:
        budget = pool.launch.plan.budget
        self._pool, self._limit = pool, budget.device_hours if budget else None
        self._closed_seconds: dict[Job, float] = {}
        self._is_spent = self._has_withheld = False

    def _count_hours(self) -> float:
        history = self._pool.history
        for job in history.jobs.values():
            if job.final_state and job not in self._closed_seconds:
                self._closed_seconds[job] = job.device_seconds
        open_seconds = sum(job.device_seconds for job in history.open_jobs.values())
        return (sum(self._closed_seconds.values()) + open_seconds) / 3600

    def enforce(self) -> bool:
        """Past the budget, stop jobs that hold new trials. Return whether it was just passed."""
        if self._limit is None:
            return False
        was_spent, trials = self._is_spent, self._pool.history.trials
        self._is_spent = was_spent or self._count_hours() >= self._limit
        for job in self._pool.jobs if self._is_spent else ():
            if not all(trials[trial_id].counted_attempts for trial_id, _ in job.list_assignments()):
                self._pool.stop_job(job, cancel=job.is_queued)
        return self._is_spent and not was_spent

    def admits(self, node: TrialNode) -> bool:
        """Return whether `node` may be assigned. A trial that has started may always finish."""
        is_admitted = not self._is_spent or bool(node.history.counted_attempts)
        self._has_withheld |= not is_admitted
        return is_admitted

    def describe_stop(self) -> str:
        """Return why trials were not started; empty if the budget has withheld none."""
        if not self._has_withheld:
            return ""
        return (
            f"the run has used {self._count_hours():.4g} of its {self._limit:g} device-hours, so "
            f"no new trial starts; to continue: fsaug run {self._pool.history.run.path} "
            "budget.device_hours=HOURS"
        )
