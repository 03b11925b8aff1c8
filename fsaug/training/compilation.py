"""Compile the parts of a training step for a GPU, with eager execution as the fallback."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fsaug.models.fallback import warn_of_fallback

MAX_VARIANT_COUNT = 64
"""The number of times that one function may be compiled for other shapes or frozen parameters."""


@cache
def compile_function[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Return `function` compiled, or eager from the first compilation that fails.

    Networks are passed as arguments, so later trials find the code in torch's cache on disk.
    """
    from torch._dynamo import config as dynamo_config
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch._functorch import config as autograd_config

    # Without `deterministic`, the order of a reduction is selected by timing the alternatives.
    options: dict[str, Any] = {"deterministic": True}
    compiled = torch.compile(function, dynamic=False, fullgraph=True, options=options)
    has_failed = False

    # Compiling the backward pass with the forward pass makes its failure catchable here.
    @autograd_config.patch(force_non_lazy_backward_lowering=True)
    @dynamo_config.patch(recompile_limit=MAX_VARIANT_COUNT)
    def call_compiled(*arguments: Any) -> Result:
        nonlocal has_failed
        if not has_failed:
            try:
                return compiled(*arguments)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                warn_of_fallback("torch.compile", error)
                has_failed = True
        return function(*arguments)

    return call_compiled
