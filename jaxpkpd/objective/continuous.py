"""Observation models with a location and a scale: normal, log-normal and Student's t."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from ..arrays import is_traced, namespace, select
from ..data.dataset import RESET, Data
from ..errors import ModelError
from ..model.parameter import Parameter
from .observation import Law, Measured, Observation, Term

HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)


def _positive(name: str, given: Any) -> Parameter | None:
    """A parameter that stays above 0, whatever its form. A value of 0 is no term at all."""
    if given is None:
        return None
    parameter = given if isinstance(given, Parameter) else Parameter(given)
    parameter.check(name)
    if not is_traced(parameter.value) and not np.any(parameter.value):
        return None
    if (not is_traced(parameter.value) and np.any(np.asarray(parameter.value) <= 0)) or (parameter.lower or 0) < 0:
        raise ModelError(f"neither the value of {name} nor its lower bound can be negative")
    if np.ndim(parameter.value) > parameter.per_subject:
        raise ModelError(f"{name} must be one number; for a value per subject use per_subject(values)")
    return dataclasses.replace(parameter, lower=parameter.lower or None, always_positive=True)


def _combined(prediction: Array, additive: Any, proportional: Any, power: Any) -> Array:
    if proportional is None:
        return additive
    growing = proportional * (abs(prediction) if power is None else abs(prediction) ** power)
    return growing if additive is None else jnp.sqrt(additive**2 + growing**2)


def _scatter(additive: Any, proportional: Any, power: Any) -> tuple[Any, ...]:
    given = _positive("additive", additive), _positive("proportional", proportional), _positive("power", power)
    if given[0] is None and given[1] is None:
        raise ModelError("the error needs an additive or a proportional SD above 0")
    if power is not None and (given[1] is None or given[2] is None):
        raise ModelError("power must be above 0, and needs a proportional SD to act on")
    return given


class Continuous(Observation):
    """transform(y) = location + scale × noise, with the law (location, scale, ...)."""

    def transform(self, value: Array) -> tuple[Array, Any]:
        """A value on the scale of the location, and the logarithm of that map's derivative."""
        return value, 0.0

    def restore(self, transformed: Any) -> Any:
        return transformed

    def size(self, measured: Measured, law: Law) -> Array:
        return abs(measured.value)

    def residual(self, measured: Measured, law: Law) -> Array:
        return (self.transform(measured.value)[0] - law[0]) / law[1]

    def noise(self, key: Array, law: Law) -> Array:
        return jax.random.normal(key, law[0].shape)

    def realise(self, noise: Array, law: Law, measured: Measured) -> Array:
        """The values whose residuals are `noise`."""
        return self.restore(law[0] + law[1] * noise)

    def draw(self, key: Array, law: Law, measured: Measured) -> Array:
        return self.realise(self.noise(key, law), law, measured)


