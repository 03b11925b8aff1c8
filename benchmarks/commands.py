"""Time each command that works on a run, at several trial counts.

    python -m benchmarks.commands [--trials 100 10000 100000] [--out DIR] [--only COMMAND ...]
    python -m benchmarks.commands --run RUN_DIR

The runs' journals are written directly. With `--out`, a later call reuses them. `--run` times the
read-only commands on an existing run. Exits 1 if a read-only command takes over 1 s at up to
10,000 trials, or `status` over 3 s at up to 100,000.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import sweep
from benchmarks.synthetic_run import write_launch, write_trials
from sweep.state.seeded_sweep import TrialNode

COMMAND = [sys.executable, "-P", "-m", "fsaug"]
READ_ONLY_COMMANDS = [
    "status DIR",
    "trials DIR",
    "trials DIR --json",
    "trials DIR --top 10",
    "trials DIR seed=0 status=done seconds>0",
    "logs DIR",
    "logs DIR seed=0",
    "logs DIR -f",
    "history DIR",
    "clean DIR --dry-run",
]
OTHER_COMMANDS = [
    "cancel DIR status=waiting",
    "cancel DIR",
    "plan study.yaml --out DIR",
    "try DIR",
    "curves DIR",
    "report DIR",
    "resume DIR",
    "run study.yaml --out DIR",
]
"""They take a finished run, so `resume` and `run` start no trial and write the report."""
STAGE = "def fit(trial):\n    return {'loss': trial.params['lr']}\n"
STUDY = """
seeds: [0, 1, 2, 3, 4]
stages:
  fit:
    run: stage:fit
    across: {method: [sgd, adam]}
    params: {epochs: 30, batch_size: 64}
    space: {lr: {loguniform: [1e-5, 1]}, decay: {uniform: [0, 1]}}
    samples: SAMPLES
    select: {metric: loss, mode: min}
"""


def create_run(directory: Path, trial_count: int) -> None:
    """Write a study and its finished run into `directory`, without a stored summary."""
    rng = random.Random(0)

    def simulate_trial(node: TrialNode) -> dict[str, Any]:
        metrics = {"loss": node.point.values["lr"] + rng.random(), "accuracy": rng.random()}
        return {"metrics": metrics, "megabytes": 500, "output": "epoch 0: loss 0.5\n" * 30}

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "stage.py").write_text(STAGE)
    (directory / "study.yaml").write_text(STUDY.replace("SAMPLES", str(trial_count // 10)))
    with contextlib.chdir(directory):
        write_trials(write_launch(sweep.load_study("study.yaml"), Path("run")), simulate_trial)


def measure_command(command: str, run_path: Path) -> tuple[float, float]:
    """Return the wall and CPU seconds of one call of `command`, with its output discarded."""
    arguments = [str(run_path) if word == "DIR" else word for word in command.split()]
    start_time, before = time.perf_counter(), os.times()
    process = subprocess.run([*COMMAND, *arguments], cwd=run_path.parent, capture_output=True)
    if process.returncode:
        raise RuntimeError(f"fsaug {command} failed: {process.stderr.decode()}")
    after = os.times()
    cpu_seconds = sum(after[2:4]) - sum(before[2:4])
    return time.perf_counter() - start_time, cpu_seconds


def get_time_limit(command: str, trial_count: int) -> float | None:
    """Return the seconds that `command` may take, or None if it has no limit."""
    if command in READ_ONLY_COMMANDS and trial_count <= 10_000:
        return 1
    return 3 if command.startswith("status") and trial_count <= 100_000 else None


def print_timings(run_path: Path, commands: list[str], repeat_count: int) -> bool:
    """Print the median time of each of `commands`, and return whether all keep their limits."""
    trial_count = sum(stage["total"] for stage in sweep.status(run_path)["stages"])
    summary = "with" if (run_path / "status.json").exists() else "without"
    print(f"{trial_count:,} trials, {summary} a stored summary")
    is_fast = True
    for command in commands:
        limit = get_time_limit(command, trial_count)
        samples = [measure_command(command, run_path) for _ in range(repeat_count if limit else 1)]
        seconds, cpu_seconds = map(statistics.median, zip(*samples, strict=True))
        note = f"  over {limit} s" if limit and seconds > limit else ""
        print(f"  {command:<42}{seconds:7.2f} s{cpu_seconds:7.2f} s of CPU{note}", flush=True)
        is_fast &= not note
    return is_fast


def main() -> int:
    """Run the benchmark, and return the exit status."""
    parser = argparse.ArgumentParser(description="Time each command on runs of several sizes.")
    parser.add_argument("--trials", type=int, nargs="+", default=[100, 10_000, 100_000])
    parser.add_argument("--out", type=Path, help="keep the runs in this directory, or reuse them")
    parser.add_argument("--run", type=Path, help="time the read-only commands on this run")
    parser.add_argument("--only", nargs="+", metavar="COMMAND", help="such as status or trials")
    parser.add_argument("--repeat", type=int, default=3, help="calls of a command with a limit")
    arguments = parser.parse_args()
    commands = READ_ONLY_COMMANDS + ([] if arguments.run else OTHER_COMMANDS)
    commands = [text for text in commands if text.split()[0] in (arguments.only or text.split())]
    if arguments.run:
        return int(not print_timings(arguments.run.resolve(), commands, arguments.repeat))
    is_fast = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        for trial_count in arguments.trials:
            directory = (arguments.out or Path(temporary_directory)).resolve() / str(trial_count)
            if not (directory / "run").exists():
                create_run(directory, trial_count)
            (directory / "run" / "status.json").unlink(missing_ok=True)
            limited = [command for command in commands if get_time_limit(command, trial_count)]
            timed = commands if trial_count <= 10_000 or arguments.only else limited
            is_fast &= print_timings(directory / "run", timed, arguments.repeat)
    return int(not is_fast)


if __name__ == "__main__":
    sys.exit(main())
