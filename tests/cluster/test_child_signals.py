"""SLURM's signals reach every process of a job, and a trial's children must outlast its save."""

import pytest

import sweep
from tests.harness.workspace import wait_until

STAGES = """
    import multiprocessing, os, subprocess, sys, time
    from pathlib import Path

    def echo(pipe):
        while True:
            step = pipe.recv()
            time.sleep(0.03)
            pipe.send(step)

    def start_script(*arguments):
        command = [sys.executable, "-u", "child.py", *arguments]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        child.stdout.readline()
        return child

    def fit(trial):
        pipes, workers = [], []
        for method in ("fork", "forkserver"):
            context = multiprocessing.get_context(method)
            pipe, child_pipe = context.Pipe()
            workers.append(context.Process(target=echo, args=[child_pipe], daemon=True))
            workers[-1].start()
            child_pipe.close()
            pipes.append(pipe)
        script, handler_script = start_script(), start_script("handler")
        for step in range(trial.restored or 0, 90):
            with open("steps", "a") as log:
                print(step, os.environ["SLURM_JOB_ID"], file=log)
            for pipe in pipes:
                pipe.send(step)
                assert pipe.recv() == step
            script.stdin.write(b"line\\n")
            assert script.stdout.readline() == b"line\\n"
            trial.checkpoint(lambda: time.sleep(0.5) or step + 1)
        was_forwarded = Path("handled").exists()
        for child in (*workers, script, handler_script):
            child.terminate()
        for worker in workers:
            worker.join()
        codes = [*(worker.exitcode for worker in workers), script.wait(), handler_script.wait()]
        return {"codes": str(codes), "was_forwarded": was_forwarded}

    def run_script(trial):
        script = "echo 0 $SLURM_JOB_ID >> steps; sleep 3; touch $0"
        subprocess.run(["sh", "-c", script, trial.dir / "ok"])
        return {"is_complete": (trial.dir / "ok").exists()}
"""
CHILD = """
    import signal, subprocess, sys, time
    from pathlib import Path

    grandchild = subprocess.Popen(["sleep", "600"])
    grandchild.terminate()
    grandchild.wait()
    if sys.argv[1:]:
        signal.signal(signal.SIGTERM, lambda *_: Path("handled").touch() or sys.exit(5))
        print()
        time.sleep(600)
    print()
    for line in sys.stdin:
        print(line, end="")
"""


def start_run(workspace, function):
    workspace.write("stages.py", STAGES)
    workspace.write("child.py", CHILD)
    workspace.write_study({"fit": {"run": f"stages:{function}"}}, retries=0)
    path = workspace.write("steps", "")
    return workspace.start(), lambda: [line.split() for line in path.read_text().splitlines()]


def test_children_survive_warning_and_sigterm_and_can_be_terminated(cluster):
    workspace = cluster()
    run, read_steps = start_run(workspace, "fit")
    first_job = wait_until(lambda: read_steps()[5:])[-1][1]
    workspace.cluster.call("scancel", "--signal=USR2", first_job)
    wait_until(lambda: read_steps()[-1][1] != first_job)
    workspace.cluster.preempt()
    workspace.finish(run)
    assert [int(step) for step, _ in read_steps()] == list(range(90))
    (trial,) = sweep.Results(workspace.out).trials.itertuples()
    assert (trial.attempts, trial.codes, trial.was_forwarded) == (3, "[-15, -15, -15, 5]", 1)


@pytest.mark.chaos
def test_trial_that_returns_after_its_child_was_terminated_runs_again(cluster):
    workspace = cluster()
    run, read_steps = start_run(workspace, "run_script")
    workspace.cluster.call("scontrol", "requeue", wait_until(read_steps)[0][1])
    workspace.finish(run)
    (trial,) = sweep.Results(workspace.out).trials.itertuples()
    assert (trial.attempts, trial.is_complete) == (2, 1)
