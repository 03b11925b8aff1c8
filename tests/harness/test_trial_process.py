"""Each trial behaves as the same script would in a process of its own."""

import gzip
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

import sweep
from tests.harness.workspace import wait_until

ONE_JOB = {"cpus": 999}


def run_cases(workspace, source, cases, status=0, retries=0, **settings):
    """Run `fit` of `source` once for each of `cases`, and return the rows by case."""
    workspace.write("stages.py", source)
    fit = {"run": "stages:fit", "across": {"case": cases}, "resources": ONE_JOB} | settings
    workspace.write_study({"fit": fit}, retries=retries)
    workspace.run(status=status)
    return sweep.Results(workspace.out).trials.set_index("case")


def test_trial_sees_no_state_of_earlier_trials(workspace):
    source = """
        import argparse, decimal, json, logging, os, random, sys

        CONFIG = {}
        IMPORT_DRAW = random.random()

        def fit(trial):
            state = [CONFIG, IMPORT_DRAW, random.random(), os.getenv("LEAK"), os.getcwd()]
            state += [decimal.getcontext().prec, hasattr(json, "leak"), "csv" in sys.modules]
            state += [vars(argparse.ArgumentParser().parse_args()), list({"a", "b", "c", "d"})]
            state = json.dumps(state)
            logging.basicConfig(filename=trial.dir / "log", level="INFO", format="%(message)s")
            logging.info(trial.params["case"])
            import csv
            CONFIG["leak"] = os.environ["LEAK"] = json.leak = "1"
            decimal.getcontext().prec = 3
            os.chdir("/")
            return dict(state=state, pid=os.getpid(), group=os.getpgrp(), parent=os.getppid())
    """
    trials = run_cases(workspace, source, ["a", "b", "c"])
    assert (trials.state.nunique(), trials.pid.nunique(), trials.parent.nunique()) == (1, 3, 1)
    assert list(trials.group) == list(trials.pid)
    assert json.loads(trials.state["c"])[0] == {}
    assert [(Path(path) / "log").read_text() for path in trials.dir] == ["a\n", "b\n", "c\n"]


def test_trial_ends_like_a_script(workspace):
    source = """
        import atexit, concurrent.futures, ctypes, gzip, os, subprocess, sys, threading, time

        KEPT = []

        class Saver:
            def __init__(self, path):
                self.file = open(path, "w")

            def __del__(self):
                self.file.write("finaliser")

        def fit(trial):
            case, directory = trial.params["case"], trial.dir
            threading.Timer(0.2, (directory / "thread").write_text, ["thread"]).start()
            atexit.register(lambda: (directory / "atexit").write_text("atexit"))
            KEPT.append(Saver(directory / "finaliser"))
            sys.unclosed = open(directory / "buffer", "w"), gzip.open(directory / "log.gz", "wt")
            for file in sys.unclosed:
                file.write("buffer")
            ctypes.CDLL(None).printf(b"from C")
            trial.report(0, loss=1)
            if case == "children":
                KEPT.append(pool := concurrent.futures.ProcessPoolExecutor(1))
                daemon = subprocess.check_output(
                    "sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True
                )
                child = subprocess.Popen(["sleep", "600"])
                return {"pids": f"{pool.submit(os.getpid).result()} {int(daemon)} {child.pid}"}
            if case == "forks":
                if os.fork() == 0:
                    sys.exit(7)
                return {"child_status": os.waitstatus_to_exitcode(os.wait()[1])}
            sys.exit({"exit_0": 0, "exit_3": 3, "exit_text": "no data"}[case])
    """
    trials = run_cases(workspace, source, ["children", "forks", "exit_0", "exit_3", "exit_text"], 1)
    assert list(trials.status) == ["done", "done", "done", "failed", "failed"]
    assert (trials.loss["exit_0"], trials.child_status["forks"]) == (1, 7)
    assert not any(map(psutil.pid_exists, map(int, trials.pids["children"].split())))
    causes = [failure["cause"] for failure in workspace.read_status()["failures"]]
    assert sorted(causes) == ["SystemExit: 3", "SystemExit: no data"]
    for case in ("children", "exit_0", "exit_3"):
        (directory,) = workspace.out.glob(f"trials/*/{trials.trial[case]}/files")
        for name in ("thread", "atexit", "finaliser", "buffer"):
            assert (directory / name).read_text() == name
        assert gzip.decompress((directory / "log.gz").read_bytes()) == b"buffer"
        assert "from C" in sweep.logs(workspace.out, trials.trial[case])


