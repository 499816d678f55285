"""Levenberg-Marquardt on the Fisher matrix."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..arrays import dot, outer
from ..errors import InputError
from .search import Move, Optimiser, diagonal, plus_diagonal, solve_free

_NEAR = 2.0  # a step that changes the objective by less than this is in the range of one quadratic


class _Memory(NamedTuple):
    damping: Array
    correction: Array  # the Hessian less the Fisher matrix, as far as the steps have shown it


@dataclasses.dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt(Optimiser):
    """Damped Fisher scoring: the step is (F + C + λ diag F)⁻¹ g. The default, where sensitivities give F for free.

    Where the model misfits, F is not the Hessian, and scoring alone crawls or zigzags. Near the optimum a
    secant (BFGS) correction C makes up the difference. Where F is the Hessian, `secant=False` is quicker.
    `damping` is λ before the first step, and can be small if the start is good.
    """

    max_iterations: int = 300
    damping: float = 0.1
    secant: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.damping, int | float) and 0 <= self.damping < 1e10):
            raise InputError(f"damping must be a number from 0, not {self.damping!r}")

    def empty_memory(self, point: Array) -> _Memory:
        return _Memory(jnp.float64(self.damping), jnp.zeros((len(point) * self.secant,) * 2))

    def propose(self, memory: _Memory, move: Move) -> tuple[Array, Array, _Memory]:
        fisher, gradient = move.best.fisher, move.best.gradient
        assert fisher is not None and move.newton is not None
        damping = jnp.where(move.accepted, memory.damping / 10, jnp.maximum(memory.damping * 8, 1e-4))
        if not self.secant:
            step, _ = solve_free(plus_diagonal(fisher, move.brake + damping * diagonal(fisher)), gradient, move.free)
            return step, dot(gradient, step), memory._replace(damping=damping)

        near, s, y = abs(move.value_change) < _NEAR, move.step, move.gradient_change
        correction = jnp.where(near, memory.correction, 0.0)
        predicted = dot(fisher + correction, s)
        learns = near & (dot(s, predicted) > 0)
        # Powell's safeguard: where the objective is concave along the step, lower the curvature only so far.
        blend = jnp.where(dot(s, y) < 0.2 * dot(s, predicted), 0.8 * dot(s, predicted) / dot(s, predicted - y), 1.0)
        y = blend * y + (1 - blend) * predicted
        secant = outer(y, y / dot(s, y)) - outer(predicted, predicted / dot(s, predicted))
        correction = jnp.where(learns, correction + secant, 0.0)

        curvature = plus_diagonal(fisher + correction, move.brake + damping * diagonal(fisher))
        step, positive = solve_free(curvature, gradient, move.free)
        step = jnp.where(positive, step, move.newton / (1 + damping))
        return step, dot(gradient, step), _Memory(damping, jnp.where(positive, correction, 0.0))
