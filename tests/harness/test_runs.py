"""Complete runs on the local backend: what is computed, what is shared, and what is shown."""

import csv
import json
import os
import platform
import pty
import shutil
import signal
import subprocess
import sys

import numpy
import psutil
import pytest

import sweep
from slurm.local_backend import count_usable_cores
from tests.harness.workspace import wait_until

STAGES = """
    import json, os, random, time
    from pathlib import Path

    def log_call(trial):
        with open("calls.log", "a") as log:
            print(trial.stage, trial.seed, json.dumps(trial.params), file=log)

    def base(trial):
        log_call(trial)
        (trial.dir / "weights").write_text(f"base {trial.seed}")
        return {"size": 1}

    def fit(trial):
        log_call(trial)
        print("fitting", trial.params["lr"])
        (trial.dir / "weights").write_text(f"lr {trial.params['lr']}")
        loss = abs(trial.params["lr"] - trial.params["k"] - trial.seed)
        return {"loss": loss, "draw": random.random()}

    def score(trial):
        log_call(trial)
        assert (trial.inputs["base"].dir / "weights").read_text() == f"base {trial.seed}"
        return {"score": float((trial.inputs["fit"].dir / "weights").read_text().split()[1])}
"""


@pytest.fixture
def pipeline(workspace):
    workspace.write("stages.py", STAGES)
    fit = {
        "run": "stages:fit",
        "needs": ["base"],
        "across": {"k": [1, 2]},
        "space": {"lr": {"grid": [1, 2, 3]}},
        "select": {"metric": "loss", "mode": "min"},
    }
    score = {"run": "stages:score", "needs": ["fit"]}
    workspace.write_study(
        {"base": {"run": "stages:base"}, "fit": fit, "score": score}, seeds=[0, 1]
    )
    return workspace


def pop_calls(workspace):
    """Return the sorted names of the stages that were called, and clear the log."""
    log = workspace.directory / "calls.log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted(line.split()[0] for line in lines)


