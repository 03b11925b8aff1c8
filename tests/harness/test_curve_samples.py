"""The report's sample of the curves is the same from one process and from several."""

import subprocess
import sys

from benchmarks import synthetic_run
from sweep.state.trial_graph import load_graph
from tests.harness.synthetic_study import create_run

SCRIPT = """
import resource, sys
from sweep.results import curve_samples as module
from sweep.state.trial_graph import RunDirectory, load_graph

module._SAMPLED_POINT_COUNT, graph = 1, load_graph(RunDirectory(sys.argv[1]))
expected = module.sample_curves(graph)
assert not resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
module._BYTES_PER_PROCESS, module.count_usable_cores = 1, lambda: 2
assert module.sample_curves(graph) == expected
assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(len(expected), *{len(curve["val"]) // 2 for curve in expected.values()})
"""


def test_processes_give_same_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic_run, "TRIALS_PER_JOB", 4)
    run = create_run(tmp_path)
    for job in load_graph(run).history.jobs.values():
        job.directory.open_curves(0).append(
            {"trial": trial_id, "ticket": index, "t": 0, "step": step, "metrics": {"val": step}}
            for step in range(100)
            for index, (trial_id, _) in enumerate(job.assignments)
        )
    # In a new interpreter, since pytest's has threads and must not fork.
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, run.path], text=True) == "14 16\n"
