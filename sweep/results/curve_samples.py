"""The sample of each trial's curves that the report shows."""

import multiprocessing
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

from slurm.local_backend import count_usable_cores
from sweep.state.curves import collect_curves, iter_sampled_points, list_curve_files
from sweep.state.trial_graph import TrialGraph

_SAMPLED_POINT_COUNT, _MIN_CURVE_LENGTH = 300_000, 16
"""The number of points that all selected trials' curves share, as do all other trials' curves."""
_BYTES_PER_PROCESS, _MAX_PROCESS_COUNT = 2**26, 4


def _exit_with_parent() -> None:
    """Make this worker exit if its parent is killed, which a pool's workers do not notice."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def sample_curves(graph: TrialGraph) -> Mapping[str, Mapping[str, Sequence[float]]]:
    """Return `collect_curves` of a sample of the points. Large runs use several processes."""
    selected_ids = {best.id for s in graph.sweeps if (best := s.selected or s.find_best())}

    def get_max_count(trial_id: str) -> int:
        trial_count = len(selected_ids if trial_id in selected_ids else graph.nodes)
        return max(_MIN_CURVE_LENGTH, _SAMPLED_POINT_COUNT // max(trial_count, 1))

    sizes = [path.stat().st_size for *_, path in list_curve_files(graph.history) if path.exists()]
    limits = sum(sizes) // _BYTES_PER_PROCESS, len(sizes), count_usable_cores(), _MAX_PROCESS_COUNT
    if (process_count := min(limits)) < 2:
        return collect_curves(iter_sampled_points(graph.history, get_max_count))
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(process_count, context, _exit_with_parent) as pool:
        return collect_curves(iter_sampled_points(graph.history, get_max_count, pool.map))
