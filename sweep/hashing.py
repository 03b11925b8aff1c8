"""Content hashes, from which trial ids and snapshot names are built."""

import hashlib
import json
from pathlib import Path
from typing import Any

_IGNORED_NAMES = ("__pycache__", "Thumbs.db", "desktop.ini")


def _normalise_value(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {str(key): _normalise_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalise_value(item) for item in value]
    return value


def hash_values(*parts: Any) -> str:
    """Return 16 hex digits for the JSON-like `parts`. Key order is ignored, and 1.0 equals 1."""
    text = json.dumps(_normalise_value(parts), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _list_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return [(key, _list_keys(item)) for key, item in value.items()]
    return list(map(_list_keys, value)) if isinstance(value, list) else None


def get_key_order(params: dict[str, Any]) -> dict[str, Any]:
    """Return the nested keys of each of the JSON-like `params`, as lists that keep their order."""
    return {n: _list_keys(value) for n, value in params.items() if isinstance(value, dict | list)}


def hash_content(path: Path) -> str:
    """Return the hash of the content of the file or directory `path`, independent of its path."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    children = (c for c in path.iterdir() if c.name[0] != "." and c.name not in _IGNORED_NAMES)
    return hash_values({c.name: hash_content(c) for c in children if c.is_file() or c.is_dir()})
