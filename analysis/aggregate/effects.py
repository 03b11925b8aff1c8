"""The effect of each swept parameter on the selection metric, apart from the others' effects.

Seeds share the points of a random search, so a parameter that does nothing is correlated with the
others in the same way on every seed. Agreement between seeds is therefore no evidence of an effect,
except on a complete grid. Elsewhere, an additive model separates the parameters, and the distinct
points are the unit of its test.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from analysis import statistics
from analysis.aggregate.groups import Sweep
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.values import assign_levels, merge_names, to_finite_float
from analysis.formatting import format_value
from analysis.records import Seed, Trial

type _Array = NDArray[np.float64]
type _Labels = NDArray[np.intp]

_MAX_DEGREE, _MAX_MODEL_COLUMN_COUNT = 6, 400


@dataclass
class ParameterLevel:
    """The trials that have one value, or one range of values, of a parameter."""

    trials: list[Trial] = field(default_factory=list)
    offsets: dict[Seed, list[float]] = field(default_factory=dict)
    """By seed, each trial's metric minus its sweep's mean and the other parameters' effects."""


@dataclass
class ParameterEffect:
    """The levels of one parameter by label, and the test of whether the metric depends on it."""

    levels: dict[str, ParameterLevel]
    is_grid: bool = False
    """Whether the trials have every combination of values equally often."""
    p_value: float = math.nan
    """After Holm's correction over the parameters; NaN if there are too few trials."""


def compute_effects(
    index: StudyIndex, sweeps: Sequence[Sweep], metric: str, in_percent: bool
) -> dict[str, ParameterEffect]:
    """Return the effect on `metric` of each parameter that has several values in `sweeps`.

    If `in_percent`, each offset is a percentage of its sweep's mean.
    """
    all_trials = [trial for sweep in sweeps for trial in sweep.trials]
    blocks = list(_iter_blocks(index, sweeps, metric, in_percent))
    trials = [trial for block_trials, _ in blocks for trial in block_trials]
    effects, labels = {}, {}
    for name in merge_names(trial.point for trial in trials):
        level_labels = assign_levels(t.point[name] for t in all_trials if name in t.point)
        levels = {label: ParameterLevel() for label in level_labels.values()}
        for trial in (trial for trial in all_trials if name in trial.point):
            levels[level_labels[format_value(trial.point[name])]].trials.append(trial)
        if len(levels) > 1:
            effects[name], labels[name] = ParameterEffect(levels), level_labels
    if not effects:
        return {}
    scale = statistics.compute_scale(np.concatenate([values for _, values in blocks]))
    is_grid = _is_complete_grid(all_trials, list(effects))
    model = _AdditiveModel(trials, [values / scale for _, values in blocks], list(effects), is_grid)
    p_values = statistics.adjust_p_values_holm(list(map(model.test_parameter, effects)))
    for (name, effect), p_value in zip(effects.items(), p_values.tolist(), strict=True):
        effect.is_grid, effect.p_value = is_grid, p_value
        for trial, offset in zip(trials, model.compute_offsets(name).tolist(), strict=True):
            if name in trial.point and math.isfinite(offset * scale):
                level = effect.levels[labels[name][format_value(trial.point[name])]]
                level.offsets.setdefault(trial.seed, []).append(offset * scale)
    return effects


def _iter_blocks(
    index: StudyIndex, sweeps: Sequence[Sweep], metric: str, in_percent: bool
) -> Iterator[tuple[list[Trial], _Array]]:
    """Yield two or more trials of one sweep and one instrument, with their values."""
    for sweep in sweeps:
        by_instrument: dict[Any, list[Trial]] = defaultdict(list)
        for trial in sweep.trials:
            if not math.isnan(to_finite_float(trial.metrics.get(metric))):
                by_instrument[index.get_instrument(trial, metric)].append(trial)
        for trials in by_instrument.values():
            values = np.array([trial.metrics[metric] for trial in trials], dtype=float)
            unit = abs(statistics.compute_mean(values.tolist())) / 100 if in_percent else 1
            if len(trials) > 1 and unit > 0:
                yield trials, values / unit


def _is_complete_grid(trials: Sequence[Trial], names: Sequence[str]) -> bool:
    counts = Counter(tuple(repr(trial.point.get(name)) for name in names) for trial in trials)
    grid_size = math.prod(len(set(values)) for values in zip(*counts, strict=True))
    return len(counts) == grid_size and len(set(counts.values())) == 1


