"""Load network and sample files that releases wrote. Each format version has its own directory."""

from pathlib import Path

import torch
from torch.testing import assert_close

from fsaug.models.storage import load_classifier, load_flow, load_gan
from fsaug.samples import read_classes, read_provenance, read_samples

FORMAT_1_DIRECTORY = Path(__file__).with_name("stored") / "format-1"


def test_format_1_networks_reproduce_stored_outputs():
    labels, z = torch.arange(2), torch.linspace(-1, 1, 4).view(2, 2)
    images = torch.linspace(-1, 1, 2048).view(2, 1, 32, 32)
    actual = {
        "gan": load_gan(FORMAT_1_DIRECTORY / "gan.pt").generator(z, labels),
        "flow": load_flow(FORMAT_1_DIRECTORY / "flow.pt")(images, labels),
        "classifier": load_classifier(FORMAT_1_DIRECTORY / "classifier.pt")(images),
    }
    assert_close(actual, torch.load(FORMAT_1_DIRECTORY / "outputs.pt"), rtol=1e-3, atol=1e-3)


def test_format_1_sample_file_is_readable():
    path = FORMAT_1_DIRECTORY / "samples.h5"
    images, labels = read_samples(path)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([0, 1, 2, 3], [1, 2, 1, 2])
    assert read_samples(path, held_out=True)[0][:, 0, 0, 0].tolist() == [9, 10]
    assert read_classes(path) == ([1, 2], ["a", "é", "c"])
    assert read_provenance(path) == {"seed": 3}
