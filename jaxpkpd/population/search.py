"""The search for the population's θ under FO, FOCE and Laplace, for several groups at once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..batch.task import put, take
from ..objective.space import LINEAR, Space
from ..optimise.levenberg import LevenbergMarquardt
from ..optimise.search import Move, Search, diagonal, plus_diagonal
from ..status import Status, failed
from .algebra import solved, times
from .conditional import Conditional, Found, Visit
from .marginal import Rows, Shares, evaluate

MAX_ITERATIONS = 500
_ROUNDS, _HOPS, _EDGE = 8, 5, 2.0
# The expected information is 0 in some directions that do curve, as where two rates are equal, and along a parameter
# that has run off. These parts of its diagonal, and of 1 on a log scale, keep such directions from ruling the step.
_RIDGE, _LEAST = 1e-2, 1e-3
_PATIENCE, _PROGRESS, _CLOSE = 8, 1e-4, 0.1  # iterations; a fall in the objective; a decrement
_HOPE = 2.0  # times the decrement: four times the fall that a Newton step promises
_STALLS = 3  # trials that the solver may give up on before a stiff one is compiled


class Estimate(NamedTuple):
    """A row for each group, but `shares`."""

    theta: np.ndarray
    found: Found  # with the priors
    status: np.ndarray
    information: np.ndarray  # the expected, without the priors
    iterations: np.ndarray
    shares: Shares


Watcher = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # hears of groups, their best θ and its objective


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Scoring(LevenbergMarquardt):
    """A trial is dear here, and the expected information can be far from the Hessian, so the damping keeps up."""

    def propose(self, memory: Any, move: Move) -> tuple[Array, Array, Any]:
        damping = jnp.where(move.accepted, memory.damping * 2, jnp.maximum(memory.damping, 0.01))
        return super().propose(memory._replace(damping=damping), move)


_OPTIMISER = _Scoring(max_iterations=2**30)  # the limits are applied outside, so that changing one compiles nothing


def _step(space: Space, search: Search, found: Found, free: Array, begins: Array) -> Search:
    search = lax.cond(begins > 0, lambda: _OPTIMISER.start(search.trial, with_fisher=True), lambda: search)
    ridge = _RIDGE * diagonal(found.fisher) + jnp.where(space.scale == LINEAR, 0.0, _LEAST)
    found = found._replace(fisher=plus_diagonal(found.fisher, ridge))
    return _OPTIMISER.update(search, found.plus(*space.penalty(search.trial, space.shared)), space, free)


@functools.lru_cache(maxsize=16)
def _shapes(size: int) -> Search:
    with jax.enable_x64(True):
        return jax.eval_shape(lambda point: _OPTIMISER.start(point, with_fisher=True), np.zeros(size))


@dataclasses.dataclass(frozen=True)
class Descent:
    """Levenberg-Marquardt on θ, for each group."""

    conditional: Conditional
    free: np.ndarray  # the entries of θ that move
    tolerance: float
    limit: int  # of iterations
    objective: Callable[..., tuple[Found, Any]] = evaluate
    ceiling: float = np.inf  # a group gives up once it cannot hope to get below this

    @staticmethod
    def of(conditional: Conditional) -> "Descent":
        population = conditional.population
        if population.settings.method == "saem":  # which wants only a place to start
            return Descent(conditional, ~population.space.held, 0.3, 60)
        tolerance = population.settings.tolerance or min(max(1e-6, 200 * population.precision), 1e-2)
        return Descent(
            conditional, ~population.space.held, tolerance, population.settings.max_iterations or MAX_ITERATIONS
        )

    def _judge(self, search: Search, values: list[Any]) -> None:
        """Where a subject's mode splits or a lag passes a sample, the objective has a crease, and its slope no root."""
        values.append(value := search.best.value.copy())
        progress = np.clip(search.decrement / 20, _PROGRESS, 100 * _PROGRESS)
        idle, stuck = (len(values) > n and values[-1 - n] - value < progress for n in (_PATIENCE, 2 * _PATIENCE))
        done = (search.decrement < self.tolerance) | (idle & (search.decrement < _CLOSE))
        hopeless = stuck | (search.iterations >= self.limit) | (value - _HOPE * search.decrement > self.ceiling)
        running = search.status == Status.RUNNING
        search.status[running & hopeless] = Status.NOT_CONVERGED
        search.status[running & done] = Status.OK

    def __call__(self, theta: np.ndarray, rows: Rows, found: Found, shares: Any, watch: Any = None) -> Estimate:
        """From `theta`, where the objective is `found`."""
        conditional = self.conditional

        def step(search: Search, found: Found, begins: bool = False) -> Search:
            free = np.tile(self.free, (len(search.trial), 1))
            return conditional.population.resident_space.map(_step, free[:, 0] * 0, search, found, free, option=begins)

        search = jax.tree.map(lambda it: np.zeros((len(theta), *it.shape), it.dtype), _shapes(theta.shape[1]))
        search = step(search._replace(trial=theta), found, begins=True)
        stalls, information = 0, np.array(found.fisher)
        values: list[Any] = []
        self._judge(search, values)
        while len(running := np.flatnonzero(search.status == Status.RUNNING)):
            if watch:
                watch(search.point, search.best.value)
            if len(running) == len(theta):
                found, tried = self.objective(conditional, search.trial, rows, shares and shares.visit)
                search, kept = step(search, found), np.arange(len(rows.group))
            else:
                active, kept = rows.within(running)
                found, tried = self.objective(
                    conditional, search.trial[running], active, shares and take(shares.visit, kept)
                )
                put(search, running, step(take(search, running), found))
            information[running[search.accepted[running]]] = found.fisher[search.accepted[running]]
            if (accepted := search.accepted[rows.group[kept]]).all() and len(kept) == len(rows.group):
                shares = tried
            elif shares and accepted.any():
                put(shares, kept[accepted], take(tried, np.flatnonzero(accepted)))
            stalls += bool(shares) and self.ceiling == np.inf and Status.TOO_MANY_STEPS in found.status
            conditional.patient |= stalls > _STALLS
            self._judge(search, values)
        return Estimate._make([search.point, search.best, search.status, information, search.iterations, shares])


