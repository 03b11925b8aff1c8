"""The resources of the job in which a trial runs next."""

import functools

from slurm.backend import Backend
from slurm.resources import Resources
from sweep.state.retry_policy import is_out_of_host_memory
from sweep.state.seeded_sweep import TrialNode


class ResourceChooser:
    """Chooses each trial's request, as `backend` fits it."""

    def __init__(self, backend: Backend) -> None:
        self._fit_resources = functools.cache(backend.fit_resources)

    def choose_resources(self, node: TrialNode) -> Resources:
        """Return the request of the variant of `node`, with more memory than it has run out of."""
        sweep = node.sweep
        resources = self._fit_resources(sweep.plan.resources or sweep.stage.resources)
        for attempt in filter(is_out_of_host_memory, node.history.attempts):
            if attempt.job.config.on == "slurm":
                resources = resources.raise_memory(attempt.job.config.resources.memory)
        return resources
