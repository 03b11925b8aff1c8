"""Choose the files that a snapshot copies. Every other entry of the project is linked."""

import contextlib
import glob
import os
import stat
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sweep.errors import StudyKeyError
from sweep.store.manifest import (
    CONFIG_SUFFIXES,
    MAX_COPY_BYTES,
    PROJECT_TREE,
    SOURCE_SUFFIXES,
    Manifest,
    Tree,
    compute_signature,
    is_environment,
    is_install_directory,
)
from sweep.store.user_modules import HARNESS_ROOT, is_library

_MAX_DATA_FILE_COUNT = 1000
"""A directory in which this many files come before any source file is linked as a whole."""
_MAX_COPY_COUNT, _MAX_TOTAL_BYTES = 5000, 32 * 2**20
"""The limits on a tree's copies of files that are not source code. The rest are linked."""
_OMITTED_NAMES = (".git", "__pycache__")
_LOG_SUFFIXES = (".log", ".out", ".err")


class CodeSources(NamedTuple):
    """Where a study's code is."""

    anchor: Path
    """The first of `import_paths`, or else the study's directory."""
    study_directory: Path
    import_paths: list[Path]
    packages: dict[str, list[Path]]
    """The paths of the user's top-level packages, and of the stages' wherever they are."""
    stage_packages: set[str]
    patterns: Sequence[str] | None
    """The study's `code`."""
    study_files: Sequence[Path]
    data: Path | None


def _run_git(directory: Path, *arguments: str) -> str | None:
    """Return the output of a git command in `directory`; None if it fails or git is absent."""
    command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
    try:
        return os.fsdecode(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except OSError, subprocess.CalledProcessError:
        return None


def _find_git_root(directory: Path) -> Path | None:
    """Return the root of the work tree that holds `directory` and does not ignore it."""
    root = next((p for p in (directory, *directory.parents) if (p / ".git").exists()), None)
    if root and root != directory and _run_git(directory, "check-ignore", ".") is not None:
        return None
    return root


def describe_commit(directory: Path) -> str | None:
    """Return the commit that is checked out in `directory`, marked if tracked files differ."""
    if not _find_git_root(directory) or not (commit := _run_git(directory, "rev-parse", "HEAD")):
        return None
    is_modified = _run_git(directory, "status", "--porcelain", "--untracked-files=no")
    return commit.strip() + (" (modified)" if is_modified else "")


def _is_run_directory(path: Path) -> bool:
    return (path / "run.json").exists() and (path / "launches").is_dir()


def _is_data_directory(directory: Path) -> bool:
    file_count = 0
    for parent, directory_names, names in os.walk(directory):
        if "run.json" in names and _is_run_directory(Path(parent)):
            directory_names.clear()
        if any(name.endswith(SOURCE_SUFFIXES) for name in names):
            return False
        if (file_count := file_count + len(names)) > _MAX_DATA_FILE_COUNT:
            return True
    return False


def _list_output_files() -> set[tuple[int, int]]:
    """Return the device and inode of this process's stdout and stderr."""
    identities = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            identities.add((status.st_dev, status.st_ino))
    return identities


class _TreeScanner:
    """Builds the `Tree` of `root`, in which the files at or under the `selected` paths count."""

    def __init__(self, root: Path, selected: Iterable[Path], run: Path, data: Path | None) -> None:
        self._root, self._selected, self._run, self._data = root, set(selected), run, data
        self._ancestors = {
            parent
            for path in {p.parent for p in self._selected}
            for parent in (path, *path.parents)
        }
        self._tree = Tree(str(root), {}, {}, {})
        self._candidates: dict[str, os.stat_result] = {}
        self._output_files = _list_output_files()
        self._has_siblings = not is_library(root) and root != HARNESS_ROOT

    def scan(self) -> Tree:
        """Return the tree. Within the limits, configuration is copied first, then small files."""
        self._scan_directory(self._root, "", self._root in self._selected, {self._root})
        # A private parent directory protects the originals, so the copies must be as private.
        for parent in set(self._root.parents) - set(self._run.parents):
            mode = parent.stat().st_mode
            self._tree.modes[""] &= (
                0o700 | (0o070 if mode & 0o011 else 0) | (0o007 if mode & 0o001 else 0)
            )
        copy_count = byte_count = 0
        for name, status in sorted(
            self._candidates.items(),
            key=lambda item: (not item[0].endswith(CONFIG_SUFFIXES), item[1].st_size, item[0]),
        ):
            if not (is_copied := name.endswith(SOURCE_SUFFIXES)):
                copy_count, byte_count = copy_count + 1, byte_count + status.st_size
                is_copied = copy_count <= _MAX_COPY_COUNT and byte_count <= _MAX_TOTAL_BYTES
                is_copied &= status.st_size <= MAX_COPY_BYTES
            signature = compute_signature(str(self._root / name), by_content=is_copied)
            if is_copied and signature:
                self._tree.files[name] = signature
                self._tree.modes[name] = stat.S_IMODE(status.st_mode)
            else:
                self._tree.links[name] = signature
        return self._tree

    def _scan_directory(self, path: Path, name: str, is_selected: bool, visited: set[Path]) -> None:
        """Add the directory `path` under the relative `name`. `visited` detects link cycles."""
        children = sorted(path.iterdir())
        self._tree.modes[name] = stat.S_IMODE(path.stat().st_mode) | 0o700
        for child in children:
            if child.name in _OMITTED_NAMES or child == self._run:
                continue
            child_name = str(Path(name, child.name))
            is_child_selected = child in self._selected or (is_selected and child.name[0] != ".")
            if not is_child_selected and child not in self._ancestors:
                is_private = child.name[0] == "." and (child.is_dir() or path == Path.home())
                if is_private or not (name or self._has_siblings):
                    continue
            try:
                is_added = self._add_entry(child, child_name, is_child_selected, visited)
            except OSError:
                is_added = False
            if not is_added:
                self._tree.links[child_name] = ""

    def _add_entry(self, path: Path, name: str, is_selected: bool, visited: set[Path]) -> bool:
        """Add or omit `path`. Return False if it is to be linked, as no part of the code."""
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            is_log = (
                path.suffix in _LOG_SUFFIXES or (status.st_dev, status.st_ino) in self._output_files
            )
            if is_selected and not is_log and path != self._data:
                self._candidates[name] = status
            return name in self._candidates
        if not stat.S_ISDIR(status.st_mode):
            return False
        real_path = path.resolve()
        if real_path == self._run or _is_run_directory(path) or is_environment(str(path)):
            return True
        if any(directory.is_relative_to(real_path) for directory in visited):
            return False
        if not is_selected and path not in self._ancestors:
            return self._run.is_relative_to(real_path)  # A link to it would be a cycle.
        if is_install_directory(str(path)) or _is_data_directory(path):
            return False
        if real_path == self._data and not any(path.glob("*.py")):
            return False
        self._scan_directory(path, name, is_selected, visited | {real_path})
        if self._run.is_relative_to(real_path) and all(map(_is_run_directory, path.iterdir())):
            del self._tree.modes[name]  # The launch itself may have created it.
        return True


def _expand_patterns(patterns: Sequence[str], anchor: Path) -> list[Path]:
    paths = []
    for pattern in map(os.path.expanduser, patterns):
        names = glob.glob(pattern, root_dir=anchor, recursive=True)  # noqa: PTH207
        if not (names := [pattern] if (anchor / pattern).exists() else names):
            raise StudyKeyError("code", f"{pattern} matches no file in {anchor}")
        paths += [Path(os.path.normpath(anchor / name)) for name in names]
    return paths


def _select_project(sources: CodeSources) -> tuple[Path, list[Path]] | None:
    """Return the project's root and its selected paths; None if the stages are not the user's."""
    anchor, git_root = sources.anchor, _find_git_root(sources.anchor)
    is_below_cwd = anchor.is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd())
    root = git_root or (Path.cwd() if is_below_cwd else anchor)
    stage_paths = [p for name in sources.stage_packages for p in sources.packages.get(name, ())]
    own_paths = [
        path
        for path in stage_paths
        if path.is_relative_to(root) and not is_library(path) and path.parent != HARNESS_ROOT
    ]
    if sources.patterns is not None:
        selected = _expand_patterns(sources.patterns, sources.study_directory) + own_paths
        directories = [path if path.is_dir() else path.parent for path in selected]
        return Path(os.path.commonpath([root, *directories])), selected
    if not own_paths and not any(path.is_relative_to(root) for path in sources.import_paths):
        return None
    if git_root and (listing := _run_git(root, "ls-files", "-coz", "--exclude-standard")):
        return root, [root / name for name in listing.split("\0") if name]
    directories = [*sources.import_paths, *(path.parent for path in sources.study_files[:1])]
    return root, [path for path in (anchor, *directories, *own_paths) if path.is_relative_to(root)]


