"""The index of a snapshot's frozen files, and the mapping from live paths to their copies.

Every interpreter that a trial starts imports this module, so it uses only the standard library.
"""

import functools
import hashlib
import json
import os
import stat
import sys
from typing import NamedTuple, Self

MANIFEST_FILE = "manifest.json"
PROJECT_TREE = "stage-code"
MAX_COPY_BYTES = 2**20
"""A larger file is linked, and identified by its size and modification time."""
SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".zsh", ".R", ".jl", ".lua", ".pl", ".m")
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".gin")


class Tree(NamedTuple):
    """One frozen directory. The keys of its dicts are paths relative to `root`."""

    root: str
    files: dict[str, str]
    """The hash of each copied file."""
    links: dict[str, str]
    """Each linked entry, with its signature if it is a large file of the project, else ""."""
    modes: dict[str, int]
    """The permissions of each copied file and directory."""


class Manifest(NamedTuple):
    """A snapshot's trees. A file's key is its path in the snapshot, `TREE/RELATIVE_PATH`."""

    trees: dict[str, Tree]
    anchor: str
    """The stages' directory, relative to which a moved project's files are found."""
    import_paths: list[str]
    study_files: list[str]
    """The keys of the study's own files, whose settings count through trial ids."""
    data_metadata: str = ""
    """The hash of the names, sizes and times of the data's files."""

    @classmethod
    def read(cls, snapshot: str | os.PathLike[str]) -> Self:
        """Return the manifest of the directory `snapshot`."""
        with open(os.path.join(snapshot, MANIFEST_FILE), "rb") as file:
            trees, *fields = json.load(file)
        return cls({name: Tree(*tree) for name, tree in trees.items()}, *fields)

    def get_key(self, path: str) -> str | None:
        """Return the key of the absolute, live `path`; None if it is in no tree's root."""
        keys = [
            f"{name}/{path[len(root) :]}".rstrip("/")
            for name, tree in self.trees.items()
            if f"{path}/".startswith(root := os.path.join(tree.root, ""))
        ]
        if len(keys) > 1:  # Roots may be nested or equal.
            keys.sort(key=lambda key: not self.is_copied(key))
        return keys[0] if keys else None

    def is_copied(self, key: str) -> bool:
        """Return whether `key` is a copied file or directory."""
        name, _, relative = key.partition("/")
        return name in self.trees and relative in self.trees[name].modes

    def get_hash(self, key: str) -> str | None:
        """Return the hash of `key` at launch; None if it is not a copied file."""
        name, _, relative = key.partition("/")
        return self.trees[name].files.get(relative) if name in self.trees else None

    def get_live_path(self, key: str) -> str:
        """Return the path of the original of `key`. An absolute path is its own key."""
        name, _, relative = key.partition("/")
        return os.path.normpath(os.path.join(self.trees[name].root, relative)) if name else key

    def list_signatures(self) -> dict[str, str]:
        """Return the signature of each of the trees' files by key, except the study's files."""
        return {
            key: signature
            for name, tree in self.trees.items()
            for relative, signature in (tree.links | tree.files).items()
            if signature and (key := f"{name}/{relative}") not in self.study_files
        }


def hash_bytes(content: bytes) -> str:
    """Return 16 hex digits for `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def compute_signature(path: str, *, by_content: bool = False) -> str:
    """Return a string that changes with the file or the directory listing `path`; "" if absent.

    With `by_content`, a file above `MAX_COPY_BYTES` is hashed too.
    """
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            names = sorted(n for n in os.listdir(path) if n[0] != "." and n != "__pycache__")
            return hash_bytes(json.dumps(names).encode())
        if not stat.S_ISREG(status.st_mode):
            return ""
        if status.st_size > MAX_COPY_BYTES and not by_content:
            return f"{status.st_size}:{status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hash_bytes(file.read())
    except OSError:
        return ""


def is_binary_file(path: str) -> bool:
    """Return whether `path` is a file with a NUL byte near its start."""
    try:
        with open(path, "rb") as file:
            return b"\0" in file.read(1024)
    except OSError:
        return False


def is_environment(directory: str) -> bool:
    """Return whether `directory` is a virtual environment or a conda environment."""
    return any(os.path.exists(f"{directory}/{name}") for name in ("pyvenv.cfg", "conda-meta"))


@functools.cache
def is_install_directory(directory: str) -> bool:
    """Return whether `directory` holds installed packages."""
    if os.path.basename(directory) in ("site-packages", "dist-packages"):
        return True
    try:
        names = os.listdir(directory)
    except OSError:
        return False
    return any(name.endswith(".dist-info") for name in names)


def list_library_prefixes() -> tuple[str, ...]:
    """Return the directories of the interpreter and of installed packages, each with a slash."""
    directories = {os.path.dirname(os.__file__), *filter(is_install_directory, sys.path)}
    for prefix in (sys.prefix, sys.base_prefix):
        directories |= {os.path.join(prefix, name) for name in ("bin", "lib", "lib64", "share")}
    directories |= set(map(os.path.realpath, directories))
    return tuple(os.path.join(directory, "") for directory in directories)
