"""The harness's own cost: empty trials through `fsaug run`, locally or on a test cluster.

Locally it also measures the overhead of a trial that imports torch and takes one optimiser step.

python -m benchmarks.scale [--on slurm] [--trials 10000 100000]
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

import sweep
from slurm.local_backend import count_usable_cores
from tests.cluster.local_cluster import LocalSlurmCluster
from tests.harness.workspace import Workspace

STAGE = "def empty(trial):\n    return {'loss': trial.params['a'] + trial.params['b']}\n"

TORCH_STAGE = """
    import time
    import torch

    def step(trial):
        start_time = time.perf_counter()
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.Adam([weight])
        weight.sum().backward()
        optimizer.step()
        return {"work": time.perf_counter() - start_time, "end_time": time.time()}
"""
TORCH_TRIAL_COUNT = 100


def measure_seconds(workspace: Workspace, *arguments: object) -> float:
    start_time = time.perf_counter()
    workspace.call(*arguments)
    return time.perf_counter() - start_time


def count_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure_run(workspace: Workspace, trial_count: int) -> dict[str, float]:
    workspace.write("stages.py", STAGE)
    space = {"a": {"grid": list(range(trial_count // 100))}, "b": {"grid": list(range(20))}}
    stage = {"run": "stages:empty", "space": space, "select": {"metric": "loss", "mode": "min"}}
    workspace.write_study({"empty": stage}, seeds=list(range(5)), report={})
    if workspace.cluster:
        workspace.extra = ["--on", "slurm"]  # Default settings, not the fault tests' quick polls.
    start_time, peak_bytes = time.perf_counter(), 0
    start_cpu_seconds = count_child_cpu_seconds()
    run = workspace.start()
    while run.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak_bytes = max(peak_bytes, psutil.Process(run.pid).memory_info().rss)
        time.sleep(0.05)
    seconds = time.perf_counter() - start_time
    cpu_seconds = count_child_cpu_seconds() - start_cpu_seconds
    workspace.finish(run)
    assert workspace.read_status()["stages"][0]["done"] == trial_count
    return {
        "trials": trial_count,
        "run s": seconds,
        "ms/trial": 1000 * seconds / trial_count,
        **({} if workspace.cluster else {"CPU ms/trial": 1000 * cpu_seconds / trial_count}),
        "controller MB": peak_bytes / 1e6,
        "status s": statistics.median(
            measure_seconds(workspace, "status", workspace.out) for _ in range(3)
        ),
        "jobs": len(list(workspace.out.glob("jobs/*/*/orders.jsonl"))),
        "files": len(list(workspace.out.rglob("*"))),
    }


def measure_torch_overhead(workspace: Workspace) -> dict[str, float]:
    """Return the mean time between consecutive trials' ends in one job, less their own work.

    The first two trials are left out: the job imports the libraries once, during those.
    """
    workspace.write("stages.py", TORCH_STAGE)
    stage = {"run": "stages:step", "resources": {"cpus": count_usable_cores()}}
    workspace.write_study({"step": stage}, seeds=list(range(TORCH_TRIAL_COUNT + 2)))
    workspace.run()
    trials = sweep.Results(workspace.out).trials.sort_values("end_time")
    work_seconds = trials.work.iloc[2:].mean()
    return {
        "torch trials": TORCH_TRIAL_COUNT,
        "work ms/trial": 1000 * work_seconds,
        "overhead ms/trial": 1000 * (trials.end_time.diff().iloc[2:].mean() - work_seconds),
    }


def print_figures(label: str, figures: dict[str, float]) -> None:
    print(label, *(f"{name} {round(value, 2):g}" for name, value in figures.items()), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["local", "slurm"], default="local")
    parser.add_argument("--trials", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    if options.on == "local":
        with (
            tempfile.TemporaryDirectory() as path,
            contextlib.closing(Workspace(Path(path))) as work,
        ):
            print_figures(options.on, measure_torch_overhead(work))
    for trial_count in options.trials:
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cluster = stack.enter_context(LocalSlurmCluster()) if options.on == "slurm" else None
            figures = measure_run(
                stack.enter_context(contextlib.closing(Workspace(directory, cluster))), trial_count
            )
        print_figures(options.on, figures)


if __name__ == "__main__":
    main()
