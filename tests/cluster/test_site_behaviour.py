"""What administrators configure and do, on real SLURM or behind a wrapper of its commands."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

import sweep
from slurm.backend import Batch
from slurm.job_script import format_job_script
from slurm.resources import Resources
from slurm.site import Site
from sweep.controller.job_monitor import UNSCHEDULABLE_TIMEOUT_SECONDS
from tests.cluster.site_study import (
    assert_each_trial_ran_once,
    read_starts,
    stub_executable,
    wait_for_report,
    write_study,
)
from tests.harness.workspace import Workspace, wait_until

pytestmark = pytest.mark.chaos

COUNT_CALL = 'echo >> "$0.calls"; count=$(wc -l < "$0.calls")'


def set_partition_state(workspace, state):
    workspace.cluster.call("scontrol", "update", "PartitionName=work", f"State={state}")


def wait_for_note(workspace, text):
    wait_until(lambda: workspace.out.exists() and text in workspace.read_status()["note"])


def test_limit_of_one_of_several_partitions_does_not_stop_run(cluster):
    workspace = cluster(partitions=["short Nodes=ALL MaxTime=1"])
    workspace.write_site(partition="work,short", poll="5s")
    write_study(workspace)
    set_partition_state(workspace, "DOWN")
    # Which partition's reason SLURM shows depends on its version.
    env = stub_executable(
        workspace, "squeue", '$REAL "$@" | sed s/PartitionDown/PartitionTimeLimit/'
    )
    run = workspace.start(env=env)
    wait_until(lambda: "PartitionTimeLimit" in run.log.read_text())
    time.sleep(UNSCHEDULABLE_TIMEOUT_SECONDS + 10)
    set_partition_state(workspace, "UP")
    workspace.finish(run)
    assert_each_trial_ran_once(workspace)


def test_run_waits_for_drained_partition(cluster):
    workspace = cluster()
    write_study(workspace)
    set_partition_state(workspace, "DRAIN")
    run = workspace.start()
    wait_until(lambda: "inactive or drain" in run.log.read_text())
    set_partition_state(workspace, "UP")
    workspace.finish(run)
    assert_each_trial_ran_once(workspace)


def test_wrapper_with_own_output_and_later_refusal_does_not_stop_run(cluster):
    workspace = cluster()
    workspace.write_site(flags={"array": False})
    write_study(workspace, 3, steps=80)
    script = f"""{COUNT_CALL}; case $count in
        1) echo "Welcome. Your job 99999 ended yesterday"; $REAL --parsable "$@"; echo 42;;
        2) echo "Checking your allocation... FAILED";;
        *) $REAL --parsable "$@";;
    esac"""
    assert "FAILED" in workspace.run(env=stub_executable(workspace, "sbatch", script))
    assert_each_trial_ran_once(workspace)


def test_rejected_stage_lets_running_trial_finish(cluster):
    workspace = cluster()
    write_study(workspace, steps=50)
    params = {"log": "starts.jsonl", "steps": 50}
    first = {"run": "site_stages:record", "params": params}
    huge = first | {"params": params | {"steps": 0}, "resources": {"gpus": 9}}
    workspace.write_study({"first": first, "huge": huge})
    assert "SLURM refused the job" in workspace.run(status=1)
    assert [stage["done"] for stage in sweep.status(workspace.out)["stages"]] == [1, 0]


def test_detached_run_uses_jobs_whose_sbatch_timed_out(cluster):
    workspace = cluster()
    write_study(workspace, steps=20)
    script = '$REAL "$@" > /dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1'
    workspace.run("--detach", env=stub_executable(workspace, "sbatch", script))
    wait_for_report(workspace)
    assert_each_trial_ran_once(workspace)
    assert len(list(workspace.out.glob("jobs/*"))) == 1
    assert wait_until(lambda: not workspace.cluster.read_queue(), 30)


def test_detach_explains_refusal_on_compute_node(cluster):
    workspace = cluster()
    workspace.write_site(on_end='echo "$FSAUG_STATE" >> ended')
    write_study(workspace)
    script = '[ -z "$FSAUG_SCRIPT_NODE" ] && exec $REAL "$@"; echo "not available on compute nodes"'
    env = stub_executable(workspace, "sbatch", script)
    workspace.run("--detach", env=env)
    output = workspace.call("status", workspace.out, "--watch")
    assert "not available on compute nodes" in output
    assert "without --detach" in output
    workspace.run(env=env)
    assert_each_trial_ran_once(workspace)
    assert (workspace.directory / "ended").read_text() == "stopped\nfinished\n"


def test_every_command_names_the_cluster_of_the_launch(cluster, accounting):
    workspace = cluster()
    write_study(workspace, steps=600)
    # Without accounting SLURM has no --clusters, so the wrappers check it and remove it.
    forward = "" if accounting else "shift;"
    for program in ("squeue", "scancel", "sacct"):
        script = f'[ "$1" = --clusters=test ] || touch wrong; {forward} exec $REAL "$@"'
        stub_executable(workspace, program, script)
    forward = '$REAL "$1"' if accounting else 'grep -v "^#SBATCH --clusters" "$1" | $REAL'
    script = f'grep -q "^#SBATCH --clusters=test" "$1" || touch wrong; {forward}'
    env = stub_executable(workspace, "sbatch", script)
    workspace.run("--detach", env=env | {"SLURM_CLUSTERS": "test"})
    wait_until(lambda: read_starts(workspace))
    assert ": running" in workspace.call("status", workspace.out, env=env)
    workspace.call("cancel", workspace.out, env=env)
    assert wait_until(lambda: not workspace.cluster.read_queue(), 30)
    assert not (workspace.directory / "wrong").exists()


def test_variables_reach_jobs_of_detached_controller_with_export_none(cluster):
    workspace = cluster()
    reservation = ["ReservationName=mine", "Nodes=n2", "Users=root", "Start=now", "Duration=30"]
    workspace.cluster.call("scontrol", "create", *reservation)
    setup = [f"export SLURM_CONF={workspace.cluster.directory}/slurm.conf", "export SITE_MODULE=1"]
    workspace.write_site(setup=setup)
    write_study(workspace)
    env = {"SBATCH_EXPORT": "NONE", "SBATCH_RESERVATION": "mine", "SITE_LOGIN": "1"}
    assert "SBATCH_JOB_NAME" in workspace.run(env=env | {"SBATCH_JOB_NAME": "x"}, status=2)
    workspace.run("--detach", env=env)
    wait_for_report(workspace)
    assert set(workspace.cluster.read_queue("%v", "-t", "all")) == {"mine"}
    (start,) = read_starts(workspace)
    assert (start["SLURMD_NODENAME"], start["SITE_MODULE"]) == ("n2", "1")
    assert "SITE_LOGIN" not in start


def test_cancelling_one_pending_array_task_keeps_the_others(cluster):
    workspace = cluster(partitions=["single Nodes=n1"])
    workspace.write_site(partition="single")
    write_study(workspace, 3, steps=40, resources={"cpus": 8})
    run = workspace.start(
        env=stub_executable(workspace, "scancel", 'echo "$@" >> "$0.calls"; exec $REAL "$@"')
    )
    wait_until(lambda: len(read_starts(workspace)) == 2)
    assert sorted(workspace.cluster.read_queue("%T")) == ["PENDING", "RUNNING"]
    workspace.finish(run)
    assert_each_trial_ran_once(workspace)
    assert "-" not in (workspace.directory / "bin" / "scancel.calls").read_text()


def test_held_and_suspended_job_is_named_and_does_not_stall(cluster):
    workspace = cluster()
    write_study(workspace, steps=150, stall="8s", retries=0)
    set_partition_state(workspace, "DOWN")
    run = workspace.start()
    (job,) = wait_until(workspace.cluster.read_queue)
    workspace.cluster.call("scontrol", "hold", job)
    set_partition_state(workspace, "UP")
    wait_for_note(workspace, f"job {job} is held (JobHeldAdmin)")
    workspace.cluster.call("scontrol", "release", job)
    wait_until(lambda: read_starts(workspace))
    workspace.cluster.call("scontrol", "suspend", job)
    wait_for_note(workspace, f"job {job} is suspended")
    time.sleep(20)
    workspace.cluster.call("scontrol", "resume", job)
    workspace.finish(run)
    assert_each_trial_ran_once(workspace)


RANK_TASK = """
    import os, pathlib
    from slurm.process_group import get_rank_variables
    from slurm.resources import Resources
    from slurm.task import read_task_environment

    def record_variables(directory):
        resources = Resources(gpus=1, ranks=2)
        values = os.environ | get_rank_variables(read_task_environment(), resources)
        names = "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "NCCL_P2P_DISABLE"
        path = pathlib.Path(directory, "rank" + values["RANK"])
        path.write_text(" ".join(values.get(name, "-") for name in names))
