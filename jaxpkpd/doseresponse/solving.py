"""Optima and covariances of many curves, alone or with shared coordinates."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from ..batch.driver import Driver
from ..batch.task import Common, put, take
from ..individual.optimum import Finder
from ..objective.space import Space
from ..optimise.information import eliminate
from ..optimise.levenberg import LevenbergMarquardt
from ..optimise.search import Optimiser, Search
from ..status import Status, failed
from .assays import Assays
from .curve import Anchor
from .objective import CURVE_LANES, Objective, Problem
from .scan import with_best_plateaus

# A chunk of curves waits for its slowest, so the few that are left after a round of steps go on together.
FIRST_ROUND, LATER_ROUND, _MOST_ROUNDS = 9, 20, 30
_STALLED = 1e-4  # a later round that gains less log-likelihood is creeping along a valley that has no lowest point
_OPTIMISER = LevenbergMarquardt(tolerance=1e-11, max_iterations=LATER_ROUND + 1)
_NEWTON = dataclasses.replace(_OPTIMISER, damping=1e-6, secant=False)
_JOINT = dataclasses.replace(_OPTIMISER, max_iterations=100)
_CREEP = 1e-6  # in a joint fit, a search whose promised gain stays near this is at its end
_NUDGE = 1e-4  # in standard errors: the step of a difference of gradients


class Setup(NamedTuple):
    """Each curve's search. A coordinate with equal bounds is held."""

    anchor: Anchor
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    sd: np.ndarray | None = None


class Solution(NamedTuple):
    point: Any
    value: Any
    gradient: Any
    information: Any
    status: Any


