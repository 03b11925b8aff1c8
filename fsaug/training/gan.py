"""The GAN's training step, for pretraining and every fine-tuning mode."""

import copy
from collections.abc import Callable
from itertools import batched
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fsaug.models.discriminator import DiscriminatorMode
from fsaug.models.gan import Gan
from fsaug.models.generator import GeneratorMode
from fsaug.models.layers import GlobalBatchNorm, refresh_spectral_norms
from fsaug.training.adam import Adam
from fsaug.training.compilation import compile_function
from fsaug.training.cuda_graphs import CudaGraphRunner, CudaGraphSettings
from fsaug.training.gan_passes import (
    Conditions,
    compute_joint_losses,
    compute_separate_losses,
    extract_features,
    generate_images,
)
from fsaug.training.loop import Weights
from fsaug.training.placement import Placement, Precision
from fsaug.training.seeding import create_rng
from fsaug.transforms import apply_ada, draw_ada, to_float

Decay = Annotated[float, Field(ge=0, lt=1)]

MIN_COMPILED_CPU_WORK = 20_000_000
"""The steps × batch_size × g_width from which compiling saves more CPU time than it takes."""
MAX_STEPS_PER_CALL = 5
"""The most steps in one call of `run_steps`: a whole cycle at the paper's `g_every`."""
MAX_CPU_PASS_SIZE = 64 * 256
"""The most images × g_width in a shared pass of G on a CPU, where more only takes memory."""


class GanTraining(CudaGraphSettings):
    """The settings that pretraining and fine-tuning share."""

    steps: PositiveInt = 200_000
    batch_size: PositiveInt = 64  # over all ranks
    lr: PositiveFloat = 2e-4
    embedding_lr: PositiveFloat | None = None  # for G's class embeddings; lr if unset
    betas: tuple[Decay, Decay] = (0.0, 0.9)
    g_every: PositiveInt = 5  # D steps for each G step
    gamma: NonNegativeFloat = 100.0
    p_ada: float = Field(default=0.0, ge=0, le=1)
    ema: Decay = 0.0  # decay of G's moving average for each G step; 0 keeps none
    precision: Precision = "auto"
    compile: bool | Literal["auto"] = "auto"

    def should_compile(self, g_width: int, placement: Placement) -> bool:
        """Return whether to compile. It uses no timing, so a resumed trial decides the same."""
        is_cpu = placement.device.type == "cpu"
        if not is_cpu and placement.world_size > 1:
            return False
        if self.compile != "auto":
            return self.compile
        return is_cpu and self.steps * self.batch_size * g_width >= MIN_COMPILED_CPU_WORK


class Adaptation(BaseModel):
    """The settings that only fine-tuning changes. The defaults give pretraining."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    dfm: DiscriminatorMode = "all"
    gfm: GeneratorMode = "all"
    alpha: NonNegativeFloat = 0.0


class Batch(NamedTuple):
    """This rank's inputs of one step, on the device."""

    real: Tensor  # labelled rows, then as many unlabelled rows if alpha > 0
    labels: Tensor
    z: Tensor
    fake_transforms: Tensor | None


