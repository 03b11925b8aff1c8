"""Measure peak memory while a small generator streams a million images (1 GB) into a sample file.

python -m benchmarks.speed.streaming
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.interleaved_timing import get_peak_bytes
from fsaug.models.generator import Generator
from fsaug.samples import write_samples
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate
from fsaug.transforms import to_uint8

COUNT, REPORT_COUNTS = 1_000_000, (10_000, 100_000, 1_000_000)


def main() -> None:
    """Write the sample file, and print the time and peak memory at each of `REPORT_COUNTS`."""
    torch.set_num_threads(1)
    generator, classes = Generator(1, 10, 16, 4, biggan=False), torch.arange(10)
    start_time = time.perf_counter()

    def generate_chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        written = 0
        for images, labels in generate(generator, classes, COUNT, 0, Placement()):
            yield to_uint8(images).numpy(), labels.numpy()
            before, written = written, written + len(labels)
            if any(before < count <= written for count in REPORT_COUNTS):
                seconds, peak = time.perf_counter() - start_time, get_peak_bytes("cpu") / 2**20
                print(f"{written:>9} images {seconds:>6.1f} s   peak {peak:.0f} MiB", flush=True)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "samples.h5")
        write_samples(path, generate_chunks(), [], classes.tolist(), list("0123456789"), {})
        print(f"{path.stat().st_size / 2**20:.0f} MiB written")


if __name__ == "__main__":
    main()
