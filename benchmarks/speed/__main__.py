"""Time the built-in pipeline against plain PyTorch, and write the ratios to build/bench.json."""

import argparse
import importlib.util
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import psutil

TARGETS = {
    "gan_pretrain": {"cpu": 4, "cuda": 5},
    "gan_finetune": {"cpu": 10, "cuda": 15},
    "classifier_pretrain": {"cpu": 2},
    "fid": {"cpu": 4},
    "head_sweep": {"cpu": 300},
    "study": {"cpu": 10, "cuda": 10},
}
"""The speed-up that each row should reach, by device."""
STUDY_FILES = {"cpu": "study.yaml", "cuda": "study-gpu.yaml"}
THREAD_COUNTS = {"cpu": 1, "cuda": 4}
"""Host threads for each side. `paper-emnist` requests four CPUs for each GPU."""
SLICED = ("fid", "head_sweep", "study")
"""The rows whose baseline time is extrapolated from part of the work."""


def parse_arguments() -> argparse.Namespace:
    """Parse the command line and validate the row names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--data", default="digits", help="a data set's name or path")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, default=Path("build"))
    parser.add_argument(
        "--whole", action="store_true", help="run all of the baseline's fid and study, not slices"
    )
    parser.add_argument(
        "--study",
        type=Path,
        help="the file for that row: paper-emnist with other sizes",
    )
    parser.add_argument(
        "--pack", type=int, default=4, help="fine-tuning trials of fsaug that overlap on a GPU"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(TARGETS)}")
    options.study = options.study or Path(__file__).with_name(STUDY_FILES[options.device])
    return options


def limit_threads(device: str) -> None:
    """Limit the threads of this process and its children. Call it before importing NumPy."""
    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(THREAD_COUNTS[device])
    if device == "cpu":
        os.sched_setaffinity(0, {psutil.Process().cpu_num()})


def measure_row(name: str, options: argparse.Namespace, matmul_rate: float) -> dict[str, Any]:
    """Return the ratio, the timings and the peak memory of the row `name`."""
    from benchmarks.speed.interleaved_timing import call_by_name, time_interleaved
    from benchmarks.speed.workload import STEPS, Workload

    work = Workload(options.data, options.device, options.whole, options.pack)
    if name == "study":
        seconds, peak, trials = call_in_subprocess(
            call_by_name, "study:run_study", work, options.study
        )
        (baseline,) = time_interleaved(["study:replay_trials"], work, trials)
        total = sum(baseline.seconds.values())
        stages = {
            stage: {
                "baseline": cost,
                "candidate": sum(t["seconds"] for t in trials if t["stage"] == stage),
            }
            for stage, cost in baseline.seconds.items()
        }
        cases = {f"{len(trials)} trials": {"baseline": total, "candidate": seconds}}
        row = {"ratio": total / seconds, "cases": cases, "stages": stages}
        if options.device == "cpu":
            row["peak_bytes"] = {"baseline": baseline.peak_bytes, "candidate": peak}
        return row

    kind, arguments = ("training", [name]) if name in STEPS else (name, [])
    baseline, candidate = time_interleaved(
        [f"baseline:create_{kind}_sections", f"candidate:create_{kind}_sections"], work, *arguments
    )
    cases = {
        case: {"baseline": baseline.seconds[case], "candidate": s}
        for case, s in candidate.seconds.items()
    }
    if name in STEPS and options.device == "cpu":
        for case, flops in call_in_subprocess(
            call_by_name, "candidate:count_step_flops", work, name
        ).items():
            cases[case]["matmul_share"] = flops / candidate.seconds[case] / matmul_rate
    return {
        "ratio": statistics.geometric_mean(
            case["baseline"] / case["candidate"] for case in cases.values()
        ),
        "cases": cases,
        "peak_bytes": {"baseline": baseline.peak_bytes, "candidate": candidate.peak_bytes},
    }


def compile_in_parallel(names: list[str], options: argparse.Namespace) -> None:
    """Compile the GAN cases of the rows `names` at once, since one at a time takes minutes."""
    from benchmarks.speed.interleaved_timing import call_by_name, create_process
    from benchmarks.speed.workload import STEPS, Workload

    work, start_time = Workload(options.data, options.device), time.perf_counter()
    cases = [(row, case) for row in names if row.startswith("gan_") for case in STEPS[row]]
    with create_process(os.process_cpu_count() or 1) as pool:
        jobs = [pool.submit(call_by_name, "candidate:compile_case", work, *case) for case in cases]
    for job in jobs:
        job.result()
    print(f"Compiled {len(cases)} cases in parallel in {time.perf_counter() - start_time:.0f} s")


def call_in_subprocess(*task: Any) -> Any:
    """Run `task` in a new process and return its result.

    A child's peak memory starts at its parent's, so this process must not import torch.
    """
    from benchmarks.speed.interleaved_timing import create_process

    with create_process() as process:
        return process.submit(*task).result()


def print_row(name: str, row: dict[str, Any], options: argparse.Namespace) -> None:
    """Print the ratio of the row `name` and the timings of its cases."""
    target = TARGETS[name].get(options.device)
    notes = [f"target {target}x"] if target else []
    if peak := row.get("peak_bytes"):
        baseline, candidate = peak["baseline"] / 2**20, peak["candidate"] / 2**20
        notes.append(
            f"peak memory {candidate:.0f} of {baseline:.0f} MiB = {candidate / baseline:.2f}"
        )
    if name == "head_sweep" or (name in SLICED and not options.whole):
        notes.append("baseline extrapolated from slices")
    print(f"{name:<56}{row['ratio']:>8.1f}x   {'; '.join(notes)}")
    for case, cost in (row["cases"] | row.get("stages", {})).items():
        share = f"   {cost['matmul_share']:.0%} of the rate" if "matmul_share" in cost else ""
        baseline, candidate = cost["baseline"], cost["candidate"]
        times = f"{baseline:>11.4g}{candidate:>9.4g}{baseline / candidate:>8.1f}x"
        print(f"  {case:<34}{times}{share}", flush=True)


def main() -> None:
    """Measure the selected rows, print them and write the JSON files."""
    options = parse_arguments()
    limit_threads(options.device)
    from benchmarks.speed.interleaved_timing import call_by_name

    names = options.names or list(TARGETS)
    if options.device == "cuda":
        compile_in_parallel(names, options)
    machine = call_in_subprocess(call_by_name, "machine:describe_machine", options.device)
    matmul_rate = machine["matmul_rate"]
    print(
        f"{machine['device']}, torch {machine['torch']}, data {options.data}\n"
        f"Matrix-multiply rate: {matmul_rate / 1e9:.0f} GFLOP/s in {machine['precision']}, "
        f"{machine['fp32_matmul_rate'] / 1e9:.0f} in float32\n\n"
        f"{'baseline, s':>47}{'fsaug, s':>9}{'ratio':>9}"
    )
    rows = {}
    for name in names:
        if name == "study" and importlib.util.find_spec("ray") is None:
            print("study is left out: its search spaces need Ray Tune, which is not installed")
            continue
        rows[name] = measure_row(name, options, matmul_rate)
        print_row(name, rows[name], options)
    options.out.mkdir(parents=True, exist_ok=True)
    ratios = {name: row["ratio"] for name, row in rows.items()}
    settings = {name: getattr(options, name) for name in ("data", "pack")}
    details = {"format_version": 1, "machine": machine, **settings, "rows": rows}
    for file, content in [("bench.json", ratios), ("bench-details.json", details)]:
        (options.out / file).write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
