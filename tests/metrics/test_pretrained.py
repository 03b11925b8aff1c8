"""Test the pretrained extractors: Inception with random weights, and timm's published ResNet-18."""

import hashlib
import io
import os
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch_fidelity import FeatureExtractorInceptionV3, feature_extractor_inceptionv3

from fsaug.metrics import extractors
from fsaug.metrics.frechet import Reference
from tests.data.loopback import serve_files

RESNET = "resnet18.a1_in1k"
RGB_IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8))


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    monkeypatch.setenv("FSAUG_CACHE", str(tmp_path / "cache"))
    with serve_files(monkeypatch) as host:
        url = f"{host.url}/inception-00000000.pth"
        monkeypatch.setattr(feature_extractor_inceptionv3, "URL_INCEPTION_V3", url)
        yield host


@pytest.fixture(scope="module")
def inception(tmp_path_factory):
    """torch-fidelity's own network, and its random weights in a file."""
    empty = io.BytesIO()
    torch.save({}, empty)
    empty.seek(0)
    with mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        network = FeatureExtractorInceptionV3("x", ["2048"], empty)
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        if weight.ndim == 4:  # with the default scale, the activations vanish
            torch.nn.init.kaiming_normal_(weight, generator=generator)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(network.state_dict(), path)
    yield network, path
    path.unlink()


def test_inception_features_match_torch_fidelity(inception, digits, host):
    network, weights = inception
    state = torch.get_rng_state()
    extractor = extractors.load("inception", weights, "cpu")
    assert torch.equal(torch.get_rng_state(), state)
    [expected] = network(torch.cat([RGB_IMAGES, digits[:1].expand(-1, 3, -1, -1)]))
    assert not torch.allclose(expected[0], expected[1], atol=1e-2)
    actual = torch.cat(
        [extractor.features(RGB_IMAGES / 127.5 - 1, 1), extractor.features(digits[:1])]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert host.requests == []


def test_inception_is_downloaded_once_and_checked(inception, host, monkeypatch):
    content = inception[1].read_bytes()
    name = f"inception-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    monkeypatch.setattr(feature_extractor_inceptionv3, "URL_INCEPTION_V3", f"{host.url}/{name}")
    host.files[name] = b"<html>"
    with pytest.raises(OSError, match=r"could not download.*name it as the weights file"):
        extractors.fetch("inception", None)
    host.files[name] = content
    extractors.fetch("inception", None)
    host.files.clear()
    assert extractors.load("inception", None, "cpu").name.startswith("inception@")
    assert len(host.requests) == 2


@pytest.mark.parametrize("spec", ["inception", "timm:test_resnet"])
def test_invalid_weights_raise_error_without_running_code(tmp_path, spec):
    class MkdirOnUnpickle:
        """An object that creates a directory if it is unpickled."""

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "weights.pth"
    with pytest.raises(FileNotFoundError, match="no weights file at"):
        extractors.fetch(spec, path)
    for content, expected_message in [
        ({"w": MkdirOnUnpickle()}, "other than tensors"),
        ([1], "other than named tensors"),
        ({"w": torch.zeros(1)}, "do not fit"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=f"weights.pth: .*{expected_message}"):
            extractors.fetch(spec, path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match=r"weights\.pth: truncated"):
        extractors.fetch(spec, path)


@pytest.mark.parametrize("spec", ["Inception3", "timm:", "timm:resnet19", "timm:resnet18.no_tag"])
def test_unknown_extractor_raises_error(spec):
    with pytest.raises(ValueError, match=r"unknown feature extractor|timm has no model"):
        extractors.fetch(spec, None)


def test_failed_timm_download_suggests_weights_file(monkeypatch):
    monkeypatch.setattr(timm, "create_model", mock.Mock(side_effect=ConnectionError("no route")))
    with pytest.raises(OSError, match=r"\(no route\).*name that as the weights file"):
        extractors.fetch(f"timm:{RESNET}", None)


def test_timm_matches_its_own_preprocessing_from_the_hub_or_a_file(digits, tmp_path):
    model = timm.create_model(RESNET, pretrained=True).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.reset_classifier(0)
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
    transform = timm.data.create_transform(**config)
    images = torch.cat([digits[:3], digits[3:6], digits[6:9]], dim=1)
    with torch.no_grad():
        pil_images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
        expected = model(torch.stack([transform(pil_image) for pil_image in pil_images]))

    extractor = extractors.load(f"timm:{RESNET}", None, "cpu")
    deviation = (expected - expected.mean(0)).norm()
    assert (extractor.features(images) - expected).norm() < 0.01 * deviation
    from_file = extractors.load(f"timm:{RESNET}", tmp_path / "model.safetensors", "cpu")
    assert from_file.name == extractor.name
    with mock.patch("timm.models._hub.hf_hub_download", side_effect=ConnectionError) as download:
        assert extractors.load(f"timm:{RESNET}", None, "cpu").name == extractor.name
        assert not download.called
        with pytest.raises(OSError, match="could not download"):
            extractors.fetch(f"timm:{RESNET}@{'a' * 40}")
        assert download.call_args.kwargs["revision"] == "a" * 40

    reference = Reference.fit(extractor.features(digits[:10]), extractor.name)
    similar, inverted = (
        reference.distance(extractor.features(x), extractor.name)
        for x in (digits[10:20], 255 - digits[10:20])
    )
    assert similar < inverted
