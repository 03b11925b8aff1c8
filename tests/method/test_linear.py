import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity
from torch.testing import assert_close

from fsaug.training import linear
from fsaug.training.linear import fit_logistic_regression, fit_nearest_centroid
from fsaug.training.seeding import create_rng

LABELS = torch.arange(60) % 3
FEATURES = 5 + torch.randn(60, 4, generator=create_rng(0)) + F.one_hot(LABELS, 4)


def test_nearest_centroid_ranks_classes_by_angle():
    centre = FEATURES.mean(0)
    means = torch.stack([FEATURES[label == LABELS].mean(0) for label in range(3)])
    expected = cosine_similarity(FEATURES - centre, means - centre).argmax(1)
    assert fit_nearest_centroid(FEATURES, LABELS, 3, centre)(FEATURES).argmax(1).tolist() == [
        *expected
    ]


@pytest.mark.parametrize("decay", [1e-4, 0.1])
def test_logistic_regression_matches_weighted_scikit_learn(decay, monkeypatch):
    monkeypatch.setattr(linear, "CHUNK_ROWS", 25)
    targets = (2 * F.one_hot(LABELS) + torch.randn(60, 3, generator=create_rng(1))).softmax(1)
    standardised = (FEATURES - FEATURES.mean(0)) / FEATURES.std(0).mean()
    reference = LogisticRegression(alpha=2 * decay * 60, tol=1e-8, max_iter=1000)
    reference.fit(standardised.repeat_interleave(3, 0), [0, 1, 2] * 60, targets.flatten().numpy())
    actual = fit_logistic_regression(FEATURES, targets, decay)(FEATURES).softmax(1)
    expected = torch.from_numpy(reference.predict_proba(standardised)).float()
    assert_close(actual, expected, rtol=0, atol=2e-3)
