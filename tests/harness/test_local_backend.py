"""The allocation of a machine's cores and GPUs, with fake GPU names."""

import pytest

from slurm.backend import Batch, JobRejectedError
from slurm.local_backend import LocalBackend
from slurm.resources import Resources
from tests.harness.workspace import wait_until

TASK = """
    import os, pathlib, time

    def record_gpus(name):
        pathlib.Path(f"{name}.{os.environ['FSAUG_LOCAL_RANK']}").write_text(
            os.environ["CUDA_VISIBLE_DEVICES"]
        )
        time.sleep(600)
"""


@pytest.mark.parametrize(
    ("requested", "gpus", "expected"),
    [
        ({"gpus": "auto"}, 0, {}),
        ({"gpus": "auto", "ranks": 2, "nodes": 2, "time": "9h"}, 2, {"gpus": 1, "ranks": 2}),
        ({"gpus": 1, "pack": 4, "cpus": 4}, 0, {"cpus": 4}),
        ({"gpus": 1, "pack": 4, "cpus": 4}, 1, {"gpus": 1, "pack": 4, "cpus": 2}),
        ({"gpus": 8, "cpus": 64}, 2, {"gpus": 2, "cpus": 8}),
    ],
)
def test_fit_resources_reduces_request_to_machine(requested, gpus, expected):
    backend = LocalBackend(core_count=8, gpus=list("ab"[:gpus]))
    assert backend.fit_resources(Resources(**requested)) == Resources(**expected)


def test_fit_resources_rejects_more_ranks_than_gpus():
    with pytest.raises(JobRejectedError, match="4 ranks need a GPU each"):
        LocalBackend(gpus=["a", "b"]).fit_resources(Resources(gpus=1, ranks=4))


def test_jobs_get_disjoint_gpus(workspace):
    workspace.write("task.py", TASK)
    backend, directory = LocalBackend(core_count=8, gpus=list("abcd")), workspace.directory

    def start(name, ranks):
        resources = Resources(gpus=1, ranks=ranks)
        ids = backend.submit(
            Batch(name, resources, "task:record_gpus", [name], directory, directory, directory)
        )
        last = directory / f"{name}.{ranks - 1}"
        return ids, wait_until(lambda: last.exists() and last.read_text())

    (one, first), (two, second) = start("one", 1), start("two", 2)
    backend.cancel(one)
    wait_until(lambda: ("one", 0) not in backend.poll({}))
    three, third = start("three", 2)
    assert (first, second, third) == ("a", "b,c", "a,d")
    backend.cancel(two + three)
    wait_until(lambda: not backend.poll({}))
