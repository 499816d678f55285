"""Proper priors for every entry, in coordinates x that have no bounds.

A `Space` keeps closed bounds on its coordinate u. Here u is x itself, or a softplus or a logistic function of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from ..arrays import namespace
from ..mcmc.density import Local, Order
from ..model.parameter import Parameter
from ..model.priors import BetaPrior, GammaPrior, PrecisionPrior, UniformPrior
from ..objective.space import LINEAR, LOG, Space

LOG_SD, LINEAR_SCALE, LINEAR_DF = 3.0, 100.0, 4.0  # of the default priors
_LEAST_CURVATURE = 0.05  # of a prior in a logarithm or a logit, whose tails can be straight
_OF_THE_VALUE = GammaPrior | BetaPrior | UniformPrior | PrecisionPrior


class Priors(NamedTuple):
    space: Space
    of_value: Any  # whether an entry's prior is a density of θ, and so needs the Jacobian dθ/du
    counted: Any  # the prior of a shared entry counts for the first subject only
    is_default: Any
    log_mass: Any  # of all the counted priors as `Space.penalty` has them, within the bounds

    def bounded(self, x: Any) -> tuple[Any, Any]:
        """u and log |du/dx|."""
        xp, space = namespace(self, x), self.space
        below, above = space.lower > -np.inf, space.upper < np.inf
        lower, upper = xp.where(below, space.lower, 0.0), xp.where(above, space.upper, 1.0)
        rising, falling = xp.logaddexp(x, 0.0), xp.logaddexp(-x, 0.0)
        width = xp.where(below & above, upper - lower, 1.0)
        between = xp.where(x < 0, lower + width * xp.exp(-falling), upper - width * xp.exp(-rising))
        u = xp.where(below, xp.where(above, between, lower + rising), xp.where(above, upper - falling, x))
        return u, xp.log(width) - xp.where(below, falling, 0.0) - xp.where(above, rising, 0.0)

    def natural(self, x: Any) -> Any:
        return self.space.natural(self.bounded(x)[0])[0]

    @np.errstate(all="ignore")
    def start(self) -> np.ndarray:
        """x at the starting values. One that lies on a bound is moved inside."""
        space = self.space
        margin = np.minimum(0.05, (space.upper - space.lower) / 20)
        rise, fall = (np.where(it > 0, it, margin) for it in (space.start - space.lower, space.upper - space.start))
        unsoftened = [it + np.log(-np.expm1(-it)) for it in (rise, fall)]
        below, above = space.lower > -np.inf, space.upper < np.inf
        return np.select(
            [below & above, below, above], [np.log(rise / fall), unsoftened[0], -unsoftened[1]], space.start
        )

    def is_plain(self) -> Any:
        """Whether x has the parameter's own unit, rather than being a logarithm or a logit."""
        return (self.space.scale == LINEAR) & (self.space.lower == -np.inf) & (self.space.upper == np.inf)

    def log_density(self, x: Array) -> Array:
        u, stretch = self.bounded(x)
        jacobian = stretch + jnp.log(jnp.where(self.of_value, self.space.natural(u)[1], 1.0))
        return jnp.sum(jnp.where(self.counted, jacobian, 0.0)) - self.space.penalty(u, self.counted)[0] - self.log_mass

    def local(self, x: Array, order: Order) -> Local:
        """The metric is minus the Hessian, or the prior's Gauss-Newton information where that is more."""
        if order == Order.VALUE:
            return Local(self.log_density(x))
        if order == Order.GRADIENT:
            return Local(*jax.value_and_grad(self.log_density)(x))
        (value, gradient), (_, bend) = jax.jvp(jax.value_and_grad(self.log_density), (x,), (jnp.ones_like(x),))
        u, stretch = self.bounded(x)
        information = self.space.penalty(u, self.counted)[2] * jnp.exp(stretch[:, None] + stretch[None, :])
        # The two differ only on the diagonal, so their row sums tell by how much.
        extra = jnp.maximum(-bend - information.sum(axis=1), 0.0)
        extra += jnp.where(self.counted & ~self.is_plain() & (self.of_value | (stretch != 0)), _LEAST_CURVATURE, 0.0)
        return Local(value, gradient, information + jnp.eye(len(x)) * extra[None, :])

    def mostly_default(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Whether 95% limits of θ are so far apart that the data have done little to the default prior."""
        space = self.space
        with np.errstate(all="ignore"):
            width = np.where(space.scale == LOG, np.log(upper / lower), (upper - lower) / space.unit)
        # Data that rule out one side leave half of an open prior, and less of its 95% range.
        reach = 2 * 1.96 * np.where(space.scale == LOG, 1 / np.maximum(space.weight, 1e-300), LINEAR_SCALE)
        return self.is_default & (width > np.minimum(0.35 * reach, 0.8 * (space.upper - space.lower)))


def priors_of(space: Space, settings: Sequence[Parameter], pooled: bool, log_sd: float = LOG_SD) -> Priors:
    """For (subjects, entries) arrays, with each entry's settings. One that has no prior gets the default."""
    shape = space.start.shape
    stated = [it.prior is not None or (it.omega is not None and not pooled) for it in settings]
    is_default = np.broadcast_to(np.logical_not(stated), shape)
    flat = is_default & (space.scale == LINEAR) & np.isfinite(space.upper - space.lower)
    wide, linear = is_default & ~flat, space.scale == LINEAR
    space = space._replace(
        mean=np.where(wide, np.where(linear, space.start * space.unit, space.start), space.mean),
        weight=np.where(wide, np.where(linear, 1 / (LINEAR_SCALE * space.unit), 1 / log_sd), space.weight),
    )
    if (wide & linear).any():
        space = space._replace(df=np.where(wide & linear, LINEAR_DF, 0.0 if space.df is None else space.df))
    of_value = space.on_value | np.array([isinstance(it.prior, _OF_THE_VALUE) for it in settings], bool)
    counted = ~space.shared | (np.arange(shape[0]) == 0)[:, None]
    return Priors(space, of_value, counted, is_default, _log_mass(space, counted))


@np.errstate(all="ignore")  # every formula is tried on every entry
def _log_mass(space: Space, counted: np.ndarray) -> np.ndarray:
    low, high, a, b, c = space.low, space.high, space.a + 1, space.b + 1, space.c
    d, df = (np.zeros_like(low) if it is None else it for it in (space.d, space.df))
    ends = [
        (np.where(space.on_value, *it) - space.mean) * space.weight for it in ((low, space.lower), (high, space.upper))
    ]
    near, far = np.where(ends[0] > 0, (-ends[1], -ends[0]), ends)  # the tail that keeps its digits
    shape = -a / 2  # of a precision
    masses = np.select(
        [df > 0, space.weight > 0, d > 0, c > 0, (a != 1) | (b != 1)],
        [
            np.log(
                np.sqrt(df)
                * special.beta(df / 2, 0.5)
                * (special.stdtr(df, far) - special.stdtr(df, near))
                / space.weight
            ),
            np.log(np.sqrt(2 * np.pi) * (special.ndtr(far) - special.ndtr(near)) / space.weight),
            _log_gamma_mass(shape, d, 1 / high**2, 1 / low**2) - np.log(2),
            _log_gamma_mass(a, c, low, high),
            special.betaln(a, b) + np.log(special.betainc(a, b, high) - special.betainc(a, b, low)),
        ],
        np.log(high - low),
    )
    if space.mixing is not None:
        factor = np.linalg.inv(space.mixing[0])
        if len(
            joint := np.flatnonzero(
                (factor != np.eye(len(factor))).any(axis=1) | (factor != np.eye(len(factor))).any(axis=0)
            )
        ):
            from scipy.stats import multivariate_normal  # slow to import, and seldom needed

            covariance, (least, most) = (factor @ factor.T)[np.ix_(joint, joint)], (it[0, joint] for it in ends)
            inside = multivariate_normal(cov=covariance, seed=0).cdf(most, lower_limit=least)
            masses[:, joint] = (np.linalg.slogdet(2 * np.pi * covariance)[1] / 2 + np.log(inside)) / len(joint)
    return np.where(counted & np.isfinite(masses), masses, 0.0).sum(axis=1)


def _log_gamma_mass(shape: Any, rate: Any, low: Any, high: Any) -> Any:
    inside = special.gammainc(shape, rate * high) - special.gammainc(shape, rate * low)
    return special.gammaln(shape) - shape * np.log(rate) + np.log(inside)
