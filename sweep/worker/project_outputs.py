"""Send the files that a trial writes beside `__file__` to the live project, as a script's would go.

Each function is called just before the operation, and prepares a link for it to follow.
"""

import contextlib
import os

from sweep.store.manifest import Manifest


def _replace_by_link(path: str, target: str) -> None:
    temporary_path = os.path.join(os.path.dirname(path), f".part-{os.urandom(4).hex()}")
    os.symlink(target, temporary_path)
    os.replace(temporary_path, path)


class OutputLinker:
    """Links paths in the frozen trees of `snapshot` to their live counterparts.

    If the project is not writable, the file stays in the frozen tree.
    """

    def __init__(self, snapshot: str, manifest: Manifest) -> None:
        self._prefix, self._manifest = f"{snapshot}/", manifest

    def _get_live_path(self, path: str) -> str | None:
        """Return the counterpart of `path`; None unless its directory is in a frozen tree."""
        key = path.removeprefix(self._prefix)
        if key.partition("/")[0] not in self._manifest.trees or "/__pycache__/" in key:
            return None
        is_frozen = os.path.realpath(os.path.dirname(path)).startswith(self._prefix)
        return self._manifest.get_live_path(key) if is_frozen else None

    def _get_link_target(self, path: str) -> str | None:
        live_path = self._get_live_path(path)
        return live_path if os.path.islink(path) and os.readlink(path) == live_path else None

    def prepare_write(self, path: str) -> None:
        """Make `path`, which is about to be truncated or appended to, a link to the live file."""
        if (live_path := self._get_live_path(path)) and not os.path.islink(path):
            with contextlib.suppress(OSError):
                if os.path.isdir(os.path.dirname(path)) and not os.path.isdir(path):
                    os.makedirs(os.path.dirname(live_path), exist_ok=True)
                    os.close(os.open(live_path, os.O_WRONLY | os.O_CREAT, 0o666))
                    _replace_by_link(path, live_path)

    def prepare_rename(self, source: str, target: str) -> None:
        """Rename the live file behind the link `source`, which is about to become `target`."""
        if live_source := self._get_link_target(source):
            live_target = self._get_live_path(target)
            with contextlib.suppress(OSError):
                if live_target:
                    os.makedirs(os.path.dirname(live_target), exist_ok=True)
                    os.replace(live_source, live_target)
                    _replace_by_link(source, live_target)
                else:  # It leaves the frozen tree, so the file itself must move.
                    os.replace(live_source, source)

    def prepare_removal(self, path: str) -> None:
        """Delete the live file behind the link `path`, which is about to be deleted."""
        if live_path := self._get_link_target(path):
            with contextlib.suppress(OSError):
                os.remove(live_path)
