"""Run the built-in stages through the harness, on scikit-learn's digits."""

import contextlib
import json
import subprocess
import sys
import time

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

from fsaug import data
from fsaug.training.scoring import SCORES
from sweep.store.checkpoints import list_checkpoints
from tests.method.studies import (
    SHARED_PROCESS,
    TINY,
    assert_same_trials,
    assert_same_weights,
    has_same_weights,
    run_quickstart,
)

METHODS = ["baseline", "augment", "mixup", "gan", "gan-semi"]
STEP_LIMIT = 300
EARLY_STOPPING = [
    f"stages.finetune.params={{steps: {STEP_LIMIT}, evaluate_every: 4, gfm: linear, lr: 0.02}}",
    "stages.finetune.stop.patience=5",
]


@pytest.fixture(scope="module")
def digits():
    return data.load(data.prepare("digits"))


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return run_quickstart(tmp_path_factory.mktemp("finished"), [])


def test_each_method_is_tested_once_with_its_best_head(reference_run):
    trials = reference_run.trials
    assert sorted(trials[trials.stage == "test"].method) == sorted(METHODS)
    for method in METHODS:
        heads = trials[(trials.stage == "head") & (trials.method == method)]
        tested = reference_run.selected("test", 0, method=method).metrics
        assert tested["valid_accuracy"] == heads.valid_accuracy.max()
        assert tested["test_accuracy"] > 100 / 3
        assert heads.fake_valid_accuracy.notna().all() == method.startswith("gan")


def test_finetune_saves_weights_with_best_fid(reference_run):
    for method in ("gan", "gan-semi"):
        tuned = reference_run.selected("finetune", 0, method=method)
        curve = reference_run.curves[reference_run.curves.trial == tuned.id]
        assert list(curve.step) == [3, 6]
        assert tuned.metrics["initial_fid"] not in list(curve.fid)
        assert tuned.metrics["fid"] == curve.fid.min()
        # The samples stage recomputes the FID from the saved generator.
        assert reference_run.selected("samples", 0, method=method).metrics["fid"] == curve.fid.min()


def test_unselected_scores_are_computed_once_for_the_saved_weights(reference_run):
    assert not {"recall", "pr_score"} & set(reference_run.curves)
    assert 0 <= reference_run.selected("gan", 0).metrics["class_consistency"] <= 100
    for method in ("gan", "gan-semi"):
        tuned, sampled = (
            reference_run.selected(stage, 0, method=method).metrics
            for stage in ("finetune", "samples")
        )
        assert all(tuned[name] == sampled[name] for name in SCORES)


def test_every_fid_is_stored_with_its_extractor(reference_run):
    measured = reference_run.trials[reference_run.trials.fid.notna()]
    assert set(measured.stage) == {"gan", "finetune", "samples"}
    assert set(measured.extractor) == {reference_run.selected("reference", 0).metrics["extractor"]}


def test_source_fid_is_constant_only_for_gfm_embed(reference_run):
    pretrained = reference_run.selected("gan", 0).metrics["fid"]
    for trial in reference_run.trials[reference_run.trials.stage == "finetune"].itertuples():
        curve = reference_run.curves[reference_run.curves.trial == trial.trial].source_fid
        assert list(curve == pretrained) == [trial.gfm == "embed"] * 2


def test_samples_are_readable_with_plain_h5py(reference_run, digits):
    samples = reference_run.selected("samples", 0, method="gan-semi")
    targets = data.split_classes(digits.labels, 0, 3).target_classes
    with h5py.File(samples.dir / "samples.h5") as file:
        assert (file["images"].shape, file["images"].dtype) == ((30, 1, 32, 32), np.uint8)
        assert list(file["labels"]) == list(targets) * 10
        assert list(file["class_names"].asstr()) == digits.class_names
        assert not np.array_equal(file["held_out/images"], file["images"][:12])
        provenance = json.loads(file.attrs["provenance"])["inputs"]["finetune"]
    assert provenance["trial"] == reference_run.selected("finetune", 0, method="gan-semi").id
    assert provenance["params"]["alpha"] == 1
    with Image.open(samples.dir / "sheet.png") as sheet:
        assert sheet.width > sheet.height


