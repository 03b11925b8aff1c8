"""Import from a snapshot, even through a live directory on `sys.path` or an editable install."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from sweep.store.manifest import Manifest


class FrozenTreeFinder:
    """A meta path finder that searches the copy of each frozen directory before the original."""

    def __init__(self, snapshot: str, manifest: Manifest) -> None:
        self._snapshot, self._manifest = snapshot, manifest
        self._copies: dict[str, list[str]] = {}

    def install(self) -> None:
        """Add this finder to `sys.meta_path`, after those of built-in modules."""
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def list_copies(self, path: str) -> list[str]:
        """Return the copies of the live file or directory `path`. Trees may share a root."""
        if path not in self._copies and (path := os.path.abspath(path)) not in self._copies:
            keys = (
                f"{name}/{candidate[len(root) :]}".rstrip("/")
                for candidate in dict.fromkeys([path, os.path.realpath(path)])
                for name, tree in self._manifest.trees.items()
                if f"{candidate}/".startswith(root := os.path.join(tree.root, ""))
            )
            copied = filter(self._manifest.is_copied, keys)
            self._copies[path] = [os.path.join(self._snapshot, key) for key in copied]
        return self._copies[path]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of module `name`, with a frozen file in place of a live one."""
        if name.partition(".")[0] in ("sweep", "slurm"):
            return None
        entries = [entry for entry in (sys.path if path is None else path) if type(entry) is str]
        search_path = [item for entry in entries for item in (*self.list_copies(entry), entry)]
        if spec := PathFinder.find_spec(name, search_path, target):
            return spec
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if finder is not PathFinder and (spec := finder.find_spec(name, path, target)):
                if spec.has_location and spec.origin and (copies := self.list_copies(spec.origin)):
                    return importlib.util.spec_from_file_location(name, copies[0])
                return spec
        return None

    def list_import_paths(self) -> list[str]:
        """Return the frozen directories from which the stages' modules are imported."""
        paths = self._manifest.import_paths
        return [entry for path in paths for entry in self.list_copies(path)[:1] or [path]]
