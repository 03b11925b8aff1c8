"""A study whose stages log each execution, for tests that count them."""

import json
from collections import Counter

import sweep

STAGES = """
    import json, os, time
    from pathlib import Path

    OFFSET = 0

    def log_execution(trial, stage):
        with open(os.environ["EXECUTION_LOG"], "a") as log:
            log.write(json.dumps([stage, trial.seed, trial.params.get("x")]) + "\\n")
        while os.path.exists(f"{os.environ['EXECUTION_LOG']}.hold-{stage}-{trial.seed}"):
            if name := os.environ.get("PROJECT_OUTPUT"):
                with open(name, "a") as output:
                    output.write(".")
            time.sleep(0.02)

    def train(trial):
        assert not list(trial.dir.iterdir())
        log_execution(trial, "train")
        if trial.params["x"] == float(os.environ.get("FAILING_X", "nan")):
            raise RuntimeError("simulated failure")
        loss = abs(trial.params["x"] - 2) + trial.seed + OFFSET
        for step in range(3):
            trial.report(step, loss=loss + 2 - step)
        print("trained", trial.params["x"])
        (trial.dir / "weights").write_text(str(loss))
        (trial.dir / "best").symlink_to(trial.dir / "weights")
        return {"loss": loss, "path": str(trial.dir / "weights")}

    def score(trial):
        log_execution(trial, "score")
        weights = float((trial.inputs["train"].dir / "best").read_text())
        return {"value": weights * trial.params["scale"]}
"""


class CountedStudy:
    """`train` over `x`, of which 2 is best, and then `score`, in `workspace`."""

    def __init__(self, workspace, log_path):
        self.workspace, self.log_path, self._counted = workspace, log_path, 0
        workspace.write("stages.py", STAGES)
        self.write()

    def write(self, grid=(1, 2), train=None, **settings):
        space = {"space": {"x": {"grid": list(grid)}}} if len(grid) > 1 else {}
        first = {"run": "stages:train", "select": {"metric": "loss", "mode": "min"}}
        first |= (space or {"params": {"x": grid[0]}}) | (train or {})
        second = {"run": "stages:score", "needs": ["train"], "params": {"scale": 10}}
        stages = {"train": first, "score": second}
        self.workspace.write("study.yaml", json.dumps({"stages": stages, "retries": 0} | settings))

    def load(self, *overrides):
        return sweep.load_study(self.workspace.directory / "study.yaml", overrides)

    def run(self, *overrides, out=None, **options):
        return sweep.run(self.load(*overrides), out or self.workspace.out, **options)

    def edit_source(self, old, new):
        path = self.workspace.directory / "stages.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def hold_trials(self, stage, seed):
        """Make the trials of `stage` and `seed` wait until the returned file is deleted."""
        (path := self.log_path.with_name(f"{self.log_path.name}.hold-{stage}-{seed}")).touch()
        return path

    def read_executions(self):
        """Return the stage, seed and `x` of each execution."""
        lines = self.log_path.read_text().split("\n")[:-1] if self.log_path.exists() else []
        return [tuple(json.loads(line)) for line in lines]

    def pop_executions(self):
        """Return the executions since the last call, each with its count."""
        executions = self.read_executions()[self._counted :]
        self._counted += len(executions)
        return Counter(executions)


def count_once(*executions):
    return dict.fromkeys(executions, 1)


def read_values(results):
    """Return the selected `score` of each seed."""
    return {key["seed"]: trial.metrics["value"] for key, trial in results.choices("score")}