class Gaussian(Continuous):
    """With a `correlation_time` τ, residuals a time Δ apart have the correlation exp(−Δ/τ)."""

    correlation_time: eqx.AbstractVar[Any]
    least: ClassVar[float] = -np.inf  # what a value must exceed

    def prepare(self, measured: Measured, data: Data) -> Measured:
        """`extra` is the time since the last value, or −1 for the first of a period."""
        if self.correlation_time is None:
            return measured
        xp = namespace(measured, data)
        marked = xp.where(xp.isnan(measured.value), -1, np.arange(data.time.shape[1])[None])
        last = np.maximum.accumulate(marked, axis=1) if xp is np else lax.cummax(marked, axis=1)
        last = xp.concatenate([xp.full_like(last[:, :1], -1), last[:, :-1]], axis=1)
        period = xp.cumsum(data.kind & RESET > 0, axis=1)
        follows = (last >= 0) & (xp.take_along_axis(period, last, axis=1) == period)
        return measured._replace(extra=xp.where(follows, data.time - xp.take_along_axis(data.time, last, axis=1), -1.0))

    def problems(self, measured: Measured) -> list[tuple[Any, str]]:
        found = [
            (
                measured.value <= self.least,
                'a log-normal value must be above 0; leave it out with MDV, or censor it as "<0.05"',
            )
        ]
        if measured.extra is None:
            return found
        repeated = measured.extra == 0, "with a correlation time, two values cannot have the same time"
        censored = [(mask, "a censored value cannot have correlated errors") for mask, _ in super().problems(measured)]
        return [*found, repeated, *censored]

    def _memory(self, measured: Measured) -> tuple[Array, Array]:
        """ρ, the part of the last residual that is left, and √(1 − ρ²)."""
        follows = (measured.extra > 0) & ~jnp.isnan(measured.value)
        decay = jnp.where(follows, measured.extra, 1.0) / self.correlation_time
        return jnp.where(follows, jnp.exp(-decay), 0.0), jnp.where(follows, jnp.sqrt(-jnp.expm1(-2 * decay)), 1.0)

    def given_earlier(self, law: Law, measured: Measured) -> Law:
        if self.correlation_time is None:
            return law
        present = ~jnp.isnan(measured.value)
        residuals = self.residual(measured._replace(value=jnp.where(present, measured.value, 1.0)), law)
        _, earlier = lax.scan(lambda last, row: (jnp.where(*row, last), last), jnp.zeros(()), (present, residuals))
        kept, fresh = self._memory(measured)
        return law[0] + law[1] * kept * earlier, law[1] * fresh

    def realise(self, noise: Array, law: Law, measured: Measured) -> Array:
        def follow(last: Array, row: Any) -> tuple[Array, Array]:
            present, kept, fresh, noise = row
            return (residual := jnp.where(present, kept * last + fresh * noise, last)), residual

        if self.correlation_time is not None:
            _, noise = lax.scan(follow, jnp.zeros(()), (~jnp.isnan(measured.value), *self._memory(measured), noise))
        return super().realise(noise, law, measured)

    def term(self, measured: Measured, law: Law) -> Term:
        (location, scale), (value, log_slope) = law, self.transform(measured.value)
        inverse = 1 / scale
        z, zero = (value - location) * inverse, None if measured.censoring is None else jnp.zeros(())
        exact = Term(
            z * z / 2 + jnp.log(scale) + HALF_LOG_2PI - log_slope,
            (-z * inverse, (1 - z * z) * inverse),
            ((inverse, zero), (zero, np.sqrt(2) * inverse)),
        )
        if measured.censoring is None:
            return exact
        return select(measured.censoring != 0, self._censored(measured, value, location, scale), exact)

    def _censored(self, measured: Measured, value: Array, location: Array, scale: Array) -> Term:
        """−log(Φ(near) − Φ(far)). Its curvature in the location stands in for the Fisher information."""
        side, bounded = jnp.where(measured.censoring < 0, -1.0, 1.0), measured.limit > self.least
        limit, _ = self.transform(jnp.where(bounded, measured.limit, 1.0))

        def loss(location: Array, scale: Array) -> Array:
            near = side * (value - location) / scale
            far = jnp.where(bounded, side * (limit - location) / scale, near - 1)
            high, low = select(bounded & (far > 0), (-far, -near), (near, far))  # use the tail that keeps its digits
            high, low = special.log_ndtr(high), special.log_ndtr(low)
            return -high - jnp.where(bounded, jnp.log(-jnp.expm1(jnp.where(bounded, low - high, -1.0))), 0.0)

        def with_slope(location: Array) -> tuple[Array, Array]:
            return jax.jvp(loss, (location, scale), (one, zero))

        one, zero = jnp.ones(()), jnp.zeros(())
        (found, by_location), (_, curvature) = jax.jvp(with_slope, (location,), (one,))
        by_scale, root = jax.jvp(loss, (location, scale), (zero, one))[1], jnp.sqrt(jnp.maximum(curvature, 1e-300))
        return Term(found, (by_location, by_scale), ((root, root * (value - location) / scale), (zero, zero)))


