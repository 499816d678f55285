"""A curve is linear in its plateaus, so for any shape the best ones have a closed form.

That gives starting values, from a scan over locations. It also lets the optimiser follow a curve whose plateau lies
far beyond the doses, where plateau and location trade off along a narrow, curved valley.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import select
from ..tracing import computed_once, vectorisable
from .curve import Curve
from .links import LINKS
from .objective import CURVE_LANES, Points, Problem, over_points


class Row(NamedTuple):
    """The logistic curves to try."""

    first: Any  # location
    step: Any
    count: Any
    steepness: Any


class Limits(NamedTuple):
    bottom: Any  # (lower, upper)
    top: Any
    signs: Any  # whether the curve may rise, and whether it may fall


class Guess(NamedTuple):
    cost: Any
    location: Any
    bottom: Any
    top: Any
    sign: Any


def _summed(points: Points, terms: Callable[[Array, Array], list[Array]]) -> list[Array]:
    """Weighted by `total`, which is 0 for padding."""
    return over_points(points, lambda x, y, total, _: [total * it for it in terms(x, y)])


def _two_levels(sums: Any, one: Any, other: Any) -> tuple[Array, Array, Array]:
    """Σ (y − a u − b v)² less Σ y², at its least; and the a and b, each within its limits, that give it.

    If the free optimum is outside, one of its entries is clipped to its bound and the other is fitted again.
    """
    uu, uv, vv, uy, vy = sums
    inverse = 1 / (uu * vv - uv * uv)

    def cost(a: Array, b: Array) -> tuple[Array, Array, Array]:
        return a * (a * uu + 2 * (b * uv - uy)) + b * (b * vv - 2 * vy), a, b

    a, b = jnp.clip((uy * vv - vy * uv) * inverse, *one), jnp.clip((vy * uu - uy * uv) * inverse, *other)
    first, second = cost(a, jnp.clip((vy - a * uv) / vv, *other)), cost(jnp.clip((uy - b * uv) / uu, *one), b)
    return select(first[0] < second[0], first, second)


def with_best_plateaus(curve: Curve, point: Array, problem: Problem) -> Array:
    """`point`, whose first two coordinates are bottom and top."""
    shape, sign, space = computed_once(curve.shape(list(point), problem.anchor)), problem.anchor.sign, problem.space
    origin = problem.points.y[0]  # sums about a response keep their digits

    def terms(x: Array, y: Array) -> list[Array]:
        v, u = curve.shares(shape, sign, x)
        y = y - origin if shape.hormesis is None else y - origin - curve.bump(shape, sign, x, v, u)
        return [u * u, u * v, v * v, u * y, v * y]

    sums = _summed(problem.points, vectorisable(terms, origin, origin))
    best = _two_levels(sums, *((space.lower[j] - origin, space.upper[j] - origin) for j in (0, 1)))[1:]
    ends = [(space.lower[j], space.upper[j], it) for j, it in enumerate(best)]
    levels = [
        jnp.where(it <= low - origin, low, jnp.where(it >= high - origin, high, it + origin)) for low, high, it in ends
    ]
    distinct = sums[1] ** 2 < (1 - 1e-8) * sums[0] * sums[2]
    return jnp.where(distinct, jnp.stack([*levels, *point[2:]]), point)


def scan(points: Points, row: Row, limits: Limits) -> Guess:
    origin, count = points.y[0], points.observations
    total, squares = _summed(points, lambda x, y: [y - origin, (y - origin) ** 2])
    bottom, top = limits.bottom - origin, limits.top - origin

    def consider(k: Array, best: Guess) -> Guess:
        location = row.first + k * row.step

        def terms(x: Array, y: Array) -> list[Array]:
            v = LINKS["logit"].shares(row.steepness * (x - location))[0]
            return [v, v * v, v * (y - origin)]

        v, vv, vy = _summed(points, terms)
        ridge = 1e-12 * count  # all doses may be on one plateau
        sums = computed_once((count - 2 * v + vv + ridge, v - vv, vv + ridge, total - vy, vy))
        rising, falling = _two_levels(sums, bottom, top), _two_levels(sums, top, bottom)
        for allowed, sign, (cost, low, high) in zip(limits.signs, (1.0, -1.0), (rising, (falling[0], *falling[:0:-1]))):
            upside_down = (high < low) & limits.signs[0] & limits.signs[1]
            cost = squares + cost + jnp.where(upside_down, 1e-3 * squares, 0.0)
            best = select(allowed & (cost < best.cost), Guess(cost, location, low + origin, high + origin, sign), best)
        return best

    return lax.fori_loop(0, row.count, consider, Guess(np.float64(np.inf), row.first, origin, origin, np.float64(1)))


scan.lanes = CURVE_LANES  # type: ignore[attr-defined]
