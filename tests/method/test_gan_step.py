"""The restructured step against the plain transcription of the paper."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close

from fsaug.models import layers
from fsaug.models.layers import Conv
from fsaug.training.placement import Placement
from fsaug.training.sampling import generate
from fsaug.transforms import apply_ada, to_float
from tests.method import oracle
from tests.method.model_factories import CLASSES, SOURCES, TARGETS, Z_DIM, make_gan, make_learner

MODES = list(itertools.product(["embed", "linear", "all"], repeat=2))
KINDS = ["paper", "resnet", "biggan"]


def get_oracle_name(name, names):
    """torch's spectral_norm renames a layer's weight and its state."""
    layer, _, last = name.rpartition(".")
    renamed = {"weight": "weight_orig", "u": "weight_u", "v": "weight_v"}.get(last)
    return f"{layer}.{renamed}" if f"{layer}.{renamed}" in names else name


def copy_to_oracle(gan):
    shape = gan.architecture
    pair = (
        oracle.Generator(gan.channels, CLASSES, shape.g_width, Z_DIM, shape.kind).double(),
        oracle.Discriminator(gan.channels, CLASSES, shape.d_width, Z_DIM, shape.kind).double(),
    )
    for plain, actual in zip(pair, (gan.generator, gan.discriminator), strict=True):
        names = plain.state_dict()
        plain.load_state_dict(
            {get_oracle_name(n, names): v for n, v in actual.state_dict().items()}
        )
        # Evaluation mode freezes the spectral norms, so the oracle's passes use the same estimate.
        plain.eval()
        for module in plain.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train(actual.training)
    return pair


@pytest.fixture
def double_precision(monkeypatch):
    monkeypatch.setattr("fsaug.training.gan.to_float", lambda images: to_float(images).double())


def compare_with_oracle(kind, dfm, gfm, alpha, update_g=True, p_ada=0.0, **settings):
    settings |= {"dfm": dfm, "gfm": gfm, "alpha": alpha, "gamma": 7.0}
    learner = make_learner(make_gan(kind).double(), p_ada=p_ada, **settings)
    G, D = copy_to_oracle(learner.gan)
    batch = learner.draw_batch(0)
    batch = batch._replace(z=batch.z.double())
    # The oracle gets images even where the learner works from cached features.
    as_images = (
        make_learner(make_gan(kind), p_ada=p_ada, **{**settings, "dfm": "all"}).draw_batch(0).real
    )
    x, unlabelled = as_images[: len(batch.z)], as_images[len(batch.z) :]
    augment = (lambda fake: apply_ada(fake, batch.fake_transforms)) if p_ada else None
    adams = oracle.create_optimizers(G, D, dfm, gfm)
    expected = oracle.run_iteration(
        G, D, *adams, x, batch.labels, unlabelled, batch.z, 7.0, alpha, update_g, augment
    )

    d_loss, g_loss = learner.compute_gradients(batch, update_g)

    assert_close(d_loss, expected[0], rtol=1e-9, atol=0)
    if update_g:
        assert_close(g_loss, expected[1], rtol=1e-9, atol=0)
    for actual, plain, is_tuned in [
        (learner.gan.generator, G, lambda n: update_g and oracle.is_tuned_in_generator(n, gfm)),
        (learner.gan.discriminator, D, lambda n: oracle.is_tuned_in_discriminator(n, dfm)),
    ]:
        reference = dict(plain.named_parameters())
        for name, parameter in actual.named_parameters():
            if is_tuned(name):
                expected_gradient = reference[get_oracle_name(name, reference)].grad
                assert_close(parameter.grad, expected_gradient, rtol=1e-6, atol=1e-10, msg=name)
            else:
                assert parameter.grad is None, name


@pytest.mark.usefixtures("double_precision")
class TestAgainstOracle:
    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize(("dfm", "gfm"), [("all", "all"), ("linear", "embed")])
    def test_gpu_forms_of_the_layers(self, monkeypatch, kind, dfm, gfm):
        monkeypatch.setattr(layers, "use_cpu_kernels", lambda tensor: False)
        compare_with_oracle(kind, dfm, gfm, alpha=3.0)

    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("alpha", [0.0, 3.0])
    @pytest.mark.parametrize(("dfm", "gfm"), MODES)
    def test_losses_and_gradients(self, kind, dfm, gfm, alpha):
        compare_with_oracle(kind, dfm, gfm, alpha)

    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("dfm", ["linear", "all"])
    def test_iteration_without_a_generator_step(self, kind, dfm):
        compare_with_oracle(kind, dfm, "linear", alpha=3.0, update_g=False)

    @pytest.mark.parametrize("dfm", ["linear", "all"])
    def test_discriminator_augmentation(self, dfm):
        compare_with_oracle("biggan", dfm, "all", alpha=3.0, p_ada=0.8)

    @pytest.mark.parametrize("gfm", ["embed", "all"])
    @pytest.mark.parametrize("kind", ["paper", "resnet"])
    def test_formulas_of_the_compiled_kernels(self, kind, gfm):
        with torch.compiler.set_stance("force_eager"):
            compare_with_oracle(kind, "all", gfm, alpha=3.0, compile=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dfm", "gfm"), MODES)
def test_mode_updates_only_its_trainable_parameters(kind, dfm, gfm):
    learner = make_learner(make_gan(kind), dfm=dfm, gfm=gfm, alpha=1.0, ema=0.9)
    before = copy.deepcopy(learner.gan.state_dict())
    for number in range(3):
        learner.step(number)
    for after in (learner.gan.state_dict(), learner.weights()):
        for key, value in before.items():
            network, _, name = key.partition(".")
            if network == "generator":
                is_tuned = oracle.is_tuned_in_generator(name, gfm)
            else:
                is_tuned = oracle.is_tuned_in_discriminator(name, dfm)
            if not is_tuned:
                assert torch.equal(after[key], value), key
            elif value.numel() > 1 and (value.dim() > 1 or name.endswith((".u", ".v", "_mean"))):
                assert not torch.equal(after[key], value), key


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ema", [0.0, 0.9])
@pytest.mark.parametrize("gfm", ["embed", "linear"])
def test_only_embed_leaves_source_images_bit_identical(kind, ema, gfm):
    def draw(classes):
        return next(generate(learner.sampler, torch.tensor(classes), 8, 0, Placement()))[0]

    learner = make_learner(make_gan(kind), dfm="all", gfm=gfm, alpha=1.0, ema=ema)
    sources, targets = draw(SOURCES), draw(TARGETS)
    for number in range(3):
        learner.step(number)
    assert torch.equal(draw(SOURCES), sources) == (gfm == "embed")
    assert not torch.equal(draw(TARGETS), targets)


def test_generator_steps_once_in_g_every():
    learner = make_learner(make_gan("resnet"), g_every=3)
    moved = []
    for number in range(7):
        before = learner.gan.generator.constant.clone()
        learner.step(number)
        moved.append(not torch.equal(before, learner.gan.generator.constant))
    assert moved == [True, False, False, True, False, False, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dfm", "gfm"), [("all", "embed"), ("all", "all"), ("linear", "embed")])
def test_steps_with_a_shared_generator_pass_get_their_own_images(kind, dfm, gfm):
    settings = {"dfm": dfm, "gfm": gfm, "g_every": 7, "lr": 1e-4}
    learners = [make_learner(make_gan(kind), **settings) for _ in range(2)]
    assert (learners[0].shared_pass_steps == 1) == ((kind, gfm) == ("biggan", "all"))
    learners[1].shared_pass_steps = 1
    d_inputs = [], []
    for learner, calls in zip(learners, d_inputs, strict=True):
        learner.gan.discriminator.register_forward_pre_hook(lambda _, x, to=calls: to.append(x))
        assert [learner.run_steps(start, 9) for start in (0, 5, 7)] == [5, 7, 9]
    assert_close(d_inputs[0][:8], d_inputs[1][:8], rtol=0, atol=1e-4)
    assert not torch.equal(d_inputs[0][1][1], d_inputs[0][2][1])


def test_frozen_kernel_cache_is_invalidated_by_loading_weights():
    frozen, other = (Conv(4, 6, 3, spectral=True).requires_grad_(False) for _ in range(2))
    assert frozen.get_kernel() is frozen.get_kernel()
    frozen.load_state_dict(other.state_dict())
    assert torch.equal(frozen.get_kernel(), other.get_kernel())


def test_saved_generator_is_the_moving_average():
    learner = make_learner(make_gan("resnet"), ema=0.15)
    expected = torch.zeros(())
    for number, decay in enumerate([0, 0.1, 0.15, 0.15]):
        learner.step(number)
        expected = decay * expected + (1 - decay) * learner.gan.generator.constant
    assert_close(learner.weights()["generator.constant"], expected, rtol=0, atol=1e-6)
    assert not torch.equal(learner.weights()["generator.constant"], learner.gan.generator.constant)


def test_power_iteration_matches_torch():
    actual = Conv(4, 6, 3, spectral=True)
    reference = oracle.create_conv(4, 6, 3, spectral=True)
    with torch.no_grad():
        reference.weight_orig.copy_(actual.weight.normal_())
        reference.weight_u.copy_(actual.u)
    actual.run_power_iteration()
    reference(torch.zeros(1, 4, 3, 3))
    assert_close(actual.get_kernel(), reference.weight)


def test_bf16_losses_match_fp32():
    losses = []
    for precision in ("fp32", "bf16"):
        learner = make_learner(make_gan("resnet"), alpha=1.0, precision=precision)
        losses.append(learner.compute_gradients(learner.draw_batch(0), update_g=True))
    assert losses[0] != losses[1]
    assert_close(losses[0], losses[1], rtol=0.01, atol=0)
