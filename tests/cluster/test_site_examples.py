"""Each example site file, on a cluster that is configured as that kind of site."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.cluster.site_study import (
    assert_each_trial_ran_once,
    read_starts,
    stub_executable,
    wait_for_report,
    write_study,
)

EXAMPLES = Path(__file__).parents[2] / "examples" / "sites"


def use_example(workspace, name):
    workspace.write_site(**yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text()))


def test_whole_node_site_spreads_trials_over_gpus(cluster):
    workspace = cluster(
        partitions=["gpu-a100 Nodes=n[1-2] OverSubscribe=EXCLUSIVE", "normal Nodes=n3"],
        submit_filter="""
            if job.tres_per_node then return refuse("--gres is not allowed") end
            if job.min_mem_per_node then return refuse("--mem is not allowed") end
            if job.array_inx then return refuse("arrays are not allowed") end
        """,
    )
    use_example(workspace, "whole-node")
    write_study(workspace, 4, steps=30, resources={"gpus": 1}, has_second_stage=True)
    workspace.run()
    assert_each_trial_ran_once(workspace)
    starts = read_starts(workspace)
    gpu_starts = [start for start in starts if start["SLURM_JOB_PARTITION"] == "gpu-a100"]
    devices = {(start["SLURMD_NODENAME"], start["CUDA_VISIBLE_DEVICES"]) for start in gpu_starts}
    assert devices == {("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")}
    assert sum(start["SLURM_JOB_PARTITION"] == "normal" for start in starts) == 4
    assert {start["SLURM_OOM_KILL_STEP"] for start in starts} == {"0"}


@pytest.mark.chaos
def test_memory_per_cpu_site_runs_detached(cluster):
    workspace = cluster(
        partitions=["gpu Nodes=n[1-2]", "compute Nodes=n3"],
        submit_filter="""
            if not job.min_mem_per_cpu then return refuse("--mem-per-cpu is required") end
            if job.num_tasks == slurm.NO_VAL then return refuse("--ntasks is required") end
            local has_gpus = string.find(job.tres_per_task or "", "gpu") ~= nil
            if has_gpus ~= (job.partition == "gpu") then return refuse("wrong partition") end
        """,
    )
    use_example(workspace, "memory-per-cpu")
    resources = {"gpus": 1, "cpus": 2, "memory": "1G"}
    write_study(workspace, resources=resources, has_second_stage=True)
    workspace.run("--detach")
    wait_for_report(workspace)
    assert_each_trial_ran_once(workspace)
    first, second = read_starts(workspace)
    assert (first["CUDA_VISIBLE_DEVICES"], first["SLURM_MEM_PER_CPU"]) == ("0", "512")
    assert second["SLURM_JOB_PARTITION"] == "compute"


@pytest.mark.chaos
def test_container_site_launches_only_trials_through_launcher(cluster):
    workspace = cluster(partitions=["gpu Nodes=ALL"])
    use_example(workspace, "container")
    write_study(workspace, 2)
    scratch = workspace.directory / "scratch"
    scratch.mkdir()
    (scratch / "venv").symlink_to(sys.prefix)
    # Like a container, this launcher has a mount namespace without SLURM's commands.
    hide_sbatch = f'mount --bind /dev/null {shutil.which("sbatch")} && exec "$@"'
    launcher = f"export SITE_IMAGE=$5; shift 6; exec unshare -m sh -c '{hide_sbatch}' sh "
    env = stub_executable(workspace, "apptainer", f'{launcher} {sys.executable} "$@"')
    workspace.run("--detach", env=env | {"SCRATCH": os.fspath(scratch)})
    wait_for_report(workspace)
    assert_each_trial_ran_once(workspace)
    assert {start["SITE_IMAGE"] for start in read_starts(workspace)} == {f"{scratch}/fsaug.sif"}
