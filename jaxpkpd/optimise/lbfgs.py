"""L-BFGS from optax, with bounds and a line search that takes one evaluation at a time."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, select
from .search import Move, Optimiser, diagonal


class _Memory(NamedTuple):
    history: Any  # optax's
    unit: Array  # of each entry, so that the first guess at the Hessian is the Fisher matrix's diagonal
    free: Array
    direction: Array
    length: Array
    decrement: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class LBFGS(Optimiser):
    """Limited-memory BFGS. It needs only gradients, and is the default for models with many weights."""

    max_iterations: int = 3000
    memory_size: int = 20

    def _transformation(self) -> Any:
        import optax  # here, since most runs never need it and it takes a while to import

        return optax.scale_by_lbfgs(self.memory_size)

    def empty_memory(self, point: Array) -> _Memory:
        history, infinite = self._transformation().init(point), jnp.full((), np.inf, float)
        return _Memory(
            history, jnp.ones_like(point), jnp.zeros(len(point), bool), jnp.zeros_like(point), jnp.ones(()), infinite
        )

    def propose(self, memory: _Memory, move: Move) -> tuple[Array, Array, _Memory]:
        lbfgs, gradient = self._transformation(), jnp.where(move.free, move.best.gradient, 0.0)
        # The history holds only while the objective curves upwards and the same bounds are active.
        restart = ~(dot(move.step, move.gradient_change) > 0) | jnp.any(move.free != memory.free)
        unit = memory.unit
        if move.best.fisher is not None:
            curvature = diagonal(move.best.fisher) + move.brake
            unit = jnp.where(restart & (curvature > 0), 1 / jnp.sqrt(curvature), unit)
        history = select(restart, lbfgs.init(move.point), memory.history)
        scaled, history = lbfgs.update(gradient * unit, history, move.point / unit)
        direction = jnp.where(move.free, scaled * unit, 0.0)
        # A restart knows no step length yet, so a concave stretch is crossed in growing steps.
        length = jnp.where(restart & (move.value_change < 0), 2 * jnp.maximum(memory.length, 0.5), 1.0)
        decrement = jnp.where(restart & jnp.any(gradient != 0), np.inf, dot(gradient, direction))
        onwards = _Memory(history, unit, move.free, direction, length, decrement)
        memory = select(move.accepted, onwards, memory._replace(length=memory.length / 4))
        return memory.length * memory.direction, memory.decrement, memory
