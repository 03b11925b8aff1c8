"""Scripts that use a library's own checkpoints, killed half-way, end as if uninterrupted."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import sweep
from tests.harness.workspace import Workspace, wait_until

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = ("lightning_trainer", "transformers_trainer", "loader_loop", "sklearn_script")
STEP_COUNT, KILLED_STEP = 8, 5

STAGES = f"""
    import importlib, os, time
    from pathlib import Path

    def fit(trial):
        name, is_killed = trial.params["script"], trial.params["is_killed"]

        def log_step(step):
            with open(f"{{name}}-{{is_killed}}.steps", "a") as log:
                print(step, file=log)
            marker = Path(f"{{name}}.pid")
            if is_killed and step == {KILLED_STEP} and not marker.exists():
                marker.write_text(str(os.getpid()))
                time.sleep(600)

        return importlib.import_module(name).main(trial.dir, trial.seed, log_step)
"""


def test_killed_scripts_resume_from_their_own_checkpoints(tmp_path):
    with contextlib.closing(Workspace(tmp_path)) as workspace:
        for name in NAMES:
            shutil.copy(SCRIPTS / f"{name}.py", tmp_path)
        workspace.write("stages.py", STAGES)
        across = {"script": list(NAMES), "is_killed": [0, 1]}
        fit = {"run": "stages:fit", "across": across, "resources": {"cpus": 999}}
        workspace.write_study({"fit": fit}, retries=1)
        run, killed = workspace.start(env={"HF_HUB_OFFLINE": "1"}), set()

        def kill_waiting_trials():
            for marker in set(tmp_path.glob("*.pid")) - killed:
                if pid := marker.read_text():
                    os.kill(int(pid), signal.SIGKILL)
                    killed.add(marker)
            return run.poll() is not None

        wait_until(kill_waiting_trials, 600)
        workspace.finish(run)
    trials = sweep.Results(workspace.out).trials.set_index(["script", "is_killed"])
    for name in NAMES:
        expected, actual = trials.loc[name, 0], trials.loc[name, 1]
        assert (expected.attempts, actual.attempts) == (1, 2), name
        assert (actual.weights, actual.best) == (expected.weights, expected.best), name
        steps = list(map(int, (tmp_path / f"{name}-1.steps").read_text().split()))
        assert steps == [*range(1, KILLED_STEP + 1), *range(KILLED_STEP, STEP_COUNT + 1)], name
