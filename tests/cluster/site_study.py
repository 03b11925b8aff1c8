"""A short study whose trials record where they ran, and wrappers around SLURM's commands."""

import json
import os
import shutil

import sweep

STAGES = """
    import json, os, time

    def record(trial):
        with open(trial.params["log"], "a") as log:
            variables = {k: v for k, v in os.environ.items() if k.startswith(PREFIXES)}
            log.write(json.dumps(variables | {"seed": trial.seed}) + "\\n")
        if os.environ["SLURMD_NODENAME"] in os.environ.get("BROKEN_NODES", ""):
            raise RuntimeError("CUDA error: unspecified launch failure")
        for step in range(trial.params["steps"]):
            time.sleep(0.1)
            trial.report(step, value=step)
        return {"value": trial.seed}

    PREFIXES = ("SLURM", "CUDA_", "LOCAL_RANK", "RANK", "NCCL_", "SITE_")
"""


def write_study(workspace, seed_count=1, steps=0, resources=None, has_second_stage=False, **keys):
    """Write a study of `seed_count` trials. With `has_second_stage`, each gets another job."""
    workspace.write("site_stages.py", STAGES)
    params = {"log": str(workspace.directory / "starts.jsonl"), "steps": steps}
    first = {"run": "site_stages:record", "params": params, "resources": resources or {}}
    stall = {"stall": keys.pop("stall")} if "stall" in keys else {}
    stages = {"first": first | stall}
    if has_second_stage:
        second = {"needs": ["first"], "params": params | {"steps": 0}}
        stages["second"] = first | second | {"resources": {"memory": "300M"}}
    workspace.write_study(stages, seeds=list(range(seed_count)), **keys)


def read_starts(workspace):
    """Return the variables of each start of each rank."""
    path = workspace.directory / "starts.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def assert_each_trial_ran_once(workspace):
    results = sweep.Results(workspace.out)
    assert results.ok
    assert list(results.trials.value) == list(results.trials.seed)
    first_ranks = [start for start in read_starts(workspace) if start["SLURM_PROCID"] == "0"]
    assert len(first_ranks) == len(results.trials)


def stub_executable(workspace, program, script):
    """Return an environment in which `program` runs `script`, with $REAL as the original."""
    shim = workspace.write(f"bin/{program}", f"#!/bin/sh\nREAL={shutil.which(program)}\n{script}\n")
    shim.chmod(0o755)
    return {"PATH": f"{shim.parent}:{os.environ['PATH']}"}


def wait_for_report(workspace):
    assert "finished" in workspace.call("status", workspace.out, "--watch")
    assert (workspace.out / "report" / "report.html").exists()
