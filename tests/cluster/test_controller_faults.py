"""A controller that is killed, or that cannot reach SLURM."""

import contextlib
import random
import signal
import sys
import time

import psutil
import pytest

from tests.cluster.site_study import stub_executable, wait_for_report
from tests.harness.workspace import wait_until


def test_resume_adopts_running_job_after_controller_kill(cluster):
    workspace = cluster()
    workspace.write_workload(steps=150)
    run = workspace.start()
    before = workspace.wait_for_steps()
    assert "already has a controller" in workspace.call("resume", workspace.out, status=2)
    run.kill()
    run.wait()
    assert workspace.read_status()["state"] == "stopped"
    workspace.call("resume", workspace.out)
    assert {step.pid for step in workspace.read_steps()} == {before.pid}
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("kill -9 $PPID", id="before"),
        pytest.param('$REAL "$@"; kill -9 $PPID', id="after", marks=pytest.mark.chaos),
    ],
)
def test_controller_kill_at_sbatch_duplicates_no_attempt(cluster, script):
    workspace = cluster()
    workspace.write_workload(points=2, steps=20)
    workspace.run(env=stub_executable(workspace, "sbatch", script), status=-9)
    workspace.call("resume", workspace.out)
    assert set(workspace.assert_matches_reference(repeated_intervals=0).trials.attempts) == {1}


@pytest.mark.chaos
def test_repeated_controller_kills_duplicate_no_attempt(cluster):
    workspace = cluster()
    workspace.write_site(max_jobs=2)
    workspace.write_workload(points=16, steps=40)
    rng = random.Random(1)
    for _ in range(25):
        run = workspace.start()
        time.sleep(rng.uniform(1.0, 4.0))
        run.kill()
        assert run.wait() in (0, -9), run.log.read_text()
    workspace.run()
    assert set(workspace.assert_matches_reference(repeated_intervals=0).trials.attempts) == {1}


@pytest.mark.chaos
def test_sbatch_timeout_of_accepted_job_duplicates_no_attempt(cluster):
    workspace = cluster()
    workspace.write_workload(steps=20)
    fake_timeout = 'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
    submit_once = '[ -e failed_once ] && exec $REAL "$@"; touch failed_once'
    script = f'{submit_once}; $REAL "$@" >/dev/null; {fake_timeout}'  # No job id is printed.
    assert "Socket timed out" in workspace.run(env=stub_executable(workspace, "sbatch", script))
    assert set(workspace.assert_matches_reference(repeated_intervals=0).trials.attempts) == {1}


@pytest.mark.chaos
def test_run_continues_after_slurmctld_outage(cluster):
    workspace = cluster()
    workspace.write_workload(points=2, steps=100, resources={"memory": "1G"})
    run = workspace.start()
    workspace.wait_for_steps()
    workspace.cluster.stop("slurmctld")
    wait_until(lambda: "waiting for SLURM" in run.log.read_text())
    time.sleep(15)
    workspace.cluster.start("slurmctld", "slurmctld", "-D")
    workspace.finish(run)
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_squeue_is_called_once_per_poll(cluster):
    workspace = cluster()
    workspace.write_site(poll="1h")
    workspace.write_workload(points=6, steps=40)
    counting = stub_executable(workspace, "squeue", 'echo >> squeue_calls; exec $REAL "$@"')
    run = workspace.start(env=counting)
    wait_until(lambda: len({step.job for step in workspace.read_steps()}) == 6)
    assert (workspace.directory / "squeue_calls").read_text() == "\n"
    workspace.finish(run)
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_run_launches_from_inside_another_job(cluster):
    workspace = cluster()
    workspace.write_workload(points=2, steps=10)
    parent = ["srun", "-n1", "-c3", "--gres=gpu:1", "--mem-per-cpu=700M", "-w", "n2"]
    workspace.run(prefix=parent)
    workspace.assert_matches_reference(repeated_intervals=0)


def test_pending_jobs_ignore_source_edits(cluster):
    workspace = cluster()
    workspace.write_workload(steps=10)
    workspace.cluster.call("scontrol", "update", "PartitionName=work", "State=DOWN")
    run = workspace.start()
    wait_until(lambda: "jobs wait in the queue: PartitionDown" in run.log.read_text())
    source = workspace.directory / "workload.py"
    source.write_text(source.read_text().replace("FACTOR = 31", "FACTOR = 1"))
    workspace.cluster.call("scontrol", "update", "PartitionName=work", "State=UP")
    workspace.finish(run)
    workspace.assert_matches_reference(repeated_intervals=0)


def test_detached_controller_is_replaced_after_kill(cluster):
    workspace = cluster()
    workspace.write_site(flags={"gpus-per-node": 1})
    workspace.write_workload(steps=200)
    assert "you may log out" in workspace.run("--detach")
    job = workspace.wait_for_steps().job
    gpu_lines = [line for line in workspace.cluster.read_queue("%i,%b") if "gpu" in line]
    assert gpu_lines in ([f"{job},gres:gpu:1"], [f"{job},gres/gpu:1"])  # It differs by version.
    assert "the running controller has launch" in workspace.run()
    wait_until(lambda: "PENDING" in workspace.cluster.read_queue("%T"))
    for process in workspace.list_processes("run_controller_job"):
        if process.cmdline()[0] == sys.executable:
            process.kill()
    wait_for_report(workspace)
    assert len(list(workspace.out.glob("controllers/*.json"))) == 3
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_detached_run_finishes_when_sbatch_and_report_are_signalled(cluster):
    workspace = cluster()
    workspace.write_workload(steps=10)
    first_for_trials = "case $1 in */jobs/*) mkdir warned && kill -USR2 $$;; esac"
    workspace.run(
        "--detach", env=stub_executable(workspace, "sbatch", f'{first_for_trials}; exec $REAL "$@"')
    )

    def find_reporter():
        for process in workspace.cluster.iter_processes():
            with contextlib.suppress(psutil.Error):
                if "sweep.results.report_main" in process.cmdline():
                    return process

    reporter = wait_until(find_reporter)
    for process in (reporter.parent(), reporter):
        process.send_signal(signal.SIGUSR2)
    wait_for_report(workspace)
    assert (workspace.directory / "warned").exists()
    assert len(list(workspace.out.glob("controllers/*.json"))) == 3
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.chaos
def test_detached_run_continues_past_controller_time_limit(cluster):
    workspace = cluster()
    workspace.write_site(controller={"time": "1m"})
    workspace.write_workload(points=2, steps=2200)
    workspace.run("--detach")
    wait_for_report(workspace)
    assert len(list(workspace.out.glob("controllers/*.json"))) >= 3
    workspace.assert_matches_reference(repeated_intervals=0)


@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--detach"], marks=pytest.mark.chaos)],
    ids=["attached", "detached"],
)
def test_cancel_ends_all_jobs_and_resume_finishes(cluster, options):
    workspace = cluster()
    workspace.write_workload(steps=200)
    run = workspace.start(*workspace.get_run_arguments(*options))
    workspace.wait_for_steps()
    workspace.call("cancel", workspace.out)
    workspace.finish(run, status=0 if options else 1)
    assert not workspace.cluster.read_queue()
    assert workspace.read_status().items() >= {"state": "stopped", "note": "cancelled"}.items()
    workspace.call("resume", workspace.out)
    wait_for_report(workspace)
    workspace.assert_matches_reference(repeated_intervals=0)
