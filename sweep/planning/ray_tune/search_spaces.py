"""Present any space to a searcher as a flat space of simple domains, and read its proposals."""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

from ray import tune
from ray.tune.search.sample import (
    Categorical,
    Domain,
    Function,
    Integer,
    LogUniform,
    Normal,
    Quantized,
)

from sweep.planning.ray_tune.spaces import Space, has_sampler, list_children, map_children

_MIN_QUANTILE = 1e-6


def _translate_domain(domain: Domain) -> tuple[Domain, Callable[[Any], Any] | None]:
    """Return the domain that a searcher gets, and the conversion of its proposal if it needs one.

    Optuna refuses a normal distribution, drops the step of a logarithmic one, and counts an
    integer's steps from the lower bound, where Tune draws multiples of the step.
    """
    if isinstance(domain, Categorical):
        if not has_sampler(domain.categories):
            return domain, None
        return tune.choice(range(len(domain.categories))), domain.categories.__getitem__
    sampler: Any = domain.get_sampler()
    step: Any = None
    if isinstance(sampler, Quantized):
        step, sampler = sampler.q, sampler.sampler

    def round_to_step(value: float) -> float:
        return float(round(value / step) * step) if step else value

    if isinstance(sampler, Normal):
        inverse_cdf = NormalDist(sampler.mean, sampler.sd).inv_cdf
        quantiles = tune.uniform(_MIN_QUANTILE, 1 - _MIN_QUANTILE)
        return quantiles, lambda quantile: round_to_step(inverse_cdf(quantile))
    bounds: Any = domain
    is_logarithmic = isinstance(sampler, LogUniform)
    if step and isinstance(domain, Integer):
        factory = tune.lograndint if is_logarithmic else tune.randint
        if step == 1:
            return factory(bounds.lower, bounds.upper), None
        if is_logarithmic or bounds.lower % step:
            indices = factory(math.ceil(bounds.lower / step), bounds.upper // step + 1)
            return indices, lambda index: index * step
    elif step and is_logarithmic:
        return tune.loguniform(bounds.lower, bounds.upper), round_to_step
    return domain, None


def _iter_domains(name: str, value: Any) -> Iterator[tuple[str, Domain]]:
    """Yield the domains in `value` that a searcher proposes, each with a dotted name."""
    if isinstance(value, Domain) and not isinstance(value, Function):
        yield name, value
    for key, item in list_children(value.categories if isinstance(value, Categorical) else value):
        yield from _iter_domains(f"{name}.{key}", item)


class SearchSpace:
    """The flat form of a space. A proposal for a category that is not chosen is ignored.

    Attributes:
        domains: The domains that the searcher gets.
        conversions: For some of them, the function from a proposal to the parameter's value.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self.domains: dict[str, Domain] = {}
        self.conversions: dict[str, Callable[[Any], Any]] = {}
        for name, entry in space.items():
            for inner_name, domain in _iter_domains(name, entry):
                self.domains[inner_name], conversion = _translate_domain(domain)
                if conversion:
                    self.conversions[inner_name] = conversion

    def read_proposal(self, proposal: dict[str, Any]) -> Space:
        """Return the parameters that `proposal` stands for. `sample_from` domains remain."""

        def read_value(name: str, value: Any) -> Any:
            if not isinstance(value, Domain) or name not in proposal:
                return map_children(value, lambda key, item: read_value(f"{name}.{key}", item))
            if name not in self.conversions:
                return proposal[name]
            return read_value(f"{name}.{proposal[name]}", self.conversions[name](proposal[name]))

        values = {name: read_value(name, entry) for name, entry in self._space.items()}
        return values | {name: proposal[name] for name in proposal if name not in self.domains}