class GanLearner:
    """Trains a GAN. Each step updates D, and every `g_every`-th step also updates G."""

    def __init__(
        self,
        gan: Gan,
        settings: GanTraining,
        adaptation: Adaptation,
        images: Tensor,
        labels: Tensor,
        unlabelled: Tensor | None,
        seed: int,
        placement: Placement,
    ) -> None:
        """`images` and `unlabelled` are uint8. `unlabelled` is required if alpha > 0."""
        device = placement.device
        self.gan, self.labels = gan.to(device), labels.to(device)
        self.settings, self.seed, self.placement = settings, seed, placement
        generator, discriminator = gan.generator, gan.discriminator
        generator.set_mode(adaptation.gfm)
        discriminator.set_mode(adaptation.dfm)
        should_compile = settings.should_compile(gan.architecture.g_width, placement)
        generator.use_compiled_kernels(should_compile and device.type == "cpu")
        self.compiles_networks = should_compile and device.type != "cpu"
        self.shared_pass_steps = self._count_shared_pass_steps()
        self.average = copy.deepcopy(generator).eval() if settings.ema else None
        self.replicated_g = placement.replicate(generator)
        self.replicated_d = placement.replicate(discriminator)

        embeddings = [m.weight for m in generator.modules() if isinstance(m, nn.Embedding)]
        others = [p for p in _list_trainable(generator) if all(p is not e for e in embeddings)]
        groups = (embeddings, settings.embedding_lr or settings.lr), (others, settings.lr)
        self.g_optimizer = Adam(*groups, betas=settings.betas)
        self.d_optimizer = Adam((_list_trainable(discriminator), settings.lr), betas=settings.betas)
        optimizers = self.g_optimizer, self.d_optimizer
        self.runner = CudaGraphRunner(placement, *optimizers, enabled=settings.cuda_graphs)
        self.gamma = torch.tensor(settings.gamma).to(device)
        self.alpha = torch.tensor(adaptation.alpha).to(device) if adaptation.alpha else None

        pools = [images.to(device)]
        if adaptation.alpha:
            if unlabelled is None:
                raise ValueError(f"alpha = {adaptation.alpha} needs unlabelled images")
            pools.append(unlabelled.to(device))
        self.caches_features = adaptation.dfm != "all" and not settings.p_ada
        self.pools = [self._extract_pool(pool) for pool in pools] if self.caches_features else pools

    def _count_shared_pass_steps(self) -> int:
        """Return how many steps that do not update G can share one forward pass of it."""
        generator = self.gan.generator
        if generator.training and _list_batch_statistics(generator):  # they would mix the batches
            return 1
        if self.placement.device.type != "cpu":
            return MAX_STEPS_PER_CALL
        pass_size = self.settings.batch_size * self.gan.architecture.g_width
        return max(1, MAX_CPU_PASS_SIZE // pass_size)

    @torch.no_grad()
    def _extract_pool(self, images: Tensor) -> Tensor:
        extract = self.gan.discriminator.extract_features
        with self.placement.enable_autocast(self.settings.precision):
            return torch.cat([extract(to_float(part))[0] for part in images.split(128)])

    @property
    def sampler(self) -> nn.Module:
        """The generator to evaluate and save: the moving average if `ema` is set."""
        return self.gan.generator if self.average is None else self.average

    def _draw_inputs(self, number: int) -> list[Tensor]:
        """Return this rank's z, pool rows and ADA transforms for step `number`, on the host."""
        size, p_ada = self.settings.batch_size, self.settings.p_ada
        rng, shard = create_rng(self.seed, "batch", number), self.placement.get_shard_slice(size)
        z = torch.randn(size, *self.gan.generator.noise_shape, generator=rng)
        rows = [torch.randint(len(pool), (size,), generator=rng) for pool in self.pools]
        inputs = [z[shard], torch.stack(rows)[:, shard]]
        if p_ada:  # for the generated images, then for each pool
            side = self.pools[0].shape[-1]
            transforms = [draw_ada(size, p_ada, side, rng) for _ in range(1 + len(rows))]
            inputs.append(torch.stack(transforms)[:, shard])
        return inputs

    def _load_batch(self, z: Tensor, rows: Tensor, transforms: Tensor | None = None) -> Batch:
        real = torch.cat([pool[indices] for pool, indices in zip(self.pools, rows, strict=True)])
        if not self.caches_features:
            real = to_float(real)
        if transforms is None:
            return Batch(real, self.labels[rows[0]], z, None)
        real = apply_ada(real, transforms[1:].flatten(0, 1))
        return Batch(real, self.labels[rows[0]], z, transforms[0])

    def draw_batch(self, number: int) -> Batch:
        """Return this rank's shard of the batch of step `number`."""
        return self._load_batch(*(x.to(self.placement.device) for x in self._draw_inputs(number)))

    def _call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return (compile_function(function) if self.compiles_networks else function)(*arguments)

    @torch.no_grad()
    def _generate_shared(self, batches: tuple[Batch, ...]) -> tuple[Tensor, ...]:
        """Return the generated images of each batch, or their features under a frozen backbone."""
        z, labels = torch.cat([b.z for b in batches]), torch.cat([b.labels for b in batches])
        with self.placement.enable_autocast(self.settings.precision):
            fake = self._call(generate_images, self.gan.generator, z, labels)
            if self.caches_features:
                fake = self._call(extract_features, self.gan.discriminator, fake)
        return fake.chunk(len(batches))

    def compute_gradients(
        self, batch: Batch, update_g: bool, fake: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Set the trainable parameters' gradients, and return D's loss and G's.

        The authors update G and then show D the images from before that update. So both losses
        use the same images and the same D.
        """
        if fake is None:
            with self.placement.enable_autocast(self.settings.precision):
                fake = self._call(generate_images, self.replicated_g, batch.z, batch.labels)
        if batch.fake_transforms is not None:
            fake = apply_ada(fake, batch.fake_transforms)
        d_input = fake.detach().requires_grad_(update_g)
        compute = compute_separate_losses if self.compiles_networks else compute_joint_losses
        with self.placement.enable_autocast(self.settings.precision):
            conditions = Conditions(batch.labels, batch.z, self.gamma, self.alpha)
            d_loss, g_loss = compute(self.replicated_d, batch.real, d_input, conditions)
        if g_loss is not None:
            is_joint = not self.compiles_networks
            (gradient,) = torch.autograd.grad(g_loss, d_input, retain_graph=is_joint)
            (fake * gradient).sum().backward()  # fake.backward(gradient) would import sympy
        d_loss.backward(inputs=self.d_optimizer.parameters)
        return d_loss, g_loss

    def _train_step(self, batch: Batch, update_g: bool, fake: Tensor | None = None) -> None:
        self.compute_gradients(batch, update_g, fake)
        self.d_optimizer.step()
        self._call(refresh_spectral_norms, self.gan.discriminator)
        if update_g:
            self.g_optimizer.step()
            self._call(refresh_spectral_norms, self.gan.generator)

    def _train_steps(self, update_g: bool, *inputs: Tensor) -> None:
        """Run a step for each row of `inputs`. Only the first step can update G."""
        batches = [self._load_batch(*step_inputs) for step_inputs in zip(*inputs, strict=True)]
        if update_g:
            self._train_step(batches.pop(0), update_g=True)
        for group in batched(batches, self.shared_pass_steps):
            for batch, fake in zip(group, self._generate_shared(group), strict=True):
                self._train_step(batch, update_g=False, fake=fake)

    def run_steps(self, start: int, limit: int) -> int:
        """Run the steps from `start` to at most the end of its cycle, and return the next step."""
        update_count, offset = divmod(start, self.settings.g_every)
        stop = min(limit, start - offset + self.settings.g_every, start + MAX_STEPS_PER_CALL)
        inputs = zip(*map(self._draw_inputs, range(start, stop)), strict=True)
        self.runner.run(self._train_steps, offset == 0, *map(torch.stack, inputs))
        if offset == 0 and self.average is not None:
            # The decay starts low, or the initial weights would persist in the average.
            decay = min(self.settings.ema, update_count / (update_count + 9))
            _update_average(self.average, self.gan.generator, decay)
        return stop

    def step(self, number: int) -> None:
        """Run step `number` alone."""
        self.run_steps(number, number + 1)

    def weights(self) -> Weights:  # fixed name
        """Return the GAN's state dict, with `sampler` as its generator."""
        sampler = {f"generator.{name}": value for name, value in self.sampler.state_dict().items()}
        return {**self.gan.state_dict(), **sampler}

    def _get_stateful_parts(self) -> dict[str, Any]:
        parts = {"gan": self.gan, "g_adam": self.g_optimizer, "d_adam": self.d_optimizer}
        return parts if self.average is None else {**parts, "average": self.average}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the networks, the optimisers and the moving average."""
        return {name: part.state_dict() for name, part in self._get_stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        self.runner.reset()  # the cached kernels of frozen layers are computed again
        for name, part in self._get_stateful_parts().items():
            part.load_state_dict(state[name])


def _list_trainable(network: nn.Module) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _list_batch_statistics(network: nn.Module) -> list[Tensor]:
    norms = [module for module in network.modules() if isinstance(module, GlobalBatchNorm)]
    return [b for norm in norms for b in norm.buffers() if b.is_floating_point()]


@torch.no_grad()
def _update_average(average: nn.Module, current: nn.Module, decay: float) -> None:
    averages, values = (_list_batch_statistics(n) + _list_trainable(n) for n in (average, current))
    torch._foreach_lerp_(averages, values, 1 - decay)
    refresh_spectral_norms(average)
