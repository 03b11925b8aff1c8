"""`fsaug doctor`, on clusters with and without faults. The test cluster's GPUs are fake."""

import re

import pytest

from tests.cluster.site_study import stub_executable
from tests.harness.workspace import wait_until


def run_doctor(workspace, *options, **settings):
    output = workspace.call("doctor", "--site", "site.yaml", *options, **settings)
    assert not list(workspace.directory.glob("fsaug-doctor-*"))
    assert wait_until(lambda: not workspace.cluster.read_queue(), 30)
    rows = re.findall(r"^(ok|warning|error) +(.{14})", output, re.MULTILINE)
    return {check.strip(): level for level, check in rows}, output


def test_doctor_passes_two_nodes_and_reports_unusable_gpu(cluster):
    levels, output = run_doctor(cluster(), "--nodes", "2")
    checks = ["submission", "environment", "shared files", "signals", "--detach", "collective"]
    assert levels == dict.fromkeys(checks, "ok") | {"GPU": "warning"}
    assert "torch finds none" in output
    assert "2 ranks on n1, n2" in output


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("site", "failed_check", "expected_texts"),
    [
        ({"partition": "nowhere"}, "submission", ["nvalid partition", "try: partition: NAME"]),
        ({"partition": "strict"}, "submission", ["try: flags: {mem-per-cpu: true}"]),
        ({"python": "/no/python"}, "job", ["/no/python", "try: setup: [module load"]),
        ({"gpu_type": "fake"}, "GPU", ["module load cuda"]),
    ],
)
def test_doctor_names_fault_and_site_key(cluster, site, failed_check, expected_texts):
    workspace = cluster(
        partitions=["strict Nodes=ALL"],
        submit_filter='if job.partition == "strict" then return refuse("use --mem-per-cpu") end',
    )
    workspace.write_site(**site)
    levels, output = run_doctor(workspace, status=1)
    assert [check for check, level in levels.items() if level == "error"] == [failed_check]
    assert all(text in output for text in expected_texts), output


@pytest.mark.chaos
def test_doctor_warns_of_compute_node_without_sbatch(cluster):
    workspace = cluster()
    script = '[ -z "$FSAUG_SCRIPT_NODE" ] && exec $REAL "$@"; echo "not available on compute nodes"'
    env = stub_executable(workspace, "sbatch", script)
    levels, output = run_doctor(workspace, "--gpus", "0", env=env)
    assert levels["--detach"] == "warning"
    assert "run without --detach" in output
