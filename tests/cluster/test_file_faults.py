"""Faults of a shared file system."""

import contextlib
import os
import shutil
import threading
import time
from collections import deque
from pathlib import Path

import psutil
import pytest

from tests.harness.workspace import wait_until


def test_trial_resumes_after_kill_during_checkpoint_write(cluster):
    workspace = cluster()
    workspace.write_workload(steps=60)
    run = workspace.start(env={"PADDING_BYTES": str(40 << 20)})
    trial = psutil.Process(workspace.wait_for_steps().pid)
    while True:
        half_written = wait_until(lambda: list(workspace.out.glob("trials/*/*/.part-*")))
        trial.suspend()
        if half_written[0].exists():
            break
        trial.resume()
    trial.kill()
    workspace.finish(run)
    workspace.assert_matches_reference(repeated_intervals=1)
    assert not list(workspace.out.glob("trials/*/*/*checkpoint*"))


def test_damaged_checkpoint_falls_back_to_previous(cluster):
    workspace = cluster()
    workspace.write_workload(steps=100)
    run = workspace.start()
    trial = psutil.Process(workspace.wait_for_steps(30).pid)
    trial.suspend()
    newest = max(workspace.out.glob("trials/*/*/checkpoint_*"), key=lambda p: p.stat().st_mtime)
    newest.write_bytes(newest.read_bytes()[:-9] + bytes(9))
    trial.kill()
    workspace.finish(run)
    assert f"{newest.name} is damaged" in workspace.call("logs", workspace.out, "train")
    workspace.assert_matches_reference(
        repeated_intervals=2
    )  # The interrupted interval and the damaged one.


def test_run_finishes_after_disk_is_temporarily_full(cluster):
    workspace = cluster()
    disk = workspace.directory / "disk"
    disk.mkdir()
    workspace.cluster.call("mount", "-t", "tmpfs", "-o", "size=32M", "tmpfs", disk)
    mounted_disk = Path(f"/proc/{workspace.cluster.namespace_process.pid}/root{disk}")
    workspace.out = disk / "out"
    workspace.write_site(max_jobs=2)
    workspace.write_workload(points=4, steps=40, retries=0)
    run = workspace.start()
    for _ in range(2):
        workspace.wait_for_steps(25)
        for _ in range(100):  # Refill any space that the run frees.
            with contextlib.suppress(OSError), (mounted_disk / "filler").open("ab") as filler:
                filler.write(bytes(shutil.disk_usage(mounted_disk).free))
            time.sleep(0.05)
        assert shutil.disk_usage(mounted_disk).free == 0
        (mounted_disk / "filler").unlink()
    workspace.finish(run)
    workspace.assert_matches_reference(
        repeated_intervals=2,
        out=shutil.copytree(mounted_disk / "out", workspace.directory / "copy", True),
    )


class DelayedMirror(threading.Thread):
    """Mirrors a run between two directories; the nodes' writes arrive `seconds` late."""

    def __init__(self, controller, nodes, seconds):
        super().__init__(daemon=True)
        self.controller, self.nodes, self.seconds = controller, nodes, seconds
        self.stop_event = threading.Event()

    def run(self):
        writers, sizes, in_transit = {}, {}, deque()
        sides = [(self.controller, self.nodes, 0), (self.nodes, self.controller, self.seconds)]
        while not self.stop_event.wait(0.05):
            for source, target, delay in sides:
                for path in source.rglob("*"):
                    name = path.relative_to(source)
                    with contextlib.suppress(OSError):
                        size = path.stat().st_size
                        if writers.setdefault(name, source) == source and sizes.get(name) != size:
                            sizes[name] = size
                            change = (time.monotonic() + delay, target / name, path.read_bytes())
                            in_transit.append(change) if delay else self.write_copy(*change[1:])
            while in_transit and in_transit[0][0] < time.monotonic():
                self.write_copy(*in_transit.popleft()[1:])

    def write_copy(self, path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.nodes.with_name("in-transit")
        temporary_path.write_bytes(content)
        temporary_path.replace(path)


@pytest.mark.chaos
def test_delayed_files_duplicate_no_attempt(cluster):
    workspace = cluster()
    workspace.write_site(file_delay="8s", setup="sleep 1")
    workspace.write_workload(points=2, steps=20)
    view = workspace.directory / "view"
    view.mkdir()
    workspace.out.mkdir()
    for batch in range(1, 10):  # SLURM opens a job's log before the copy creates its directory.
        (workspace.out / "jobs" / str(batch)).mkdir(parents=True)
    copy = DelayedMirror(view, workspace.out, seconds=5)
    copy.start()
    own_view = ["unshare", "-m", "sh", "-c", 'mount --bind view out && exec "$@"', "sh"]
    run = workspace.start(prefix=own_view)
    wait_until(lambda: len(workspace.read_steps()) == 40)
    time.sleep(0.5)
    # The jobs vanish from the queue well before their results can be seen.
    workspace.cluster.call("scancel", "--signal=KILL", "--full", "-u", str(os.getuid()))
    workspace.finish(run)
    copy.stop_event.set()
    assert set(
        workspace.assert_matches_reference(repeated_intervals=0, out=view).trials.attempts
    ) == {1}
