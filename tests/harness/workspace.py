"""Drive the `fsaug` command as a user does, and compare a run with a fault-free reference."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

import sweep
from sweep.journal import Journal

STEPS_PER_CHECKPOINT = 11
"""The maximum, with checkpoints every 0.5 s and steps of at least 0.05 s."""


def wait_until(condition, timeout=120):
    """Return the first true value of `condition()`. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was false after timeout={timeout} s"
        time.sleep(0.02)
    return value


class Step(NamedTuple):
    """One line of the workload's `audit.log`."""

    trial: str
    step: int
    rank: int
    pid: int
    job: str


class Workspace:
    """A user's working directory, with `study.yaml` in it and the run in `out`."""

    def __init__(self, directory, cluster=None):
        self.directory, self.cluster, self.out = directory, cluster, directory / "out"
        self.started = []
        self.extra = []
        if cluster:
            self.write_site()

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def write_site(self, **settings):
        self.write("site.yaml", yaml.safe_dump({"poll": "1s", "file_delay": "1s"} | settings))
        self.extra = ["--on", "slurm", "--site", "site.yaml"]

    def write_study(self, stages, **settings):
        settings = {"stages": stages, "report": {"default_figures": False}} | settings
        return self.write("study.yaml", yaml.safe_dump(settings, sort_keys=False))

    def write_workload(self, points=1, steps=60, resources=None, **settings):
        shutil.copy(Path(__file__).with_name("workload.py"), self.directory)
        train = {
            "run": "workload:train",
            "params": {"steps": steps},
            "space": {"x": {"grid": list(range(points))}},
            "select": {"metric": "value", "mode": "min"},
            "resources": resources or {},
        }
        if points == 1:  # With no space, Ray is not imported, which saves seconds a test.
            train |= {"params": {"steps": steps, "x": 0}, "space": {}}
        stages = {"train": train, "score": {"run": "workload:score", "needs": ["train"]}}
        self.write_study(stages, **{"checkpoint_seconds": 0.5} | settings)

    def start(self, *arguments, env=None, prefix=()):
        """Start `fsaug ARGUMENTS`; by default, run the study."""
        arguments = arguments or self.get_run_arguments()
        cluster_prefix = self.cluster.get_command_prefix(self.directory) if self.cluster else []
        log = self.directory / f"command-{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [
                    *cluster_prefix,
                    *prefix,
                    sys.executable,
                    "-P",
                    "-m",
                    "fsaug",
                    *map(str, arguments),
                ],
                cwd=self.directory,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self.started.append(process)
        return process

    def get_run_arguments(self, *arguments):
        return ["run", "study.yaml", "--out", self.out, *self.extra, *arguments]

    def finish(self, process, status=0, timeout=400):
        process.wait(timeout)
        assert process.returncode == status, process.log.read_text()
        return process.log.read_text()

    def call(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def run(self, *arguments, **options):
        return self.call(*self.get_run_arguments(*arguments), **options)

    def read_status(self):
        return json.loads(self.call("status", self.out, "--json"))

    def read_steps(self, rank=0):
        path = self.directory / "audit.log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        steps = (Step(t, int(s), int(r), int(p), j) for t, s, r, p, j in map(str.split, lines))
        return [step for step in steps if step.rank == rank]

    def wait_for_steps(self, count=15, rank=0):
        """Wait for `count` more steps of `rank`, and return the last."""
        target_count = len(self.read_steps(rank)) + count
        return wait_until(lambda: self.read_steps(rank)[target_count - 1 :], 200)[-1]

    def list_processes(self, substring=""):
        """Return the processes whose command line has the run directory and `substring`."""
        matches = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                line = " ".join(process.cmdline())
                if str(self.out) in line and substring in line:
                    matches.append(process)
        return matches

    def assert_matches_reference(self, repeated_intervals, out=None):
        """Assert that the results equal a reference run's and that each was accepted once.

        No process or job may remain, and at most `repeated_intervals` checkpoint intervals of steps
        may have run twice.
        """
        out = out or self.out
        repeated = sum(n - 1 for n in Counter(step[:2] for step in self.read_steps()).values())
        assert repeated <= repeated_intervals * STEPS_PER_CHECKPOINT
        wait_until(lambda: not self.list_processes(), 30)
        assert not self.cluster or wait_until(lambda: not self.cluster.read_queue(), 30)
        results = sweep.Results(out)
        assert results.ok
        accepted = [e["trial"] for e in Journal(out / "ledger.jsonl").read() if e["e"] == "accept"]
        assert sorted(accepted) == sorted(results.trials.trial)
        columns = ["trial", "selected", "value", "checksum"]
        assert results.trials[columns].equals(self._run_reference()[columns])
        return results

    def _run_reference(self):
        reference = Workspace(self.directory / "reference")
        reference.directory.mkdir()
        shutil.copy(self.directory / "study.yaml", reference.directory)
        shutil.copy(Path(__file__).with_name("workload.py"), reference.directory)
        reference.run(
            "stages.train.resources=null", env={"STEP_SECONDS": "0", "PADDING_BYTES": "0"}
        )
        return sweep.Results(reference.out).trials

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
