"""The links `selected/STAGE/CONDITIONS/seed=N` to the directories of the selected trials."""

import contextlib
import json
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from sweep.hashing import hash_values
from sweep.results.trial_rows import get_conditions, get_output_directory
from sweep.state.seeded_sweep import SeededSweep
from sweep.state.trial_graph import TrialGraph

_MAX_NAME_BYTES = 200


def _format_name(values: dict[str, Any]) -> str:
    """Return a file name for `values`, which needs no quoting in a shell."""
    texts = {n: v if isinstance(v, str) else json.dumps(v) for n, v in values.items()}
    name = re.sub(r"[^\w.,=+-]+", "_", ",".join(f"{n}={text}" for n, text in texts.items()))
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def _list_link_paths(graph: TrialGraph) -> dict[SeededSweep, str]:
    """Return each sweep's link, relative to `selected/`. Equal names get a hash as a suffix."""
    parts = {}
    for sweep in graph.sweeps:
        name = _format_name(get_conditions(graph, sweep))
        parts[sweep] = sweep.stage.name, name, f"seed={sweep.reported_seed}".lower()
    counts = Counter("/".join(names).casefold() for names in parts.values())
    paths = {}
    for sweep, (stage, name, seed) in parts.items():
        if counts[f"{stage}/{name}/{seed}".casefold()] > 1:
            name += f"-{hash_values(stage, sweep.plan.conditions)[:8]}"
        paths[sweep] = "/".join(filter(None, [stage, name, seed]))
    return paths


def _read_links(root: Path) -> dict[str, str]:
    """Return the target of each link under `root` that leads into `trials/`, by relative path."""
    paths = (directory / name for directory, _, names in root.walk() for name in names)
    targets = {str(p.relative_to(root)): str(p.readlink()) for p in paths if p.is_symlink()}
    return {path: target for path, target in targets.items() if "../trials/" in target}


class SelectedLinks:
    """Keeps a run's links current, and ignores a failed write. Only a controller may have one."""

    def __init__(self) -> None:
        self._links: dict[str, str] | None = None
        self._paths: dict[SeededSweep, str] = {}
        self._next_time = 0.0

    def update_if_due(self, graph: TrialGraph) -> None:
        """Call `update` at most each second, and for 2% of the time."""
        if (start_time := time.monotonic()) >= self._next_time:
            self.update(graph)
            self._next_time = start_time + max(1.0, 50 * (time.monotonic() - start_time))

    def update(self, graph: TrialGraph) -> None:
        """Link each selected trial of `graph` that has files, and delete every other link."""
        root, expected = graph.history.run.selected, self._list_targets(graph)
        if self._links is None:
            self._links = _read_links(root)
        for path, _ in self._links.items() - expected.items():
            with contextlib.suppress(OSError):
                (root / path).unlink(missing_ok=True)
                del self._links[path]
                os.removedirs((root / path).parent)
        for path, target in expected.items() - self._links.items():
            with contextlib.suppress(OSError):
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).symlink_to(target)
                self._links[path] = target

    def _list_targets(self, graph: TrialGraph) -> dict[str, str]:
        targets, run_prefix = {}, f"{graph.history.run.path}/"
        for sweep in graph.sweeps:
            if sweep.selected and (result := sweep.selected.history.result) and result.has_files:
                if sweep not in self._paths:
                    self._paths = _list_link_paths(graph)
                path = self._paths[sweep]
                directory = str(get_output_directory(graph, result)).removeprefix(run_prefix)
                targets[path] = "../" * (path.count("/") + 1) + directory
        return targets
