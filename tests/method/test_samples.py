import h5py
import numpy as np
import pytest
import torch

from fsaug.samples import read_samples, write_samples
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate


class IdentityGenerator(torch.nn.Module):
    """A generator that returns its noise."""

    noise_shape = (3,)

    def forward(self, noise, labels):
        return noise


def generate_noise(count, sigma=1.0):
    chunks = generate(IdentityGenerator(), torch.tensor([4, 7, 9]), count, 0, Placement(), sigma)
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]


def test_smaller_count_yields_prefix_of_larger():
    noise, labels = generate_noise(201)
    assert labels.tolist() == [4, 7, 9] * 67
    assert len(noise.unique(dim=0)) == 201
    assert torch.equal(generate_noise(70)[0], noise[:70])


def test_sigma_scales_noise():
    assert torch.equal(generate_noise(10, sigma=1.5)[0], 1.5 * generate_noise(10)[0])


@pytest.fixture
def path(tmp_path):
    images = np.arange(10, dtype=np.uint8).repeat(12).reshape(10, 3, 2, 2)
    labels = np.array([2, 0] * 5)
    chunks = [(images[:3], labels[:3]), (images[3:8], labels[3:8])]
    held_out = [(images[8:], labels[8:])]
    write_samples(tmp_path / "s.h5", chunks, held_out, [2, 0], ["ä", "b", "<c>"], {"seed": 1})
    return tmp_path / "s.h5"


def test_read_samples_returns_class_balanced_prefix(path):
    images, labels = read_samples(path, per_class=3)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([0, 1, 2, 3, 4, 5], [2, 0] * 3)
    assert len(read_samples(path)[0]) == 8
    assert read_samples(path, held_out=True)[0][:, 0, 0, 0].tolist() == [8, 9]


def test_read_samples_rejects_excess_per_class(path):
    with pytest.raises(ValueError, match="holds 4 images a class, not 5"):
        read_samples(path, per_class=5)


def test_read_samples_rejects_other_format_version(path):
    with h5py.File(path, "r+") as file:
        assert list(file["class_names"].asstr()) == ["ä", "b", "<c>"]
        file.attrs["format_version"] = 2
    with pytest.raises(ValueError, match="format version 2"):
        read_samples(path)
