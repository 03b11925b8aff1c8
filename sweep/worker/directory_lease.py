"""Mutual exclusion between the attempts of one trial, which share a directory.

On a node that SLURM has lost, an attempt keeps running beside its successor. So an attempt holds a
lease file, which its fork server renews. A successor revokes the lease by renaming the file, and
waits until the holder has released it or it has expired. The server kills a trial whose lease is
revoked, and suspends one whose lease it cannot renew.
"""

import contextlib
import mmap
import os
import threading
import time
from pathlib import Path

from slurm.processes import find_process, get_process_name, is_local
from sweep.file_system import list_directory, read_file

CHECK_INTERVAL_SECONDS = 0.5
_RENEWAL_INTERVAL_SECONDS = 4.0
LEASE_SECONDS = 15.0
"""The time after its last renewal until which a holder may run."""
_CREATED, _EXCLUSIVE = 1, 2


def _is_holder_running(path: Path) -> bool:
    """Return whether the holder of the lease file `path` may still be running."""
    try:
        holder = read_file(path).decode(errors="replace")
    except FileNotFoundError:
        return False
    return not holder or not is_local(holder) or find_process(holder) is not None


class DirectoryLease:
    """One rank's lease on `trial_directory` for `attempt`. Create it before the trial's fork."""

    def __init__(self, trial_directory: Path, attempt: str, rank: int) -> None:
        self.directory, self.attempt = trial_directory, attempt
        self._name = f"{attempt}_{rank}"
        self._flag = mmap.mmap(-1, 1)
        """0, `_CREATED` or `_EXCLUSIVE`. The server and the trial's processes share it."""
        self._renewal_time = time.monotonic()
        self._renewal: threading.Thread | None = None
        self.is_revoked = False

    @property
    def is_held(self) -> bool:
        """Whether `acquire` has returned."""
        return self._flag[0] == _EXCLUSIVE

    @property
    def has_expired(self) -> bool:
        """Whether a successor may have stopped waiting, so that the trial must not run."""
        return time.monotonic() - self._renewal_time > LEASE_SECONDS

    def acquire(self) -> None:
        """In the trial: take the lease, and wait until no other attempt can be running."""
        if self.is_held:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        if not self._flag[0]:
            holder = get_process_name(os.getpid())
            (self.directory / f"lease_{self._name}").write_text(holder, encoding="utf-8")
            self._flag[0] = _CREATED
        revoked = []
        for file_name in list_directory(self.directory):
            kind, _, name = file_name.partition("_")
            if kind in ("lease", "revoked") and not name.startswith(f"{self.attempt}_"):
                revoked.append(self.directory / f"revoked_{name}")
                with contextlib.suppress(FileNotFoundError):
                    (self.directory / file_name).rename(revoked[-1])
        deadline = time.monotonic() + LEASE_SECONDS + 4 * CHECK_INTERVAL_SECONDS
        while any(map(_is_holder_running, revoked)) and time.monotonic() < deadline:
            time.sleep(0.2)
        for path in revoked:
            path.unlink(missing_ok=True)
        self._flag[0] = _EXCLUSIVE

    def start_renewal(self) -> None:
        """In the server: renew the lease if due, in a thread: the file system may not respond."""
        if not self._flag[0]:
            self._renewal_time = time.monotonic()
        is_due = time.monotonic() - self._renewal_time > _RENEWAL_INTERVAL_SECONDS
        if is_due and not (self._renewal and self._renewal.is_alive()):
            self._renewal = threading.Thread(target=self._renew_file, daemon=True)
            self._renewal.start()

    def _renew_file(self) -> None:
        start_time = time.monotonic()
        try:
            os.utime(self.directory / f"lease_{self._name}")
        except FileNotFoundError:
            self.is_revoked = True
        except OSError:
            # On NFS a renamed file gives ESTALE, and a listing tells that from an outage.
            with contextlib.suppress(OSError):
                self.is_revoked = f"lease_{self._name}" not in list_directory(self.directory)
        else:
            self._renewal_time = start_time

    def release(self) -> None:
        """In the server: delete the lease file, once none of the trial's processes is left."""
        if self._renewal:
            self._renewal.join()
        if self._flag[0]:
            for kind in ("lease", "revoked"):
                with contextlib.suppress(OSError):
                    (self.directory / f"{kind}_{self._name}").unlink()
        self._flag.close()
