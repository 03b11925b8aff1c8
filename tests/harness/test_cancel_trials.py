"""`cancel DIR FILTER` and `logs -f` on a running study."""

import sweep
from tests.harness.workspace import wait_until

STAGE = """
    import subprocess, sys, time
    from pathlib import Path

    def train(trial):
        name, step = trial.params["name"], trial.restored or 0
        print(f"{name} starts at step {step}")
        if name == "large":
            code = "import time; block = b'x' * 2**27; time.sleep(100)"
            children = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
        while not Path("release").exists():
            time.sleep(0.02)
            if name != "plain":
                trial.report(step := step + 1, loss=step)
                trial.checkpoint(lambda: step)
        (trial.dir / "name").write_text(name)
"""


def test_cancelled_trials_stop_and_resume_while_their_job_continues(workspace):
    def list_rows(*filters):
        return sweep.list_trials(workspace.out, filters)

    workspace.write("stage.py", STAGE)
    stage = {"run": "stage:train", "across": {"name": ["plain", "saving", "large", "unstarted"]}}
    workspace.write_study({"train": stage | {"resources": {"cpus": 1024}}})  # One job at a time.
    workspace.write("site.yaml", 'on_end: echo "$FSAUG_STATE" >> ended')
    controller = workspace.start(*workspace.get_run_arguments("--on=local", "--site=site.yaml"))
    wait_until(lambda: (workspace.out / "jobs").exists())
    assert sweep.cancel_trials(workspace.out, ["name=unstarted"]) == 1
    follower = workspace.start("logs", workspace.out, "-f")
    remaining = {"plain", "saving", "large"}
    while remaining:
        (row,) = wait_until(lambda: list_rows("status=running", f"name={','.join(remaining)}"))
        remaining.remove(name := row["conditions"]["name"])
        wait_until(lambda name=name: f"| {name} starts at step 0" in follower.log.read_text())
        if name != "plain":
            wait_until(lambda row=row: list_rows(row["trial"])[0]["metrics"])
        if name == "large":
            wait_until(lambda: (list_rows("name=large")[0]["peak_megabytes"] or 0) > 256)
        assert sweep.cancel_trials(workspace.out, [row["trial"][:8]]) == 1
    workspace.finish(controller, status=1)
    assert workspace.finish(follower).count("starts at step 0") == 3
    assert {row["status"] for row in list_rows()} == {"cancelled"}
    assert [row["conditions"]["name"] for row in list_rows("attempts=0")] == ["unstarted"]
    assert len(list(workspace.out.glob("jobs/*/*/orders.jsonl"))) == 1
    assert sweep.status(workspace.out)["state"] == "stopped"
    assert (workspace.directory / "ended").read_text() == "stopped\n"

    workspace.write("release", "")
    assert sweep.resume(workspace.out, quiet=True).ok
    assert sweep.logs(workspace.out, "name=saving").count("starts at step 0") == 1
    assert (workspace.out / "selected/train/name=plain/seed=0/name").read_text() == "plain"
