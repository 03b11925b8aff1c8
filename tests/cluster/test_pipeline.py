"""The built-in pipeline on the cluster."""

import fcntl
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import sweep
from fsaug.samples import read_samples
from tests.harness.workspace import Workspace, wait_until
from tests.method.studies import TINY


@pytest.fixture
def exclusive_quickstart():
    """Run one variant at a time: each needs both cores to end within its timeout."""
    with Path(__file__).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.mark.chaos
def test_quickstart_finishes_with_gan_on_two_nodes(exclusive_quickstart, cluster):
    workspace = cluster()
    workspace.write_site(max_jobs=2)  # The three nodes share this machine's cores.
    two_nodes = "stages.gan.resources={nodes: 2, ranks: 2}"
    run = workspace.start("run", "quickstart", two_nodes, "--out", workspace.out, *workspace.extra)
    assert "2" in wait_until(
        lambda: [n for n in workspace.cluster.read_queue("%D", "-t", "R") if n != "1"], 300
    )
    output = workspace.finish(run, timeout=800)
    assert all(method in output for method in ("baseline", "augment", "mixup", "gan-semi", "±"))
    summary = sweep.Results(workspace.out).summary.query(
        "stage == 'test' and metric == 'test_accuracy'"
    )
    assert list(summary.n) == [3] * 5
    assert summary["mean"].min() > 60
    assert not workspace.cluster.read_queue()


@pytest.mark.chaos
def test_samples_are_equal_after_kill_without_file_locks(cluster):
    workspace = cluster()
    workspace.write_site(max_jobs=1)
    library = workspace.directory / "no_locks.so"
    source = Path(__file__).with_name("no_locks.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    lockless = {"LD_PRELOAD": str(library)}
    probe = [sys.executable, "-c", "import h5py; h5py.File('probe.h5', 'w')"]
    refused = subprocess.run(
        probe, env=lockless, cwd=workspace.directory, capture_output=True, text=True
    )
    assert "No locks available" in refused.stderr

    study = ["run", "quickstart", *TINY, "stages.samples.params.held_out=1000"]
    run = workspace.start(*study, "--out", workspace.out, *workspace.extra, env=lockless)
    (partial_file, *_) = wait_until(
        lambda: list(workspace.out.glob("trials/*/*/*/samples.h5")), 300
    )
    server_and_trial = workspace.list_processes("sweep.worker.fork_server")
    (writer,) = (each for each in server_and_trial if each.parent() in server_and_trial)
    writer.suspend()
    assert str(partial_file) in [file.path for file in psutil.Process(writer.pid).open_files()]
    writer.kill()
    workspace.finish(run)

    reference = Workspace(workspace.directory)
    reference.call(*study, "--out", "reference")
    actual, expected = (sweep.Results(workspace.directory / name) for name in ("out", "reference"))
    assert list(actual.trials.attempts).count(2) == 1
    columns = ["trial", "selected", "fid", "valid_accuracy", "test_accuracy"]
    assert actual.trials[columns].equals(expected.trials[columns])
    for method in ("gan", "gan-semi"):
        files = [
            r.selected("samples", 0, method=method).dir / "samples.h5" for r in (actual, expected)
        ]
        assert np.array_equal(*(read_samples(file, held_out=True)[0] for file in files))
