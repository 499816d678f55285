"""Collocation at the three Radau points of each element, a method of order 5."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import all_of, total
from ..tracing import Field, computed_once, partials, vectorisable
from . import sparse
from .fused import Allowed, Fused, Vector

_POINTS = np.array([(4 - np.sqrt(6)) / 10, (4 + np.sqrt(6)) / 10, 1.0])
# The integrals from 0 to each point of the Lagrange polynomials through them.
_WEIGHTS = _POINTS[:, None] ** np.arange(1, 4) / np.arange(1, 4) @ np.linalg.inv(np.vander(_POINTS, increasing=True))
_GAMMA = float(min(np.linalg.eigvals(_WEIGHTS), key=lambda value: abs(value.imag)).real)
_ERROR = np.array([-13 - 7 * np.sqrt(6), -13 + 7 * np.sqrt(6), -1]) / 3  # of Hairer and Wanner's embedded formula
_SETTLED = 0.01  # the last change of an iteration, as a share of the error that a step may have
_MOST_ITERATIONS = 80


@dataclasses.dataclass(frozen=True)
class Collocation(Fused):
    """The state is a cubic on each element, whose rises z_i = dt Σ a_ij f(t + c_j dt, y + z_j) meet the equations.

    An element is split until the error estimate allows it. The iteration uses one factorisation, of I − γ dt J.
    """

    name: ClassVar[str] = "collocation"
    order: ClassVar[int] = 4
    slack: ClassVar[int] = 10

    def attempt(
        self, field: Field, t: Array, y: Vector, slope: Vector, dt: Array, allowed: Allowed
    ) -> tuple[Vector, Vector, Vector]:
        shift, rows = 1 / (_GAMMA * dt), partials(lambda y: field(t, y), y)[1]
        factors = computed_once(sparse.factorise(sparse.shifted_negative(rows, shift)))
        field = vectorisable(field, t, y)

        def iterate(carry: Any) -> Any:
            count, rises, _ = carry
            rates = computed_once([field(t + c * dt, [a + b for a, b in zip(y, z)]) for c, z in zip(_POINTS, rises)])
            defects = [
                [(dt * total(w * f for w, f in zip(row, own)) - z) * shift for z, *own in zip(rise, *rates)]
                for row, rise in zip(_WEIGHTS, rises)
            ]
            changes = computed_once([sparse.substitute(factors, it) for it in defects])
            rises = [[a + b for a, b in zip(*pair)] for pair in zip(rises, changes)]
            limits = allowed([a + b for a, b in zip(y, rises[2])])
            # NaN ends it too, and rejects the step. A lane that waits for the others has that, from a `dt` of 0.
            small = (~(abs(change) > _SETTLED * most) for row in changes for change, most in zip(row, limits))
            return count + 1, rises, all_of(small)

        guess = [[c * dt * rate for rate in slope] for c in _POINTS]
        _, rises, settled = lax.while_loop(
            lambda carry: ~carry[2] & (carry[0] < _MOST_ITERATIONS), iterate, (np.int32(0), guess, np.False_)
        )
        defect = [rate + total(e * z for e, z in zip(_ERROR, own)) / dt for rate, *own in zip(slope, *rises)]
        new = [a + b for a, b in zip(y, rises[2])]
        return (
            new,
            field(t + dt, new),
            [jnp.where(settled, it / dt, np.nan) for it in sparse.substitute(factors, defect)],
        )
