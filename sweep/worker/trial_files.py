"""A running trial's directory and checkpoints, which it touches only under its lease."""

import contextlib
from pathlib import Path

from sweep.atomic_write import sync_path
from sweep.file_system import path_exists
from sweep.store.checkpoints import CheckpointFile, CheckpointStore
from sweep.store.job_config import OUTPUT_NAME
from sweep.worker.channel import SupervisorChannel
from sweep.worker.directory_lease import DirectoryLease
from sweep.worker.file_retries import retry_on_full_disk
from sweep.worker.own_checkpoints import OwnCheckpoints


class TrialFiles:
    """The files in the directory of `lease`. A trial that uses none creates none."""

    def __init__(self, lease: DirectoryLease, channel: SupervisorChannel) -> None:
        self._lease, self._channel, self.attempt = lease, channel, lease.attempt
        self.output_directory = lease.directory / OUTPUT_NAME
        self._checkpoints = CheckpointStore(lease.directory, lease.attempt)
        self.own_checkpoints = OwnCheckpoints(lease.directory, channel)

    @property
    def is_used(self) -> bool:
        """Whether this attempt or an earlier one has used the directory."""
        return self._lease.is_held

    def _acquire_lease(self) -> None:
        retry_on_full_disk(self._lease.acquire, self._channel)

    def create_output_directory(self) -> Path:
        """Return `output_directory`, created if it is absent."""
        self._acquire_lease()
        retry_on_full_disk(lambda: self.output_directory.mkdir(exist_ok=True), self._channel)
        return self.output_directory

    def wait_for_earlier_attempts(self) -> bool:
        """Wait until no earlier attempt can write, and return whether one may have left files."""
        if has_files := path_exists(self._lease.directory):
            self._acquire_lease()
        return has_files

    def read_checkpoint(self) -> tuple[CheckpointFile, bytes] | None:
        """Return the latest checkpoint with its content, and take over the files of 0.1.0's."""
        latest = self._checkpoints.read_latest()
        if latest and not path_exists(self.output_directory):
            with contextlib.suppress(FileNotFoundError):
                (self._lease.directory / latest[0].attempt).rename(self.output_directory)
        return latest

    def save_checkpoint(self, content: bytes, suffix: str) -> bool:
        """Sync the files, write a checkpoint, and return whether it differs from the last one."""
        self._acquire_lease()
        self.sync_files()
        return retry_on_full_disk(lambda: self._checkpoints.save(content, suffix), self._channel)

    def sync_files(self) -> bool:
        """Flush `output_directory` to disk, and return whether it exists."""
        if not path_exists(directory := self.output_directory):
            return False
        for path in [*directory.rglob("*"), directory, directory.parent]:
            # A thread of the trial may delete a temporary file meanwhile.
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() or path.is_dir():
                    sync_path(path)
        return True
