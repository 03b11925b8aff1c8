"""Random number generators derived from a seed and a purpose.

No random state is carried between steps, so a resumed run draws the same values as an uninterrupted
one. Values are drawn on the CPU for the global batch, so they do not depend on the device or the
rank count.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 63-bit seed that is a hash of `seed` and `purpose`."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def create_rng(seed: int, *purpose: str | int) -> torch.Generator:
    """Return a CPU generator seeded with `derive_seed(seed, *purpose)`."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


def shuffle_rows(rows: torch.Tensor, seed: int, *purpose: str | int) -> torch.Tensor:
    """Return `rows` in a random order that depends only on `seed` and `purpose`."""
    return rows[torch.randperm(len(rows), generator=create_rng(seed, *purpose))]


@contextmanager
def seed_initialisation(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the global generator, which initialises torch.nn modules, and restore it on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initialise", *purpose))
        yield