def _list_modules(package: Path) -> list[Path]:
    """Return the source files of `package`, which are code even if git ignores them."""
    if not package.is_dir():
        return [package]
    subpackages = (
        path.parent for path in package.glob("*/__init__.py") if not path.parent.is_symlink()
    )
    return [*package.glob("*.py"), *(m for path in subpackages for m in _list_modules(path))]


def scan_project(sources: CodeSources, run: Path) -> Manifest:
    """Return the manifest of `sources` as they are now, for a snapshot in the directory `run`."""
    selections: dict[str, tuple[Path, list[Path]]] = {}
    if project := _select_project(sources):
        selections[PROJECT_TREE] = project
    for name, paths in sources.packages.items():
        for index, path in enumerate(paths):
            if project and path.is_relative_to(project[0]) and not is_library(path):
                if sources.patterns is None:
                    project[1].extend(_list_modules(path))
                continue
            root = path.parent if is_library(path) else _find_git_root(path.parent) or path.parent
            for other_root, selected in selections.values():
                if other_root == root and not is_library(path):
                    selected.append(path)
                    break
            else:
                selections[f"package-{name}" + (f"-{index}" if index else "")] = root, [path]
    trees = {
        name: _TreeScanner(root, selected, run, sources.data).scan()
        for name, (root, selected) in selections.items()
    }
    manifest = Manifest(trees, str(sources.anchor), list(map(str, sources.import_paths)), [])
    keys = (manifest.get_key(str(path)) for path in sources.study_files)
    return manifest._replace(study_files=sorted(filter(None, keys)))
