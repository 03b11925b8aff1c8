"""Describe the machine that runs the benchmark."""

import platform
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.interleaved_timing import read_clock
from fsaug.training.placement import Placement


def measure_matmul_rate(device: str, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matrix product, as the best of six runs."""
    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(6):
        start_time = read_clock(device)
        torch.mm(matrix, matrix)
        seconds.append(read_clock(device) - start_time)
    return 2 * size**3 / min(seconds)


def describe_machine(device: str) -> dict[str, Any]:
    """Return the device's name, the torch version and the matrix product rates."""
    if device == "cpu":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{names[0] if names else platform.machine()}, one thread"
    else:
        name = torch.cuda.get_device_name()
    dtype = Placement(torch.device(device)).resolve_dtype("auto")
    return {
        "device": name,
        "torch": str(torch.__version__),
        "precision": str(dtype).removeprefix("torch."),
        "matmul_rate": measure_matmul_rate(device, dtype),
        "fp32_matmul_rate": measure_matmul_rate(device, torch.float32),
    }
