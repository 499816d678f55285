"""Finding optima: each subject's alone, or a study's jointly through its shared parameters.

A problem's rows are subjects. They come in groups that share parameters: of one, or of the whole study. Other
starts, the points of a profile and the replicates of a bootstrap are just more groups in the same batch.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, namespace
from ..batch.driver import Driver, repeat
from ..batch.task import put, take
from ..objective.likelihood import Evaluation
from ..objective.space import Space
from ..optimise.information import eliminate, movable
from ..optimise.search import Optimiser, Search, diagonal
from ..status import Status, failed

_WANDERED = 8.0  # in the coordinates of the space: a factor of 3,000 on the log scale


class Objective(Protocol):
    """A `Likelihood`, or another function of a problem that has a `space`. Hashes by value."""

    @property
    def has_fisher(self) -> bool: ...

    def evaluate(self, point: Array, problem: Any) -> Evaluation: ...


class Optimum(NamedTuple):
    point: Any
    found: Evaluation
    status: Any
    iterations: Any
    out_of_steps: Any


@dataclasses.dataclass(frozen=True)
class _OwnParameters:
    """The estimator for one subject, with the shared parameters held."""

    likelihood: Objective
    optimiser: Optimiser

    def init(self, problem: Any) -> Search:
        return self.optimiser.start(problem.space.start, self.likelihood.has_fisher)

    def step(self, search: Search, problem: Any) -> Search:
        found, space = self.likelihood.evaluate(search.trial, problem), problem.space
        return self.optimiser.update(search, found, space, ~space.shared & ~space.held)


def _profiled(point: Array, found: Evaluation, space: Space) -> Evaluation:
    """A subject's objective as a function of the shared parameters alone, with its own at their optimum."""
    if found.fisher is None:
        return found
    blocks = eliminate(found.fisher, ~space.shared & movable(point, space), space.shared)
    # An own parameter that is still far from rest by its own curvature has run to an open end, and cannot follow.
    settled = space.shared | (abs(found.gradient) < 1e-2 * diagonal(found.fisher))
    return found._replace(gradient=dot(blocks.response.T, jnp.where(settled, found.gradient, 0.0)), fisher=blocks.schur)


@dataclasses.dataclass(frozen=True)
class _SharedStep:
    optimiser: Optimiser

    def __call__(self, search: Search, found: Evaluation, space: Space) -> Search:
        found = found.plus(*space.penalty(search.trial, space.shared))
        return self.optimiser.update(search, found, space, space.shared & ~space.held)


def _shared_penalty(point: Array, space: Space) -> Any:
    return space.penalty(point, space.shared)[0]


def _choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Row by row."""
    xp = namespace(condition, chosen, otherwise)
    return jax.tree.map(lambda a, b: xp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise)


def changed(problem: Any, **entries: Any) -> Any:
    return problem._replace(space=problem.space._replace(**entries))


def _optimum(search: Search) -> Optimum:
    return Optimum(search.point, search.best, search.status, search.iterations, search.out_of_steps)


@dataclasses.dataclass(frozen=True)
class Finder:
    driver: Driver
    likelihood: Objective
    optimiser: Optimiser
    joint: bool
    size: int  # of a group
    traced: bool

    def __call__(self, problem: Any) -> Optimum:
        estimator = _OwnParameters(self.likelihood, self.optimiser)
        return self._jointly(estimator, problem) if self.joint else _optimum(self.driver.iterate(estimator, problem))

    def rows(self, groups: Any) -> Any:
        return (groups[:, None] * self.size + np.arange(self.size)[None]).ravel()

    def by_group(self, array: Any) -> Any:
        return array.reshape(len(array) // self.size, self.size, *array.shape[1:])

    def leaders(self, tree: Any) -> Any:
        """The first row of each group."""
        return jax.tree.map(lambda leaf: leaf[:: self.size], tree)

    def score(self, optimum: Optimum, space: Space) -> Any:
        """Each group's whole objective; infinite if it failed."""
        value = self.by_group(namespace(optimum).where(failed(optimum.status), np.inf, optimum.found.value)).sum(axis=1)
        return value + self.shared_penalty(*self.leaders((optimum.point, space)))

    def shared_penalty(self, point: Any, space: Space) -> Any:
        return self.driver.quiet().map(_shared_penalty, point, space) if self.joint else 0.0

    def stalled(self, optimum: Optimum) -> Any:
        """The rows of the groups that a stiff solver may help."""
        gave_up = optimum.out_of_steps & ((optimum.status == Status.NOT_CONVERGED) | failed(optimum.status))
        return self.by_group(gave_up).any(axis=1).repeat(self.size)

    def _jointly(self, estimator: _OwnParameters, problem: Any) -> Optimum:
        """Search the shared parameters, fitting each subject's own afresh at every trial.

        Each subject then has its own damping and bounds, and one that is hard to fit does not slow the others.
        """
        driver, xp = self.driver.quiet(), jnp if self.traced else np

        def step(outer: Search, best: Optimum, problem: Any) -> tuple[Search, Optimum]:
            space = problem.space
            resumes = xp.all(space.shared | (abs(best.point - space.start) < _WANDERED), axis=1)
            start = xp.where(space.shared, outer.trial.repeat(self.size, 0), _choose(resumes, best.point, space.start))
            inner = _optimum(driver.iterate(estimator, changed(problem, start=start)))
            each = driver.map(_profiled, inner.point, inner.found, space)
            sums = jax.tree.map(lambda leaf: self.by_group(leaf).sum(axis=1), each)
            failures = xp.where(failed(inner.status) & (inner.status != Status.SD_COLLAPSED), inner.status, 0)
            whole = sums._replace(
                collapsed=sums.collapsed > 0, status=self.by_group(failures).max(axis=1).astype(np.int32)
            )
            outer = driver.map(_SharedStep(self.optimiser), outer, whole, self.leaders(space))
            return outer, _choose((outer.accepted | (outer.iterations == 1)).repeat(self.size), inner, best)

        def step_the_running(carry: tuple[Search, Optimum]) -> tuple[Search, Optimum]:
            (outer, best), running = carry, carry[0].status == Status.RUNNING
            if self.traced:
                new_outer, new_best = step(outer, best, problem)
                return _choose(running, new_outer, outer), _choose(running.repeat(self.size), new_best, best)
            rows = self.rows(groups := np.flatnonzero(running))
            new_outer, new_best = step(take(outer, groups), *take((best, problem), rows))
            put(outer, groups, new_outer)
            put(best, rows, new_best)
            bar.update()
            return carry

        initial = driver.init(estimator, problem)
        with self.driver.bar(None, " joint steps") as bar:
            carry = jax.tree.map(xp.array, (self.leaders(initial), _optimum(initial)))
            outer, best = repeat(
                lambda it: (it[0].status == Status.RUNNING).any(), step_the_running, carry, self.traced
            )
        verdict, iterations, out_of_steps = (it.repeat(self.size) for it in _optimum(outer)[2:])
        by_outer = xp.where(failed(verdict), np.int32(Status.ANOTHER_SUBJECT_FAILED), verdict)
        status = xp.where(failed(best.status) | (verdict == Status.OK), best.status, by_outer)
        return Optimum(best.point, best.found, status, iterations, best.out_of_steps | out_of_steps)
