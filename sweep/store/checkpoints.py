"""A trial's checkpoints. Each has a unique file name that contains its checksum."""

import io
import pickle
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from sweep.atomic_write import write_file
from sweep.file_system import list_directory, read_file

if TYPE_CHECKING:
    import torch

_FILE_NAME = re.compile(r"checkpoint_(\d+)_(.+)_([0-9a-f]{8})\.(pt|pickle)")
_MOVED_MODULES = {"sweep.trial": "sweep.worker.trial", "sweep.study": "sweep.study.schema"}
"""The current module of the public classes that 0.1.0 pickled under each old module name."""


class CheckpointFile(NamedTuple):
    """A checkpoint's path, and the fields of its file name."""

    number: int
    attempt: str
    checksum: int
    path: Path


def list_checkpoints(directory: Path) -> list[CheckpointFile]:
    """Return the checkpoints in a trial's `directory`, newest first."""
    matches = [(_FILE_NAME.fullmatch(name), directory / name) for name in list_directory(directory)]
    files = [CheckpointFile(int(m[1]), m[2], int(m[3], 16), path) for m, path in matches if m]
    return sorted(files, reverse=True)


def encode_state(state: Any) -> tuple[bytes, str]:
    """Serialise `state`. Return the bytes, and the file suffix that names their format."""
    if (torch := sys.modules.get("torch")) is None:
        return pickle.dumps(state), ".pickle"
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue(), ".pt"


class _StateUnpickler(pickle.Unpickler):
    """An unpickler that also finds the classes of `_MOVED_MODULES`."""

    def find_class(self, module: str, name: str) -> Any:
        """Return the class `name` from the current location of `module`."""
        return super().find_class(_MOVED_MODULES.get(module, module), name)


def decode_state(content: bytes, suffix: str, get_device: Callable[[], torch.device]) -> Any:
    """Deserialise a state. CPU tensors stay on the CPU; the others go to `get_device()`."""
    if suffix == ".pickle":
        return _StateUnpickler(io.BytesIO(content)).load()
    import torch

    def map_storage(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=get_device())

    pickle_module = SimpleNamespace(__name__="pickle", Unpickler=_StateUnpickler)
    return torch.load(io.BytesIO(content), map_storage, pickle_module, weights_only=False)


class CheckpointStore:
    """Reads and writes one attempt's checkpoints. It keeps two, in case the newest is damaged."""

    def __init__(self, directory: Path, attempt: str) -> None:
        self._directory, self._attempt = directory, attempt
        self._latest: CheckpointFile | None = None
        self._number = 0

    def read_latest(self) -> tuple[CheckpointFile, bytes] | None:
        """Return the newest checkpoint whose checksum matches, with its content."""
        files = list_checkpoints(self._directory)
        for file in files:
            self._number = max(self._number, file.number)
            try:
                content = read_file(file.path)
            except FileNotFoundError:
                continue
            if zlib.crc32(content) == file.checksum:
                self._latest = file
                return file, content
            print(f"{file.path.name} is damaged and was skipped", file=sys.stderr)
        return None

    def save(self, content: bytes, suffix: str) -> bool:
        """Write a checkpoint, and return whether `content` differs from the previous one's."""
        number, checksum = self._number + 1, zlib.crc32(content)
        path = self._directory / f"checkpoint_{number}_{self._attempt}_{checksum:08x}{suffix}"
        write_file(path, content)
        previous, self._latest = self._latest, CheckpointFile(number, self._attempt, checksum, path)
        self._number = number
        for file in list_checkpoints(self._directory):
            if file.number < number and file != previous:
                file.path.unlink(missing_ok=True)
        return previous is None or previous.checksum != checksum
