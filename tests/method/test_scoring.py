"""A scorer gives the metrics' own values, without reading a scalar from the device."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsaug.metrics import extractors
from fsaug.metrics.frechet import compute_class_fid
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate
from fsaug.training.scoring import CLASS_SCORES, RealFeatures, Scorer
from tests.method.learner_cases import make_classifier
from tests.method.model_factories import TARGETS, create_random_images, make_gan

NAMES = ["fid", *CLASS_SCORES]


class RefuseScalarReads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        return function(*arguments, **(options or {}))


def test_scores_need_no_scalar_read_and_are_nan_after_divergence():
    extractor = extractors.from_module(make_classifier().backbone, "x", "cpu")
    labels, generator = torch.tensor(TARGETS * 10), make_gan("paper").generator
    real = RealFeatures.measure(create_random_images(20, 1), labels, extractor)
    scorer = Scorer(real, extractor, 0, Placement())
    scorer.compute_scores(generator, NAMES)  # The first call fits the classifier.
    with RefuseScalarReads():
        scores = scorer.compute_scores(generator, NAMES)

    ((images, _),) = generate(generator, labels, 20, 0, Placement())
    fake = extractor.features(images)
    assert scores["fid"] == pytest.approx(real.statistics.distance(fake, extractor.name), 1e-12)
    assert scores["class_fid"] == pytest.approx(
        compute_class_fid(real.features, fake, labels), 1e-12
    )
    generator.constant.data.fill_(math.nan)
    assert all(map(math.isnan, scorer.compute_scores(generator, NAMES).values()))
