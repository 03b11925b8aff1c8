"""Locate and import the user's modules."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sweep.store.manifest import list_library_prefixes

HARNESS_ROOT = Path(__file__).resolve().parents[2]
HARNESS_PACKAGES = ("sweep", "slurm", "analysis")


def is_library(path: Path) -> bool:
    """Return whether `path` is part of Python, of an installed package or of the harness."""
    harness = (f"{HARNESS_ROOT / package}/" for package in HARNESS_PACKAGES)
    return f"{path}/".startswith((*list_library_prefixes(), *harness))


def get_function_name(run: str | Callable[..., Any]) -> tuple[str, Path | None]:
    """Return the `module:function` of `run`, and its import directory if it is the user's code."""
    if isinstance(run, str):
        return run.strip(), None
    module = sys.modules.get(getattr(run, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not module or not file or getattr(module, getattr(run, "__name__", ""), None) is not run:
        raise ValueError("jobs must import the function: define it at the top level of a .py file")
    path = Path(file).resolve()
    name = module.__spec__.name if module.__spec__ else path.stem
    directory = path.parents[name.count(".") + (path.stem == "__init__")]
    return f"{name}:{run.__name__}", None if is_library(path) else directory


@contextlib.contextmanager
def import_from(directories: Sequence[Path]) -> Iterator[None]:
    """Within the block, put `directories` first on `sys.path`; afterwards, unload their modules.

    A second study in the same Python process then imports its own, current modules.
    """
    old_modules, path = set(sys.modules), list(sys.path)
    sys.path[:0] = map(str, directories)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = path
        new_modules = sys.modules.keys() - old_modules
        packages = {
            n.partition(".")[0] for n in new_modules if any(has_module(d, n) for d in directories)
        }
        for name in new_modules:
            if name.partition(".")[0] in packages - old_modules:
                del sys.modules[name]


def has_module(directory: Path, module: str) -> bool:
    """Return whether `directory` contains the source of the dotted module name `module`."""
    path = directory.joinpath(*module.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def find_package_paths(name: str) -> list[Path]:
    """Return the directories or the source file of the top-level module `name`."""
    try:
        spec = importlib.util.find_spec(name)
    except ImportError, ValueError:
        return []
    if spec is None or name in ("sweep", "slurm", "__main__"):
        return []
    if spec.submodule_search_locations is not None:
        paths = list(spec.submodule_search_locations)
    else:
        paths = [spec.origin] if spec.origin and spec.origin.endswith(".py") else []
    return [Path(path).parent.resolve() / Path(path).name for path in paths]


def list_user_packages(stage_packages: set[str]) -> dict[str, list[Path]]:
    """Return the paths of the stages' top-level packages, and of all that are not installed.

    Those are on PYTHONPATH or `sys.path`, or are loaded through an editable install.
    """
    ignored = (*list_library_prefixes(), f"{HARNESS_ROOT}/")
    names = set()
    for directory in {Path(entry).resolve() for entry in sys.path}:
        if not f"{directory}/".startswith(ignored):
            names |= {path.stem for path in directory.glob("*.py")}
            names |= {path.parent.name for path in directory.glob("*/__init__.py")}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(ignored):
            names.add(name.partition(".")[0])
    packages = {
        name: [
            path
            for path in find_package_paths(name)
            if name in stage_packages or not str(path).startswith(ignored)
        ]
        for name in sorted(filter(str.isidentifier, names | stage_packages))
    }
    return {name: paths for name, paths in packages.items() if paths}
