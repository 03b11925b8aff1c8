"""Two attempts of one trial never run in its directory at the same time."""

import threading

from slurm.processes import get_process_name
from sweep.worker import directory_lease
from sweep.worker.directory_lease import DirectoryLease
from tests.harness.workspace import wait_until


def test_successor_waits_until_revoked_holder_releases(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_lease, "_RENEWAL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(directory_lease, "LEASE_SECONDS", 600)
    old, peer = DirectoryLease(tmp_path, "1-0.0.0", 0), DirectoryLease(tmp_path, "1-0.0.0", 1)
    old.acquire()
    peer.acquire()
    successor = DirectoryLease(tmp_path, "1-0.1.0", 0)
    thread = threading.Thread(target=successor.acquire, daemon=True)
    thread.start()
    for lease in (old, peer):
        wait_until(lambda lease=lease: lease.start_renewal() or lease.is_revoked)
        assert not successor.is_held
        lease.release()
    thread.join(60)
    assert successor.is_held
    successor.release()
    assert not list(tmp_path.iterdir())


def test_lease_of_dead_process_is_taken_and_remote_one_expires(tmp_path, monkeypatch):
    host = get_process_name(1).partition(":")[0]
    for holder, seconds in ((f"{host}:1:-100.00", 3600), ("other-node:1:0.0", 0)):
        monkeypatch.setattr(directory_lease, "LEASE_SECONDS", seconds)
        monkeypatch.setattr(directory_lease, "CHECK_INTERVAL_SECONDS", 0.01)
        (tmp_path / "lease_1-0.0.0_0").write_text(holder)
        lease = DirectoryLease(tmp_path, "2-0.0.0", 0)
        lease.acquire()
        assert [path.name for path in tmp_path.iterdir()] == ["lease_2-0.0.0_0"]
        assert lease.has_expired == (seconds == 0)
        lease.release()
