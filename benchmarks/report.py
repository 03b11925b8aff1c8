"""Measure the time and size of the report on a synthetic study shaped like the built-in pipeline.

    python -m benchmarks.report [--trials 10000] [--out DIR]

Exits 1 if the report takes 15 s or more, or its directory holds 10 MB or more.
"""

import argparse
import hashlib
import itertools
import math
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from analysis.records import Stage, Study, SweepRecord, Trial
from analysis.settings import ReportSettings

MAX_SECONDS, MAX_BYTES = 15, 10_000_000
METHODS = ["baseline", "augment", "gan", "gan-semi"]
FID_FIGURE = {"stage": "finetune", "metrics": ["fid", "source_fid"]}
ALL_TRIALS_FID_FIGURE = {"stage": "finetune", "metrics": ["fid"], "trials": "all"}
SETTINGS = {
    "metrics": ["test_accuracy", "valid_accuracy"],
    "baseline": "augment",
    "better": {"test_accuracy": "higher"},
    "measured_by": dict.fromkeys(["fid", "source_fid", "precision", "recall"], "extractor"),
    "relative": ["fid", "source_fid"],
    "labels": {
        "test_accuracy": "Test accuracy (%)",
        "valid_accuracy": "Validation accuracy (%)",
        "fake_valid_accuracy": "Accuracy on generated images (%)",
        "fid": "Validation FID",
        "source_fid": "Source FID",
    },
    "figures": {
        "by-k": {**FID_FIGURE, "x": "k", "hue": "metric"},
        "by-dfm": {**ALL_TRIALS_FID_FIGURE, "x": "dfm", "hue": "k"},
        "forgetting": {**FID_FIGURE, "kind": "curve", "hue": "gfm", "trials": "all"},
        "by-samples": {
            "stage": "head",
            "metrics": ["valid_accuracy", "fake_valid_accuracy"],
            "x": "n_s",
            "hue": "metric",
            "panel": "method",
            "trials": "all",
            "where": {"method": ["gan", "gan-semi"]},
        },
        "semi": {
            **FID_FIGURE,
            "metrics": ["fid", "precision", "recall"],
            "x": "k",
            "hue": "method",
        },
        "by-alpha": {**ALL_TRIALS_FID_FIGURE, "x": "alpha", "hue": "gfm"},
    },
    "sheets": {"samples": {"stage": "samples", "file": "sheet.png"}},
}
CONDITIONS = ["k", "method"]
STAGES = {
    "finetune": Stage(
        name="finetune", conditions=CONDITIONS, select_metric="fid", select_mode="min"
    ),
    "samples": Stage(name="samples", conditions=CONDITIONS),
    "head": Stage(
        name="head", conditions=CONDITIONS, select_metric="valid_accuracy", select_mode="max"
    ),
    "test": Stage(name="test", conditions=CONDITIONS),
}


