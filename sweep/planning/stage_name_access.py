"""Decide whether a stage's code may read `trial.stage`, which its trials' ids then include."""

import ast
import functools
import re
from collections import defaultdict
from pathlib import Path

from sweep.store.manifest import Manifest

_DYNAMIC_IMPORT = re.compile(rb"\b(import_module|__import__|resolve_name|runpy|exec|instantiate)\b")


@functools.lru_cache(maxsize=1024)
def _has_stage_access(source: bytes) -> bool:
    """Return whether the module `source` reads an attribute `stage`, directly or by `getattr`."""
    if not re.search(rb"[.'\"]\s*stage\b", source):
        return False
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        return False
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="stage"):
                return True
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value="stage"), *_]):
                return True
    return False


class StageNameAccess:
    """Searches a manifest's modules. It errs towards yes, which only prevents sharing a trial."""

    def __init__(self, manifest: Manifest) -> None:
        self._sources: defaultdict[bytes, list[bytes]] = defaultdict(list)
        """By the last part of the module's name."""
        for tree in manifest.trees.values():
            for path in (Path(tree.root, name) for name in tree.files if name.endswith(".py")):
                name = path.parent.name if path.stem == "__init__" else path.stem
                self._sources[name.encode(errors="replace")].append(path.read_bytes())
        sources = (source for group in self._sources.values() for source in group)
        self._has_any_access = any(map(_has_stage_access, sources))

    def may_read_name(self, run: str) -> bool:
        """Return whether a module that the `module:function` `run` may import has an access."""
        pending = run.partition(":")[0].encode().split(b".") if self._has_any_access else []
        for name in pending:
            for source in self._sources.get(name, ()):
                if _has_stage_access(source) or _DYNAMIC_IMPORT.search(source):
                    return True
                imports = b" ".join(
                    re.findall(rb"\b(?:from\s+\S+\s+)?import\s+(?:\([^)]*\)|.*)", source)
                )
                pending += (set(re.findall(rb"\w+", imports)) & self._sources.keys()) - set(pending)
        return False
