"""Nodes that fail every trial or every job, and trials that fail on every node."""

import pytest

import sweep
from tests.cluster.site_study import read_starts, write_study


@pytest.mark.parametrize(
    ("nodes", "seed_count", "retries"),
    [
        (["n1"], 4, 0),
        pytest.param(["n1"], 1, 2, marks=pytest.mark.chaos),
        pytest.param(["n1", "n2"], 12, 0, marks=pytest.mark.chaos),
    ],
)
def test_failing_nodes_are_excluded_and_cost_no_retry(cluster, nodes, seed_count, retries):
    workspace = cluster()
    workspace.write_site(max_jobs=2)
    write_study(workspace, seed_count, retries=retries)
    workspace.run(env={"BROKEN_NODES": " ".join(nodes)})
    results = sweep.Results(workspace.out)
    assert results.ok
    assert list(results.trials.value) == list(range(seed_count))
    assert sorted(sweep.status(workspace.out)["excluded_nodes"]) == nodes
    assert "Node n1 is excluded" in workspace.call("status", workspace.out)


@pytest.mark.chaos
def test_node_without_mount_is_excluded(cluster):
    workspace = cluster()
    workspace.write_site(setup='[ "$SLURMD_NODENAME" = n3 ] || exit 1', max_jobs=1)
    write_study(workspace, retries=0)
    workspace.run()
    causes = sweep.status(workspace.out)["excluded_nodes"]
    assert causes == dict.fromkeys(["n1", "n2"], "2 jobs ended as FAILED before their first trial")


@pytest.mark.chaos
@pytest.mark.parametrize("flags", [{}, {"nodelist": "n1"}], ids=["any-node", "one-node"])
def test_trial_that_fails_everywhere_gets_one_more_attempt(cluster, flags):
    workspace = cluster()
    workspace.write_site(flags=flags)
    write_study(workspace, retries=2)
    workspace.run(env={"BROKEN_NODES": "n1 n2 n3"}, status=1)
    assert len(read_starts(workspace)) == 4
    status = sweep.status(workspace.out)
    assert (status["state"], status["excluded_nodes"]) == ("failed", {})


@pytest.mark.chaos
def test_stage_that_fails_everywhere_is_halted(cluster):
    workspace = cluster()
    workspace.write_site(max_jobs=1)
    write_study(workspace, 500, retries=0)
    assert "was halted" in workspace.run(env={"BROKEN_NODES": "n1 n2 n3"}, status=1)
    assert len(read_starts(workspace)) < 60
    assert sweep.status(workspace.out)["excluded_nodes"] == {}