def _mirrored(conditional: Conditional, theta: np.ndarray) -> np.ndarray:
    """θ with the sign changed of each column of L whose diagonal has collapsed.

    That leaves Ω as it is. But the diagonal cannot pass through 0, so this is how a correlation changes its sign there.
    """
    population, theta = conditional.population, theta.copy()
    values = population.space.natural(theta)[0]
    for block, span in population.spans:
        (i, j), factor = np.tril_indices(len(block.names)), block.unpacked(values[:, span])
        collapsed = np.diagonal(factor, axis1=1, axis2=2) < 0.01 * np.linalg.norm(factor, axis=1)
        theta[:, span] *= np.where(collapsed[:, j] & (i > j) & (not block.fixed), -1, 1)
    return theta


def _revived(conditional: Conditional, theta: np.ndarray, found: Found) -> np.ndarray:
    """θ with each entry brought back that has run off too far to feel that it should return.

    Out there the objective is quadratic in exp(−|u|), or for an SD in its square, so one Newton step says how far.
    """
    population, gradient = conditional.population, found.gradient
    space, curvature = population.space, np.diagonal(found.fisher, axis1=1, axis2=2)
    curvature = curvature * (curvature < 100 * _LEAST)  # only the faint ones
    power, reach = np.where(population.is_sd, 2, 1), np.where(population.is_sd, space.upper, space.start) - theta
    with np.errstate(all="ignore"):
        newton = -power * gradient / curvature
        inwards = (newton * reach > 0) & np.isfinite(newton) & (gradient**2 > 1e-2 * curvature)
        back = np.minimum(np.log1p(abs(newton)) / power, abs(reach))
    return theta + np.where(inwards & (back > 1) & (space.scale != LINEAR) & ~space.held, np.sign(newton) * back, 0.0)


