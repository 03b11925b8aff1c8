"""The device and rank of a training process, and its shard of a global batch."""

import ctypes
import platform
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

type Precision = Literal["auto", "fp32", "bf16"]
"""The floating-point format of a network. "auto" is bf16 if the device supports it natively."""


@cache
def keep_freed_memory() -> None:
    """Configure glibc's allocator to keep freed buffers for the next step.

    By default it returns them to the operating system, and the resulting page faults take a tenth
    of a CPU step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)  # glibc's maximum


@dataclass(frozen=True)
class Placement:
    """The device of this process, and its rank among `world_size` data-parallel processes."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            keep_freed_memory()

    def get_shard_slice(self, count: int) -> slice:
        """Return this rank's slice of `count` items. Slices are contiguous and in rank order."""
        start, stop = (count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return slice(start, stop)

    def get_shard(self, batch: Tensor) -> Tensor:
        """Return this rank's rows of `batch`."""
        return batch[self.get_shard_slice(len(batch))]

    def replicate(self, module: nn.Module) -> nn.Module:
        """Wrap `module` in DistributedDataParallel if there are several ranks.

        Freeze parameters first: only those that require gradients now are synchronised.
        """
        if self.world_size == 1:
            return module
        replica = DistributedDataParallel(module)
        replica.forward_sync_buffers = False  # every rank computes the same buffers
        return replica

    def resolve_dtype(self, precision: Precision) -> torch.dtype:
        """Return the dtype that `precision` selects on this device."""
        use_bf16 = precision == "bf16" or (precision == "auto" and self._has_native_bf16())
        return torch.bfloat16 if use_bf16 else torch.float32

    def enable_autocast(self, precision: Precision) -> torch.autocast:
        """Return an autocast context that is enabled if `precision` resolves to bf16."""
        enabled = self.resolve_dtype(precision) == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    def _has_native_bf16(self) -> bool:
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported()