@pytest.mark.parametrize("has_handler", [False, True])
def test_directory_outlives_interruption_without_checkpoint_call(workspace, has_handler):
    workspace.write(
        "stages.py",
        f"""
        import signal, time
        from pathlib import Path

        def fit(trial):
            path, stop = trial.dir / "last.ckpt", []
            if path.exists():
                return {{"saved": path.read_text(), "path": trial.dir.resolve()}}
            if {has_handler}:
                signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
            path.write_text("periodic")
            Path("started").write_text(str(trial.dir.resolve()))
            while not stop:
                time.sleep(0.01)
            time.sleep(0.3)
            path.write_text("on signal")
            return {{"saved": "partial result"}}
        """,
    )
    workspace.write_study({"fit": {"run": "stages:fit"}})
    marker = workspace.directory / "started"
    run = workspace.start()
    first_path = wait_until(lambda: marker.exists() and marker.read_text())
    os.kill(run.pid, signal.SIGTERM)
    workspace.finish(run, status=130)
    workspace.call("resume", workspace.out)
    result = sweep.Results(workspace.out).selected("fit", 0)
    expected = "on signal" if has_handler else "periodic"
    assert result.metrics == {"saved": expected, "path": first_path}
    assert str(result.dir) == first_path
    if not has_handler:
        marker.unlink()
        run = workspace.start(*workspace.get_run_arguments("--redo", "fit"))
        wait_until(lambda: marker.exists() or run.poll() is not None)
        assert marker.exists(), "--redo found the earlier file"
        run.terminate()
        workspace.finish(run, status=130)


def test_preloaded_library_equals_a_new_import(workspace):
    """NumPy reads NUMPY_MADVISE_HUGEPAGE in Python, and its OpenBLAS reads a variable in C."""
    source = """
        import atexit, os, sys
        from pathlib import Path

        def fit(trial):
            index = len(list(Path().glob("ended-*")))
            atexit.register(Path(f"ended-{index}").touch)
            case = ["", "", "", "unused", "set", "set", "threads", ""][index]
            if case == "unused":
                return {"state": str("numpy" in sys.modules), "order": index}
            if case == "set":
                os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
            if case == "threads":
                os.environ["OPENBLAS_NUM_THREADS"] = "1"
            events = []
            sys.addaudithook(lambda event, _: events.append(event))
            import numpy

            is_shared = "exec" not in events
            import threadpoolctl

            thread_count = threadpoolctl.threadpool_info()[0]["num_threads"]
            state = numpy._core.multiarray._get_madvise_hugepage(), thread_count
            draw = numpy.random.rand()
            return {"state": str(state), "draw": draw, "is_shared": is_shared, "order": index}
    """
    trials = run_cases(workspace, source, list(range(8))).sort_values("order")
    core_count = os.process_cpu_count()
    expected = [f"(True, {core_count})"] * 3 + ["False"] + [f"(False, {core_count})"] * 2
    assert list(trials.state) == [*expected, "(True, 1)", expected[0]]
    assert trials.draw.nunique() == 1
    assert list(trials.is_shared.iloc[:3]) == [0, 1, 1]
    assert set(trials.attempts) == {1}


def test_variable_set_by_module_before_import_applies_to_preloaded_library(workspace):
    source = """
        import os, sys
        print("importing")
        EVENTS = []
        sys.addaudithook(lambda event, _, events=EVENTS: events.append(event))
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
        import numpy
        IS_SHARED = "exec" not in EVENTS

        def fit(trial):
            is_enabled = numpy._core.multiarray._get_madvise_hugepage()
            return {"is_enabled": is_enabled, "is_shared": IS_SHARED}
    """
    trials = run_cases(workspace, source, ["a", "b"])
    assert (list(trials.is_enabled), list(trials.is_shared)) == ([0, 0], [1, 1])
    for trial_id in trials.trial:
        assert sweep.logs(workspace.out, trial_id).splitlines()[2:] == ["importing"]


