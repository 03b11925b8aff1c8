"""Stages for fault tests. Each step is logged to `audit.log`, outside the run directory."""

import os
import time
import zlib
from pathlib import Path

FACTOR = 31
AUDIT = Path(__file__).with_name("audit.log")


def train(trial):
    params = trial.params
    state = trial.restored or {"step": 0, "value": trial.seed + params["x"]}
    padding = bytes(int(os.environ.get("PADDING_BYTES", 0)))
    job = _get_job_id()
    while state["step"] < params["steps"]:
        time.sleep(float(os.environ.get("STEP_SECONDS", 0.05)))
        value = (state["value"] * FACTOR + _compute_rank_sum(trial, state["step"])) % 100_003
        state = {"step": state["step"] + 1, "value": value}
        with AUDIT.open("a") as audit:
            audit.write(f"{trial.id} {state['step']} {trial.rank} {os.getpid()} {job}\n")
        trial.report(state["step"], value=value)
        trial.checkpoint(lambda state=state: state | {"padding": padding})
    if trial.rank == 0:
        (trial.dir / "weights").write_text(str(state["value"]))
    return {"value": state["value"]}


def _get_job_id():
    """Return the id that squeue shows. For an array task, scancel cannot use SLURM_JOB_ID."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    return os.environ.get("SLURM_JOB_ID", "local")


def _compute_rank_sum(trial, step):
    if trial.world_size == 1:
        return step
    import torch
    import torch.distributed as dist

    contribution = torch.tensor(step if trial.rank == step % trial.world_size else 0)
    dist.all_reduce(contribution)
    return int(contribution)


def score(trial):  # fixed name
    return {"checksum": zlib.crc32((trial.inputs["train"].dir / "weights").read_bytes())}
