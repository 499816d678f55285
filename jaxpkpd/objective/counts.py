"""Observation models for counts, and for a user's own density."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from ..arrays import namespace
from ..data.dataset import Data
from ..errors import DataError, ModelError, suggest
from ..tracing import partials
from .observation import Law, Measured, Observation, Term


def _count_term(count: Array, mean: Array) -> tuple[Array, Array]:
    """count × log(mean) and count / mean, which are 0 for a count of 0 even where the mean is."""
    safe = jnp.where(count > 0, mean, 1.0)
    return jnp.where(mean < 0, np.nan, count * jnp.log(safe)), count / safe


def _inverse_root(variance: Array) -> Array:
    return jnp.where(variance > 0, jax.lax.rsqrt(jnp.where(variance > 0, variance, 1.0)), 0.0)


def binomial_term(hits: Array, total: Array, p: Array, q: Array) -> Term:
    """The binomial term without its coefficient. q = 1 − p is given apart, since it keeps its digits where p is 1."""
    (gain, ratio), (other_gain, other_ratio) = _count_term(hits, p), _count_term(total - hits, q)
    return Term(-gain - other_gain, (other_ratio - ratio,), ((_inverse_root(p * q / total),),))


def log_binomial_coefficient(hits: Any, total: Any, log_gamma: Callable[[Any], Any] = gammaln) -> Any:
    return log_gamma(total + 1) - log_gamma(hits + 1) - log_gamma(total - hits + 1)


class Poisson(Observation):
    """y is a count whose mean is the prediction."""

    def problems(self, measured: Measured) -> list[tuple[Any, str]]:
        fractional = (measured.value < 0) | (measured.value % 1 > 0)
        return [*super().problems(measured), (fractional, "a count must be a whole number from 0")]

    def law(self, prediction: Array) -> Law:
        return (prediction,)

    def term(self, measured: Measured, law: Law) -> Term:
        (mean,), (gain, ratio) = law, _count_term(measured.value, law[0])
        return Term(mean - gain + gammaln(measured.value + 1), (1 - ratio,), ((_inverse_root(mean),),))

    def residual(self, measured: Measured, law: Law) -> Array:
        return (measured.value - law[0]) * _inverse_root(law[0])

    def draw(self, key: Array, law: Law, measured: Measured) -> Array:
        return jnp.where(law[0] >= 0, jax.random.poisson(key, jnp.nan_to_num(law[0])), np.nan)


class Binomial(Poisson):
    """y counts the successes in `total` trials, a number or a column. The prediction is the probability of each."""

    total: int | str = eqx.field(static=True, default=1)

    def prepare(self, measured: Measured, data: Data) -> Measured:
        xp, columns = namespace(data), {column.name.lower(): column for column in data.layout.columns}
        if not isinstance(self.total, str):
            return measured._replace(extra=np.full(measured.value.shape, self.total, float))
        if (name := self.total.lower()) not in columns:
            raise DataError(f'{data.layout.source}: there is no column "{self.total}"{suggest(name, columns)}')
        if problem := columns[name].why_not_numbers:
            raise DataError(problem)
        return measured._replace(extra=xp.broadcast_to(data.columns[name].reshape(len(data), -1), data.time.shape))

    def problems(self, measured: Measured) -> list[tuple[Any, str]]:
        return [
            *super().problems(measured),
            (~((measured.extra >= 1) & (measured.extra % 1 == 0)), "the total must be a whole number from 1"),
            (measured.value > measured.extra, "the count is above its total"),
        ]

    def term(self, measured: Measured, law: Law) -> Term:
        term = binomial_term(measured.value, measured.extra, law[0], 1 - law[0])
        return term._replace(loss=term.loss - log_binomial_coefficient(measured.value, measured.extra))

    def residual(self, measured: Measured, law: Law) -> Array:
        return (measured.value / measured.extra - law[0]) * _inverse_root(law[0] * (1 - law[0]) / measured.extra)

    def draw(self, key: Array, law: Law, measured: Measured) -> Array:
        return jax.random.binomial(key, jnp.nan_to_num(measured.extra), law[0])


class LogDensity(Observation):
    """Your own likelihood: `function(y, prediction, **parameters)` gives the log-density of one value, in JAX.

    The fit is steered by the size of each observation's curvature, and its errors come from the observed information.

    >>> error = LogDensity(jax.scipy.stats.logistic.logpdf, scale=0.5)
    """

    has_fisher: ClassVar[bool] = False
    function: Callable[..., Array] = eqx.field(static=True)
    parameters: dict[str, Any]

    def __init__(self, function: Callable[..., Array], /, **parameters: Any) -> None:
        if not callable(function):
            raise ModelError(f"LogDensity needs a function, not {function!r}")
        self.function, self.parameters = function, parameters

    def law(self, prediction: Array) -> Law:
        return prediction, *self.parameters.values()

    def term(self, measured: Measured, law: Law) -> Term:
        def loss(law: list[Array]) -> list[Array]:
            return [-self.function(measured.value, law[0], **dict(zip(self.parameters, law[1:])))]

        (found,), (by_law,) = partials(loss, law)
        _, second = partials(lambda law: list(partials(loss, law)[1][0].values()), law)
        bends = {i: abs(row.get(i, 0.0)) + 1e-3 * slope**2 for (i, slope), row in zip(by_law.items(), second)}
        factors = tuple((*[None] * i, jnp.sqrt(bend)) for i, bend in bends.items())
        return Term(found, tuple(by_law.get(i) for i in range(len(law))), factors)
