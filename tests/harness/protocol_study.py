"""A study whose stage functions log each execution, for the tests of tuning protocols."""

import json

import sweep
from sweep.planning.planner import build_plan

STAGES = """
    import json
    import time

    import pydantic

    # By setting, the loss on seeds 100 and 101. Each seed's own best is not the best mean.
    LOSSES = {1: [0, 9], 2: [9, 1], 3: [3, 3], 4: [-99, float("nan")], 5: [-99, None], 6: [2, 2]}

    def log_start(trial):
        with open("starts.log", "a") as log:
            print(json.dumps([trial.stage, trial.seed, trial.params]), file=log)

    def train(trial):
        log_start(trial)
        lr, seed = trial.params["lr"], trial.seed
        loss = LOSSES[lr][seed - 100] if seed >= 100 else lr + seed / 10
        return {"loss": loss + trial.params.get("shift", 0)}

    def train_smooth(trial):
        log_start(trial)
        return {"loss": (trial.params["lr"] - trial.seed % 2 - trial.params.get("k", 0)) ** 2}

    def train_in_steps(trial):
        log_start(trial)
        # The early loss on even and odd seeds, and the final loss.
        losses = {"first": [5, 5, 5], "noisy": [1, 7, 1], "poor": [8, 8, 9]}[trial.params["curve"]]
        for step in range(1, 5):
            trial.report(step, loss=losses[trial.seed % 2 if step < 3 else 2])
            if trial.should_stop:
                break

    def sleep(trial):
        log_start(trial)
        time.sleep(trial.params["seconds"])

    def prepare(trial):
        log_start(trial)
        (trial.dir / "data").write_text("shared")
        return {"loss": trial.params.get("lr", 0)}

    def list_inputs(trial):
        log_start(trial)
        seeds = {
            name: [item.seed for item in value] if isinstance(value, list) else value.seed
            for name, value in trial.inputs.items()
        }
        return {"seeds": json.dumps(seeds), "count": len(seeds)}

    class Optimiser(pydantic.BaseModel):
        momentum: float = 0.9

    class Params(pydantic.BaseModel):
        lr: float
        optimiser: Optimiser = Optimiser()
        options: dict[str, int] = {"a": 1, "b": 2}

    def train_typed(trial, params: Params):
        log_start(trial)
        return {"loss": params.lr}
"""
SELECT = {"metric": "loss", "mode": "min"}


class ProtocolStudy:
    """Runs and plans studies of the functions in `STAGES`, which are named without their module."""

    def __init__(self, workspace, monkeypatch):
        monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda _: "")
        self.workspace = workspace
        workspace.write("protocol_stages.py", STAGES)

    def build(self, stages, **settings):
        stages = {n: s | {"run": f"protocol_stages:{s['run']}"} for n, s in stages.items()}
        defaults = {"seeds": [0, 1], "retries": 0}
        self.workspace.write_study(stages, **defaults | settings | {"report": {}})
        return sweep.load_study("study.yaml")

    def plan(self, stages, **settings):
        return build_plan(self.build(stages, **settings), self.workspace.out, None).plan

    def run(self, stages, keep=False, **settings):
        """Return the results, and the stage, seed and parameters of each trial that started."""
        log = self.workspace.write("starts.log", "")
        results = sweep.run(
            self.build(stages, **settings), self.workspace.out, keep=keep, quiet=True
        )
        return results, sorted(map(json.loads, log.read_text().splitlines()), key=str)

    def report(self):
        return sweep.report(self.workspace.out, overrides=["report.default_figures=false"])
