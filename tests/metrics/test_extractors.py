import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fsaug.metrics import extractors
from fsaug.metrics.frechet import Reference
from fsaug.metrics.precision_recall import precision_recall
from fsaug.models.classifier import Classifier


def compute_scores(features):
    real, fake = features[:200], features[200:]
    return Reference.fit(real, "x").distance(fake, "x"), *precision_recall(real, fake)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_scores_do_not_depend_on_batch_size(digits, network, batch_size):
    extractor = extractors.from_module(network, "x", "cpu")
    expected = compute_scores(extractor.features(digits[:401], 401))
    assert compute_scores(extractor.features(digits[:401], batch_size)) == pytest.approx(
        expected, rel=1e-6
    )


def test_scores_do_not_depend_on_rank_count(digits, network, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    images = digits[:401].clone()
    torch.save((network, images), tmp_path / "input.pt")
    command = [sys.executable, Path(__file__).with_name("rank.py"), tmp_path]
    ranks = [subprocess.Popen([*command, str(rank), "3"]) for rank in range(3)]
    assert [process.wait() for process in ranks] == [0, 0, 0]
    expected = extractors.gather(extractors.from_module(network, "x", "cpu").features(images))
    for rank in range(3):
        gathered, single = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(gathered, expected)
        torch.testing.assert_close(single, expected[:1])
        assert compute_scores(gathered) == pytest.approx(compute_scores(expected), rel=1e-6)


def test_features_match_network_for_uint8_float_and_autocast(digits, network):
    extractor = extractors.from_module(network, "x", "cpu")
    floats = digits[:9] / 255 * 2 - 1
    expected = network.eval()(floats).detach()
    torch.testing.assert_close(extractor.features(digits[:9].numpy()), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(extractor.features(floats), expected)
    with pytest.raises(ValueError, match="must be N×C×H×W, uint8 or in"):
        extractor.features(digits[:9].long())


@pytest.mark.parametrize("kind", ["small", "resnet18", "resnet50"])
def test_backbone_features_match_after_folding_and_in_bf16(digits, kind):
    backbone, images = Classifier(kind, 1, 2).backbone, digits[:4] / 127.5 - 1
    with torch.no_grad():
        backbone(images)  # updates the running statistics
        expected = backbone.eval()(images)
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 0.03)]:
        actual = extractors.from_module(backbone, "x", "cpu", dtype).features(images)
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_extractor_copies_module_and_hashes_weights(digits, network):
    extractor = extractors.from_module(network, "x", "cpu")
    before = extractor.features(digits[:4])
    assert network.training and network[0].weight.requires_grad
    assert extractors.from_module(network, "x", "cpu").name == extractor.name
    network[1].running_mean += 1
    assert extractors.from_module(network, "x", "cpu").name != extractor.name
    assert torch.equal(extractor.features(digits[:4]), before)


def test_non_finite_image_gives_nan_features():
    images = torch.zeros(3, 1, 2, 2)
    images[1, 0, 0, 0] = -math.inf
    features = extractors.from_module(torch.nn.ReLU(), "x", "cpu").features(images)
    assert features.isnan().any(1).tolist() == [False, True, False]


def test_tf32_is_disabled_only_during_extraction(digits, network):
    convolutions, precisions = torch.backends.cudnn.conv, []
    network.register_forward_pre_hook(lambda *_: precisions.append(convolutions.fp32_precision))
    before = convolutions.fp32_precision
    extractors.from_module(network, "x", "cpu").features(digits[:4])
    assert (precisions, convolutions.fp32_precision) == (["ieee"], before)
