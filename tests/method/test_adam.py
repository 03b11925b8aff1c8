"""Compare fsaug's Adam with torch.optim's, whose state layout format 1 checkpoints use."""

import copy

import pytest
import torch
from torch.testing import assert_close

from fsaug.training.adam import Adam
from fsaug.training.seeding import create_rng

RATES, BETAS = (0.1, 0.02, 0.003), (0.5, 0.9)


def set_random_gradients(groups, number):
    for index, parameter in enumerate(p for group in groups for p in group):
        parameter.grad = torch.empty_like(parameter).normal_(generator=create_rng(number, index))


@pytest.mark.parametrize("resume_step", [0, 3])
def test_adam_matches_torch_exactly_and_loads_its_state(resume_step):
    kernel = torch.ones(4, 3, 3, 3).to(memory_format=torch.channels_last)
    expected = [[kernel, torch.ones(4)], [], [torch.ones(5, 2)]]
    groups = [{"params": group} for group in expected]
    reference = torch.optim.Adam(groups, betas=BETAS, fused=True)
    for number in range(6):
        if number == resume_step:
            actual = copy.deepcopy(expected)
            adam = Adam(*zip(actual, RATES, strict=True), betas=BETAS)
            if number:
                adam.load_state_dict(reference.state_dict())
        rate = 1 - number / 10
        for group, lr in zip(reference.param_groups, RATES, strict=True):
            group["lr"] = lr * rate
        set_random_gradients(expected, number)
        reference.step()
        if number >= resume_step:
            set_random_gradients(actual, number)
            adam.step(rate)
    assert_close(actual, expected, rtol=0, atol=0)
    assert_close(adam.state_dict()["state"], reference.state_dict()["state"], rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in adam.parameters)