def test_best_trial_is_selected_per_seed_and_condition(pipeline):
    output = pipeline.run()
    assert pop_calls(pipeline) == ["base"] * 2 + ["fit"] * 12 + ["score"] * 4
    assert "1.500 ± 0.707" in output
    assert f"Report: {pipeline.out}/report/report.html" in output
    assert "fit 12/12: 12 done" in output
    assert "\x1b" not in output
    with (pipeline.out / "report" / "summary.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "score"]
    assert [(row["k"], row["n"], float(row["mean"])) for row in rows] == [
        ("1", "2", 1.5),
        ("2", "2", 2.5),
    ]
    results = sweep.Results(pipeline.out)
    assert results.selected("fit", 1, k=2).params == {"k": 2, "lr": 3}
    assert list(results.trials.query("stage == 'fit'").groupby("seed").draw.nunique()) == [1, 1]
    selected_id = results.selected("fit", 0, k=1).id
    assert pipeline.call("logs", pipeline.out, selected_id[:8]).splitlines()[2:] == ["fitting 1"]


def test_second_run_computes_only_new_trials(pipeline):
    pipeline.run()
    pop_calls(pipeline)
    jobs = list(pipeline.out.glob("jobs/*/*"))
    moved = pipeline.out = pipeline.out.rename(pipeline.directory / "moved")
    pipeline.run()
    assert not pop_calls(pipeline)
    assert len(list(moved.glob("jobs/*/*"))) == len(jobs)
    wider = ["stages.fit.space.lr={grid: [1, 2, 3, 9]}", "seeds=[0,1,2]"]
    estimate = json.loads(pipeline.call("plan", "study.yaml", "--out", moved, *wider, "--json"))
    assert [(s["done"], s["to_run"]) for s in estimate["stages"]] == [(2, 1), (12, 12), (0, 6)]
    assert all(s["device_hours"] >= 0 and s["jobs"] for s in estimate["stages"])
    assert estimate["stages"][0]["disk_bytes"] == len("base 0")
    pipeline.run(wider[0])
    assert pop_calls(pipeline) == ["fit"] * 4
    pipeline.run(*wider)
    assert pop_calls(pipeline) == ["base"] + ["fit"] * 8 + ["score"] * 2


def test_changed_code_requires_keep_or_redo(pipeline):
    pipeline.run("seeds=[0]")
    pop_calls(pipeline)
    pipeline.write(
        "stages.py", STAGES.replace("log_call(trial)\n", "log_call(trial)  # a comment\n")
    )
    pipeline.run("seeds=[0]")
    pipeline.write("stages.py", STAGES.replace('"fitting"', '"now fitting"'))
    assert "the code of fit has changed" in pipeline.run("seeds=[0]", status=2)
    pipeline.call("resume", pipeline.out)
    pipeline.run("seeds=[0]", "--keep")
    pipeline.run("seeds=[0]")
    assert not pop_calls(pipeline)
    pipeline.run("seeds=[0]", "--redo", "fit")
    assert pop_calls(pipeline) == ["fit"] * 6 + ["score"] * 2
    pipeline.run("seeds=[0]")
    assert not pop_calls(pipeline)


def test_clean_keeps_selected_files_and_newly_selected_trial_reruns(pipeline):
    pipeline.run("seeds=[0]")
    pop_calls(pipeline)
    assert "from 4 trials" in pipeline.call("clean", pipeline.out)
    assert sorted(p.read_text() for p in pipeline.out.rglob("weights")) == [
        "base 0",
        "lr 1",
        "lr 2",
    ]
    pipeline.run("seeds=[0]")
    assert not pop_calls(pipeline)
    pipeline.run("seeds=[0]", "stages.fit.select.mode=max")
    assert pop_calls(pipeline) == ["fit"] * 2 + ["score"] * 2
    assert sweep.Results(pipeline.out).selected("score", 0, k=1).metrics == {"score": 3}


def test_user_modules_named_like_harness_packages_do_not_conflict(workspace):
    workspace.write("sweep.py", "raise SystemExit('the wrong sweep')")
    workspace.write("slurm/__init__.py", "raise SystemExit('the wrong slurm')")
    workspace.write("analysis/__init__.py", "")
    workspace.write(
        "analysis/mine.py", "from pathlib import Path\nN = Path(__file__).with_name('n')"
    )
    workspace.write("analysis/n", "42")
    workspace.write(
        "stages.py",
        """
        import sweep
        from analysis import mine

        def fit(trial: sweep.Trial):
            return {"answer": int(mine.N.read_text())}
        """,
    )
    workspace.write_study({"fit": {"run": "stages:fit"}})
    assert "42" in workspace.run()


def test_jobs_import_the_harness_from_the_snapshot(workspace):
    workspace.write(
        "stages.py",
        """
        import slurm, sweep

        def fit(trial):
            return {"sweep": sweep.__file__, "slurm": slurm.__file__}
        """,
    )
    workspace.write_study({"fit": {"run": "stages:fit"}})
    workspace.run()
    (snapshot,) = (workspace.out / "code").iterdir()
    expected = {name: str(snapshot / name / "__init__.py") for name in ("sweep", "slurm")}
    assert sweep.Results(workspace.out).selected("fit", 0).metrics == expected
    assert (snapshot / "analysis" / "__init__.py").exists()


def test_script_runs_study_with_ray_tune_space(workspace):
    workspace.write(
        "script.py",
        """
        import sweep
        from ray import tune

        def fit(trial):
            return {"loss": trial.params["lr"] * trial.params["twice"]}

        if __name__ == "__main__":
            space = {
                "depth": tune.grid_search([1, 2]),
                "lr": tune.loguniform(1e-3, 1),
                "twice": tune.sample_from(lambda config: 2 * config["depth"]),
            }
            select = {"metric": "loss", "mode": "min"}
            stage = sweep.Stage(run=fit, space=space, samples=2, select=select)
            results = sweep.run(sweep.Study(stages={"fit": stage}), "out", quiet=True)
            trials = results.trials
            print(len(trials), (trials.twice == 2 * trials.depth).all(), results.summary.n[0])
            print(trials.loss.min() == results.selected("fit", 0).metrics["loss"])
        """,
    )
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.stdout.split() == ["4", "True", "1", "True"], process.stderr


def test_local_jobs_use_exactly_the_core_count(workspace):
    workspace.write(
        "stages.py",
        """
        import os, time

        def sleep(trial):
            start_time = time.time()
            time.sleep(0.4)
            cpus = int(os.environ["OMP_NUM_THREADS"])
            return {"start_time": start_time, "end_time": time.time(), "cpus": cpus}
        """,
    )
    cores = count_usable_cores()
    narrow = {"run": "stages:sleep", "across": {"i": list(range(5 * cores))}}
    wide = {"run": "stages:sleep", "across": {"j": [0, 1]}, "resources": {"cpus": 999}}
    workspace.write_study({"narrow": narrow, "wide": wide})
    workspace.run()
    trials = sweep.Results(workspace.out).trials
    load = [
        trials.cpus[(trials.start_time <= t) & (t < trials.end_time)].sum()
        for t in trials.start_time
    ]
    assert max(load) == cores
    assert max(load[: 5 * cores]) == cores


def test_provenance_is_recorded_and_secrets_are_not(pipeline):
    pipeline.write("stages.py", "\n    import numpy" + STAGES)
    pipeline.run("seeds=[0]", env={"API_TOKEN": "hunter2-secret"})
    files = [path for path in pipeline.out.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2-secret" in path.read_bytes()]
    for trial in sweep.Results(pipeline.out).trials.itertuples():
        assert trial.environment.items() >= {"host": platform.node(), "device": "cpu"}.items()
        assert trial.environment["numpy"] == numpy.__version__
        assert len(trial.environment["code"]) == 16


def test_read_commands_import_neither_torch_nor_ray(pipeline):
    pipeline.run("seeds=[0]")
    for command in (["--help"], ["status", pipeline.out], ["report", pipeline.out]):
        imports = pipeline.call(*command, env={"PYTHONPROFILEIMPORTTIME": "1"})
        loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "typer" in loaded
        assert not loaded & {"torch", "ray"}


@pytest.fixture
def large_import(workspace):
    workspace.write_workload(steps=100)
    code = (workspace.directory / "workload.py").read_text()
    planning = "if 'FSAUG_IN_JOB' not in os.environ:\n    FRAMEWORK = b'x' * (400 << 20)\n"
    workspace.write("workload.py", code + planning)
    return workspace


def test_large_controller_process_is_replaced(large_import):
    run = large_import.start()
    large_import.wait_for_steps(1)
    assert "take-over" in psutil.Process(run.pid).cmdline()
    assert "already has a controller" in large_import.call("resume", large_import.out, status=2)
    assert "running in" in large_import.finish(run)
    assert sweep.Results(large_import.out).ok


def test_cancel_during_take_over_stops_the_run(large_import):
    run = large_import.start()
    wait_until(lambda: "take-over" in psutil.Process(run.pid).cmdline())
    run.send_signal(signal.SIGSTOP)
    cancel = large_import.start("cancel", large_import.out)
    wait_until((large_import.out / "controllers" / "2.json").exists)
    run.send_signal(signal.SIGCONT)
    assert "cancelled" in large_import.finish(run, status=1)
    large_import.finish(cancel)
    assert not large_import.read_steps()


def test_progress_is_live_on_a_terminal(pipeline):
    controller_end, terminal_end = pty.openpty()
    command = [sys.executable, "-P", "-m", "fsaug", *map(str, pipeline.get_run_arguments())]
    with subprocess.Popen(
        command, stderr=terminal_end, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal_end)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):
            while chunk := os.read(controller_end, 4096):
                screen += chunk
    assert process.returncode == 0
    assert b"\x1b[2K" in screen
    assert b"0/12" in screen.replace(b"10/12", b"")
    assert b"12/12" in screen


def test_non_run_directory_and_newer_format_are_rejected(pipeline):
    pipeline.write("out/thesis.tex", "")
    assert "contains other files" in pipeline.run(status=2)
    shutil.rmtree(pipeline.out)
    assert "holds no run" in pipeline.call("status", pipeline.out, status=2)
    pipeline.write("out/run.json", '{"format": 99}')
    assert "upgrade fsaug" in pipeline.call("status", pipeline.out, status=2)


def test_curves_can_be_read_by_tensorboard(workspace):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    workspace.write_workload(steps=5)
    workspace.run()
    workspace.call("curves", workspace.out, "--watch")
    (directory,) = (workspace.out / "tensorboard" / "train").iterdir()
    points = [
        (point.step, point.value)
        for point in EventAccumulator(str(directory)).Reload().Scalars("value")
    ]
    curves = sweep.Results(workspace.out).curves
    assert points == list(zip(range(1, 6), curves.value, strict=True))
