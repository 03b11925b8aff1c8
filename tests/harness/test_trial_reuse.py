"""When a stored or shared trial counts for a sweep, and when the sweep computes its own."""

import pytest

import sweep
from sweep.hashing import hash_values
from sweep.state.trial_graph import TrialGraph

STAGES = """
    def list_operations(trial):
        return {"order": "".join(trial.params["ops"])}

    def diverge(trial):
        q = trial.params["q"]
        for step in (1, 2):
            trial.report(step, f1=float("nan") if (q, step) == (2, 1) else q, accuracy=q * step)
            if trial.should_stop:
                break

    import pydantic

    class Params(pydantic.BaseModel):
        q: int

    def descend(trial, params: Params):
        for step in range(1, 9):
            trial.report(step, loss=trial.params["q"] / step)
            if trial.should_stop:
                break
        return {"loss": trial.params["q"] / step, "steps": step}
"""


SCHEDULED = {
    "run": "stages:descend",
    "select": {"metric": "loss", "mode": "min"},
    "scheduler": {"asha": {"reduction_factor": 2}},
    "resources": {"cpus": 999},
}
TUNED = {"space": {"q": {"grid": [1, 2, 3, 4, 5, 6, 7, 8]}}}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Omit the report at the end of a run, which takes longer than these trials."""
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda _: "")


def run_stages(workspace, stages, **options):
    study = sweep.Study(stages=stages, report={"default_figures": False})
    return sweep.run(study, workspace.out, quiet=True, **options).trials


def create_diverging_stage(metric):
    select = {"metric": metric, "mode": "max"}
    return {"run": "stages:diverge", "space": {"q": {"grid": [1, 2]}}, "select": select}


def test_diverged_trial_runs_again_only_for_another_metric(workspace):
    workspace.write("stages.py", STAGES)
    first = run_stages(workspace, {"fit": create_diverging_stage("f1")})
    assert list(first.status) == ["done", "diverged"]
    second = run_stages(workspace, {"fit": create_diverging_stage("accuracy")})
    assert list(second.accuracy[second.selected]) == [4]
    assert list(second.trial == first.trial) == [True, False]
    assert sweep.status(workspace.out)["stages"][0]["total"] == 2
    assert run_stages(workspace, {"fit": create_diverging_stage("f1")}).equals(first)


def test_shared_trial_diverges_only_for_the_stage_whose_metric_was_nan(workspace):
    workspace.write("stages.py", STAGES)
    trials = run_stages(workspace, {m: create_diverging_stage(m) for m in ("f1", "accuracy")})
    assert list(trials.status) == ["done", "diverged", "done", "done"]
    assert list(trials.accuracy[trials.selected]) == [2, 4]


def test_baseline_is_not_stopped_by_the_scheduler_of_another_variant(workspace):
    workspace.write("stages.py", STAGES)
    variants = {"tuned": TUNED} | {f"fixed{q}": {"params": {"q": q}} for q in range(1, 9)}
    trials = run_stages(workspace, {"fit": SCHEDULED | {"variants": {"method": variants}}})
    tuned, fixed = trials[:8], trials[8:]
    assert "stopped" in set(tuned.status)
    assert list(fixed.steps) == [8] * 8
    assert list(tuned.trial.values == fixed.trial.values) == list(tuned.status == "done")


def test_stopped_trial_is_kept_after_rename_and_repeated_as_only_point(workspace):
    workspace.write("stages.py", STAGES)
    first = run_stages(workspace, {"fit": SCHEDULED | TUNED})
    renamed = run_stages(workspace, {"fit": SCHEDULED | {"variants": {"method": {"a": TUNED}}}})
    assert list(renamed.trial) == list(first.trial)
    params = {"q": int(first.q[first.status == "stopped"].iloc[0])}
    assert list(run_stages(workspace, {"fit": SCHEDULED | {"params": params}}).steps) == [8]


def run_with_base_ids(workspace, monkeypatch, stages):
    """Run `stages` with the trial ids of format 1."""
    with monkeypatch.context() as patch:
        patch.setattr(
            TrialGraph, "_compute_trial_id", lambda _, s, p: hash_values(s.base_hash + p.key)
        )
        return run_stages(workspace, stages)


def test_trial_stored_under_base_id_counts_only_for_its_key_order(workspace, monkeypatch):
    def create_stages(order):
        return {"fit": {"run": "stages:list_operations", "params": {"ops": dict.fromkeys(order)}}}

    workspace.write("stages.py", STAGES)
    stored = run_with_base_ids(workspace, monkeypatch, create_stages("ba"))
    assert list(run_stages(workspace, create_stages("ab")).order) == ["ab"]
    assert run_stages(workspace, create_stages("ba")).equals(stored)


@pytest.mark.parametrize("expression", ["trial.stage", "getattr(trial, 'stage')"])
def test_stages_share_a_trial_unless_their_code_reads_the_name(workspace, expression):
    workspace.write("names.py", f"def get_name(trial): return {expression}")
    workspace.write("named.py", "import names\ndef fit(t): return {'name': names.get_name(t)}")
    workspace.write("unnamed.py", "def fit(trial): ...  # It ignores trial.stage.")
    runs = {"a": "named:fit", "b": "named:fit", "c": "unnamed:fit", "d": "unnamed:fit"}
    trials = run_stages(workspace, {name: {"run": run} for name, run in runs.items()})
    assert list(trials.name[:2]) == ["a", "b"]
    assert trials.trial[2] == trials.trial[3]


def test_trial_stored_under_base_id_counts_only_for_its_stage(workspace, monkeypatch):
    workspace.write("named.py", "def fit(trial): return {'name': trial.stage}")
    stage = {"run": "named:fit"}
    stored = run_with_base_ids(workspace, monkeypatch, {"b": stage})
    trials = run_stages(workspace, {"a": stage, "b": stage})
    assert list(trials.name) == ["a", "b"]
    assert trials.trial[1] == stored.trial[0]
