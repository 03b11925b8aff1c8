"""The adapter for Ray Tune's spaces, schedulers and searchers, which run without a Ray runtime."""

from sweep.planning.ray_tune.algorithms import describe_settings
from sweep.planning.ray_tune.sampling import count_points, expand_space
from sweep.planning.ray_tune.schedulers import SchedulerAdapter, list_milestones, read_scheduler
from sweep.planning.ray_tune.searchers import (
    SearcherAdapter,
    get_batch_size,
    pack_search,
    read_searcher,
    unpack_search,
)
from sweep.planning.ray_tune.spaces import read_space

__all__ = [
    "SchedulerAdapter",
    "SearcherAdapter",
    "count_points",
    "describe_settings",
    "expand_space",
    "get_batch_size",
    "list_milestones",
    "pack_search",
    "read_scheduler",
    "read_searcher",
    "read_space",
    "unpack_search",
]
