"""The stages of the stored run. Each step is logged to `steps.log` in the working directory."""

import os
import time
from pathlib import Path

import pydantic


class Params(pydantic.BaseModel):
    x: float
    steps: int
    k: int

    @pydantic.model_validator(mode="after")
    def check_context(self, info):
        assert info.context is None or (info.context.watched, info.context.seeds) == ("loss", (0,))
        return self


def fit(trial, params: Params):
    step = trial.restored or 0
    while step < params.steps and not trial.should_stop:
        step += 1
        time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        with Path("steps.log").open("a") as log:
            print(trial.id, step, file=log)
        trial.report(step, loss=(params.x - params.k) ** 2 + 1 / step)
        trial.checkpoint(lambda step=step: step)
    (trial.dir / "weights").write_text(str(params.x))
    return {"loss": (params.x - params.k) ** 2 + 1 / step, "last_step": step}


def score(trial):
    return {"score": float((trial.inputs["fit"].dir / "weights").read_text())}
