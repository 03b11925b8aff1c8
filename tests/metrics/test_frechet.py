import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch_fidelity import metric_fid

from fsaug.metrics import extractors
from fsaug.metrics.frechet import Reference, compute_class_fid


def create_features(seed, count, width, decades=1):
    """Return correlated features whose standard deviations span `decades` powers of ten."""
    basis = np.linalg.qr(np.random.default_rng(width).normal(size=(width, width)))[0]
    generator = np.random.default_rng(seed)
    scales = np.logspace(0, -decades, width) * generator.uniform(0.5, 1.5, width)
    return torch.from_numpy(generator.normal(size=(count, width)) * scales @ basis + 5)


def compute_fid(real, fake):
    return Reference.fit(real, "x").distance(fake, "x")


def compute_fid_by_svd(real, fake):
    """Return the FID by SVD, which is accurate for singular covariances."""
    real, fake = real.double().numpy(), fake.double().numpy()
    a, b = ((x - x.mean(0)) / math.sqrt(len(x) - 1) for x in (real, fake))
    shift = np.sum((real.mean(0) - fake.mean(0)) ** 2)
    return shift + np.sum(a**2) + np.sum(b**2) - 2 * scipy.linalg.svdvals(a @ b.T).sum()


@pytest.mark.parametrize(("n_real", "n_fake", "width"), [(500, 400, 64), (90, 70, 64), (9, 5, 2)])
def test_fid_matches_scipy_and_torch_fidelity(n_real, n_fake, width):
    real, fake = create_features(0, n_real, width), create_features(1, n_fake, width)
    a, b = map(metric_fid.fid_features_to_statistics, (real, fake))
    root = scipy.linalg.sqrtm(a["sigma"] @ b["sigma"]).real
    scipy_fid = np.sum((a["mu"] - b["mu"]) ** 2) + np.trace(a["sigma"] + b["sigma"] - 2 * root)
    [torch_fidelity_fid] = metric_fid.fid_statistics_to_metric(a, b, verbose=False).values()
    assert compute_fid(real, fake) == pytest.approx(scipy_fid, rel=1e-9)
    assert compute_fid(real, fake) == pytest.approx(torch_fidelity_fid, rel=1e-9)


@pytest.mark.parametrize(("n_real", "n_fake"), [(2, 2), (20, 30), (30, 600), (600, 30), (600, 600)])
@pytest.mark.parametrize("decades", [1, 4, 12])
def test_fid_matches_svd_for_singular_covariances(n_real, n_fake, decades):
    real, fake = create_features(0, n_real, 256, decades), create_features(1, n_fake, 256, decades)
    real[:, :9] = fake[:, :5] = 0
    fake[:, 5:9] -= 5
    assert compute_fid(real, fake) == pytest.approx(compute_fid_by_svd(real, fake), rel=1e-6)


def test_fid_matches_torch_fidelity_on_image_features(digits, network):
    features = extractors.from_module(network, "x", "cpu").features(digits)
    real, fake = features[:900].double(), features[900:].double()
    a, b = map(metric_fid.fid_features_to_statistics, (real, fake))
    [torch_fidelity_fid] = metric_fid.fid_statistics_to_metric(a, b, verbose=False).values()
    assert compute_fid(real, fake) == pytest.approx(torch_fidelity_fid, rel=1e-6)


def test_fid_of_shifted_features_is_squared_shift():
    real = create_features(0, 100, 16)
    assert 0 <= compute_fid(real, real) < 1e-12
    assert compute_fid(real, real + 3) == pytest.approx(16 * 9)


@pytest.mark.parametrize("scale", [0, 1, 1e30])
def test_fid_is_finite_for_collapsed_generator(scale):
    real = create_features(0, 100, 16)
    point = (real[0] * scale).float()
    expected = (real.mean(0) - point).square().sum() + real.var(0).sum()
    assert compute_fid(real, point.expand(50, -1)) == pytest.approx(float(expected))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_features_give_nan_or_error(value):
    real, non_finite = create_features(0, 20, 4), create_features(1, 20, 4)
    non_finite[3, 1] = value
    assert math.isnan(compute_fid(real, non_finite))
    with pytest.raises(ValueError, match="real images are not finite"):
        compute_fid(non_finite, real)


def test_distance_rejects_invalid_features():
    real = create_features(0, 20, 4)
    with pytest.raises(ValueError, match="features from other with a reference from x"):
        Reference.fit(real, "x").distance(real, "other")
    with pytest.raises(ValueError, match="at least 2 generated images, not 1"):
        compute_fid(real, real[:1])
    with pytest.raises(ValueError, match="not N×4"):
        compute_fid(real, real[:, :3])


def test_reference_file_round_trip(tmp_path):
    real, fake = create_features(0, 50, 8), create_features(1, 50, 8)
    path = tmp_path / "reference.any"
    Reference.fit(real, "x").save(path)
    assert Reference.load(path).distance(fake, "x") == compute_fid(real, fake)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"reference\.any: not a usable FID reference"):
        Reference.load(path)


def test_class_fid_is_the_mean_of_each_class_fid():
    labels = torch.tensor([7] * 40 + [2] * 40 + [3] * 5 + [9])
    labels = labels[torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))]
    real, fake = create_features(0, len(labels), 8), create_features(1, len(labels), 8)
    expected = [compute_fid_by_svd(real[labels == c], fake[labels == c]) for c in (7, 2, 3)]
    expected.append(float((real - fake)[labels == 9].square().sum()))
    assert compute_class_fid(real, fake, labels) == pytest.approx(np.mean(expected), rel=1e-6)


def test_only_class_fid_detects_swapped_classes():
    labels = torch.arange(2).repeat_interleave(30)
    real = create_features(0, 60, 4) + 3 * labels[:, None]
    swapped = real.flip(0)
    assert compute_fid(real, swapped) < 1e-9
    assert compute_class_fid(real, swapped, labels) > 30
    assert math.isnan(compute_class_fid(real, swapped * math.inf, labels))
