"""Failing trials and interrupted runs, on the local backend."""

import os
import signal

import pytest

import sweep
from tests.harness.workspace import wait_until

STAGES = """
    import os, signal, time
    from pathlib import Path

    def fit(trial):
        behaviour = trial.params["behaviour"]
        with open("calls.log", "a") as log:
            print(behaviour, file=log)
        if Path("fixed").exists():
            pass
        elif behaviour == "raises":
            raise KeyError("no such column")
        elif behaviour == "segfaults":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif behaviour == "exits":
            raise SystemExit(3)
        elif behaviour == "exhausts_memory":
            bytearray(1 << 60)
        elif behaviour == "hangs":
            trial.report(0, loss=1)
            time.sleep(600)
        elif behaviour == "omits_metric":
            return {"los": 1}
        elif behaviour == "diverges":
            trial.report(0, loss=0)
            trial.report(1, loss=float("nan"))
            assert trial.should_stop
            return {"loss": -1}
        elif behaviour == "flaky" and not Path(trial.id).exists():
            Path(trial.id).touch()
            raise OSError("try again")
        return {"loss": 1 if behaviour == "works" else 2, "pid": os.getpid()}

    def score(trial):
        return {"behaviour": trial.inputs["fit"].params["behaviour"], "score": 1}

    def fit_with_patience(trial):
        step = trial.restored or 0
        while not trial.should_stop:
            trial.report(step, loss=[5, 4, 4, 3, 9, 3, 9, 1][step])
            step += 1
            trial.checkpoint(lambda: step)
            if step == 5 and trial.restored is None:
                (trial.dir / "kept").write_text("from the first attempt")
                trial.checkpoint(lambda: step)
                os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": 3, "steps": step, "kept": (trial.dir / "kept").read_text()}
"""


def write_failure_study(workspace, behaviours, **settings):
    workspace.write("stages.py", STAGES)
    fit = {
        "run": "stages:fit",
        "space": {"behaviour": {"grid": behaviours}},
        "select": {"metric": "loss", "mode": "min"},
    }
    workspace.write_study(
        {"fit": fit | settings, "score": {"run": "stages:score", "needs": ["fit"]}}
    )


def read_calls(workspace):
    return (workspace.directory / "calls.log").read_text().split()


def test_failed_trial_reports_cause_and_others_finish(workspace):
    causes = {
        "raises": "KeyError: 'no such column'",
        "segfaults": "Segmentation fault",
        "exits": "SystemExit: 3",
        "exhausts_memory": "MemoryError",
        "hangs": "no report or checkpoint",
        "omits_metric": "select names the metric loss",
    }
    write_failure_study(workspace, ["works", "flaky", "diverges", *causes], stall="3s")
    assert "Not every trial ended well" in workspace.run("retries=1", status=1)
    retried = ["flaky", *(causes.keys() - {"omits_metric"})]
    assert sorted(read_calls(workspace)) == sorted(
        ["works", "diverges", "omits_metric", *retried * 2]
    )
    status = workspace.read_status()
    assert status["state"] == "failed"
    assert status["stages"][0].items() >= {"done": 2, "diverged": 1, "failed": 6}.items()
    for failure in status["failures"]:
        assert causes.pop(failure["label"].rpartition("=")[2]) in failure["cause"]
    assert not causes
    assert sweep.Results(workspace.out).selected("score", 0).metrics["behaviour"] == "works"
    logs = workspace.call("logs", workspace.out)
    assert 'raise KeyError("no such column")' in logs
    assert "(most recent call first)" in logs

    workspace.call("resume", workspace.out, status=1)
    assert len(read_calls(workspace)) == 15
    workspace.write("fixed", "")
    workspace.call("resume", workspace.out, "--retry-failed")
    assert len(read_calls(workspace)) == 21


def test_failed_trial_is_retried_after_code_change(workspace):
    write_failure_study(workspace, ["raises"])
    workspace.run(status=1)
    assert workspace.read_status()["stages"][1]["blocked"] == 1
    workspace.write("stages.py", STAGES.replace('behaviour == "raises"', "False"))
    workspace.run()
    assert len(read_calls(workspace)) == 4


def test_stage_with_only_failures_is_halted(workspace):
    write_failure_study(workspace, ["raises"], across={"i": list(range(500))})
    output = workspace.run("retries=0", status=1)
    assert "stage fit was halted" in output
    assert len(read_calls(workspace)) < 10 + os.cpu_count()
    assert "no such column" in workspace.read_status()["note"]


def test_sweep_with_only_diverged_trials_fails(workspace):
    write_failure_study(workspace, ["diverges"])
    assert "fit seed=0: no trial has a finite loss" in workspace.run(status=1)


