"""What is stored of a stage function's return value."""

import pickle

import sweep

STAGES = """
    from pathlib import Path

    def fit(trial):
        trial.report(0, loss=2, validation={"loss": 3}, skipped=None)
        nested = {"loss": 1, "test": {"auc": 0.5, "per_class": [1, 2]}}
        return {
            "mixed": nested | {"auc": None, "file": Path("a/b"), "hook": lambda: 0},
            "number": 0.5,
            "list": [1, 2],
            "undefined": {"loss": None, "accuracy": 0.9},
            "misspelt": {"los": 1},
        }[trial.params["kind"]]
"""


def test_every_return_value_is_stored_after_one_attempt(workspace):
    workspace.write("stages.py", STAGES)
    kinds = ["mixed", "number", "list", "undefined", "misspelt"]
    select = {"metric": "loss", "mode": "min"}
    workspace.write_study(
        {"fit": {"run": "stages:fit", "across": {"kind": kinds}, "select": select}}
    )
    assert "select names the metric loss" in workspace.run(status=1)
    results = sweep.Results(workspace.out)
    trials = results.trials.set_index("kind")
    assert list(trials.attempts) == [1] * len(kinds)
    assert list(trials.status) == ["done", "done", "done", "diverged", "failed"]
    assert trials.accuracy["undefined"] == 0.9
    mixed, number, listed = (results.selected("fit", 0, kind=kind) for kind in kinds[:3])
    assert mixed.metrics == {"loss": 1, "test.auc": 0.5, "file": "a/b"}
    assert listed.metrics == {"loss": 2, "validation.loss": 3}
    assert number.metrics == listed.metrics | {"returned": 0.5}
    assert not number.dir.exists()
    for trial, name in [(mixed, "test.per_class"), (listed, "returned")]:
        assert pickle.loads((trial.dir / "returned-values.pickle").read_bytes()) == {name: [1, 2]}
    assert "returned value hook cannot be pickled" in sweep.logs(workspace.out, mixed.id)
