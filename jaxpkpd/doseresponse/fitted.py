"""What an estimator hands to the tables, and what the two kinds of estimator have in common."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from .assays import Assays
from .curve import Curve, Shape
from .solving import Fitter, Setup, Spread


class Fitted(NamedTuple):
    """Arrays over curves."""

    setup: Setup  # `start` is the estimate
    spread: Spread
    finding: np.ndarray
    bracket: np.ndarray  # the doses around a step, as x
    value: np.ndarray  # of the objective
    misfit: np.ndarray  # Pearson's χ², or the residual sum of squares
    spare: np.ndarray  # its degrees of freedom; the whole fit's if parameters are shared
    dispersion: np.ndarray  # the factor that is in the covariance
    df: np.ndarray  # for intervals; infinite where the dispersion is known
    trend: np.ndarray  # the test against a flat response: F, and its two degrees of freedom

    @property
    def point(self) -> np.ndarray:
        return self.setup.start

    @property
    def sign(self) -> np.ndarray:
        return self.setup.anchor.sign

    @property
    def free(self) -> np.ndarray:
        return self.setup.lower < self.setup.upper

    def shape(self, curve: Curve) -> Shape:
        return curve.shape(list(self.point.T), self.setup.anchor)


def at_rows(assays: Assays, curve: Curve, setup: Setup) -> tuple[Shape, np.ndarray, np.ndarray]:
    """The arguments that evaluate each curve, as it starts, at its own doses."""
    shape = curve.shape(list(setup.start.T), setup.anchor)
    return jax.tree.map(assays.spread, shape), assays.spread(setup.anchor.sign), assays.x


def interior(setup: Setup, point: np.ndarray) -> np.ndarray:
    return (point > setup.lower) & (point < setup.upper)


def count_parameters(fitter: Fitter, setup: Setup) -> np.ndarray:
    """Each curve's own, without an SD."""
    counted = ~fitter.is_shared & (np.array(fitter.objective.curve.coordinates) != "log_sd")
    return (setup.lower < setup.upper) @ counted.astype(float)


def pooled(fitter: Fitter, values: np.ndarray) -> np.ndarray:
    """Sums over the curves that are fitted together."""
    return np.full(len(values), np.nansum(values)) if fitter.shared else values


def spare_of(fitter: Fitter, setup: Setup, observations: np.ndarray) -> np.ndarray:
    """Residual degrees of freedom."""
    shared = sum(name != "log_sd" for name in fitter.shared)
    return pooled(fitter, observations - count_parameters(fitter, setup)) - shared


def by_distinct(function: Callable[..., np.ndarray], *degrees: np.ndarray) -> np.ndarray:
    """A costly function of degrees of freedom, computed once for each run of equal ones."""
    new = np.append(True, np.any([it[1:] != it[:-1] for it in degrees], axis=0))
    if np.count_nonzero(new) > 64 and len(degrees) == 1:
        distinct, position = np.unique(degrees[0], return_inverse=True)
        return function(distinct)[position]
    return function(*(it[new] for it in degrees))[np.cumsum(new) - 1]


def tail_of_f(statistic: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """The p-value of an F statistic. `lower` may be infinite."""
    statistic, finite = np.maximum(statistic, 0), np.isfinite(lower)
    tail = np.empty(len(statistic))
    tail[finite] = special.fdtrc(upper[finite], lower[finite], statistic[finite])
    tail[~finite] = special.chdtrc(upper[~finite], (statistic * upper)[~finite])
    return tail


def is_significant(trend: np.ndarray, level: float) -> np.ndarray:
    """A statistic far beyond the usual limits needs no p-value, which would take longer than its fit."""
    clear = (trend[:, 0] > 20) & (trend[:, 2] >= 4) & (level >= 0.02)
    clear[~clear] = tail_of_f(*trend[~clear].T) <= level
    return clear | (level == 1)


def critical_value(df: np.ndarray, level: float) -> np.ndarray:
    """Of Student's t, for a two-sided interval."""
    return by_distinct(lambda df: special.stdtrit(df, (1 + level) / 2), df)


def log_range(limits: tuple[float, float]) -> tuple[float, float]:
    return tuple(np.log(np.maximum(limits, 0.0)))