def test_early_stopping_state_and_files_are_restored_after_kill(workspace):
    workspace.write("stages.py", STAGES)
    fit = {"run": "stages:fit_with_patience", "select": {"metric": "loss", "mode": "min"}}
    workspace.write_study({"fit": fit | {"stop": {"patience": 3}}}, checkpoint_seconds=0)
    workspace.run()
    metrics = sweep.Results(workspace.out).selected("fit", 0).metrics
    assert metrics == {"loss": 3, "steps": 7, "kept": "from the first attempt"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigint_saves_checkpoints_and_ends_all_processes(workspace, ranks):
    workspace.write_workload(points=2, steps=40, resources={"ranks": ranks})
    run = workspace.start()
    workspace.wait_for_steps()
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in workspace.finish(run, status=130)
    assert not workspace.list_processes()
    assert workspace.read_status()["state"] == "stopped"
    workspace.call("resume", workspace.out)
    workspace.assert_matches_reference(repeated_intervals=0)


def test_local_jobs_exit_when_controller_is_killed(workspace):
    workspace.write_workload(points=2, steps=200)
    run = workspace.start()
    workspace.wait_for_steps()
    run.kill()
    wait_until(lambda: not workspace.list_processes())
    assert workspace.read_status()["stages"][0]["done"] == 0
    workspace.call("resume", workspace.out, env={"STEP_SECONDS": "0"})
    workspace.assert_matches_reference(repeated_intervals=0)


def test_failure_cause_names_the_rank(workspace):
    workspace.write(
        "stages.py",
        """
        import torch.distributed as dist

        def fit(trial):
            if trial.rank == 1:
                raise ValueError("bad shard")
            dist.barrier()
        """,
    )
    workspace.write_study({"fit": {"run": "stages:fit", "resources": {"ranks": 2}}}, retries=0)
    workspace.run(status=1)
    assert workspace.read_status()["failures"][0]["cause"] == "rank 1: ValueError: bad shard"


def test_cached_file_is_rebuilt_after_code_change(workspace):
    source = """
        def fit(trial):
            value = int(trial.cached("n", 0, lambda path: path.write_text("0")).read_text())
            return {"inverse": 1 / value}
    """
    workspace.write("stages.py", source)
    workspace.write_study({"fit": {"run": "stages:fit"}}, retries=0)
    workspace.run(status=1)
    workspace.write("stages.py", source.replace('"0"', '"100"'))
    assert "0.01" in workspace.run()


def test_late_imports_are_seeded_and_children_can_be_terminated(workspace):
    workspace.write(
        "stages.py",
        """
        import multiprocessing, time

        def fit(trial):
            import numpy, torch

            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            time.sleep(0.5)
            child.terminate()
            child.join()
            return {"a": numpy.random.rand(), "b": torch.rand(())}
        """,
    )
    workspace.write_study(
        {"fit": {"run": "stages:fit", "across": {"i": [0, 1]}, "resources": {"cpus": 999}}}
    )
    workspace.run()
    assert len(sweep.Results(workspace.out).trials[["a", "b"]].drop_duplicates()) == 1


def test_controller_retries_after_transient_read_error(workspace):
    workspace.write_workload()
    run = workspace.start()
    workspace.wait_for_steps()
    ledger = workspace.out / "ledger.jsonl"
    ledger.unlink(missing_ok=True)
    ledger.mkdir()
    wait_until(lambda: "trying again" in run.log.read_text())
    ledger.rmdir()
    workspace.finish(run)
    workspace.assert_matches_reference(repeated_intervals=0)


def test_repeated_redo_continues_interrupted_redo(workspace):
    workspace.write_workload()
    workspace.run(env={"STEP_SECONDS": "0"})
    run = workspace.start(*workspace.get_run_arguments("--redo", "train"))
    workspace.wait_for_steps()
    run.terminate()
    workspace.finish(run, status=130)
    assert "continuing the interrupted --redo train" in workspace.run("--redo", "train")
    assert len(workspace.read_steps()) == 2 * 60
    assert "from 0 trials" in workspace.call("clean", workspace.out)
    assert "from 1 trials" in workspace.call("clean", workspace.out, "--outdated", "--yes")
    assert [path.parent for path in workspace.out.rglob("weights")] == [
        sweep.Results(workspace.out).selected("train", 0).dir
    ]


def test_trial_fails_if_file_parameter_changes_after_launch(workspace):
    workspace.write(
        "stages.py",
        """
        import pydantic

        class Params(pydantic.BaseModel):
            weights: pydantic.FilePath

        def modify(trial):
            open("weights", "a").write("more")

        def fit(trial, params: Params):
            return {"size": len(params.weights.read_text())}
        """,
    )
    workspace.write("weights", "")
    fit = {"run": "stages:fit", "needs": ["modify"], "params": {"weights": "weights"}}
    workspace.write_study({"modify": {"run": "stages:modify"}, "fit": fit}, retries=0)
    assert "weights has changed since the launch" in workspace.run(status=1)


def test_run_directory_inside_data_is_rejected(workspace):
    workspace.write("stages.py", "def decode(source):\n    return 'stages.py'\n")
    workspace.write_study({"fit": {"run": "stages:decode"}}, data=".", prepare="stages:decode")
    assert "is inside the data" in workspace.run(status=2)
