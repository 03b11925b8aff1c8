"""A site's settings, limits and refusals."""

import pytest

from tests.harness.workspace import wait_until

INSTANT = {"STEP_SECONDS": "0"}


def measure_max_job_count(workspace, run):
    max_count = 0
    while run.poll() is None:
        max_count = max(max_count, len(workspace.cluster.read_queue()))
    workspace.finish(run)
    return max_count


def test_site_settings_reach_job_without_shell_expansion(cluster):
    workspace = cluster()
    comment = "$(touch pwned) `touch pwned`; a"
    flags = {"--comment": comment, "exclude": "n[1-2]"}
    workspace.write_site(
        partition="urgent", setup="export STEP_SECONDS=0.06\ntouch set-up", flags=flags
    )
    workspace.write_workload(resources={"time": "4:00:00", "memory": "1.5G", "cpus": 2})
    workspace.out = workspace.directory / "my run; $(touch pwned)"
    run = workspace.start()
    job = workspace.cluster.call("scontrol", "show", "job", workspace.wait_for_steps().job)
    for setting in ("Partition=urgent", "TimeLimit=04:00:00", "mem=1.50G", " NodeList=n3", comment):
        assert setting in job
    workspace.finish(run)
    assert (workspace.directory / "set-up").exists()
    assert not list(workspace.directory.rglob("pwned"))
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_600_trials_finish_within_array_and_submit_limits(cluster, accounting):
    limits = {"AccountingStorageEnforce": "limits"} if accounting else {}
    workspace = cluster(MaxArraySize=100, **limits)
    if accounting:  # The cap is SLURM's, and the site file does not mention it.
        workspace.cluster.call("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=3")
    else:
        workspace.write_site(max_jobs=3)
    workspace.write_workload(points=600, steps=1)
    assert 1 < measure_max_job_count(workspace, workspace.start()) <= 3
    assert len(workspace.assert_matches_reference(repeated_intervals=0).trials) == 601


@pytest.mark.chaos
def test_unconfigured_array_limit_is_detected(cluster):
    workspace = cluster(MaxArraySize=3)
    workspace.write_workload(points=6, steps=20)
    workspace.run()
    assert len({step.job for step in workspace.read_steps()}) > 3
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.parametrize(
    ("site", "resources", "expected_message"),
    [
        ({"partition": "nowhere"}, {}, "nvalid partition"),
        pytest.param(
            {},
            {"gpus": 9},
            "Requested node configuration is not available",
            marks=pytest.mark.chaos,
        ),
        pytest.param({}, {"time": "3d"}, "PartitionTimeLimit", marks=pytest.mark.chaos),
        ({"setup": ["echo no such module; exit 7"]}, {}, "no such module"),
    ],
    ids=["partition", "gpus", "time", "setup"],
)
def test_permanent_rejection_stops_run_with_slurm_message(
    cluster, site, resources, expected_message
):
    workspace = cluster()
    workspace.write_site(**site)
    workspace.write_workload(resources=resources)
    assert expected_message in workspace.run(status=1)
    assert expected_message in workspace.read_status()["note"]
    assert wait_until(lambda: not workspace.cluster.read_queue(), 10)
    workspace.write_site()
    workspace.run("stages.train.resources=null", env=INSTANT)
    workspace.assert_matches_reference(repeated_intervals=0)