def _hopped(conditional: Conditional, theta: np.ndarray, rows: Rows, found: Found, shares: Shares) -> np.ndarray:
    """θ after a few steps that heed only the slope. A descent cannot pass where the objective jumps upwards."""
    population, space = conditional.population, conditional.population.space
    for _ in range(_HOPS):
        _, pull, prior = population.prior_terms(theta)
        gradient, matrix = (found.gradient + pull) * ~space.held, (found.fisher + prior) * np.outer(*[~space.held] * 2)
        extra = 0.1 * np.diagonal(matrix, axis1=1, axis2=2) + np.where(space.scale == LINEAR, 1e-300, 1 + abs(gradient))
        step = np.nan_to_num(times(solved(matrix + np.eye(len(space.held)) * extra[:, None]), gradient))
        trial = np.clip(theta - 0.7 * step, space.lower, space.upper)
        found, shares = evaluate(conditional, trial, rows, shares.visit, thorough=True, trial=True)
        theta = np.where(failed(found.status)[:, None], theta, trial)
    return theta


def _next_starts(conditional: Conditional, best: Estimate, rows: Rows) -> tuple[np.ndarray, np.ndarray, Shares]:
    """Where each group should start again; whether one of its subjects has found a better mode; and the modes."""
    found, shares = evaluate(conditional, best.theta, rows, best.shares.visit, thorough=True)
    jumped = rows.total(1.0 * (shares.visit.joint() < best.shares.visit.joint() - 1e-3)) > 0
    theta = _revived(conditional, _mirrored(conditional, best.theta), found)
    if len(stuck := np.flatnonzero((best.status != Status.OK) & (theta == best.theta).all(axis=1))):
        own, kept = rows.within(stuck)
        theta[stuck] = _hopped(conditional, theta[stuck], own, take(found, stuck), take(shares, kept))
    return theta, jumped, shares


def search(conditional: Conditional, theta: np.ndarray, rows: Rows, near: Visit | None, watch: Watcher) -> Estimate:
    """Each subject's mode is followed from one trial to the next. At the end, other starts look for a better one."""
    descend, heard = Descent.of(conditional), functools.partial(watch, np.arange(len(theta)))
    best = descend(theta, rows, *evaluate(conditional, theta, rows, near), heard)
    groups = np.flatnonzero(~failed(best.status) & (best.iterations < descend.limit))
    for _ in range(_ROUNDS):
        if not len(groups):
            break
        active, kept = rows.within(groups)
        before = Estimate._make([*take(best[:-1], groups), take(best.shares, kept)])
        theta, jumped, shares = _next_starts(conditional, before, active)
        if not len(again := np.flatnonzero(jumped | (theta != before.theta).any(axis=1))):
            break
        (active, positions), groups = active.within(again), groups[again]
        start = evaluate(conditional, theta[again], active, take(shares.visit, positions))
        after = descend(theta[again], active, *start, functools.partial(watch, groups))
        best.iterations[groups] += after.iterations
        # A better mode stands even if it raises the objective, and a true minimum counts for more than a jump's edge.
        change, settles = after.found.value - best.found.value[groups], after.status < best.status[groups]
        wins = np.flatnonzero((jumped[again] | (change < np.where(settles, _EDGE, _PROGRESS))) & ~failed(after.status))
        won = active.within(wins)[1]
        put(best[:4], groups[wins], take(after[:4], wins))
        put(best.shares, kept[positions][won], take(after.shares, won))
        groups = groups[wins][(abs(change[wins]) > 10 * _PROGRESS) & (best.iterations[groups[wins]] < descend.limit)]
    return best