def test_test_images_affect_only_test_accuracy(reference_run, digits, tmp_path):
    images = np.array(digits.images)
    test = data.split_classes(digits.labels, 0, 3).test
    images[test] = np.random.default_rng(0).integers(256, size=images[test].shape)
    np.savez(tmp_path / "replaced.npz", images=images[:, 0], labels=digits.labels)
    replaced = run_quickstart(tmp_path / "run", [], tmp_path / "replaced.npz")

    # Trial ids hash the data, so they differ. All other columns must be equal.
    assert_same_trials(replaced, reference_run, ignored_columns=["trial", "test_accuracy"])
    for method in METHODS:
        heads = (
            r.selected("head", 0, method=method).dir / "head.pt" for r in (reference_run, replaced)
        )
        assert has_same_weights(*heads)
    assert replaced.trials.test_accuracy.mean() < reference_run.trials.test_accuracy.mean()


def kill_at_checkpoint(command, trial_directory, number):
    """Start a run, and kill all its processes once a trial has saved checkpoint `number`."""
    controller = psutil.Popen(command, stdout=subprocess.DEVNULL)
    try:
        while not any(
            checkpoint.number >= number for checkpoint in list_checkpoints(trial_directory)
        ):
            assert controller.poll() is None, f"the run exited before checkpoint {number}"
            time.sleep(0.005)
    finally:
        processes = [controller, *controller.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)
    assert list_checkpoints(trial_directory)


@pytest.mark.chaos
def test_killed_and_resumed_run_is_bit_identical(tmp_path):
    overrides = [*EARLY_STOPPING, "stages.finetune.variants.method.gan=null"]
    overrides += ["stages.head.variants.method.gan=null", "checkpoint_seconds=0"]
    uninterrupted = run_quickstart(tmp_path / "whole", [*overrides, "checkpoint_seconds=60"])
    tuned = uninterrupted.selected("finetune", 0)
    assert tuned.metrics["best_step"] + 20 == tuned.metrics["steps"] < STEP_LIMIT

    out = tmp_path / "killed"
    command = [sys.executable, "-m", "fsaug", "run", "quickstart", "--out", out, *TINY, *overrides]
    # Kill fine-tuning after its best FID, while the early stopping counter is above zero.
    kill_checkpoints = {"classifier": 7, "gan": 11, "finetune": tuned.metrics["best_step"] + 5}
    for stage, number in kill_checkpoints.items():
        trial_directory = uninterrupted.selected(stage, 0).dir.parent.relative_to(uninterrupted.dir)
        kill_at_checkpoint(command, out / trial_directory, number)
    resumed = run_quickstart(out, overrides)

    attempts = resumed.trials.set_index("trial").attempts
    assert all(attempts[uninterrupted.selected(stage, 0).id] > 1 for stage in kill_checkpoints)
    assert_same_trials(resumed, uninterrupted)
    assert_same_weights(resumed, uninterrupted)


@pytest.mark.chaos
def test_shared_process_equals_separate_processes_across_a_kill(tmp_path):
    overrides = [*EARLY_STOPPING, "stages.finetune.space.lr={grid: [0.02, 0.01]}"]
    overrides += ["stages.head.params={epochs: 300, evaluate_every: 20}"]
    separate = run_quickstart(tmp_path / "separate", overrides)

    out, overrides = tmp_path / "shared", [*overrides, *SHARED_PROCESS, "checkpoint_seconds=0"]
    command = [sys.executable, "-m", "fsaug", "run", "quickstart", "--out", out, *TINY, *overrides]
    for stage in ("finetune", "head"):
        directory = separate.selected(stage, 0, method="gan").dir.parent
        kill_at_checkpoint(command, out / directory.relative_to(separate.dir), 5)
    shared = run_quickstart(out, overrides)

    resumed_counts = shared.trials[shared.trials.attempts > 1].stage.value_counts()
    assert resumed_counts["finetune"] > 1 and resumed_counts["head"] > 1
    assert_same_trials(shared, separate)
    assert_same_weights(shared, separate)


def test_diverged_trial_is_stopped_and_pr_score_selects(tmp_path):
    results = run_quickstart(
        tmp_path,
        [
            "stages.finetune.space.lr={grid: [1e-3, 1e38]}",
            "stages.finetune.params={steps: 9, recall_weight: 0.25}",
            "stages.finetune.select={metric: pr_score, mode: max}",
            "stages.head.params.views=fresh",
        ],
    )
    trials = results.trials[results.trials.stage == "finetune"]
    diverged, stable = trials[trials.lr > 1], trials[trials.lr < 1]
    assert set(diverged.status) == {"diverged"} and not diverged.selected.any()
    assert results.curves[results.curves.trial.isin(diverged.trial)].step.max() < 9
    for method in ("gan", "gan-semi"):
        selected = results.selected("finetune", 0, method=method).metrics
        assert selected["pr_score"] == stable[stable.method == method].pr_score.max()
        assert selected["pr_score"] == 0.75 * selected["precision"] + 0.25 * selected["recall"]
