"""The compiled kernels, and when compiling and bf16 are chosen."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fsaug.models import compiled_kernels, layers
from fsaug.stages.common.scorers import resolve_scoring_precision
from fsaug.stages.finetune import FinetuneParams
from fsaug.training.compilation import compile_function
from fsaug.training.gan import GanTraining
from fsaug.training.placement import Placement
from fsaug.training.seeding import create_rng
from tests.method.learner_cases import LEARNERS, run_training
from tests.method.model_factories import make_gan, make_learner

WITHOUT_COMPILER = """
from torch.testing import assert_close
from tests.method.model_factories import make_gan, make_learner
learners = [make_learner(make_gan("paper"), compile=choice) for choice in (True, False)]
for learner in learners:
    learner.step(0)
assert_close(*(learner.weights() for learner in learners), rtol=0, atol=0)
"""


def compute_pre_activation(x, style, residual):
    scale, shift = style[:, :, None, None].chunk(2, dim=1)
    y = torch.nn.functional.instance_norm(x.float()) * (1 + scale) + shift
    return y if residual is None else y + residual


def compute_plain_activation(x, style, residual):
    return compute_pre_activation(x, style, residual).relu().to(x.dtype)


@pytest.mark.parametrize("has_residual", [False, True])
def test_compiled_kernels_serve_every_shape(has_residual):
    rng, ones = create_rng(0), torch.ones(2, 2, 2, 2, dtype=torch.bfloat16)
    assert compiled_kernels.activate(ones, None, ones if has_residual else None) is not None
    for shape in [(2, 2, 2, 2), (3, 5, 4, 4), (64, 64, 8, 8), (256, 16, 32, 32), (4, 1024, 4, 4)]:
        x, gradient, residual = (torch.randn(shape, generator=rng).bfloat16() for _ in range(3))
        style = torch.randn(shape[0], 2 * shape[1], generator=rng)
        arguments, outputs = (x, style, residual if has_residual else None), []
        # Within rounding of zero, either gradient of the ReLU is correct.
        gradient[compute_pre_activation(*arguments).abs() < 1e-5] = 0
        inputs = [each.requires_grad_() for each in arguments if each is not None]
        with torch.compiler.set_stance("fail_on_recompile"):
            for activation in (compiled_kernels.activate, compute_plain_activation):
                y = activation(*arguments)
                outputs.append((y, *torch.autograd.grad(y, inputs, gradient)))
        assert_close(*outputs, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize(("dfm", "gfm"), [("all", "all"), ("linear", "embed")])
def test_resume_from_any_checkpoint_is_bit_identical_with_compiled_kernels(dfm, gfm):
    settings = {"dfm": dfm, "gfm": gfm, "g_every": 7, "precision": "bf16", "compile": True}

    def run(checkpoint=None):
        learner = make_learner(make_gan("paper"), alpha=1.0, **settings)
        return run_training(learner, checkpoint, steps=9, evaluate_every=3)

    expected, monitor = run()
    for step in (3, 6, 7):
        assert_close(run(monitor.checkpoints[step])[0], expected, rtol=0, atol=0)


def run_gpu_code_path(monkeypatch, name, backend):
    """Train on the CPU with the GPU's layers, compiled by `backend`. Return the Adam moments."""
    compile_function.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(layers, "use_cpu_kernels", lambda tensor: False)
        patch.setattr(torch, "compile", partial(compile_with_backend, torch.compile, backend))
        learner = LEARNERS[name](Placement(), precision="fp32", lr=1e-7)
        learner.compiles_networks = backend is not None
        learner.run_steps(0, 2)
    compile_function.cache_clear()
    optimizers = learner.g_optimizer, learner.d_optimizer
    return [torch.cat([moment.flatten() for moment in each.moments]) for each in optimizers]


def compile_with_backend(torch_compile, backend, function, options, **settings):
    return torch_compile(function, backend=backend, **settings)


def test_gpu_code_path_traces_whole_and_keeps_its_gradients(monkeypatch, caplog):
    expected, actual = (run_gpu_code_path(monkeypatch, "frozen", b) for b in (None, "aot_eager"))
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert "Continuing without" not in caplog.text


def test_gpu_code_path_continues_eagerly_if_compilation_fails(monkeypatch, caplog):
    def fail_compilation(graph, inputs):
        raise OSError("no compiler")

    backends = None, fail_compilation
    expected, actual = (run_gpu_code_path(monkeypatch, "pretraining", b) for b in backends)
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert "Continuing without torch.compile" in caplog.text


def test_training_without_a_compiler_continues_eagerly(tmp_path, pytestconfig):
    changes = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILER],
        env=os.environ | changes,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Continuing without torch.compile") == 1


def test_auto_compiles_only_long_trials_on_a_cpu():
    cpu, cuda = Placement(), Placement(torch.device("cuda"))
    assert GanTraining().should_compile(256, cpu) and FinetuneParams().should_compile(256, cpu)
    assert not GanTraining(steps=700, batch_size=16).should_compile(64, cpu)
    assert not GanTraining(compile=False).should_compile(256, cpu)
    assert not GanTraining().should_compile(256, cuda)
    assert GanTraining(compile=True).should_compile(256, cuda)
    assert not GanTraining(compile=True).should_compile(256, Placement(cuda.device, world_size=2))


def test_published_extractors_get_bf16_only_when_asked():
    assert resolve_scoring_precision("inception", "auto") == "fp32"
    assert resolve_scoring_precision("timm:resnet18", "bf16") == "bf16"
    assert resolve_scoring_precision("classifier", "auto") == "auto"
