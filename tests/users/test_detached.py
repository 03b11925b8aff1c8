"""`fsaug augment` on a real SLURM cluster, with the controller in a job."""

import contextlib
import json

import pytest

from tests.cluster.local_cluster import LocalSlurmCluster, get_skip_reason
from tests.data.dataset_writers import write_files
from tests.harness.workspace import Workspace, wait_until
from tests.users.digit_images import TINY, make_digit_classes


@pytest.mark.chaos
def test_report_writes_results_of_detached_run_with_two_ranks(tmp_path):
    if reason := get_skip_reason(False):
        pytest.skip(reason)
    write_files(tmp_path / "photos", make_digit_classes(a=20, b=20, c=4))
    with (
        LocalSlurmCluster(False) as cluster,
        contextlib.closing(Workspace(tmp_path, cluster)) as workspace,
    ):
        workspace.write_site(max_jobs=3)
        ranks = "stages.finetune.resources.ranks=2"
        arguments = ["photos", "--out", workspace.out, "--detach", *workspace.extra, *TINY, ranks]
        assert "fsaug report" in workspace.call("augment", *arguments)
        wait_until(lambda: not cluster.read_queue(), 400)
        assert "Classifier:" in workspace.call("report", workspace.out)
    assert json.loads((workspace.out / "result/report.json").read_text())["scarce"]["images"] == 4
