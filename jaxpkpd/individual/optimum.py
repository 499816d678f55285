"""Finding every subject's optimum: each alone, or jointly through shared parameters, from one start or several."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, namespace
from ..batch.driver import Driver, repeat
from ..objective.likelihood import Evaluation, Likelihood, Problem, with_prior
from ..objective.space import Space
from ..optimise.information import eliminate, inside_bounds
from ..optimise.search import Optimiser, Search, diagonal
from ..status import Status, failed

_START_SEED = 0
_WANDERED = 8.0  # in the coordinates of the space: a factor of 3,000 on the log scale


class Optimum(NamedTuple):
    point: Any
    found: Evaluation
    status: Any
    iterations: Any
    out_of_steps: Any


@dataclasses.dataclass(frozen=True)
class _OwnParameters:
    """The estimator for one subject, with the shared parameters held."""

    likelihood: Likelihood
    optimiser: Optimiser

    def init(self, problem: Problem) -> Search:
        return self.optimiser.start(problem.space.start, not self.likelihood.program.way.has_adjoint)

    def step(self, search: Search, problem: Problem) -> Search:
        found = self.likelihood.evaluate(search.trial, problem)
        return self.optimiser.update(search, found, problem.space, ~problem.space.shared)


def _profiled(point: Array, found: Evaluation, space: Space) -> Evaluation:
    """A subject's objective as a function of the shared parameters alone, with its own at their optimum."""
    if found.fisher is None:
        return found
    blocks = eliminate(found.fisher, ~space.shared & inside_bounds(point, space), space.shared)
    # An own parameter that is still far from rest by its own curvature has run to an open end, and cannot follow.
    settled = space.shared | (abs(found.gradient) < 1e-2 * diagonal(found.fisher))
    return found._replace(gradient=dot(blocks.response.T, jnp.where(settled, found.gradient, 0.0)), fisher=blocks.schur)


@dataclasses.dataclass(frozen=True)
class _SharedStep:
    optimiser: Optimiser

    def __call__(self, search: Search, found: Evaluation, space: Space) -> Search:
        return self.optimiser.update(search, with_prior(found, space, search.trial, space.shared), space, space.shared)


def _choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """By subject, or for all at once if `condition` has one entry."""
    xp = namespace(condition, chosen, otherwise)
    return jax.tree.map(lambda a, b: xp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise)


def _first_row(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:1], tree)


def _starting_at(problem: Problem, start: Any) -> Problem:
    return problem._replace(space=problem.space._replace(start=start))


def _optimum(search: Search) -> Optimum:
    return Optimum(search.point, search.best, search.status, search.iterations, search.out_of_steps)


@dataclasses.dataclass(frozen=True)
class Finder:
    driver: Driver
    likelihood: Likelihood
    optimiser: Optimiser
    joint: bool
    starts: int
    traced: bool

    @property
    def _estimator(self) -> _OwnParameters:
        return _OwnParameters(self.likelihood, self.optimiser)

    def __call__(self, problem: Problem) -> Optimum:
        """The best optimum from all starts. The first is the given one, and the rest scatter around it."""
        if self.starts == 1:
            return self._from_one_start(problem)
        space, xp = problem.space, jnp if self.traced else np
        draws = np.random.default_rng(_START_SEED).standard_normal((self.starts // 2, space.start.shape[1]))
        offsets = np.concatenate([0 * draws[:1], np.stack([draws, -draws], axis=1).reshape(-1, draws.shape[1])])
        has_spread = (space.prior_weight > 0) & ~space.prior_on_value
        spread = xp.minimum(1.5 / xp.where(has_spread, space.prior_weight, 1.5), 1.0)

        def try_next(carry: tuple[Any, Optimum]) -> tuple[Any, Optimum]:
            k, best = carry
            start = xp.clip(space.start + spread * xp.asarray(offsets)[k][None], space.lower, space.upper)
            new = self._from_one_start(_starting_at(problem, start))
            better = (k == 0) | (self._score(new, space) < self._score(best, space) - 1e-6)
            return k + 1, _choose(better, new, best)

        empty = _optimum(self.driver.init(self._estimator, problem))
        return repeat(lambda carry: carry[0] < self.starts, try_next, (np.int32(0), empty), self.traced)[1]

    def _score(self, optimum: Optimum, space: Space) -> Any:
        xp = namespace(optimum)
        value = xp.where(failed(optimum.status) | (optimum.status == Status.RUNNING), np.inf, optimum.found.value)
        if not self.joint:
            return value
        return value.sum() + self.driver.quiet().map(_shared_penalty, *_first_row((optimum.point, space)))

    def _from_one_start(self, problem: Problem) -> Optimum:
        if self.joint:
            return self._jointly(problem)
        return _optimum(self.driver.iterate(self._estimator, problem))

    def _jointly(self, problem: Problem) -> Optimum:
        """Search the shared parameters, fitting each subject's own afresh at every trial.

        Each subject then has its own damping and bounds, and one that is hard to fit does not slow the others.
        """
        driver, space, xp = self.driver.quiet(), problem.space, jnp if self.traced else np

        def step(carry: tuple[Search, Optimum]) -> tuple[Search, Optimum]:
            outer, best = carry
            resumes = xp.all(space.shared | (abs(best.point - space.start) < _WANDERED), axis=1)
            start = xp.where(space.shared, outer.trial, _choose(resumes, best.point, space.start))
            inner = _optimum(driver.iterate(self._estimator, _starting_at(problem, start)))
            each = driver.map(_profiled, inner.point, inner.found, space)
            worst = xp.max(xp.where(failed(inner.status) & (inner.status != Status.SD_COLLAPSED), inner.status, 0))
            sums = jax.tree.map(lambda leaf: leaf.sum(axis=0)[None], each)
            whole = sums._replace(collapsed=sums.collapsed > 0, status=worst[None].astype(np.int32))
            outer = driver.map(_SharedStep(self.optimiser), outer, whole, _first_row(space))
            bar.update(not self.traced)
            return outer, _choose(outer.accepted | (outer.iterations == 1), inner, best)

        initial = driver.init(self._estimator, problem)
        with self.driver.bar(None, " joint steps") as bar:
            carry = _first_row(initial), _optimum(initial)
            outer, best = repeat(lambda carry: carry[0].status[0] == Status.RUNNING, step, carry, self.traced)
        by_outer = xp.where(failed(outer.status), np.int32(Status.ANOTHER_SUBJECT_FAILED), outer.status)
        status = xp.where(failed(best.status) | (outer.status == Status.OK), best.status, by_outer)
        iterations = xp.broadcast_to(outer.iterations, status.shape)
        return best._replace(status=status, iterations=iterations, out_of_steps=best.out_of_steps | outer.out_of_steps)


def _shared_penalty(point: Array, space: Space) -> Any:
    return space.penalty(point, space.shared)[0]
