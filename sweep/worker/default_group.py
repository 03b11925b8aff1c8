"""Torch's default process group in a trial with several ranks, whether or not it makes its own."""

import functools
from collections.abc import Callable
from typing import Any

from slurm.process_group import init_process_group
from sweep.worker.trial import JobContext


class DefaultGroup:
    """Initialises the group for the stage, and gives way if the stage initialises one itself.

    Args:
        job: The trial process's configuration and connections.
        stall_seconds: The stage's `stall`, which a collective's timeout exceeds.
        before_init: Called before this process joins any group.
    """

    def __init__(
        self, job: JobContext, stall_seconds: float | None, before_init: Callable[[], None]
    ) -> None:
        self._job, self._stall_seconds, self._before_init = job, stall_seconds, before_init
        self._has_created_group = False

    def wrap_init_function(self, distributed: Any) -> None:
        """Make `init_process_group` of the module `distributed` first destroy our group."""
        init_group = distributed.init_process_group

        @functools.wraps(init_group)
        def replace_group(*arguments: Any, **options: Any) -> Any:
            self._before_init()
            if self._has_created_group and distributed.is_initialized():
                distributed.destroy_process_group()
            self._has_created_group = False
            return init_group(*arguments, **options)

        distributed.init_process_group = replace_group

    def ensure_initialised(self) -> None:
        """Initialise the group, unless importing the stage's module has done so."""
        import torch.distributed as dist

        self._before_init()
        if not dist.is_initialized():
            job, broadcast = self._job, self._job.collectives.broadcast_value

            def publish_address(address: str) -> None:
                broadcast(address)

            init_process_group(
                job.task,
                job.config.resources,
                publish_address,
                lambda: broadcast(""),
                self._stall_seconds,
            )
            # No rank may destroy the group while another is still connecting to it.
            job.collectives.merge_flags()
            self._has_created_group = True
