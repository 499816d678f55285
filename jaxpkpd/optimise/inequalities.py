"""Sequential quadratic programming, for bounds on functions of the point.

At each point the bounds are linearised, and the quadratic model is minimised within them. The result is handed to
the search as an `Evaluation` whose Newton step is that minimum, so nothing else needs to know of the bounds.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import outer
from ..objective.likelihood import Evaluation
from ..tracing import cholesky, solve_factored, solve_lower
from .search import Move, Optimiser

_SOFTNESS = 1e-11  # how far a bound gives under a unit multiplier, so that bounds that conflict still have an answer
_GAP, _MOST_ITERATIONS = 1e-13, 60


def _least_within(pull: Array, columns: Array, room: Array, sides: Array) -> tuple[Array, Array]:
    """The y that minimises ½|y|² + pull·y with sides × (y columns) ≤ room, and the multipliers.

    By a primal-dual interior point. The two sides of a bound share one term of the matrix, which is most of the work.
    """

    def outwards(y: Array) -> Array:
        return sides * (y @ columns)[None]

    def pushed(forces: Array) -> Array:
        return columns @ jnp.sum(sides * forces, axis=0)

    def iterate(carry: Any) -> Any:
        count, y, slack, multipliers, _ = carry
        stationary, within = y + pull + pushed(multipliers), outwards(y) + slack - room - _SOFTNESS * multipliers
        weights = multipliers / (slack + _SOFTNESS * multipliers)
        root = cholesky(jnp.eye(len(y)) + jnp.inner(columns, columns * jnp.sum(sides**2 * weights, axis=0)[None]))

        def direction(aim: Array) -> tuple[Array, Array, Array, Array]:
            """Newton's, towards slack × multiplier = aim; and how far both then stay positive."""
            push = within + aim / multipliers - slack
            dy = -solve_factored(root, stationary + pushed(weights * push))
            change = weights * (outwards(dy) + push)
            more = (aim - slack * change) / multipliers - slack
            return (
                dy,
                more,
                change,
                1 / jnp.maximum(1, jnp.max(jnp.maximum(-more / slack, -change / multipliers)) / 0.995),
            )

        # Mehrotra's predictor tells how far the gap can be closed, and its second-order term.
        _, more, change, length = direction(jnp.zeros_like(slack))
        gap = jnp.mean(slack * multipliers)
        aim = gap * (jnp.mean((slack + length * more) * (multipliers + length * change)) / gap) ** 3
        dy, more, change, length = direction(aim - length**2 * more * change)
        new = y + length * dy, slack + length * more, multipliers + length * change
        sound = jnp.all(jnp.isfinite(dy))
        going = sound & ((jnp.mean(new[1] * new[2]) > _GAP) | (length < 0.9))
        return count + 1, *(jnp.where(sound, a, b) for a, b in zip(new, carry[1:4])), going

    size = jnp.sqrt(1 + jnp.linalg.norm(pull) + jnp.max(-room, initial=0.0))
    slack = jnp.maximum(room + outwards(pull), size)
    start = 0, -pull, slack, size**2 / slack, np.True_
    _, y, _, multipliers, _ = jax.lax.while_loop(lambda it: it[4] & (it[0] < _MOST_ITERATIONS), iterate, start)
    return y, multipliers


def within_bounds(
    found: Evaluation, free: Array, values: Array, slopes: Array, lower: Array, upper: Array
) -> Evaluation:
    """`found` for a search that must keep `values`, whose derivatives are the rows of `slopes`, within the bounds.

    Its gradient is the Lagrangian's, and its value gains an exact penalty on what lies beyond a bound.
    """
    assert found.fisher is not None
    root = cholesky(jnp.where(outer(free, free), found.fisher, np.eye(len(free))))
    whitened = solve_lower(root, jnp.where(free[None], jnp.vstack([found.gradient[None], slopes]), 0.0).T).T
    size = jnp.linalg.norm(whitened[1:], axis=1)  # so that each bound is in standard errors
    room = jnp.stack([values - lower, upper - values])
    used = (room < np.inf) & (size > 0)[None]
    scale = jnp.where(used.any(axis=0), 1 / size, 0.0)
    room = jnp.where(used, room * scale[None], 1.0)
    _, multipliers = _least_within(whitened[0], whitened[1:].T * scale[None], room, np.array([[-1], [1]]) * used)
    below, above = multipliers * used * scale[None]
    penalty = 2 * jnp.sum(multipliers * jnp.maximum(-room, 0.0))
    return found._replace(
        value=found.value + penalty, gradient=found.gradient + (above - below) @ slopes, noise=found.noise + 1e-9
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backtracking(Optimiser):
    """Newton's step, shortened until it is accepted. Damping would turn it, and so take it beyond a bound."""

    def empty_memory(self, point: Array) -> Array:
        return jnp.ones(())

    def propose(self, memory: Array, move: Move) -> tuple[Array, Array, Array]:
        assert move.newton is not None
        length = jnp.where(move.accepted, jnp.minimum(3 * memory, 1.0), memory / 3)
        return length * move.newton, move.best.gradient @ move.newton, length