class SyntheticRun:
    """A generator of random records with the structure of a run. They are not measurements."""

    def __init__(self, directory: Path, gamma_count: int, rng: np.random.Generator) -> None:
        self.directory, self.rng = directory, rng
        self.gammas = np.geomspace(1, 100, gamma_count).tolist()
        self.sweeps: list[SweepRecord] = []
        self.trials: list[Trial] = []

    def add_method(self, seed: int, k: int, method: str, accuracy: float, scale: float) -> None:
        """Add every stage's sweep for `method` at `seed` and `k`.

        `accuracy` is the seed's base accuracy, and `scale` the scale of its FID values.
        """
        rng = self.rng
        sweep_key = {"seed": seed, "conditions": {"k": k, "method": method}}

        def simulate_finetune(dfm: str, gfm: str, gamma: float, alpha: float = 0) -> dict[str, Any]:
            final_fid = 1 + 3 / k + 0.1 * len(dfm) - (0.3 if alpha else 0) + rng.normal(0, 0.1)
            drift = 0.15 if gfm == "linear" else 0
            curves: dict[str, list[float]] = {"fid": [], "source_fid": []}
            for i in range(rng.integers(10, 21)):
                curves["fid"] += [50 * i, scale * (final_fid + 2 * 0.7**i)]
                curves["source_fid"] += [50 * i, scale * (1 + drift * i)]
            last = {name: curve[-1] for name, curve in curves.items()}
            quality = {"precision": rng.uniform(0.5, 0.7), "recall": rng.uniform(0.1, 0.3)}
            return {"metrics": {**last, **quality, "extractor": f"c{seed}"}, "curves": curves}

        def simulate_head(n_s: int = 0, min_scale: float = 1) -> dict[str, Any]:
            mean = accuracy - 10 / k + (1 if method == "gan-semi" else 0) - 0.02 * n_s
            metrics = {"valid_accuracy": mean + rng.normal(0, 0.2)}
            if n_s:
                metrics["fake_valid_accuracy"] = 100 - rng.uniform(0, 12) / n_s**0.5
            return {"metrics": metrics}

        inputs: list[Trial] = []
        space: dict[str, Sequence[Any]] = {"min_scale": [0.4, 0.8]} if method == "augment" else {}
        if method.startswith("gan"):
            space = {"dfm": ["embed", "linear", "all"], "gfm": ["embed", "linear"]}
            space |= {"gamma": self.gammas} | ({"alpha": [1, 5]} if method == "gan-semi" else {})
            inputs.append(self._add_sweep("finetune", sweep_key, inputs, space, simulate_finetune))
            inputs.append(self._add_sweep("samples", sweep_key, inputs, {}, dict))
            self._write_sheet(self.directory / inputs[-1].id)
            space = {"n_s": [2, 5, 10, 20, 50]}
        inputs.append(self._add_sweep("head", sweep_key, inputs, space, simulate_head))
        valid_accuracy = float(inputs[-1].metrics["valid_accuracy"])
        metrics = {
            "valid_accuracy": valid_accuracy,
            "test_accuracy": valid_accuracy + rng.normal(-0.5, 0.1),
        }
        self._add_sweep("test", sweep_key, inputs, {}, lambda: {"metrics": metrics})

    def _add_sweep(
        self,
        stage: str,
        sweep_key: Mapping[str, Any],
        inputs: Sequence[Trial],
        space: Mapping[str, Sequence[Any]],
        generate_results: Callable[..., dict[str, Any]],
    ) -> Trial:
        start_index = len(self.trials)
        for values in itertools.product(*space.values()):
            point = dict(zip(space, values, strict=True))
            trial_id = hashlib.sha256(str(len(self.trials)).encode()).hexdigest()[:12]
            seconds = self.rng.uniform(20, 200)
            trial = Trial(
                id=trial_id,
                stage=stage,
                point=point,
                params={"alpha": 0, "steps": 1000, "adam": {"lr": 2e-4, "beta": 0.9}, **point},
                inputs={source.stage: source.id for source in inputs},
                seconds=seconds,
                device_seconds=seconds,
                attempts=1,
                dir=self.directory / trial_id,
                environment={"host": f"node{len(self.trials) % 3}"},
                **sweep_key,
                **generate_results(**point),
            )
            self.trials.append(trial)
        select = min if STAGES[stage].select_mode == "min" else max
        metric = STAGES[stage].select_metric or ""
        selected = select(self.trials[start_index:], key=lambda trial: trial.metrics.get(metric, 0))
        self.sweeps.append(SweepRecord(stage=stage, selected=selected.id, **sweep_key))
        return selected

    def _write_sheet(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        # About 150 kB, like a real sheet of nine classes; together they exceed the page's limit.
        noise = self.rng.integers(0, 256, (240, 480), np.uint8)
        Image.fromarray(noise.repeat(2, axis=0).repeat(2, axis=1)).save(directory / "sheet.png")


def make_synthetic_study(
    directory: Path, seed_count: int, shots: Sequence[int], min_trial_count: int = 0
) -> Study:
    """Return a study of `min_trial_count` or more trials. Write its sheets under `directory`."""
    fixed_count, count_per_gamma = 19, 18  # trials for each seed and k
    count_per_k = min_trial_count / seed_count / len(shots)
    gamma_count = max(1, math.ceil((count_per_k - fixed_count) / count_per_gamma))
    run = SyntheticRun(directory, gamma_count, np.random.default_rng(0))
    for seed in range(seed_count):
        accuracy, scale = run.rng.normal(91, 3), run.rng.uniform(5, 50)
        for k, method in itertools.product(shots, METHODS):
            run.add_method(seed, k, method, accuracy, scale)
    return Study(
        name="synthetic pipeline",
        seeds=range(seed_count),
        stages=list(STAGES.values()),
        sweeps=run.sweeps,
        trials=run.trials,
        report=ReportSettings.model_validate(SETTINGS),
        provenance={"Command": "benchmarks/report.py", "Study file": "name: synthetic\nseeds: [0]"},
    )


def main() -> int:
    """Run the benchmark, and return the exit status."""
    parser = argparse.ArgumentParser(description="Measure the report on a synthetic study.")
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--out", type=Path, help="keep the files in this directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.out or Path(temporary_directory)
        study = make_synthetic_study(directory / "trials", 5, [5, 10, 15, 25], arguments.trials)
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        from analysis.report import write_report  # the measured time includes imports

        write_report(study, directory / "report")
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
        sizes = {p.name: p.stat().st_size for p in (directory / "report").rglob("*") if p.is_file()}
    total_bytes = sum(sizes.values())
    print(f"{len(study.trials):,} trials: {wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU)")
    print(f"report.html {sizes['report.html'] / 1e6:.1f} MB, all files {total_bytes / 1e6:.1f} MB")
    return int(wall_seconds >= MAX_SECONDS or total_bytes >= MAX_BYTES)


if __name__ == "__main__":
    sys.exit(main())
