"""Stages that leave every kind of file. A random `token` tells apart two trainings of one trial."""

import os
import time
import uuid
from pathlib import Path

STEP_COUNT = 4


def fit(trial):  # fixed name
    loss = (trial.params["x"] - 3) ** 2 + trial.seed
    trial.report(1, loss=loss)
    token = f"token-{uuid.uuid4().hex}"
    (trial.dir / "model.txt").write_text(token)
    print("trained")
    return {"loss": loss, "token": token, "history": [loss]}


def score(trial):  # fixed name
    source = trial.inputs["fit"]
    token = (source.dir / "model.txt").read_text()
    step, loss, token = trial.restored or (0, source.metrics["loss"], token)
    factors = trial.cached("factors.txt", None, lambda path: path.write_text("2 3 4 5 6 7"))
    while step < STEP_COUNT:
        if step == 2 and trial.seed == 1 and (pause_file := os.environ.get("PAUSE_FILE")):
            Path(pause_file).touch()
            time.sleep(600)
        step, loss = step + 1, sum(map(int, factors.read_text().split())) * loss + 1
        trial.report(step, loss=loss)
        trial.checkpoint(lambda state=(step, loss, token): state)
    return {"loss": loss, "token": token}
