"""Time each stage of a short `best`, and each command, on data sets that were not used in tuning.

python -m benchmarks.speed.other_data DIRECTORY [NAME ...]   # DIRECTORY as for FSAUG_TEST_DATA
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas
import psutil
import torch
from PIL import Image

import sweep
from benchmarks.speed.commands import time_commands
from fsaug import data
from fsaug.studies import load_study

CIFAR = "cifar100_100x60.tar.gz"
SHORT = [
    "seeds=[0]",
    "stages.classifier.params={steps: 150, evaluate_every: 150}",
    "stages.gan.params={steps: 100, evaluate_every: 100}",
    "stages.finetune.params={steps: 60, gfm: embed}",
    "stages.finetune.variants.method.gan-semi={params: {dfm: linear, alpha: 1}, space: null}",
    "stages.teacher.params={steps: 200, distortion: 0.1, neighbours: 10, balance: 10}",
    "stages.flow.params.steps=60",
    "stages.adapt.params.steps=30",
    "stages.head.variants.method.augment.params.min_scale=0.8",
    "stages.head.variants.method.gan-semi.space.n_s={grid: [2, 20]}",
    "report.figures=null",
]


def write_enlarged_data(data_directory: Path, temporary_directory: Path) -> Path:
    """Write the CIFAR subset as 64×64 PNG files, and return their directory."""
    source = data.load(data.prepare(str(data_directory / CIFAR)))
    for number, (image, label) in enumerate(zip(source.images, source.labels, strict=True)):
        path = temporary_directory / "64" / source.class_names[label] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).resize((64, 64)).save(path)
    return temporary_directory / "64"


def write_tenfold_data(data_directory: Path, temporary_directory: Path) -> Path:
    """Write ten shifted copies of EMNIST, since exact duplicates are dropped. Return the file."""
    source = data.load(data.prepare(str(data_directory / "emnist")))
    shifts = [(rows, columns) for rows in range(2) for columns in range(-2, 3)]
    images = np.concatenate([np.roll(source.images[:, 0], shift, (1, 2)) for shift in shifts])
    np.savez(
        temporary_directory / "tenfold.npz",
        images=images,
        labels=np.tile(source.labels, len(shifts)),
    )
    return temporary_directory / "tenfold.npz"


SOURCES: dict[str, Callable[[Path, Path], Path]] = {
    "emnist": lambda data_directory, _: data_directory / "emnist",
    "colour": lambda data_directory, _: data_directory / CIFAR,
    "64-pixels": write_enlarged_data,
    "1623-classes": lambda data_directory, _: data_directory / "omniglot",
    "tenfold": write_tenfold_data,
}


def time_study(source: Path, out: Path) -> dict[str, float]:
    """Return the seconds of decoding, each stage and each command on `source`."""
    start_time = time.perf_counter()
    data.prepare(str(source))
    decode_end_time = time.perf_counter()
    results = sweep.run(load_study("best", SHORT, data=source), out, quiet=True)
    seconds = time.perf_counter() - decode_end_time
    if not results.ok:
        raise RuntimeError(f"the study failed on {source}")
    commands = time_commands("best", SHORT, source, out)
    stages = results.trials.groupby("stage", sort=False).seconds.sum().to_dict()
    return {"decoding": decode_end_time - start_time, **stages, "whole run": seconds, **commands}


def main(data_directory: str, *names: str) -> None:
    """Print the timings for the data sets `names`, or for all of `SOURCES`."""
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    torch.set_num_threads(1)
    timings = {}
    for name in names or SOURCES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["FSAUG_CACHE"] = str(Path(temporary_directory, "cache"))
            timings[name] = time_study(
                SOURCES[name](Path(data_directory), Path(temporary_directory)),
                Path(temporary_directory, "run"),
            )
    print(pandas.DataFrame(timings).round(2).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
