"""Replay training steps as CUDA graphs, so that Python does not launch their small kernels."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fsaug.models.fallback import warn_of_fallback
from fsaug.training.adam import Adam
from fsaug.training.placement import Placement

WARM_UP_CALLS = 2
"""The number of eager calls before a capture, in which libraries compile and select kernels."""


class CudaGraphSettings(BaseModel):
    """The setting that every learner has for its `CudaGraphRunner`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # The default is not part of a trial's id.
    cuda_graphs: bool = Field(default=False, exclude_if=lambda enabled: not enabled)


@cache
def _create_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the current stream, or one fixed other in place of the default, which cannot capture.

    A graph uses the cuBLAS workspace of that stream, so graphs that overlap must not share one.
    """
    stream = torch.cuda.current_stream(device)
    return _create_side_stream(device) if stream == torch.cuda.default_stream(device) else stream


def _call_deterministically(function: Callable[..., None], inputs: list[Any]) -> None:
    """Restrict cuDNN to deterministic kernels, so that a resumed trial equals a whole one."""
    cudnn = torch.backends.cudnn
    was_deterministic, cudnn.deterministic = cudnn.deterministic, True
    try:
        function(*inputs)
    finally:
        cudnn.deterministic = was_deterministic


class CudaGraphRunner:
    """Runs a learner's steps: on one GPU as replays of CUDA graphs, and elsewhere eagerly.

    If a capture fails, it clears the gradients of `optimizers`, logs a warning and runs eagerly.
    """

    def __init__(self, placement: Placement, *optimizers: Adam, enabled: bool) -> None:
        self._device, self._optimizers = placement.device, optimizers
        # DistributedDataParallel's hooks run in Python, which a replay would skip.
        self.enabled = enabled and placement.device.type == "cuda" and placement.world_size == 1
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any]]] = {}
        self._call_counts: Counter[Hashable] = Counter()

    def reset(self) -> None:
        """Discard the graphs. Call it when a tensor that they read may have been reallocated."""
        self.graphs.clear()
        self._call_counts.clear()

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function` with `arguments`, whose tensors are copied from the host to the device.

        There is one graph for each combination of tensor shapes and other arguments. A replay runs
        only kernels, so `function` must be the same in every call, and must keep its state in
        tensors that it updates in place.
        """
        if not self.enabled:
            _call_deterministically(function, self._copy_to_device(arguments))
            return
        key = tuple(each.shape if isinstance(each, Tensor) else each for each in arguments)
        self._call_counts[key] += 1
        if self._call_counts[key] == WARM_UP_CALLS + 1:
            self._capture(function, key, self._copy_to_device(arguments))
        if key in self.graphs:
            graph, inputs = self.graphs[key]
            for graph_input, argument in zip(inputs, arguments, strict=True):
                if isinstance(argument, Tensor):
                    graph_input.copy_(argument.pin_memory(), non_blocking=True)
            graph.replay()
            return
        stream = _get_capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            _call_deterministically(function, self._copy_to_device(arguments))
        torch.cuda.current_stream().wait_stream(stream)

    def _copy_to_device(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            each.to(self._device, non_blocking=True) if isinstance(each, Tensor) else each
            for each in arguments
        ]

    def _capture(self, function: Callable[..., None], key: Hashable, inputs: list[Any]) -> None:
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        gc.disable()  # destroying another graph would invalidate this capture
        try:
            # The outer context restores the current stream, which a failed capture does not.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                _call_deterministically(function, inputs)
            self.graphs[key] = graph, inputs
        except RuntimeError as error:
            warn_of_fallback("CUDA graphs", error.__context__ or error)
            self.enabled = False
            for optimizer in self._optimizers:
                optimizer.clear_gradients()
        finally:
            gc.enable()
