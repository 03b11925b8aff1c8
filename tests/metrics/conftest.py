import pytest
import torch
from torch import nn

from fsaug.data import load, prepare


@pytest.fixture(scope="session")
def digits():
    """The 1797 uint8 images of scikit-learn's digits."""
    return torch.from_numpy(load(prepare("digits")).images)


@pytest.fixture
def network():
    """A network in training mode, whose batch norm and dropout make features batch-dependent."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(1, 6, 8, stride=8), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(), nn.Flatten()
        )
