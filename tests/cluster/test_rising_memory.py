"""A list in `resources.memory`, and a variant's own resources, on a site that enforces memory."""

import pytest

import sweep

STAGE = """
    import os
    import time

    def allocate(trial):
        request = [os.environ[f"SLURM_{name}"] for name in ("MEM_PER_NODE", "JOB_PARTITION")]
        with open("starts.log", "a") as log:
            print(trial.params["size"], *request, file=log)
        block = b"x" * trial.params["megabytes"] * 2**20
        time.sleep(trial.params["seconds"])
        return {"bytes": len(block)}
"""
POLLED_LIMIT = {
    "JobAcctGatherType": "jobacct_gather/linux",
    "JobAcctGatherParams": "OverMemoryKill",
    "JobAcctGatherFrequency": "task=1",
}


@pytest.mark.chaos
@pytest.mark.parametrize("accounting", [False])
@pytest.mark.parametrize(
    ("settings", "seconds"), [({"VSizeFactor": 100}, 0), (POLLED_LIMIT, 8)], ids=["rlimit", "kill"]
)
def test_trial_gets_the_next_memory_size_after_running_out(cluster, settings, seconds):
    workspace = cluster(**settings)
    workspace.write("stages.py", STAGE)
    resources = {"memory": ["500M", "2G", "4G"], "partition": "urgent"}
    large = {"params": {"megabytes": 600, "seconds": seconds}, "resources": resources}
    stage = {
        "run": "stages:allocate",
        "params": {"megabytes": 1, "seconds": 0},
        "resources": {"memory": "700M"},
        "variants": {"size": {"small": {}, "large": large}},
    }
    workspace.write_study({"fit": stage}, retries=0)
    workspace.run()
    starts = (workspace.directory / "starts.log").read_text().splitlines()
    assert sorted(starts) == ["large 2048 urgent", "large 500 urgent", "small 700 work"]
    assert sweep.Results(workspace.out).ok
