"""Adam, implemented with torch's fused kernel.

torch.optim calls the same kernel, but its first use imports the compiler, which adds over 100 MiB
to every job, and its Python overhead exceeds the arithmetic of a head's step.
"""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

type Group = tuple[Iterable[Tensor], float]
"""Parameters and their learning rate."""


def to_rate(factor: float) -> Tensor:
    """Return a learning rate `factor` as a tensor, which can change between replays of a graph."""
    return torch.tensor(factor, dtype=torch.float64)


class Adam:
    """The Adam optimiser. Its state is updated in place, so a CUDA graph can replay a step."""

    def __init__(self, *groups: Group, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        parameter_lists = [list(parameters) for parameters, _ in groups]
        spans = pairwise(accumulate(map(len, parameter_lists), initial=0))
        self._group_lrs = [(slice(*span), lr) for span, (_, lr) in zip(spans, groups, strict=True)]
        self._betas = betas
        self.parameters = [parameter for group in parameter_lists for parameter in group]
        self.moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.square_moments = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.updates = self.parameters[0].new_zeros((), dtype=torch.float32)

    def step(self, rate: float | Tensor = 1.0) -> None:
        """Apply and clear every parameter's gradient, with the learning rates scaled by `rate`."""
        with torch.no_grad():
            self.apply_gradients([parameter.grad for parameter in self.parameters], rate)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        """Discard every parameter's gradient."""
        for parameter in self.parameters:
            parameter.grad = None

    def apply_gradients(self, gradients: list[Any], rate: float | Tensor = 1.0) -> None:
        """Update the parameters with `gradients`, with the learning rates scaled by `rate`."""
        if isinstance(rate, Tensor) and rate.is_cuda:
            rate = rate.float()  # the CUDA kernel takes no other dtype
        self.updates.add_(1)
        for span, lr in self._group_lrs:
            if parameters := self.parameters[span]:
                torch._fused_adam_(
                    parameters,
                    gradients[span],
                    self.moments[span],
                    self.square_moments[span],
                    [],
                    [self.updates] * len(parameters),
                    lr=lr * rate,
                    beta1=self._betas[0],
                    beta2=self._betas[1],
                    eps=1e-8,
                    weight_decay=0.0,
                    amsgrad=False,
                    maximize=False,
                )

    def state_dict(self) -> dict[str, Any]:
        """Return the state in the layout of torch.optim.Adam."""
        pairs = zip(self.moments, self.square_moments, strict=True)
        states = ({"step": self.updates, "exp_avg": m, "exp_avg_sq": v} for m, v in pairs)
        return {"state": dict(enumerate(states))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Copy `state`, from this class or torch.optim.Adam, into the existing tensors."""
        for index, tensors in self.state_dict()["state"].items():
            for name, tensor in tensors.items():
                tensor.copy_(state["state"][index][name])
