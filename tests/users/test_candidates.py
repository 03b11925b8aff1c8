"""Fitting the candidates of `fsaug augment`, and the choice among them."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fsaug.augment.result_writer import write_results
from fsaug.data.scarce_dataset import ScarceDatasetInfo
from fsaug.samples import write_samples
from fsaug.stages.common.candidates import Discriminant, FeatureTable
from fsaug.stages.common.selection import choose_baseline, choose_candidate

LABELS = np.repeat([0, 1], [4, 40])


def make_predictions(*wrong_rows):
    return np.where(np.isin(np.arange(len(LABELS)), wrong_rows), 2, LABELS)


def test_choice_uses_balanced_accuracy_and_prefers_earlier_candidate_in_tie():
    predictions = {
        "trained-alone": make_predictions(4, 5, 6),
        "pretrained-alone": make_predictions(0),
        "trained-augment": make_predictions(7, 8, 9),
        "trained-generated": make_predictions(),
    }
    assert choose_baseline(LABELS, predictions) == "trained-augment"


@pytest.mark.parametrize(
    ("wrong_rows", "expected"),
    [((0, 1, 2), "augment"), ((0, 1), "augment"), ((0,), "generated"), ((0, 3), "augment")],
)
def test_generated_images_must_lead_by_over_one_standard_error(wrong_rows, expected):
    predictions = {
        "pretrained-augment": make_predictions(0, 1, 2),
        "pretrained-generated": make_predictions(*wrong_rows),
    }
    assert choose_candidate(LABELS, predictions) == f"pretrained-{expected}"


@pytest.mark.parametrize(
    ("wrong_rows", "expected"),
    [((0,), "generated"), ((0, 1), "generated"), ((0, 1, 2), "augment")],
)
def test_trained_backbone_keeps_generated_images_unless_they_trail(wrong_rows, expected):
    predictions = {
        "trained-augment": make_predictions(0),
        "trained-generated": make_predictions(*wrong_rows),
    }
    assert choose_candidate(LABELS, predictions) == f"trained-{expected}"


def test_correction_and_self_training_recover_scarce_class():
    rng = torch.Generator().manual_seed(0)
    means = 0.4 * torch.randn(3, 100, generator=rng)
    labels = torch.tensor([0] * 3 + [1] * 200 + [2] * 200)
    features = means[labels] + torch.randn(len(labels), 100, generator=rng)
    table = FeatureTable(features, labels, torch.arange(len(labels)))
    unlabelled, test = means[0] + torch.randn(2, 500, 100, generator=rng)
    layers = Discriminant(2, 1).fit_real_candidates(table, table, unlabelled, [0])
    layers["uncorrected"] = Discriminant(2, 0).fit_table(table)
    accuracy = {name: (layer(test).argmax(1) == 0).float().mean() for name, layer in layers.items()}
    assert accuracy["uncorrected"] + 0.2 < accuracy["augment"] < accuracy["self-training"] - 0.02


def test_results_of_release_0_1_keep_their_classifiers(tmp_path):
    """Its `head` saved two classifiers, and predictions under the keys baseline and augmented."""
    info = asdict(ScarceDatasetInfo(["a", "b"], [4, 200], 20, 0, 0, [], []))
    (tmp_path / "problem.json").write_text(json.dumps({"format": 1, **info}))
    samples = [(np.zeros((1, 1, 32, 32), np.uint8), np.zeros(1, np.int64))]
    write_samples(tmp_path / "samples.h5", samples, [], [0], ["a", "b"], {})
    for name in ("classifier.pt", "classifier-baseline.pt", "sheet.png"):
        (tmp_path / name).write_text(name)
    predictions = {"baseline": make_predictions(), "augmented": make_predictions(0)}
    np.savez(tmp_path / "predictions.npz", rows=np.arange(44)[::-1], labels=LABELS, **predictions)
    functions, choice = (
        ["split", "samples", "head"],
        ({"fold": "all"}, SimpleNamespace(dir=tmp_path)),
    )
    results = SimpleNamespace(
        dir=tmp_path, functions=functions, choices=lambda s: [choice] if s in functions else []
    )
    assert "100.0% without generated images and 75.0% with them" in write_results(results)
    for name in ("classifier.pt", "classifier-baseline.pt"):
        assert (tmp_path / "result" / name).read_text() == name