def _index_values(values: Sequence[Any]) -> _Labels:
    """Return the index of each of the hashable `values` among the distinct ones."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return np.array([indices[value] for value in values], dtype=np.intp)


def _average_rows(rows: _Array, labels: _Labels) -> _Array:
    """Return the mean of the `rows` with each of the consecutive `labels`."""
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, rows)
    return sums / np.bincount(labels)[:, None]


def _rank_values(values: _Array) -> _Array:
    """Return the quantile of each of `values` among them. Ties share one."""
    ordered = np.sort(values)
    positions = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    return positions / (2 * len(values))


def _encode_parameter(values: list[Any], codes: _Labels, degree: int) -> _Array:
    """Return a parameter's model columns: a polynomial of many numbers, else one per value."""
    numbers, level_count = np.array(list(map(to_finite_float, values))), int(codes.max()) + 1
    if np.isnan(numbers).any() or level_count <= degree + 1:
        indicators = codes[:, None] == np.arange(1, min(level_count, _MAX_MODEL_COLUMN_COUNT))
        return np.asarray(indicators, dtype=float)
    is_logarithmic = (
        numbers.min() > 0
        and numbers.max() / 30 > numbers.min()
        and (np.median(numbers) < numbers.max() / 4)
    )
    x = np.log(numbers) if is_logarithmic else numbers / statistics.compute_scale(numbers)
    x = 2 * (x - x.min()) / (np.ptp(x) or 1) - 1
    return np.asarray(np.polynomial.chebyshev.chebvander(x, degree)[:, 1:], dtype=float)


def _fit_least_squares(columns: _Array, values: _Array) -> tuple[_Array, float, int]:
    """Return the coefficients, the residual sum of squares and the rank, with an intercept."""
    design = np.column_stack([columns, np.ones(len(values))])
    coefficients, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-9)
    return coefficients[:-1], float(((values - design @ coefficients) ** 2).sum()), int(rank)


class _AdditiveModel:
    """A metric as the sum of a constant for each block and a function of each parameter."""

    def __init__(
        self, trials: list[Trial], blocks: list[_Array], names: list[str], is_grid: bool
    ) -> None:
        self._blocks = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))
        self._seeds = _index_values([trial.seed for trial in trials])
        values = {name: [trial.point.get(name) for trial in trials] for name in names}
        self._codes = {name: _index_values(list(map(repr, values[name]))) for name in names}
        self._points = _index_values(
            list(zip(*(c.tolist() for c in self._codes.values()), strict=True))
        )
        self._offsets = self._centre(np.concatenate(blocks)[:, None])[:, 0]
        self._is_grid, point_count = is_grid, int(self._points.max()) + 1
        degree = min(max(point_count // (2 * len(names)) - 1, 1), _MAX_DEGREE)
        columns = [_encode_parameter(values[name], self._codes[name], degree) for name in names]
        self._owners = np.repeat(names, [part.shape[1] for part in columns])
        design = np.hstack(columns)
        self._columns = self._centre(design)
        self._coefficients = _fit_least_squares(self._columns, self._offsets)[0]
        # A block that lacks some points has a shifted mean, which the model can estimate.
        self._shifts = design - self._columns - _average_rows(design, self._points).mean(axis=0)
        # Ranks keep a few diverged trials from deciding the test.
        ranks = np.concatenate(list(map(_rank_values, blocks)))[:, None] - 0.5
        self._point_ranks = _average_rows(ranks, self._points)[:, 0]
        self._point_columns = _average_rows(self._columns, self._points)

    def _centre(self, rows: _Array) -> _Array:
        return rows - _average_rows(rows, self._blocks)[self._blocks]

    def compute_offsets(self, name: str) -> _Array:
        """Return each trial's offset from its block's mean, without other parameters' effects."""
        is_other = self._owners != name
        corrections = np.where(is_other, -self._columns, self._shifts)
        return self._offsets + corrections @ self._coefficients

    def test_parameter(self, name: str) -> float:
        """Return the p-value of the F-test of parameter `name`, or NaN without enough trials."""
        seed_count, level_count = int(self._seeds.max()) + 1, int(self._codes[name].max()) + 1
        cells = self._seeds * level_count + self._codes[name]
        if self._is_grid:
            size, shape = seed_count * level_count, (seed_count, level_count)
            counts = np.bincount(cells, minlength=size).reshape(shape)
            sums = np.bincount(cells, self.compute_offsets(name), minlength=size).reshape(shape)
            if (is_complete := counts.all(axis=1)).sum() >= min(seed_count, 2):
                return _test_over_seeds(sums[is_complete] / counts[is_complete])
        other_columns = self._point_columns[:, self._owners != name]
        _, error, rank = _fit_least_squares(self._point_columns, self._point_ranks)
        _, reduced_error, reduced_rank = _fit_least_squares(other_columns, self._point_ranks)
        freedom, error_freedom = rank - reduced_rank, len(self._point_ranks) - rank
        if min(freedom, error_freedom) < 1:
            return math.nan
        # The spacing of ranks is a floor on the noise, which an exact fit of a few would hide.
        variance = max(error / error_freedom, 1 / (12 * len(self._point_ranks) ** 2))
        ratio = max(reduced_error - error, 0) / freedom / variance
        return float(special.fdtrc(freedom, error_freedom, ratio))


def _test_over_seeds(means: _Array) -> float:
    """Return the p-value of the columns of `means`, which has a row per seed."""
    seed_count, level_count = means.shape
    if np.ptp(means, axis=1).max() < 1e-12:
        return 1.0
    shares = statistics.compute_variance_shares(means)
    if not shares.residual > 1e-8:  # One seed, or the same on every seed, as in the sign test.
        return float(level_count ** (1.0 - seed_count)) if shares.n > 5 else math.nan
    ratio = shares.condition / shares.residual * (seed_count - 1)
    return float(special.fdtrc(level_count - 1, (level_count - 1) * (seed_count - 1), ratio))
