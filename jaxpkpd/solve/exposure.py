"""Peaks and areas of the continuous curve, wherever the samples happen to lie."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import select, total
from ..model.base import Covariates, Dosing, Model, State
from ..tracing import Field, partials
from .way import Motion, Way

Curve = Callable[[Array, list[Array]], Array]  # (t, y) -> the output

_PROBES = (np.arange(1, 17) / 16) ** 3  # fractions of a leg, densest just after its dose
_MOST_REFINEMENTS = 50


class Exposure(NamedTuple):
    peak: Array
    peak_time: Array
    area: Array


def area_state(name: str) -> str:
    return f"AUC({name})"


class WithAreas(Model):
    """`inner`, with one more state for the integral of each of `names`."""

    inner: Model
    names: tuple[str, ...] = eqx.field(static=True)

    def _own(self, state: State) -> State:
        return {name: value for name, value in state.items() if name not in map(area_state, self.names)}

    def initial(self, covariates: Covariates) -> Mapping[str, Any]:
        return {**self.inner.initial(covariates), **dict.fromkeys(map(area_state, self.names), 0.0)}

    def rates(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        values = {**state, **self.outputs(t, state, covariates)}
        return {**self.inner.rates(t, self._own(state), covariates), **{area_state(n): values[n] for n in self.names}}

    def outputs(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self.inner.outputs(t, self._own(state), covariates)

    def dosing(self, t: Array, covariates: Covariates) -> Mapping[str, Dosing]:
        return self.inner.dosing(t, covariates)

    def breakpoints(self, covariates: Covariates) -> Sequence[Any]:
        return self.inner.breakpoints(covariates)


def _rate_of(curve: Curve, field: Field) -> Curve:
    def rate(t: Array, y: list[Array]) -> Array:
        _, (slopes,) = partials(lambda z: [curve(z[-1], z[:-1])], [*y, t])
        speeds = [*field(t, y), 1.0]
        return jnp.asarray(total(slope * speeds[j] for j, slope in slopes.items()))

    return rate


def highest_point(curve: Curve, field: Field, way: Way, start: Motion, stop: Array) -> tuple[Array, Array]:
    """The maximum of `curve` over one smooth leg, and its time: a scan for the highest probe, then Newton's method."""
    slope = _rate_of(curve, field)
    bend = _rate_of(slope, field)

    def advance(motion: Motion, t: Array) -> Motion:
        return way.advance(field, motion._replace(control=start.control), t)

    def probe(carry: Any, fractions: Any) -> Any:
        motion, best = carry
        reached = advance(motion, start.t + fractions[0] * (stop - start.t))
        value = curve(reached.t, reached.y)
        after = start.t + fractions[1] * (stop - start.t)
        return (reached, select(value > best[0], (value, reached.t, motion, after), best)), None

    first = curve(start.t, start.y), start.t, start, start.t + _PROBES[0] * (stop - start.t)
    (_, (value, time, before, after)), _ = lax.scan(
        probe, (start, first), np.stack([_PROBES, [*_PROBES[1:], 1]], axis=1)
    )

    slack = 1e-10 * (after - before.t)

    def refine(carry: Any) -> Any:
        count, low, high, t, _, _ = carry
        y = advance(before, t).y
        rising, curvature = slope(t, y), bend(t, y)
        low, high = jnp.where(rising >= 0, t, low), jnp.where(rising < 0, t, high)
        newton = t - rising / jnp.where(curvature < 0, curvature, -1.0)
        inside = (
            (curvature < 0)
            & (newton >= jnp.maximum(low - slack, before.t))
            & (newton <= jnp.minimum(high + slack, after))
        )
        better = jnp.where(inside, newton, (low + high) / 2)
        return count + 1, low, high, better, curve(t, y), abs(better - t) > slack

    def going(carry: Any) -> Array:
        return carry[5] & (carry[0] < _MOST_REFINEMENTS)

    *_, t, top, _ = lax.while_loop(going, refine, (np.int32(0), before.t, after, time, value, np.True_))
    return select(top >= value - 10 * way.precision * abs(value), (top, t), (value, time))
