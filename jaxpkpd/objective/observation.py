"""Observation models: how a measurement scatters around its prediction."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from ..arrays import is_traced, select
from ..errors import ModelError
from ..model.parameter import Parameter, Parameterised

HALF_LOG_2PI = 0.5 * np.log(2 * np.pi)


class Measured(NamedTuple):
    """One output's data, along a subject's records or at one of them."""

    value: Any  # NaN where there is none
    censoring: Any = None  # 1: the truth lies between `limit` and `value`; −1: between `value` and `limit`
    limit: Any = None  # NaN for none


class Term(NamedTuple):
    """One observation's part in the objective, as a function of its distribution's (location, scale)."""

    loss: Array  # minus the log-likelihood
    slopes: tuple[Array, Array]  # its derivatives
    factors: tuple[tuple[Any, Any], ...]  # vectors whose outer products add up to the Fisher information


class Observation(Parameterised):
    """An observation that is normal on some scale. A subclass says which, and with what SD."""

    needs_positive: ClassVar[bool] = False

    def distribution(self, prediction: Array) -> tuple[Array, Array]:
        """The location and the scale."""
        raise NotImplementedError

    def transform(self, value: Array) -> tuple[Array, Any]:
        """A value on the scale where it is normal, and the logarithm of that map's derivative."""
        return value, 0.0

    def size(self, value: Array) -> Array:
        """How far the location moves for a relative change of 1 in a prediction near `value`."""
        return abs(value)

    def draw(self, prediction: Any, noise: Any) -> Array:
        """An observation, given standard normal `noise`."""
        location, scale = self.distribution(prediction)
        return location + scale * noise

    def term(self, measured: Measured, location: Array, scale: Array) -> Term:
        value, log_slope = self.transform(measured.value)
        inverse = 1 / scale
        z = (value - location) * inverse
        exact = Term(
            z * z / 2 + jnp.log(scale) + HALF_LOG_2PI - log_slope,
            (-z * inverse, (1 - z * z) * inverse),
            ((inverse, None), (None, np.sqrt(2) * inverse)),
        )
        if measured.censoring is None:
            return exact
        zero = jnp.zeros(())
        exact = exact._replace(factors=((inverse, zero), (zero, exact.factors[1][1])))
        return select(measured.censoring != 0, self._censored(measured, value, location, scale), exact)

    def _censored(self, measured: Measured, value: Array, location: Array, scale: Array) -> Term:
        """−log(Φ(near) − Φ(far)). Its curvature in the location stands in for the Fisher information."""
        side = jnp.where(measured.censoring < 0, -1.0, 1.0)
        bounded = measured.limit > (0 if self.needs_positive else -np.inf)
        limit, _ = self.transform(jnp.where(bounded, measured.limit, 1.0))

        def loss(location: Array, scale: Array) -> Array:
            near = side * (value - location) / scale
            far = jnp.where(bounded, side * (limit - location) / scale, near - 1)
            high, low = select(bounded & (far > 0), (-far, -near), (near, far))  # use the tail that keeps its digits
            return -log_ndtr(high) - jnp.where(bounded, jnp.log(-jnp.expm1(log_ndtr(low) - log_ndtr(high))), 0.0)

        one, zero = jnp.ones(()), jnp.zeros(())
        by_scale = jax.jvp(loss, (location, scale), (zero, one))[1]
        (value_, by_location), (_, curvature) = jax.jvp(
            lambda m: jax.jvp(loss, (m, scale), (one, zero)), (location,), (one,)
        )
        root = jnp.sqrt(jnp.maximum(curvature, 1e-300))
        return Term(value_, (by_location, by_scale), ((root, root * (value - location) / scale), (zero, zero)))


def _sd(name: str, given: Any) -> Parameter | None:
    """An SD as a parameter that stays positive. An SD of 0 is no term at all."""
    if given is None:
        return None
    parameter = given if isinstance(given, Parameter) else Parameter(given)
    parameter.check(name)
    if not is_traced(parameter.value) and not np.any(parameter.value):
        return None
    if (not is_traced(parameter.value) and np.any(np.asarray(parameter.value) <= 0)) or (parameter.lower or 0) < 0:
        raise ModelError(f"{name} is an SD, so neither its value nor its lower bound can be negative")
    if np.ndim(parameter.value) > parameter.per_subject:
        raise ModelError(f"{name} must be one number; for a value per subject use per_subject(values)")
    return dataclasses.replace(parameter, lower=parameter.lower or None)


class Normal(Observation):
    """y ~ N(f, additive² + (proportional × f)²). Give either SD or both; each is estimated unless fixed.

    >>> error = Normal(proportional=0.1, additive=Parameter(0.5, fixed=True))
    """

    additive: Any
    proportional: Any

    def __init__(self, *, additive: Any = None, proportional: Any = None) -> None:
        self.additive, self.proportional = _sd("additive", additive), _sd("proportional", proportional)
        if self.additive is None and self.proportional is None:
            raise ModelError("a normal error needs an additive or a proportional SD above 0")

    def distribution(self, prediction: Array) -> tuple[Array, Array]:
        if self.proportional is None:
            return prediction, self.additive
        if self.additive is None:
            return prediction, self.proportional * abs(prediction)
        return prediction, jnp.sqrt(self.additive**2 + (self.proportional * prediction) ** 2)


class LogNormal(Observation):
    """log y ~ N(log f, sd²). The likelihood is that of y itself, so it can be compared with `Normal`'s."""

    needs_positive: ClassVar[bool] = True
    lognormal: Any

    def __init__(self, sd: Any) -> None:
        self.lognormal = _sd("lognormal", sd)
        if self.lognormal is None:
            raise ModelError("a log-normal error needs an SD above 0")

    def distribution(self, prediction: Array) -> tuple[Array, Array]:
        return jnp.log(prediction), self.lognormal

    def transform(self, value: Array) -> tuple[Array, Any]:
        return (logarithm := jnp.log(value)), -logarithm

    def size(self, value: Array) -> Array:
        return jnp.ones_like(value)

    def draw(self, prediction: Any, noise: Any) -> Array:
        return prediction * jnp.exp(self.lognormal * noise)
