"""Reports and early stopping on several ranks, whichever of them report."""

import pytest

import sweep

SELECT = {"metric": "loss", "mode": "min"}


def test_all_ranks_stop_at_the_same_step_whichever_report(workspace):
    workspace.write(
        "stages.py",
        """
        import torch.distributed as dist

        def fit(trial):
            reporters, step, best_steps = trial.params["reporters"], 0, []
            while not trial.should_stop:
                dist.barrier()
                if trial.rank == 0 and reporters == "mixed":
                    trial.report(step, batch_loss=0)
                if trial.rank == 0 or reporters != "first":
                    trial.report(step, loss=-step if trial.rank else [5, 6, 3, 4, 4, 1][step])
                if trial.rank == 0 and reporters != "first":
                    print(trial.should_stop, trial.improved)
                if trial.improved:
                    best_steps.append(step)
                step += 1
                if trial.params["saves"]:
                    trial.checkpoint(lambda: step)
            assert (step, best_steps) == (5, [0, 2])
        """,
    )
    across = {"reporters": ["first", "all", "mixed"], "saves": [0, 1]}
    fit = {"run": "stages:fit", "across": across, "select": SELECT, "stop": {"patience": 2}}
    workspace.write_study({"fit": fit}, resources={"ranks": 3}, retries=0)
    workspace.finish(workspace.start(), timeout=120)
    curves = sweep.Results(workspace.out).curves
    assert list(curves.groupby("trial").loss.agg(list)) == [[5, 6, 3, 4, 4]] * 6


@pytest.mark.chaos
def test_rank_that_never_reports_is_not_stalled(workspace):
    workspace.write(
        "stages.py",
        """
        import time

        def fit(trial):
            trial.checkpoint(dict)
            for step in range(0 if trial.rank else 160):
                time.sleep(0.2)
                trial.report(step, loss=1)
        """,
    )
    fit = {"run": "stages:fit", "select": SELECT, "stall": "30s"}  # It includes importing torch.
    workspace.write_study({"fit": fit}, resources={"ranks": 2}, retries=0)
    workspace.finish(workspace.start(), timeout=120)


def test_checkpoint_on_one_rank_fails_with_its_cause(workspace):
    workspace.write("stages.py", "def fit(trial): trial.rank or trial.checkpoint(dict)")
    workspace.write_study({"fit": {"run": "stages:fit"}}, resources={"ranks": 2}, retries=0)
    output = workspace.finish(workspace.start(), status=1, timeout=120)
    assert "call it on every rank" in output