class Spread(NamedTuple):
    """Two curves' covariance is the product of their loadings; a curve's own is `covariance`."""

    covariance: np.ndarray
    undetermined: np.ndarray
    loadings: np.ndarray | None = None

    def times(self, factor: np.ndarray) -> "Spread":
        factor = factor[:, None, None]
        loadings = None if self.loadings is None else self.loadings * np.sqrt(factor)
        return Spread(self.covariance * factor, self.undetermined, loadings)


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The whole search in one call: for a problem this small, handing its state back costs more than its steps."""

    objective: Objective
    optimiser: Optimiser
    lanes = CURVE_LANES

    def __call__(self, problem: Problem, most: Array) -> Solution:
        space = problem.space

        def going(search: Search) -> Array:
            return (search.status == Status.RUNNING) & (search.iterations < most)

        def step(search: Search) -> Search:
            if self.objective.loss == "squares" and not self.objective.empirical:  # for those in a valley
                best = functools.partial(with_best_plateaus, self.objective.curve, problem=problem)
                search = search._replace(trial=jax.lax.cond(most > FIRST_ROUND, best, lambda it: it, search.trial))
            found = self.objective.evaluate(search.trial, problem)
            return self.optimiser.update(search, found, space, space.lower < space.upper)

        end = jax.lax.while_loop(going, step, self.optimiser.start(space.start, True))
        return Solution(end.point, end.best.value, end.best.gradient, end.best.fisher, end.status)


def _invert(information: Array, own: Array) -> tuple[Array, Array]:
    blocks = eliminate(information, own, np.zeros(len(own), bool))  # type: ignore[arg-type]
    return blocks.inverse, blocks.flat


@dataclasses.dataclass(frozen=True)
class Fitter:
    objective: Objective
    driver: Driver
    shared: tuple[str, ...] = ()  # coordinates

    def alone(self) -> "Fitter":
        return dataclasses.replace(self, shared=())

    def with_loss(self, **changes: Any) -> "Fitter":
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, **changes))

    @functools.cached_property
    def is_shared(self) -> np.ndarray:
        return np.isin(self.objective.curve.coordinates, self.shared)

    def _problem(self, assays: Assays, setup: Setup) -> Problem:
        start, blank = np.clip(setup.start, setup.lower, setup.upper), dict.fromkeys(Space._fields)
        given = {"scale": Common(self.objective.curve.scales()), "lower": setup.lower, "upper": setup.upper}
        return Problem(assays.points(), setup.anchor, Space(**blank | given | {"start": start}), setup.sd)

    def _steps(self, problem: Problem, most: int) -> Solution:
        optimiser = _NEWTON if self.objective.fisher_is_hessian else _OPTIMISER
        return self.driver.map(_Steps(self.objective, optimiser), problem, Common(np.int32(most)))

    def advance(self, assays: Assays, setup: Setup, most: int) -> Solution:
        """Each curve alone, after at most this many evaluations. One is the objective at the start."""
        return self._steps(self._problem(assays, setup), most)

    def solve(self, assays: Assays, setup: Setup, size: int | None = None, first: int = FIRST_ROUND) -> Solution:
        """With shared coordinates, each `size` curves in a row are one fit; by default all are."""
        problem = self._problem(assays, setup)
        if self.shared:
            return self._jointly(problem, size or len(assays))
        found = self._steps(problem, first)
        for _ in range(_MOST_ROUNDS):
            if not len(left := np.flatnonzero(found.status == Status.RUNNING)):
                break
            rest = take(problem, left)
            more = self._steps(rest._replace(space=rest.space._replace(start=found.point[left])), LATER_ROUND)
            more.status[found.value[left] - more.value < _STALLED] = Status.OK
            put(found, left, more)
        found.status[found.status == Status.RUNNING] = Status.NOT_CONVERGED
        return found

    def _jointly(self, problem: Problem, size: int) -> Solution:
        space, nothing = problem.space, np.zeros(problem.space.start.shape)
        everywhere = {"scale": space.scale.value, "shared": self.is_shared, "on_value": False, "unit": 1.0}
        space = space._replace(
            **{name: np.broadcast_to(value, nothing.shape) for name, value in everywhere.items()},
            **dict.fromkeys(("low", "high", "mean", "weight", "a", "b", "c"), nothing),  # there are no priors
            held=space.lower == space.upper,
        )
        finder = Finder(self.driver, dataclasses.replace(self.objective, noise=_CREEP), _JOINT, True, size, False)
        end = finder(cast(Any, problem._replace(space=space)))
        return Solution(end.point, end.found.value, end.found.gradient, end.found.fisher, end.status)

    def spread(self, assays: Assays, setup: Setup, found: Solution, moving: np.ndarray, information: str) -> Spread:
        """The covariance of the `moving` coordinates, before any dispersion."""
        there, moving = setup._replace(start=found.point), moving & ~failed(found.status)[:, None]
        matrix = self._hessian(assays, there, found, moving) if information == "observed" else found.information
        meat = None
        if information == "sandwich":
            meat = self.with_loss(empirical=True).advance(assays, there, 1).information
        if self.shared:
            return self._joint_spread(matrix, meat, moving)
        inverse, undetermined = self.driver.map(_invert, matrix, moving)
        return Spread(inverse if meat is None else inverse @ meat @ inverse, undetermined)

    def _hessian(self, assays: Assays, setup: Setup, found: Solution, moving: np.ndarray) -> np.ndarray:
        """By central differences of the gradient, which are good to eight digits and compile nothing."""
        curvature, wide = np.einsum("kii->ki", found.information), np.full(moving.shape, np.inf)
        steps = np.where(moving & (curvature > 0), _NUDGE / np.sqrt(curvature), 0.0)
        steps = np.where(self.objective.curve.scales(), np.minimum(steps, _NUDGE), steps)
        columns = []
        for step, axis in zip(steps.T, np.eye(len(steps.T))):
            nudged = (
                setup._replace(start=found.point + np.outer(it, axis), lower=-wide, upper=wide) for it in (step, -step)
            )
            above, below = (self.advance(assays, it, 1).gradient for it in nudged)
            columns.append(np.where(step[:, None] > 0, (above - below) / (2 * step[:, None]), 0.0))
        hessian = np.stack(columns, axis=-1) * moving[:, :, None]
        return (hessian + hessian.swapaxes(1, 2)) / 2

    def _joint_spread(self, matrix: np.ndarray, meat: np.ndarray | None, moving: np.ndarray) -> Spread:
        """With S the sum of the Schur complements, and R how a curve follows the shared part: A⁻¹ + R S⁻¹ Rᵀ."""
        shared = self.is_shared & moving.any(axis=0)
        blocks = self.driver.map(eliminate, matrix, moving & ~shared, np.broadcast_to(shared, moving.shape))
        inverse, undetermined = self.driver.map(_invert, blocks.schur.sum(axis=0)[None], shared[None])
        follows, back = blocks.response, blocks.response.swapaxes(1, 2)
        covariance = blocks.inverse + follows @ inverse @ back
        if meat is not None:  # a curve's scores move it directly, and move all curves through the shared part
            own = back @ meat @ follows
            covariance = covariance @ meat @ covariance + follows @ inverse @ (own.sum(axis=0) - own) @ inverse @ back
        sizes, axes = np.linalg.eigh(inverse[0])
        return Spread(covariance, blocks.flat | undetermined, follows @ (axes * np.sqrt(np.maximum(sizes, 0))))
