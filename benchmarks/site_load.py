"""The load of a 1,000-trial run on SLURM and on the file system, with a site's default settings.

python -m benchmarks.site_load      (as root, with strace; about 7 minutes)

The first trials block, so that the run is idle with 100 jobs. Then all trials take 0.3 s.
"""

import contextlib
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.cluster.local_cluster import LocalSlurmCluster
from tests.cluster.site_study import stub_executable
from tests.harness.workspace import Workspace

PROGRAMS = ("sbatch", "squeue", "scancel", "sacct", "scontrol", "sinfo")
BACKOFF_SECONDS, TRACE_SECONDS = 220, 60
STAGE = """
    import time

    def wait(trial):
        time.sleep(max(0.3, trial.params["end_time"] - time.time()))
        return {"value": 1}
"""


def count_file_operations(groups: list[list[psutil.Process]], workspace: Workspace) -> list[int]:
    """Return each group's path lookups and directory reads in the run, over `TRACE_SECONDS`."""
    paths = [workspace.directory / f"trace-{index}" for index in range(len(groups))]
    command = ["timeout", str(TRACE_SECONDS), "strace", "-qfy", "-e", "trace=%file,getdents64"]
    tracers = [
        subprocess.Popen([*command, "-o", path, *(f"-p{process.pid}" for process in group)])
        for group, path in zip(groups, paths, strict=True)
    ]
    for tracer in tracers:
        tracer.wait()
    # fstat on an open file has an empty path, and needs no lookup.
    lines = (path.read_text().splitlines() for path in paths)
    return [sum(str(workspace.out) in x and ', "", ' not in x for x in trace) for trace in lines]


def measure_load(workspace: Workspace) -> None:
    workspace.write("stages.py", STAGE)
    params = {"end_time": time.time() + BACKOFF_SECONDS + TRACE_SECONDS + 30}
    stage = {"run": "stages:wait", "params": params, "resources": {"cpus": 4}}
    workspace.write_study({"wait": stage}, seeds=list(range(1000)))
    workspace.extra, log = ["--on", "slurm"], workspace.directory / "calls"
    for program in PROGRAMS:
        script = f'echo {program} $(date +%s) >> {log}; exec $REAL "$@"'
        env = stub_executable(workspace, program, script)
    start_time, run = time.monotonic(), workspace.start(env=env)
    time.sleep(BACKOFF_SECONDS + 20)
    task = next(p for p in workspace.list_processes("run_entry_point") if p.name() != "srun")
    groups = [[psutil.Process(run.pid)], [task, *task.children(recursive=True)]]
    states = Counter(workspace.cluster.read_queue("%T"))
    controller_count, job_count = count_file_operations(groups, workspace)
    print(f"idle with jobs {dict(states)}; file operations in {TRACE_SECONDS} s:")
    print(f"  controller {controller_count}, one running job {job_count}")
    workspace.finish(run, timeout=900)
    assert workspace.read_status()["stages"][0]["done"] == 1000
    calls = [line.split() for line in log.read_text().splitlines()]
    print(f"calls in {time.monotonic() - start_time:.0f} s (total, maximum in 60 s):")
    for program in PROGRAMS:
        times = [int(text) for name, text in calls if name == program]
        peak = max((sum(0 <= other - first < 60 for other in times) for first in times), default=0)
        print(f"  {program} {len(times)}, {peak}")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalSlurmCluster() as cluster,
        contextlib.closing(Workspace(Path(directory), cluster)) as workspace,
    ):
        measure_load(workspace)


if __name__ == "__main__":
    main()
