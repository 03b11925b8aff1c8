"""The kind `paper` against the outputs of the authors' own networks."""

import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fsaug.models import layers
from fsaug.models.gan import Gan, GanArchitecture

# Substitutions from the names of our parameters to the authors', applied in order.
RENAMINGS = [
    (r"^generator\.blocks\.(\d)", lambda m: "G.blocks.{}.{}".format(*divmod(int(m[1]), 2))),
    (r"^(G.blocks.\d)\.0\.embedding", r"\1.embed0"),
    (r"^(G.blocks.\d)\.1\.embedding", r"\1.embeds.0"),
    (r"^(G.blocks.\d)\.0\.style", r"\1.z0.0"),
    (r"^(G.blocks.\d)\.1\.style", r"\1.zs.0.0"),
    (r"^(G.blocks.\d)\.0", r"\1.rb0"),
    (r"^(G.blocks.\d)\.1", r"\1.rbs.0"),
    (r"rb0\.shortcut", "rb0.proj.0"),
    (r"norm(\d)", r"bn\1"),
    (r"generator\.constant", "G.h0"),
    (r"generator\.to_image", "G.dec_final.0"),
    (r"^(discriminator\.(?!embedding).*)\.weight$", r"\1.weight_orig"),
    (r"\.([uv])$", r".weight_\1"),
    (r"discriminator\.blocks\.0\.shortcut", "D.features.0.bypass_conv"),
    (r"discriminator\.blocks", "D.features"),
    (r"shortcut", "bypass.0"),
    (r"discriminator\.embedding", "D.embed"),
    (r"discriminator\.phi", "D.psi"),
    (r"discriminator\.psi", "D.phi"),
    (r"discriminator\.z_head", "D.pred"),
]
Z_DIM = 4


@pytest.fixture
def stored(real_data):
    if not (path := real_data / "authors-networks.npz").exists():
        pytest.skip(f"{path} is absent")
    return {name: torch.from_numpy(value) for name, value in np.load(path).items()}


def drop_unused_z_outputs(stored):
    """Their z head has twice the outputs that they read. Keep the used rows and the same norm."""
    weight, u, v = (stored[f"D.pred.4.weight_{name}"] for name in ("orig", "u", "v"))
    rescaled_u = u[:Z_DIM] * (u @ weight @ v) / (u[:Z_DIM] @ weight[:Z_DIM] @ v)
    stored["D.pred.4.weight_orig"], stored["D.pred.4.weight_u"] = weight[:Z_DIM], rescaled_u
    stored["D.pred.4.bias"] = stored["D.pred.4.bias"][:Z_DIM]


@pytest.mark.parametrize("use_cpu_kernels", [True, False])
def test_outputs_match_the_authors(stored, use_cpu_kernels, monkeypatch):
    monkeypatch.setattr(layers, "use_cpu_kernels", lambda tensor: use_cpu_kernels)
    drop_unused_z_outputs(stored)
    gan = Gan(GanArchitecture(kind="paper", g_width=32, d_width=2, z_dim=Z_DIM), 1, 3).double()
    for name, tensor in gan.state_dict().items():
        for pattern, replacement in RENAMINGS:
            name = re.sub(pattern, replacement, name)
        tensor.copy_(stored[name].view(tensor.shape))

    images = gan.generator(stored["z"], stored["labels"])
    _, output = gan.discriminator(images, images, stored["labels"])

    names = "images", "conditional", "unconditional", "z_predicted"
    for name, actual in zip(names, (images, *output), strict=True):
        assert_close(actual, stored[name].view(actual.shape), rtol=0, atol=1e-5)
