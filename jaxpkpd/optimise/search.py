"""What all optimisers share: keeping the best point, respecting bounds, and deciding when to stop.

An optimiser is told the objective at its trial point and answers with the next trial. So each iteration costs one
evaluation, no subject waits in another's line search, and whoever runs it chooses how to evaluate.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, outer, select, sweep
from ..errors import InputError
from ..objective.likelihood import Evaluation
from ..objective.space import LINEAR, Space
from ..status import Status, first_of
from ..tracing import cholesky, solve_factored

LONGEST_LOG_STEP = 2.0
_RIDGE = 1e-12  # relative; it keeps a flat direction solvable
_MOST_SWEPT = 16  # entries
_MOST_REJECTIONS = 25  # in a row


class Search(NamedTuple):
    point: Array  # the best so far
    best: Evaluation
    decrement: Array  # twice the fall that a Newton step from there promises
    trial: Array
    accepted: Array  # whether the last trial became the best point
    iterations: Array
    rejections: Array
    out_of_steps: Array  # whether the solver gave up on a recent trial
    status: Array
    memory: Any  # the optimiser's own


class Move(NamedTuple):
    """What an optimiser learns from one trial."""

    point: Array  # the best point now
    best: Evaluation
    free: Array  # the entries that may move: not held, and not pressed against a bound
    brake: Array  # added to the curvature's diagonal; see `Optimiser.update`
    newton: Array | None  # the undamped step, to subtract
    step: Array  # from the previous best point to the trial
    gradient_change: Array
    value_change: Array  # NaN if the trial failed, or was the first
    accepted: Array


def solve_free(matrix: Array, vector: Array, free: Array) -> tuple[Array, Array]:
    """matrix⁻¹ vector over the `free` entries, and whether the matrix is positive definite there."""
    if len(vector) > _MOST_SWEPT:  # LAPACK is then faster, though it keeps the search out of one kernel
        free &= diagonal(matrix) != 0  # an entry that has no effect stays where it is
        root = cholesky(jnp.where(outer(free, free), matrix, np.eye(len(vector))))
        solution = solve_factored(root, jnp.where(free, vector, 0.0))
        positive = jnp.all(jnp.isfinite(solution))
        return jnp.where(positive, solution, 0.0), positive
    swept, pivoted = sweep(jnp.concatenate([matrix, vector[:, None]], axis=1), free, 0.0)
    return jnp.where(pivoted, swept[:, -1], 0.0), jnp.all(pivoted == free)


def diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0.0), axis=1)


def plus_diagonal(matrix: Array, vector: Array) -> Array:
    return matrix + jnp.where(np.eye(len(matrix), dtype=bool), vector[None, :], 0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimiser:
    """`tolerance` bounds the squared distance to the optimum, in standard errors. By default it suits the solver."""

    max_iterations: int
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_iterations, int) or not 1 <= self.max_iterations < 2**31:
            raise InputError(f"max_iterations must be a whole number from 1, not {self.max_iterations!r}")
        if self.tolerance is not None and not (isinstance(self.tolerance, int | float) and self.tolerance > 0):
            raise InputError(f"tolerance must be a number above 0, not {self.tolerance!r}")

    def empty_memory(self, point: Array) -> Any:
        raise NotImplementedError

    def propose(self, memory: Any, move: Move) -> tuple[Array, Array, Any]:
        """The step to subtract from `move.point`, the optimiser's own idea of the decrement, and its new memory."""
        raise NotImplementedError

    def start(self, point: Array, with_fisher: bool) -> Search:
        infinite, no, none = jnp.full((), np.inf, float), jnp.array(False), jnp.int32(0)
        fisher = jnp.zeros((len(point), len(point))) if with_fisher else None
        worst = Evaluation(infinite, jnp.zeros_like(point), fisher, jnp.zeros(()), no, none)
        running = jnp.int32(Status.RUNNING)
        return Search(point, worst, infinite, point, no, none, none, no, running, self.empty_memory(point))

    def update(self, search: Search, found: Evaluation, space: Space, movable: Array) -> Search:
        """Take in the objective at `search.trial`, and choose the next trial."""
        first, usable = search.iterations == 0, found.status == Status.OK
        change = jnp.where(usable & ~first, found.value - search.best.value, np.nan)
        # Near the optimum the solver's error hides the objective's fall, but the gradient still points the way.
        in_noise = search.decrement < 10 * search.best.noise
        accepted = usable & (first | (change < jnp.where(in_noise, search.best.noise, 0.0)))
        point, best = select(accepted, (search.trial, found), (search.point, search.best))

        gradient = best.gradient
        free = movable & ~((point <= space.lower) & (gradient > 0)) & ~((point >= space.upper) & (gradient < 0))
        # On a log scale the true curvature has a term the size of the gradient, which Fisher scoring leaves out.
        # Putting it in bounds each step, and lets a parameter that runs to 0 or infinity converge in the objective.
        brake = jnp.where(space.scale == LINEAR, 0.0, abs(gradient) / LONGEST_LOG_STEP)
        newton = None
        if best.fisher is not None:
            brake += _RIDGE * diagonal(best.fisher)
            newton, _ = solve_free(plus_diagonal(best.fisher, brake), gradient, free)
        turn = jnp.where(usable & movable, found.gradient - search.best.gradient, 0.0)
        move = Move(point, best, free, brake, newton, search.trial - search.point, turn, change, accepted)
        step, decrement, memory = self.propose(search.memory, move)
        decrement = decrement if newton is None else dot(gradient, newton)
        longest = jnp.max(jnp.where(space.scale == LINEAR, 0.0, abs(step)), initial=LONGEST_LOG_STEP)
        trial = jnp.clip(point - step * (LONGEST_LOG_STEP / longest), space.lower, space.upper)

        rejections = jnp.where(accepted, 0, search.rejections + 1)
        out_of_steps = (found.status == Status.TOO_MANY_STEPS) | (search.out_of_steps & ~(change < -1))
        stuck = in_noise & (decrement < 10 * best.noise) & (decrement > 0.9 * search.decrement)
        status = first_of(
            (first & ~usable, found.status),
            (best.collapsed, Status.SD_COLLAPSED),
            ((decrement < (self.tolerance or 0.0)) | stuck, Status.OK),
            ((rejections >= _MOST_REJECTIONS) | (search.iterations + 1 >= self.max_iterations), Status.NOT_CONVERGED),
            otherwise=Status.RUNNING,
        )
        return Search(
            point, best, decrement, trial, accepted, search.iterations + 1, rejections, out_of_steps, status, memory
        )
