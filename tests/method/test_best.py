"""Run the preset `best` through the harness, on scikit-learn's digits."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sweep
from fsaug import data
from fsaug.models.storage import load_tensors
from fsaug.more_samples import sample
from fsaug.samples import read_provenance, read_samples
from fsaug.stages import distil, flow, teacher
from fsaug.studies import load_study
from tests.method.studies import TINY, has_same_weights

SHORT_RUN = [
    *TINY,
    "stages.split.params.targets=3",
    "stages.finetune.params={gfm: embed}",
    "stages.finetune.variants.method.gan-semi={params: {alpha: 1}, space: null}",
    "stages.teacher.params={steps: 60, evaluate_every: 60, relabel_every: 20, batch_size: 16}",
    "stages.teacher.params={distortion: 0.025, balance: 10}",
    "stages.flow.params={steps: 8, evaluate_every: 4, batch_size: 4}",
    "stages.flow.params.architecture={width: 4, solver_steps: 2}",
    "stages.adapt.params={steps: 4, evaluate_every: 4, batch_size: 4}",
    "stages.head.variants.method.gan-semi.params.n_s=2",
]
METHODS = ["augment", "best", "centroid", "gan-semi", "self-training"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    study = load_study(
        "best", [*SHORT_RUN, "stages.flow.resources={ranks: 2, gpus: 0}"], data="digits"
    )
    results = sweep.run(study, tmp_path_factory.mktemp("best"), quiet=True)
    assert results.ok
    return results


def rerun_stage(results, function, model, trial_directory, **conditions):
    """Run the selected trial of the stage `function` in this process, and return its metrics."""
    selected_trials = {
        stage: input_trial
        for stage in results.functions
        for trial_conditions, input_trial in results.choices(stage)
        if trial_conditions.get("method", "best") == "best"
    }
    trial_directory.mkdir()

    def build_cache_file(name, key, build):
        build(trial_directory / name)
        return trial_directory / name

    trial = SimpleNamespace(
        **{
            "seed": 0,
            "rank": 0,
            "world_size": 1,
            "device": torch.device("cpu"),
            "dir": trial_directory,
        },
        **{"restored": None, "should_stop": False, "improved": True, "inputs": selected_trials},
        selected_metric="fid",
        data=data.prepare("digits"),
        report=lambda step, **metrics: None,
        checkpoint=lambda state: None,
        cached=build_cache_file,
    )
    return function(trial, model(**selected_trials[function.__name__].params | conditions))


def test_each_method_is_tested_with_its_own_head(results, tmp_path):
    tested = results.trials[results.trials.stage == "test"].set_index("method")
    assert sorted(tested.index) == METHODS
    assert tested.test_accuracy.min() > 100 / 3
    for stage, method in [("distil", "best"), ("distil", "self-training"), ("head", "augment")]:
        fitted = results.selected(stage, 0, method=method).metrics
        assert tested.valid_accuracy[method] == fitted["valid_accuracy"]
    assert tested.valid_accuracy["self-training"] > tested.valid_accuracy["centroid"]
    heads = (results.selected("distil", 0, method=m).dir / "head.pt" for m in METHODS[1::3])
    assert not has_same_weights(*heads)
    assert "best against self-training" in (results.dir / "report" / "report.md").read_text()

    adapted, samples = results.selected("adapt", 0), results.selected("samples", 0, method="best")
    assert samples.metrics["fid"] == adapted.metrics["fid"]
    for method, stage in [("best", "adapt"), ("gan-semi", "finetune")]:
        sample_result = sample(
            results.dir, tmp_path / method, 3, where={"method": method}, png=False
        )
        assert read_samples(sample_result.file)[0].shape == (9, 1, 32, 32)
        assert (
            read_provenance(sample_result.file)["inputs"][stage]["trial"]
            == results.selected(stage, 0).id
        )


def test_weights_are_independent_of_pool_labels_and_test_images(results, tmp_path, monkeypatch):
    digits = data.load(data.prepare("digits"))
    split = data.split_classes(digits.labels, 0, 3)
    pool = np.setdiff1d(split.valid, data.supports(digits.labels, split, 5))
    images, labels = np.array(digits.images), np.array(digits.labels)
    images[split.test] = 0
    labels[pool] = np.random.default_rng(0).permutation(labels[pool])
    stages = {
        teacher.teacher: (teacher.TeacherParams, "classifier.pt"),
        flow.adapt: (flow.AdaptParams, "flow.pt"),
        distil.distil: (distil.DistilParams, "head.pt"),
    }
    scores = {}
    corrupted = dataclasses.replace(digits, images=images, labels=labels)
    for name, image_set in [("original", digits), ("corrupted", corrupted)]:
        monkeypatch.setattr(data, "load", lambda trial_directory, image_set=image_set: image_set)
        (tmp_path / name).mkdir()
        for function, (model, _) in stages.items():
            scores[name, function] = rerun_stage(
                results, function, model, tmp_path / name / model.__name__
            )
    for model, file in stages.values():
        assert has_same_weights(
            *(tmp_path / n / model.__name__ / file for n in ("original", "corrupted"))
        )
    original, corrupted = (
        scores[name, teacher.teacher]["label_accuracy"] for name in ("original", "corrupted")
    )
    assert corrupted < 50 < original


def test_adapt_without_pool_uses_only_supports(results, tmp_path):
    rerun_stage(results, flow.adapt, flow.AdaptParams, tmp_path / "alone", pool=False)
    digits = data.load(data.prepare("digits"))
    split = data.split_classes(digits.labels, 0, 3)
    supports = digits.images[data.supports(digits.labels, split, 5)].reshape(3, 5, 1, 32, 32)
    means = load_tensors(tmp_path / "alone" / "flow.pt")["weights"]["means"][split.target_classes]
    assert np.allclose(means.numpy(), supports.mean(1) / 127.5 - 1, atol=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.adapt.needs=[flow, supports]", "results of `teacher`"),
        ("stages.samples.variants.method.best.needs=[supports, reference]", "exactly one"),
        ("stages.test.variants.method.centroid.needs=[features]", "exactly one"),
        ("stages.distil.variants.method.best.params.n_s=999", "n_s = 999, but only"),
        ("stages.flow.resources.ranks=5", "use a multiple of 5"),
        ("stages.teacher.resources.ranks=2", "runs in one process"),
    ],
)
def test_invalid_override_is_rejected_before_submission(override, message, tmp_path):
    with pytest.raises(sweep.StudyError, match=message):
        sweep.run(load_study("best", [override], data="digits"), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
