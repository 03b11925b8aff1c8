"""The versions of the installed packages that a process has imported."""

import functools
import os
import sys
from collections.abc import Iterable

from sweep.store.manifest import is_install_directory


@functools.cache
def _list_distributions(directory: str) -> dict[str, str]:
    """Return the version of each distribution in `directory`, by lower-case name."""
    names = (name for name in os.listdir(directory) if name.endswith(".dist-info"))
    parts = (name.removesuffix(".dist-info").partition("-") for name in names)
    return {name.lower(): version for name, _, version in parts}


def list_loaded_libraries(snapshot: str, module_names: Iterable[str]) -> dict[str, str]:
    """Return the version of each top-level package in `module_names` that is not in `snapshot`."""
    versions = {}
    for name in list(module_names):
        if "." in name or name[0] == "_" or name in sys.stdlib_module_names:
            continue
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        file, version = attributes.get("__file__"), attributes.get("__version__")
        if not isinstance(file, str) or file.startswith(snapshot):
            continue
        directory = os.path.dirname(file.removesuffix("/__init__.py"))
        if not isinstance(version, str) and is_install_directory(directory):
            version = _list_distributions(directory).get(name.lower())
        if isinstance(version, str):
            versions[name] = str(version)
    return versions
