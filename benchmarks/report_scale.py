"""Measure `fsaug report` and its page on a real run directory with long curves.

    python -m benchmarks.report_scale [--trials 10000] [--points 1000] [--out DIR]

The trials really run, and print 30 lines each. Their curves are then appended to the run's files,
because a job would thin them. With `--out`, a later call reuses that run. Exits 1 if the report
takes over 20 s or 500 MB, or the page takes over 2 s to respond.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import sync_playwright

MAX_SECONDS, MAX_MEGABYTES, MAX_RESPONSE_SECONDS = 20, 500, 2
COMMAND = [sys.executable, "-P", "-m", "fsaug"]
STAGE = """
import random

def fit(trial):
    for epoch in range(30):
        print(f"epoch {epoch}: loss {random.random():.4f}, accuracy {random.random():.4f}")
    trial.report(0, loss=3.0)
    return {"loss": abs(trial.params["lr"] - 0.01) + random.random() / 100}
"""
STUDY = """
seeds: [0, 1, 2, 3, 4]
stages:
  fit:
    run: stage:fit
    across: {method: [sgd, adam]}
    space: {lr: {loguniform: [1e-5, 1]}, decay: {uniform: [0, 1]}}
    select: {metric: loss, mode: min}
report: {baseline: sgd}
"""


def create_run(directory: Path, trial_count: int, point_count: int) -> None:
    """Run a study in `directory / "run"`. Its trials get a loss, and every 10th step accuracy."""
    (directory / "stage.py").write_text(STAGE)
    (directory / "study.yaml").write_text(STUDY)
    arguments = ["run", "study.yaml", "--out", "run", f"stages.fit.samples={trial_count // 10}"]
    subprocess.run([*COMMAND, *arguments], cwd=directory, check=True, capture_output=True)
    rng = random.Random(0)
    for path in directory.glob("run/jobs/*/*/*.curves"):
        first_points = list(map(json.loads, path.read_text().splitlines()))
        with path.open("a") as file:
            for first in first_points:
                prefix = f'{{"trial":"{first["trial"]}","ticket":{first["ticket"]},"number":'
                for step in range(1, point_count):
                    metrics = f'"loss":{3 / step**0.5 + rng.random() / 10}'
                    metrics += "" if step % 10 else f',"accuracy":{1 - rng.random() / step}'
                    suffix = f'"t":{first["t"]},"step":{step}.0,"metrics":{{{metrics}}}}}'
                    file.write(f"{prefix}{step + 1},{suffix}\n")


def measure_report(run_path: Path) -> tuple[float, float, float]:
    """Return the wall and CPU seconds of `fsaug report`, and its largest process's megabytes."""
    start_time = time.perf_counter()
    with subprocess.Popen([*COMMAND, "report", run_path], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"fsaug report ended with wait status {status}")
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def measure_page(path: Path) -> dict[str, float]:
    """Return the seconds that Chromium takes for each action on the page at `path`."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        table = page.locator("#trial-table")

        def open_trial() -> None:
            table.get_by_role("link").last.click()
            page.locator("#trial-details svg").first.wait_for()

        actions: dict[str, Callable[[], object]] = {
            "load": lambda: page.goto(path.as_uri()),
            "sort": lambda: table.get_by_role("button", name="loss").click(),
            "filter": lambda: page.fill("#trial-filter", "adam 0.0"),
            "open a trial": open_trial,
        }
        seconds = {}
        for name, action in actions.items():
            start_time = time.perf_counter()
            action()
            seconds[name] = time.perf_counter() - start_time
        return seconds


def main() -> int:
    """Run the benchmark, and return the exit status."""
    parser = argparse.ArgumentParser(description="Measure the report of a large run.")
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=1000)
    parser.add_argument("--out", type=Path, help="keep the run in this directory, or reuse it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.out or Path(temporary_directory)).resolve()
        if not (directory / "run").exists():
            directory.mkdir(parents=True, exist_ok=True)
            create_run(directory, arguments.trials, arguments.points)
        seconds, cpu_seconds, megabytes = measure_report(directory / "run")
        page_path = directory / "run" / "report" / "report.html"
        print(f"report: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {megabytes:.0f} MB")
        responses = measure_page(page_path)
        texts = ", ".join(f"{name} {value:.2f} s" for name, value in responses.items())
        print(f"page of {page_path.stat().st_size / 1e6:.1f} MB: {texts}")
    is_slow = seconds > MAX_SECONDS or max(responses.values()) > MAX_RESPONSE_SECONDS
    return int(is_slow or megabytes > MAX_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
