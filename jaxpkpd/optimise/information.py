"""From an information matrix to a covariance, and to what is wrong with an estimate.

A subject's matrix has a block A for its own parameters, D for the shared ones, and a cross block B. Subjects meet
only through the sum of the Schur complements D − BᵀA⁻¹B, so the work grows linearly with their number.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, outer, sweep
from ..objective.space import LINEAR, LOG, Space
from ..status import Status, first_of
from .search import diagonal

_LEAST_PIVOT = 1e-10  # of a matrix with a unit diagonal; below it a direction is flat
_WIDEST_LOG_ERROR = 2.0  # beyond this a 95% interval spans a factor of 2,500, and is no longer one


class Blocks(NamedTuple):
    """Each is as large as the whole matrix, with zeros outside its block."""

    inverse: Array  # A⁻¹
    response: Array  # [−A⁻¹B; I]: how all parameters follow a change in the shared ones
    schur: Array
    flat: Array  # the own parameters that take part in a direction without curvature


def eliminate(information: Array, own: Array, shared: Array) -> Blocks:
    size = jnp.sqrt(abs(diagonal(information)))
    size = jnp.where(size > 0, size, 1.0)
    swept, pivoted = sweep(information / outer(size, size), own, _LEAST_PIVOT)
    passed_over = own & ~pivoted
    entangled = pivoted & jnp.any(passed_over[None, :] & (abs(swept) > 1e-3), axis=1)
    response = jnp.where(outer(pivoted, shared), -swept * outer(1 / size, size), 0.0)
    return Blocks(
        jnp.where(outer(pivoted, pivoted), swept / outer(size, size), 0.0),
        response + np.eye(len(own)) * shared[None, :],
        jnp.where(outer(shared, shared), swept * outer(size, size), 0.0),
        passed_over | entangled,
    )


def movable(point: Array, space: Space) -> Array:
    return (point > space.lower) & (point < space.upper) & ~space.held


def covariance(point: Array, gradient: Array, information: Array, space: Space) -> tuple[Array, Array]:
    """The covariance of `point`, with entries at a bound held there, and each entry's status."""
    # One that has run to an open end is held there like one at a bound, so that it does not taint the others.
    ran_off = movable(point, space) & (space.scale != LINEAR) & (abs(gradient) > 0.5 * abs(diagonal(information)))
    inside = movable(point, space) & ~ran_off
    blocks = eliminate(information, inside, jnp.zeros_like(inside))
    # At a maximum the Newton step is 0. Where the supremum lies at an open end, it stays long however far one goes.
    open_ended = inside & (space.scale != LINEAR)
    newton = -jnp.where(ran_off, gradient, dot(blocks.inverse, jnp.where(inside, gradient, 0.0)))
    runs = ran_off | (open_ended & (abs(newton) > 0.5))
    widest = jnp.where(space.scale == LINEAR, space.upper - space.lower, _WIDEST_LOG_ERROR)
    vague = (diagonal(blocks.inverse) > widest**2) & (space.weight == 0)
    status = first_of(
        (point <= space.lower, Status.AT_LOWER_BOUND),
        (point >= space.upper, Status.AT_UPPER_BOUND),
        (runs & (newton < 0) & (space.scale == LOG), Status.RUNS_TO_ZERO),
        (runs, Status.RUNS_AWAY),
        (blocks.flat | vague, Status.NOT_DETERMINED),
    )
    return blocks.inverse, status
