"""Time a whole study through `fsaug run`, and then the same trials with the baseline."""

import contextlib
import math
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

import sweep
from benchmarks.speed import baseline
from benchmarks.speed.workload import Params, Step, TimedSection, Workload

# The work of each stage besides training.
TASKS_PER_TRIAL = {
    "reference": ["reference"],
    "finetune": ["initial fid"],
    "samples": ["scores", "samples"],
    "test": ["test"],
}
TASKS_PER_EVALUATION = {
    "classifier": ["holdout"],
    "gan": ["source fid"],
    "finetune": ["source fid", "scores"],
    "head": ["validation"],
}


def _measure_resident_bytes(root: psutil.Process) -> int:
    """Return the resident memory of `root` and its descendants, counting shared pages once."""
    private, shared = 0, 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            memory = process.memory_info()
            private, shared = private + memory.rss - memory.shared, max(shared, memory.shared)
    return private + shared


def run_study(work: Workload, study: Path) -> tuple[float, int, list[Params]]:
    """Return the seconds (with an empty compiler cache), peak host memory and trials of a run."""
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "run")
        command = [sys.executable, "-m", "fsaug", "run", str(study), "--out", str(out)]
        command += ["--data", work.data_source]
        if work.device == "cpu":
            command.append("resources.gpus=0")
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(Path(directory, "compiled"))}
        start_time, peak, log = time.perf_counter(), 0, Path(directory, "log")
        with log.open("w") as output:
            process = psutil.Popen(command, env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, _measure_resident_bytes(process))
            time.sleep(0.2)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise RuntimeError(f"the study failed:\n{log.read_text()}")
        rows = sweep.Results(out).trials.iterrows()
        return seconds, peak, [_restore_integers(row.dropna().to_dict()) for _, row in rows]


def _restore_integers(row: Params) -> Params:
    """Convert back the integers that pandas made floats in columns with missing values."""
    return {name: int(v) if isinstance(v, float) and v % 1 == 0 else v for name, v in row.items()}


def replay_trials(work: Workload, trials: list[Params]) -> Iterator[TimedSection]:
    """Yield the baseline's sections by stage, without start-up, files, checkpoints or report."""
    first = {trial["stage"]: trial for trial in reversed(trials)}
    shape = {name.removeprefix("architecture."): value for name, value in first["gan"].items()}
    network, size = baseline.create_backbone(work, first["classifier"]["architecture"])
    generator = baseline.create_generator(work, shape)
    source, valid = (first["reference"][f"{side}_images"] for side in ("source", "valid"))
    real = baseline.compute_outputs(work, network, work.load_source(valid))
    statistics = baseline.compute_moments(real)
    targets = len(work.split.target_classes)

    def generate_features(count: int) -> np.ndarray:
        return baseline.generate_features(work, generator, shape["z_dim"], network, count)

    def compute_scores() -> None:
        fake = generate_features(valid)
        baseline.compute_fid(statistics, fake)
        baseline.compute_precision_recall(torch.from_numpy(real), torch.from_numpy(fake))

    def create_section(stage: str, task: Step, count: int, min_count: int) -> TimedSection:
        timed = count if work.full_baseline else min(count, min_count)
        return TimedSection(stage, lambda: [task(number) for number in range(timed)], count / timed)

    holdout = work.load_source(round(first["classifier"]["holdout"] * len(work.split.source)))
    sample_count = (first["samples"]["per_class"] + first["samples"]["held_out"]) * targets
    tasks: dict[str, Step] = {
        "holdout": lambda _: baseline.compute_outputs(work, network, holdout),
        "reference": lambda _: baseline.compute_outputs(
            work, network, work.load_source(source + valid)
        ),
        "source fid": lambda _: baseline.compute_fid(statistics, generate_features(source)),
        "initial fid": lambda _: baseline.compute_fid(statistics, generate_features(valid)),
        "scores": lambda _: compute_scores(),
        "samples": lambda _: generate_features(sample_count),
        "validation": lambda _: baseline.compute_outputs(work, network, work.load_valid()),
        "test": lambda _: baseline.compute_outputs(work, network, work.load_test()),
    }
    counts: Counter[tuple[str, str]] = Counter()
    for trial in trials:
        stage, steps = trial["stage"], trial.get("steps", 0)
        for name in TASKS_PER_TRIAL.get(stage, []):
            counts[stage, name] += 1
        for name in TASKS_PER_EVALUATION.get(stage, []):
            counts[stage, name] += math.ceil(steps / trial["evaluate_every"])
        if stage == "classifier":
            step, min_count = baseline.create_classifier_step(work, trial), 20
        elif stage == "gan":
            params = {**trial, "dfm": "all", "gfm": "all", "alpha": 0}
            step, min_count = (
                baseline.create_gan_step(work, shape, params, work.load_source()),
                4 * trial["g_every"],
            )
        elif stage == "finetune":
            step, min_count = (
                baseline.create_gan_step(work, shape, trial, work.load_supports()),
                trial["g_every"],
            )
        elif stage == "head":
            step, min_count = (
                baseline.create_head_step(work, network, size, {"min_scale": None, **trial}),
                2,
            )
        else:
            continue
        step(0)
        yield create_section(stage, step, steps, min_count)
    for (stage, name), count in counts.items():
        # With the paper's 2048 features, one FID takes the baseline seconds on the host.
        yield create_section(stage, tasks[name], count, 3 if work.device == "cpu" else 1)
