"""The exact way, for y' = A y + b with A and b constant between events:

    y(t + dt) = E y + G b,      E = exp(A dt),      G = ∫₀^dt exp(A s) ds

E and G come from a Taylor series and repeated squaring. Unlike a sum of exponentials, that divides by no
difference of rates, so values and derivatives stay right where rates coincide.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import all_of, select, total
from ..status import Status, flag
from ..tracing import Field, move_end, partials
from . import sparse
from .way import Motion, Way

_NORM, _TERMS = 0.5, 13  # the first term left out is below 1e-15
_MOST_SQUARINGS = 60


@dataclasses.dataclass(frozen=True)
class Exact(Way):
    name: ClassVar[str] = "exact"
    fed: tuple[int, ...]  # the states whose b can be other than 0
    constant: bool  # whether A is the same in every interval, so that E and G serve again for the same dt

    @property
    def precision(self) -> float:
        return 1e-13

    def _system(self, field: Field, t: Array, size: int) -> tuple[sparse.Matrix, list[Any]]:
        """M = [A I; 0 0], whose exponential holds E and G, and the b that goes with its last columns."""
        b, rows = partials(lambda y: field(t, y), [np.float64(0)] * size)
        for column, i in enumerate(self.fed, size):
            rows[i] = rows[i] | {column: np.float64(1)}
        return rows, [b[i] for i in self.fed]

    def empty_cache(self, field: Field, t: Array, y: list[Array]) -> Any:
        return np.float64(0), _identity(self._system(field, t, len(y))[0])

    def advance(self, field: Field, motion: Motion, until: Array) -> Motion:
        matrix, b = self._system(field, motion.t, len(motion.y))
        span = until - motion.t
        dt = lax.stop_gradient(span)
        stale = dt > 0
        if self.constant:
            stale &= abs(dt - motion.cache[0]) > 1e-13 * dt
        cache = self.if_needed(stale, lambda old: select(stale, (dt, _exponential(matrix, dt)), old), motion.cache)
        y = select(dt > 0, sparse.apply(cache[1], [*motion.y, *b]), motion.y)
        status = flag(motion.control.status, ~all_of(map(jnp.isfinite, y)), Status.BLEW_UP)
        return Motion(until, move_end(field, span, y), motion.control._replace(status=status), cache)


def _identity(matrix: sparse.Matrix) -> sparse.Matrix:
    """I, with an entry wherever a power of `matrix` can have one."""
    reach = [{i, *row} for i, row in enumerate(matrix)]
    for k in range(len(matrix)):
        reach = [row | reach[k] if k in row else row for row in reach]
    return [{j: np.float64(i == j) for j in sorted(row)} for i, row in enumerate(reach)]


def _exponential(matrix: sparse.Matrix, dt: Array) -> sparse.Matrix:
    """The top rows of exp(matrix × dt). The rows left out are those of I."""
    size, identity = len(matrix), _identity(matrix)
    bottom = [{j: np.float64(1)} for j in range(size, 1 + max(max(row) for row in identity))]
    sums = (total(abs(entry) for j, entry in row.items() if j < size) for row in matrix)
    norm = lax.stop_gradient(functools.reduce(jnp.maximum, sums))

    def too_long(carry: Any) -> Array:
        return (norm * carry[1] > _NORM) & (carry[0] < _MOST_SQUARINGS)

    squarings, short = lax.while_loop(too_long, lambda carry: (carry[0] + 1, carry[1] / 2), (np.int32(0), dt))
    short = jnp.where(norm * short > _NORM, jnp.nan, short)

    def horner(series: sparse.Matrix, inverse_k: Any) -> tuple[sparse.Matrix, None]:
        product, factor = sparse.multiply(matrix, [*series, *bottom]), short * inverse_k
        rows = zip(identity, product)
        return [{j: one + factor * row[j] if j in row else one for j, one in unit.items()} for unit, row in rows], None

    series, _ = lax.scan(horner, identity, 1 / np.arange(_TERMS, 0, -1.0))

    def square(carry: Any) -> Any:
        return carry[0] - 1, sparse.multiply(carry[1], [*carry[1], *bottom])

    return lax.while_loop(lambda carry: carry[0] > 0, square, (squarings, series))[1]