class Normal(Gaussian):
    """y ~ N(f, additive² + (proportional × |f|^power)²). Give either SD or both; all is estimated unless fixed.

    With a `correlation_time` τ, errors a time Δ apart have the correlation exp(−Δ/τ).

    >>> error = Normal(proportional=0.1, additive=Parameter(0.5, fixed=True))
    """

    sds: ClassVar[tuple[str, ...]] = ("additive", "proportional")
    additive: Any
    proportional: Any
    power: Any
    correlation_time: Any

    def __init__(
        self, *, additive: Any = None, proportional: Any = None, power: Any = None, correlation_time: Any = None
    ) -> None:
        self.additive, self.proportional, self.power = _scatter(additive, proportional, power)
        self.correlation_time = _positive("correlation_time", correlation_time)

    def law(self, prediction: Array) -> Law:
        return prediction, _combined(prediction, self.additive, self.proportional, self.power)


class LogNormal(Gaussian):
    """log y ~ N(log f, sd²). The likelihood is that of y itself, so it can be compared with `Normal`'s."""

    sds: ClassVar[tuple[str, ...]] = ("lognormal",)
    least: ClassVar[float] = 0.0
    lognormal: Any
    correlation_time: Any

    def __init__(self, sd: Any, *, correlation_time: Any = None) -> None:
        self.lognormal, self.correlation_time = (
            _positive("lognormal", sd),
            _positive("correlation_time", correlation_time),
        )
        if self.lognormal is None:
            raise ModelError("a log-normal error needs an SD above 0")

    def law(self, prediction: Array) -> Law:
        return jnp.log(prediction), self.lognormal

    def transform(self, value: Array) -> tuple[Array, Any]:
        return (logarithm := jnp.log(value)), -logarithm

    def restore(self, transformed: Any) -> Any:
        return namespace(transformed).exp(transformed)

    def size(self, measured: Measured, law: Law) -> Array:
        return jnp.ones_like(measured.value)


class StudentT(Continuous):
    """Like `Normal`, with heavy tails, so that outliers hardly pull. `df` is estimated only if it is a `Parameter`."""

    sds: ClassVar[tuple[str, ...]] = ("additive", "proportional")
    additive: Any
    proportional: Any
    power: Any
    df: Any

    def __init__(self, *, df: Any = 4.0, additive: Any = None, proportional: Any = None, power: Any = None) -> None:
        self.additive, self.proportional, self.power = _scatter(additive, proportional, power)
        self.df = _positive("df", df if isinstance(df, Parameter) else Parameter(df, fixed=True))
        if self.df is None:
            raise ModelError("df must be above 0")

    def law(self, prediction: Array) -> Law:
        """Ends with the terms that depend on df alone, so that they are computed once."""
        df, half = self.df, (self.df + 1) / 2
        constant = special.gammaln(df / 2) - special.gammaln(half) + jnp.log(df * np.pi) / 2
        # The information on df, less what the scale accounts for.
        own = (special.polygamma(1, df / 2) - special.polygamma(1, half)) / 4 - (df + 5) / (
            2 * df * (df + 1) * (df + 3)
        )
        own = jnp.sqrt(jnp.maximum(own - 2 / (df * (df + 1) ** 2 * (df + 3)), 1e-300))
        return prediction, _combined(prediction, self.additive, self.proportional, self.power), df, constant, own

    def term(self, measured: Measured, law: Law) -> Term:
        location, scale, df, constant, own = law
        z = (measured.value - location) / scale
        weight, tail, root = (df + 1) / (df + z * z), jnp.log1p(z * z / df), jnp.sqrt(2 * df / (df + 3))
        return Term(
            (df + 1) / 2 * tail + jnp.log(scale) + constant,
            (-weight * z / scale, (1 - weight * z * z) / scale, (tail - weight * z * z / df) / 2, 1.0),
            (
                (jnp.sqrt((df + 1) / (df + 3)) / scale,),
                (None, root / scale, -2 / ((df + 1) * (df + 3) * root)),
                (None, None, own),
            ),
        )

    def noise(self, key: Array, law: Law) -> Array:
        return jax.random.t(key, self.df, law[0].shape)
