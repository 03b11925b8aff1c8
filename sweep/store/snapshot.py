"""Code snapshots, so that a job which starts days after its launch runs the launch's code.

A snapshot holds the frozen trees of a `Manifest`, and a copy of the harness that wrote it.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from sweep.atomic_write import write_atomically, write_file
from sweep.errors import StudyError
from sweep.hashing import hash_values
from sweep.store.frozen_imports import FrozenTreeFinder
from sweep.store.manifest import (
    MANIFEST_FILE,
    PROJECT_TREE,
    Manifest,
    Tree,
    compute_signature,
    hash_bytes,
)
from sweep.store.user_modules import HARNESS_PACKAGES, HARNESS_ROOT, import_from, is_library

_FORMAT_1_INDEX = "modules.json"


class StoredSnapshot:
    """A snapshot of any format, with its `manifest`. Raises StudyError if that is unreadable."""

    def __init__(self, path: Path) -> None:
        self.path, self._module_files = path, dict[str, Path]()
        self.is_format_1 = (path / _FORMAT_1_INDEX).exists()
        try:
            self.manifest = self._convert_format_1() if self.is_format_1 else Manifest.read(path)
        except FileNotFoundError as error:
            raise StudyError(f"{error.filename} is missing; use `run` to launch again") from None
        except ValueError, TypeError:
            index = path / (_FORMAT_1_INDEX if self.is_format_1 else MANIFEST_FILE)
            raise StudyError(f"{index} is damaged; use `run` to launch again") from None

    def _convert_format_1(self) -> Manifest:
        """Return the manifest of a snapshot that holds only modules, each under its dotted name."""
        index = json.loads((self.path / _FORMAT_1_INDEX).read_bytes())
        import_paths, trees = index["folders"], dict[str, Tree]()
        for module, original in sorted(index["modules"].items()):
            root = Path(original).parents[module.count(".") + original.endswith("/__init__.py")]
            is_project = [str(root)] == import_paths[:1]
            name = PROJECT_TREE if is_project else f"package-{module.partition('.')[0]}"
            tree, relative = (
                trees.setdefault(name, Tree(str(root), {}, {}, {})),
                Path(original).relative_to(root),
            )
            copy = self._module_files[f"{name}/{relative}"] = (
                self.path / "stage-code" / f"{module}.py"
            )
            tree.files[str(relative)], tree.modes[str(relative)] = (
                hash_bytes(copy.read_bytes()),
                0o600,
            )
            tree.modes.update({"/".join(parent.parts): 0o700 for parent in relative.parents})
        return Manifest(trees, import_paths[0] if import_paths else "/", import_paths, [])

    def list_own_files(self) -> list[Path]:
        """Return its index and its copies of the user's files: all that a comparison reads."""
        if self.is_format_1:
            return [*self._module_files.values(), self.path / _FORMAT_1_INDEX]
        trees = self.manifest.trees.items()
        paths = (self.path / name / relative for name, tree in trees for relative in tree.files)
        return [*paths, self.path / MANIFEST_FILE]

    def read_file(self, key: str) -> bytes | None:
        """Return the content of the copied file `key`; None if it is absent or damaged."""
        return _read_if_intact(
            self._module_files.get(key, self.path / key), self.manifest.get_hash(key)
        )


def _read_if_intact(path: Path, expected_hash: str | None) -> bytes | None:
    with contextlib.suppress(OSError):
        if expected_hash and hash_bytes(content := path.read_bytes()) == expected_hash:
            return content
    return None


def link_other_entries(manifest: Manifest, run: Path) -> Manifest:
    """Return the format 1 `manifest` with links to the live entries beside its modules."""
    for tree in manifest.trees.values():
        for name in tree.modes.keys() - tree.files.keys():
            if name or not is_library(Path(tree.root)):
                for path in Path(tree.root, name).glob("*"):
                    relative = str(Path(name, path.name))
                    is_omitted = path.name == "__pycache__" or run.is_relative_to(path)
                    if relative not in tree.modes and not is_omitted:
                        tree.links[relative] = ""
    return manifest


def _write_copy(path: Path, content: bytes, mode: int) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(content)
        temporary_path.chmod(mode)


def _write_tree(snapshot: Path, name: str, tree: Tree, source: StoredSnapshot | None) -> None:
    """Create or repair one tree, from the `source` snapshot or else from the live files."""
    for relative in sorted(tree.modes.keys() - tree.files.keys()):
        (snapshot / name / relative).mkdir(mode=0o700, exist_ok=True)
        (snapshot / name / relative).chmod(tree.modes[relative])
    for relative, expected_hash in tree.files.items():
        path, original = snapshot / name / relative, Path(tree.root, relative)
        if compute_signature(str(path), by_content=True) == expected_hash:
            continue
        if source and (source.path / name / relative).is_symlink():  # A trial has written it.
            if not path.is_symlink():
                path.unlink(missing_ok=True)
                path.symlink_to(original)
            continue
        content = source.read_file(f"{name}/{relative}") if source else None
        if content is None and (content := _read_if_intact(original, expected_hash)) is None:
            if source is None:
                raise StudyError(f"{original} changed during the launch; repeat the command")
            raise StudyError(
                f"{source.path / name / relative} is missing or damaged, and {original} has "
                "changed since the launch; use `run` to launch again"
            )
        _write_copy(path, content, tree.modes[relative])
    for relative in tree.links:
        if not os.path.lexists(path := snapshot / name / relative):
            path.symlink_to(Path(tree.root, relative))


def write_snapshot(parent: Path, manifest: Manifest, source: StoredSnapshot | None = None) -> str:
    """Write the running harness and the trees of `manifest` to `parent / HASH`; return the hash.

    Missing or damaged files of an existing snapshot are replaced. With `source`, the trees have
    the content that they have in that snapshot.
    """
    files = {
        str(path.relative_to(HARNESS_ROOT)): path.read_bytes()
        for package in HARNESS_PACKAGES
        for path in (HARNESS_ROOT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    files[MANIFEST_FILE] = json.dumps(manifest, sort_keys=True).encode()
    hashes = {name: hash_bytes(content) for name, content in files.items()}
    launch_time = source.path.stat().st_mtime if source else None
    (snapshot := parent / hash_values(hashes)).mkdir(parents=True, exist_ok=True)
    for name, tree in manifest.trees.items():
        _write_tree(snapshot, name, tree, source)
    for name, content in files.items():
        if compute_signature(str(snapshot / name), by_content=True) != hashes[name]:
            write_file(snapshot / name, content)
    if launch_time:  # A trial takes a file that is newer than its snapshot for a possible edit.
        os.utime(snapshot, (launch_time, launch_time))
    # Python neither syncs nor verifies bytecode, and a truncated file fails every import.
    for path in list(snapshot.rglob("__pycache__/*.pyc")):
        with contextlib.suppress(OSError):
            path.unlink()
    return snapshot.name


@contextlib.contextmanager
def import_from_snapshot(snapshot: Path) -> Iterator[None]:
    """Within the block, import the user's modules from `snapshot`."""
    finder = FrozenTreeFinder(str(snapshot), Manifest.read(snapshot))
    finder.install()
    try:
        with import_from(list(map(Path, finder.list_import_paths()))):
            yield
    finally:
        sys.meta_path.remove(finder)
