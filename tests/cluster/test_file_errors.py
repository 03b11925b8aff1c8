"""ESTALE, EIO and a cached "no such file", injected under a running study by `file_errors.c`."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest

EXEMPT_PATHS = ["/code", "/report", ".log", "_log.", ".pkl", ".sh"]
"""What the interpreter, the report, the standard streams and submitit read and write."""


@pytest.mark.chaos
@pytest.mark.parametrize("accounting", [False], ids=["bare"])
def test_results_are_equal_under_injected_file_errors(cluster):
    workspace = cluster()
    workspace.write_site(file_delay="3s", max_jobs=2)
    workspace.write_workload(points=3, steps=30, retries=0)
    library, log = workspace.directory / "file_errors.so", workspace.directory / "faults.log"
    source = Path(__file__).with_name("file_errors.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    environment = {
        "LD_PRELOAD": str(library),
        "FAULT_DIRECTORY": str(workspace.out),
        "FAULT_EXEMPT": ":".join(EXEMPT_PATHS),
        "FAULT_PERIOD": "20",
        "FAULT_CACHE_SECONDS": "2",
        "FAULT_LOG": str(log),
    }
    workspace.run(env=environment)
    counts = Counter(log.read_text())
    print(dict(counts))
    assert counts.keys() == set("SIN")
    workspace.assert_matches_reference(repeated_intervals=6)
