import contextlib

import pytest

from tests.cluster.local_cluster import LocalSlurmCluster, get_skip_reason
from tests.harness.workspace import Workspace


@pytest.fixture(
    params=[
        pytest.param(False, id="bare"),
        pytest.param(True, id="accounts", marks=pytest.mark.chaos),
    ]
)
def accounting(request):
    return request.param


@pytest.fixture
def cluster(accounting, tmp_path):
    """A function that takes slurm.conf settings and returns a workspace on a new cluster."""
    if reason := get_skip_reason(accounting):
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:

        def start(**settings):
            slurm_cluster = stack.enter_context(LocalSlurmCluster(accounting, **settings))
            return stack.enter_context(contextlib.closing(Workspace(tmp_path, slurm_cluster)))

        yield start
