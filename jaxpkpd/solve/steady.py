"""Steady state: the fixed point y = Φ(y) of one dosing cycle."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import all_of
from ..status import Status, flag
from ..tracing import frozen_partials, partials
from . import sparse
from .way import Way

Cycle = Callable[[list[Array], Way], tuple[list[Array], Array]]  # a state and a way -> the state one cycle on, a status

_MOST_ITERATIONS = 60
_LEAST_DAMPING = 1e-9


def linear_steady_state(cycle: Cycle, y: list[Array], way: Way) -> tuple[list[Array], Array]:
    """Φ is affine, so y + (I − Φ')⁻¹ (Φ(y) − y) is the fixed point, whatever y is."""
    (*end, status), slopes = partials(lambda y: _flat(cycle(y, way)), y)
    matrix = sparse.shifted_negative(slopes[:-1], np.float64(1))
    for i, row in enumerate(matrix):  # a compartment that nothing enters or leaves is already steady
        row[i] = jnp.where(all_of(entry == 0 for entry in (*row.values(), end[i] - y[i])), 1.0, row[i])
    factors = sparse.factorise(matrix)
    step = sparse.substitute(factors, [b - a for a, b in zip(y, end)])
    decays = all_of((row[i] > 0) & (row[i] < 1e12) for i, row in enumerate(factors))
    return [a + d for a, d in zip(y, step)], flag(status, ~decays, Status.NO_STEADY_STATE)


def steady_state(cycle: Cycle, y: list[Array], way: Way, atol: Array, wanted: Array) -> tuple[list[Array], Array]:
    """Newton's method, y += ((1 + ε) I − Φ')⁻¹ (Φ(y) − y).

    A step with damping ε goes about 1/ε cycles ahead, so the first steps follow the dynamics to the stable fixed
    point, and conserved totals stay as they are. Φ' is held constant for derivatives. At the fixed point each step
    then makes one more order of derivative that of the implicit function, which is why two small steps end it.
    """

    def iterate(carry: Any) -> Any:
        count, small_steps, damping, y, _ = carry
        end, status = cycle(y, way)
        slopes = frozen_partials(lambda y: cycle(y, way.forward())[0], y)
        factors = sparse.factorise(sparse.shifted_negative(slopes, 1 + damping))
        step = sparse.substitute(factors, [b - a for a, b in zip(y, end)])
        small = all_of(abs(d) <= atol + 10 * way.precision * abs(a) for a, d in zip(y, step))
        small_steps = jnp.where(small & (damping <= 1e-8), small_steps + 1, 0)
        y = [jnp.where((a + d < -atol) & (a >= 0) & (b >= 0), a / 10, a + d) for a, b, d in zip(y, end, step)]
        return count + 1, small_steps, jnp.maximum(damping**2 / 3, _LEAST_DAMPING), y, status

    def going(carry: Any) -> Array:
        return wanted & (carry[0] < _MOST_ITERATIONS) & (carry[1] < 2) & (carry[4] == Status.OK)

    start = jnp.int32(0), jnp.int32(0), jnp.float64(0.3), y, jnp.int32(Status.OK)
    count, small_steps, _, y, status = way.loop(going, iterate, start)
    lost = (small_steps < 2) & ((count > 1) | (status == Status.OK))  # a solve that fails at once is its own reason
    return y, jnp.where(lost, jnp.int32(Status.NO_STEADY_STATE), status)


def _flat(result: tuple[Sequence[Array], Array]) -> list[Array]:
    return [*result[0], result[1]]
