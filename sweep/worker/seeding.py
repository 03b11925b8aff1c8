"""Seeding of the global generators of Python, NumPy and torch."""

import random
import sys
from collections.abc import Callable
from types import ModuleType


def seed_generators(seed: int) -> dict[str, Callable[[ModuleType], None]]:
    """Seed the imported generators. Return, by module name, the function that seeds each other."""
    functions: dict[str, Callable[[ModuleType], None]] = {
        "numpy.random": lambda module: module.seed(seed),
        "torch": lambda module: module.manual_seed(seed),
    }
    random.seed(seed)
    for name in [name for name in functions if name in sys.modules]:
        functions.pop(name)(sys.modules[name])
    return functions
