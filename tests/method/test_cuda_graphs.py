"""Check on the CPU that each learner's steps can be replayed, and resumed from any checkpoint.

Replaying recorded operators shows that no state is left in Python. Only test_cuda.py can show that
CUDA captures a step.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsaug.training import cuda_graphs
from fsaug.training.placement import Placement
from tests.method.learner_cases import LEARNERS, run_training


class FakeCudaGraph(TorchDispatchMode):
    """Repeats the recorded operators on the same memory, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # unlike a capture, recording has already run the operators
            return
        for func, args, kwargs, recorded in self.calls:
            result = func(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.fixture
def fake_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(cuda_graphs, "_get_capture_stream", mock.Mock())


def make_replaying_learner(name):
    learner = LEARNERS[name](Placement())
    learner.runner.enabled = True
    return learner


@pytest.mark.parametrize("name", LEARNERS)
def test_replayed_training_equals_eager_training(fake_cuda, name):
    expected, monitor = run_training(LEARNERS[name](Placement()))
    learner = make_replaying_learner(name)
    assert_close(run_training(learner)[0], expected, rtol=0, atol=0)
    assert max(graph.replay_count for graph, _ in learner.runner.graphs.values()) > 3
    assert_close(run_training(learner, monitor.checkpoints[12])[0], expected, rtol=0, atol=0)


def test_failed_capture_continues_eagerly(fake_cuda, monkeypatch, caplog):
    learner = make_replaying_learner("pretraining")

    def fail_capture(graph, stream):
        for parameter in learner.d_optimizer.parameters:  # a capture allocates but runs nothing
            parameter.grad = torch.full_like(parameter, torch.nan)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", fail_capture)
    expected = run_training(LEARNERS["pretraining"](Placement()))[0]
    assert_close(run_training(learner)[0], expected, rtol=0, atol=0)
    assert caplog.text.count("Continuing without CUDA graphs: operation not permitted") == 1


@pytest.mark.parametrize("name", ["pretraining", "frozen", "head"])
def test_evaluations_inside_a_multi_step_call_keep_their_steps_and_resume_exactly(name):
    schedule = {"steps": 17, "evaluate_every": 7}
    expected, monitor = run_training(LEARNERS[name](Placement()), **schedule)
    assert monitor.reported_steps == [7, 14, 17]
    assert len(monitor.checkpoints) < 17
    for checkpoint in monitor.checkpoints.values():
        actual, _ = run_training(LEARNERS[name](Placement()), checkpoint, **schedule)
        assert_close(actual, expected, rtol=0, atol=0)
