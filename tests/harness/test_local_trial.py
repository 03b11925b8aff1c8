"""`Trial.local`, with which a stage function is called outside a run."""

import gc
import random

import pytest

import sweep


def train(trial, last_step=10):
    for step in range(trial.restored or 0, last_step):
        trial.report(step, val=abs(step - trial.params["best_step"]), noise=random.random())
        if trial.improved:
            (trial.dir / "best.txt").write_text(str(step))
        trial.checkpoint(lambda step=step: step + 1)
        if trial.should_stop:
            break
    return step


SETTINGS = {"select": {"metric": "val", "mode": "min"}, "stop": {"patience": 2}}


def test_local_trial_stops_early_and_deletes_its_directory():
    trial = sweep.Trial.local({"best_step": 3}, 7, **SETTINGS)
    assert (trial.seed, trial.rank, trial.world_size, trial.restored) == (7, 0, 1, None)
    assert train(trial) == 5
    generator = random.Random(7)
    assert trial.metrics == {"val": 2, "noise": [generator.random() for _ in range(6)][-1]}
    path = trial.dir / "best.txt"
    assert path.read_text() == "3"
    assert trial.cached("x", 1, lambda target: target.write_text("built")).read_text() == "built"
    del trial
    gc.collect()
    assert not path.exists()


def test_local_trial_resumes_only_with_the_same_parameters(tmp_path):
    options = SETTINGS | {"directory": tmp_path, "checkpoint_seconds": 0}
    train(sweep.Trial.local({"best_step": 3}, **options), last_step=5)
    assert sweep.Trial.local({"best_step": 4}, **options).restored is None
    trial = sweep.Trial.local({"best_step": 3}, **options)
    assert trial.restored == 5
    assert train(trial) == 5


def test_local_trial_has_inputs_and_validates_settings(tmp_path):
    source = sweep.Input("id", tmp_path, {"lr": 1}, {"val": 2})
    trial = sweep.Trial.local(inputs={"train": source}, data=tmp_path)
    assert (trial.params, trial.inputs["train"], trial.data) == ({}, source, tmp_path)
    with pytest.raises(sweep.StudyError, match=r"select\.mode"):
        sweep.Trial.local(select={"metric": "val", "mode": "lowest"})