def test_library_that_cannot_be_forked_is_imported_by_each_trial(workspace, monkeypatch):
    """A stand-in for the preloaded package timm starts a thread when it is imported."""
    library = """
        import os, threading, time
        PID = os.getpid()
        THREAD = threading.Thread(target=time.sleep, args=[600], daemon=True)
        THREAD.start()
    """
    workspace.write(".env/site-packages/timm/__init__.py", library)
    monkeypatch.setenv("PYTHONPATH", str(workspace.directory / ".env/site-packages"))
    source = """
        import os, timm

        def fit(trial):
            return {"is_own": timm.PID == os.getpid() and timm.THREAD.is_alive()}
    """
    assert list(run_cases(workspace, source, ["a", "b", "c"]).is_own) == [1, 1, 1]


def test_user_module_replaces_preloaded_dependency_of_same_name(workspace, monkeypatch):
    workspace.write(".env/site-packages/timm.py", "from helpers import OWNER")
    workspace.write(".env/site-packages/helpers.py", "OWNER = 'library'")
    workspace.write("helpers.py", "OWNER = 'user'")
    monkeypatch.setenv("PYTHONPATH", str(workspace.directory / ".env/site-packages"))
    source = "import timm\ndef fit(trial): return {'owner': timm.OWNER}"
    assert list(run_cases(workspace, source, ["a", "b"]).owner) == ["user", "user"]


def test_distributed_script_runs_trial_after_trial(workspace):
    source = """
        import os
        import torch
        import torch.distributed as dist
        from torch.distributed import init_process_group

        def fit(trial):
            case = trial.params["case"]
            assert (os.environ["RANK"], os.environ["LOCAL_RANK"]) == (str(trial.rank),) * 2
            assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "2"
            assert dist.is_torchelastic_launched()
            if case.startswith("init"):
                init_process_group("gloo")
            draw = torch.rand(())
            total = draw.clone()
            dist.all_reduce(total)
            trial.checkpoint(dict)
            if case.endswith("destroy"):
                dist.destroy_process_group()
            return {"is_same_seed": total == 2 * draw}
    """
    cases = ["init_destroy", "init", "neither", "destroy", "init_again"]
    trials = run_cases(workspace, source, cases, resources={"ranks": 2})
    assert list(trials.is_same_seed) == list(trials.attempts) == [1] * 5
    assert len(list(workspace.out.glob("jobs/*/*/orders.jsonl"))) == 1


def test_own_checkpoints_keep_earlier_reports_and_count_as_progress(workspace):
    source = """
        import os, signal

        LOSSES = [5, 1, 4, 4, 4, 4, 0]

        def fit(trial):
            case, path = trial.params["case"], trial.dir / "step"
            start = step = int(path.read_text()) if path.exists() else 0
            while not trial.should_stop and step < 6:
                if case != "silent":
                    trial.report(step, loss=LOSSES[step])
                if case != "uninterrupted" and step == start + 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                step += 1
                if case != "stuck" or step == 1:
                    path.write_text(str(step))
            trial.report(step, step_count=step, **({"loss": 1} if case == "silent" else {}))
    """
    settings = {"select": {"metric": "loss", "mode": "min"}, "stop": {"patience": 4}}
    cases = ["uninterrupted", "killed", "silent", "stuck"]
    trials = run_cases(workspace, source, cases, status=1, retries=1, **settings).loc[cases]
    assert list(trials.status) == ["done", "done", "done", "failed"]
    assert list(trials.attempts)[:3] == [1, 3, 3]
    assert list(trials.loss)[:2] == [1, 1]
    curves = sweep.Results(workspace.out).curves.dropna(subset="loss").groupby("trial").loss
    assert list(curves.get_group(trials.trial["killed"])) == [5, 1, 4, 4, 4, 4]
    for case in ("uninterrupted", "killed"):
        assert [path.name for path in Path(trials.dir[case]).parent.iterdir()] == ["files"]
