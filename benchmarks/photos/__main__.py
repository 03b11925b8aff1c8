"""Run `fsaug augment` on one data set, and print its cost and its accuracy on unseen images.

python -m benchmarks.photos cifar-1 DATA_DIRECTORY OUTPUT_DIRECTORY [--reference] [ARGUMENT ...]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import sweep
from benchmarks.photos import datasets, reference
from fsaug.predict import Predictor

POLL_SECONDS = 3


def measure_command(command: list[str], quick_path: Path) -> dict[str, float]:
    """Run `command`; return its cost, and the time until `quick_path` exists, by polling."""
    start_time, cost = time.monotonic(), {"peak_memory_mb": 0.0}
    cpu_seconds: dict[psutil.Process, float] = {}
    process = psutil.Popen(command)
    while process.poll() is None:
        memory = 0
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                cpu_seconds[member] = sum(member.cpu_times()[:2])
                memory += member.memory_full_info().pss
        cost["peak_memory_mb"] = max(cost["peak_memory_mb"], memory / 1e6)
        if "quick_seconds" not in cost and quick_path.exists():
            cost["quick_seconds"] = time.monotonic() - start_time
            cost["quick_cpu_seconds"] = sum(cpu_seconds.values())
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    reaped_seconds = sum(psutil.Process().cpu_times()[2:4])
    cost["cpu_seconds"] = max(reaped_seconds, sum(cpu_seconds.values()))
    return cost | {"seconds": time.monotonic() - start_time}


def score_reference(dataset: datasets.Dataset) -> float:
    """Return the accuracy of the reference classifier on the test images, in percent."""
    examples, count = dataset.training + dataset.test, len(dataset.training)
    labels = torch.tensor(np.unique([name for name, _ in examples], return_inverse=True)[1])
    features = reference.extract_features(datasets.stack_examples(examples))
    predicted = reference.predict_nearest_centroid(
        features[:count], labels[:count], features[count:]
    )
    return 100 * float((predicted == labels[count:]).double().mean())


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=datasets.NAMES)
    parser.add_argument("data", type=Path, help=f"holds {datasets.CIFAR_ARCHIVE}, emnist, omniglot")
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("--reference", action="store_true", help="score the nearest centroid too")
    options, arguments = parser.parse_known_args()
    dataset, run = datasets.build_dataset(options.name, options.data), options.output / "run"
    as_photos = options.name == "12-megapixel"
    datasets.write_images(dataset.training, options.output / "images", as_photos)
    command = [sys.executable, "-m", "fsaug", "augment", str(options.output / "images")]
    quick_path = run / "result/classifier-quick.pt"
    figures = measure_command([*command, "--out", str(run), *arguments], quick_path)

    # The test images are written only now, so the run cannot have read them.
    test_paths = datasets.write_images(dataset.test, options.output / "test", as_photos)
    classifiers = [run / "result/classifier.pt"]
    for _, trial in sweep.Results(run).choices("head"):
        classifiers += sorted(trial.dir.glob("classifier-*.pt"))
    for path in classifiers:
        predicted = np.array(Predictor(path).predict(test_paths))
        figures[path.name] = 100 * np.mean(predicted == [name for name, _ in dataset.test])
    if options.reference:
        figures["reference"] = score_reference(dataset)
    counts = {"images": len(dataset.training), "test_images": len(test_paths)}
    print(json.dumps(counts | {name: round(value, 1) for name, value in figures.items()}, indent=1))


if __name__ == "__main__":
    main()
