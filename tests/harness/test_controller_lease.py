"""A controller on another host, whose clock differs from this host's."""

import os
import time

import pytest

import sweep
from slurm.processes import get_process_name, is_local
from sweep.store import lease as leases
from sweep.store.run_directory import RunDirectory


@pytest.mark.parametrize("clock_skew", [-3600, 3600])
def test_heartbeat_is_judged_by_its_change(tmp_path, monkeypatch, clock_skew):
    run = RunDirectory(tmp_path)
    run.controllers.mkdir()
    path = run.controllers / "1.json"
    path.write_text('{"process": "other-host:1:1.00"}')

    def send_heartbeat(*_):
        os.utime(path, (0, time.time() + clock_skew))

    send_heartbeat()
    monkeypatch.setattr(leases, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    assert leases.require_no_controller(run) == 1
    monkeypatch.setattr(leases, "HEARTBEAT_INTERVAL_SECONDS", 5)
    monkeypatch.setattr(time, "sleep", send_heartbeat)
    with pytest.raises(sweep.StudyError, match="process 1 on other-host"):
        leases.require_no_controller(run)


def test_damaged_process_name_is_not_local():
    name = get_process_name(os.getpid())
    assert is_local(name)
    for length in range(len(name)):
        assert not is_local(name[:length])
        assert not is_local(f"{name[:length]}\0{name[length + 1 :]}")
