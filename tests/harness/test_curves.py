"""Which reported values a trial's curve has."""

import json

import pytest

import sweep


def test_each_metric_is_thinned_by_its_own_count_and_keeps_its_last_value(workspace):
    workspace.write(
        "stages.py",
        """
        def fit(trial):
            for epoch in range(30):
                for batch in range(391):
                    trial.report(epoch * 391 + batch, loss=1.0)
                trial.report(epoch * 391 + 390, accuracy=epoch)
        """,
    )
    workspace.write_study({"fit": {"run": "stages:fit"}})
    workspace.run()
    curves = sweep.Results(workspace.out).curves.set_index("step")
    assert list(curves.accuracy.dropna()) == list(range(30))
    assert 256 < curves.loss.count() < 1100
    assert curves.loss.last_valid_index() == 30 * 391 - 1


FAILING_STAGE = """
    def fit(trial):
        for step in range(10):
            trial.report(step, loss=999)
            if step == trial.params["checkpoint_step"]:
                trial.checkpoint(lambda: step + 1)
        raise RuntimeError
"""
FIXED_STAGE = """
    def fit(trial):
        for step in range((trial.restored or 0) + 2, 10, 3):
            trial.report(step, loss=1)
"""


def read_losses(workspace):
    curves = sweep.Results(workspace.out).curves
    return dict(zip(curves.step, curves.loss, strict=True))


def run_failing_then_fixed_stage(workspace, checkpoint_step):
    fit = {"run": "stages:fit", "params": {"checkpoint_step": checkpoint_step}}
    workspace.write_study({"fit": fit}, retries=0, checkpoint_seconds=0)
    workspace.write("stages.py", FAILING_STAGE)
    workspace.run(status=1)
    workspace.write("stages.py", FIXED_STAGE)
    workspace.run("--keep")


@pytest.mark.parametrize("is_format_1", [False, True])
def test_curve_omits_attempt_that_was_not_continued(workspace, is_format_1):
    run_failing_then_fixed_stage(workspace, checkpoint_step=None)
    for path in workspace.out.glob("jobs/*/*/*.curves") if is_format_1 else ():
        points = map(json.loads, path.read_text().splitlines())
        old_points = ({key: p[key] for key in ("trial", "t", "step", "metrics")} for p in points)
        path.write_text("".join(f"{json.dumps(point)}\n" for point in old_points))
    assert read_losses(workspace) == {2: 1, 5: 1, 8: 1}


def test_curve_keeps_earlier_attempt_only_up_to_restored_checkpoint(workspace):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_failing_then_fixed_stage(workspace, checkpoint_step=2)
    expected = {0: 999, 1: 999, 2: 999, 5: 1, 8: 1}
    assert read_losses(workspace) == expected
    (directory,) = (sweep.export_curves(workspace.out) / "fit").iterdir()
    events = EventAccumulator(str(directory)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == list(expected.items())


@pytest.mark.parametrize(
    ("first_step", "expected"), [(0, {0: 1, 1: 1}), (2, {0: 999, 1: 999, 2: 1, 3: 1})]
)
def test_retry_without_checkpoint_replaces_curve_from_its_first_step(
    workspace, first_step, expected
):
    workspace.write(
        "stages.py",
        """
        from pathlib import Path

        def fit(trial):
            if not Path("started").exists():
                Path("started").touch()
                for step in range(10):
                    trial.report(step, loss=999)
                raise RuntimeError
            for offset in range(2):
                trial.report(trial.params["first_step"] + offset, loss=1)
        """,
    )
    workspace.write_study({"fit": {"run": "stages:fit", "params": {"first_step": first_step}}})
    workspace.run()
    assert read_losses(workspace) == expected