"""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"gpus-per-task": True}, ["0 0,1 -", "1 0,1 -"]),
        ({"gpus-per-task": True, "gpu-bind": "per_task:1"}, ["0 0 1", "0 1 1"]),
    ],
    ids=["implied", "stated"],
)
def test_local_rank_is_device_index_under_gpu_binding(cluster, flags, expected):
    """A trial with several ranks would need real GPUs, so this job has a task of its own."""
    workspace = cluster()
    directory = workspace.write("rank_task.py", RANK_TASK).parent
    resources, locations = Resources(gpus=1, ranks=2), [directory] * 3
    batch = Batch("ranks", resources, "rank_task:record_variables", [str(directory)], *locations)
    script = format_job_script(Site(flags=flags), batch, is_controller=False)
    workspace.cluster.call("sbatch", "--wait", workspace.write("job.sh", script))
    assert [(directory / f"rank{rank}").read_text() for rank in (0, 1)] == expected


def test_ordinary_user_runs_two_nodes_with_private_node_data(cluster):
    slurm_cluster = cluster(PrivateData="nodes,jobs").cluster
    directory = Path(tempfile.mkdtemp())  # pytest's directories are private to root.
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory)
        workspace = stack.enter_context(contextlib.closing(Workspace(directory, slurm_cluster)))
        workspace.write_workload(steps=10, resources={"nodes": 2, "ranks": 2})
        shutil.chown(directory, "nobody")
        user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        assert "NodeAddr" not in slurm_cluster.call(*user, "scontrol", "show", "node", check=False)
        env = {"HOME": os.fspath(directory), "FSAUG_CACHE": os.fspath(directory / "cache")}
        workspace.run("--detach", prefix=user, env=env)
        output = workspace.call("status", workspace.out, "--watch", prefix=user, env=env)
        assert "finished" in output
        assert [path for path in workspace.out.rglob("*") if not path.lstat().st_uid] == []
        workspace.assert_matches_reference(repeated_intervals=0)


def test_poll_bounds_calls_until_the_run_has_ended(cluster):
    workspace = cluster()
    workspace.write_site(poll="10s")
    write_study(workspace, 6, steps=30, has_second_stage=True)
    script = 'date +%s.%N >> "$0.calls"; exec $REAL "$@"'
    workspace.run(env=stub_executable(workspace, "squeue", script))
    times = list(map(float, (workspace.directory / "bin" / "squeue.calls").read_text().split()))
    assert len(times) <= 1 + (times[-1] - times[0] + 1) / 10
    assert_each_trial_ran_once(workspace)
    assert wait_until(lambda: not workspace.cluster.read_queue(), 30)
