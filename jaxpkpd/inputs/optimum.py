"""The MAP at given weights, within the bounds; and what the data have to say about the weights there."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..batch.task import put, take
from ..individual.optimum import Finder
from ..mcmc.density import Order
from ..objective.space import LINEAR
from ..optimise.levenberg import LevenbergMarquardt
from ..posterior.modes import Search, search_space
from ..status import Status, failed
from .objective import InputObjective, Setup
from .problem import InputProblem
from .shooting import MultipleShooting

_FEASIBLE = 1e-7  # how far a bound may be passed, relative to the size of what it bounds
_ROUNDS = 25


class Solved(NamedTuple):
    point: Any
    status: Any
    out_of_steps: Any


class Appraisal(NamedTuple):
    """At a MAP, leaving out the bounds. With h the leverage of an observation, and z its residual in SDs:"""

    log_likelihood: Any
    log_evidence: Any  # by Laplace's method, at these weights and SDs
    squares: Any  # Σ z²
    left_out: Any  # Σ (z / (1 − h))²: the squared errors of predicting each value from the others, to first order
    freedom: Any  # Σ h
    roughness: Any  # R, of each curve
    determined: Any  # for each curve, how many of its penalised directions the data determine
    informing: Any  # for each entry, how many observations it is the SD of
    absorbed: Any  # and the sum of their leverages
    gradient: Any
    metric: Any
    limited: Any  # the values that `Limits` bounds


@dataclasses.dataclass(frozen=True)
class _Appraise:
    objective: InputObjective

    def __call__(self, x: Array, integrated: Array, setup: Setup) -> Appraisal:
        objective, path = self.objective, self.objective.path(x, setup)
        (found, rows), prior = objective.misfit(x, setup, path), objective.prior(x, setup, Order.METRIC)
        metric, both = found.fisher + prior.metric, integrated[:, None] & integrated[None, :]
        root = jnp.linalg.cholesky(jnp.where(both, metric, np.eye(len(x))))
        covariance = jnp.where(both, jax.scipy.linalg.cho_solve((root, True), jnp.eye(len(x))), 0.0)
        leverage = jnp.sum(rows.location @ covariance * rows.location, axis=1)
        volume = jnp.sum(integrated * np.log(2 * np.pi) / 2 - jnp.log(jnp.diagonal(root)))
        roughness, determined = [], []
        for k, (form, at, curve) in enumerate(
            zip(objective.forms, objective.spans(), setup.curves), objective.parameters
        ):
            rough = form.roughness(x[at], curve)
            roughness.append(rough.value)
            determined.append(curve.rank - jnp.exp(x[k]) * jnp.sum(covariance[at, at] * rough.metric))
        return Appraisal(
            -found.value,
            prior.value - found.value + volume,
            jnp.sum(rows.residual**2),
            jnp.sum((rows.residual / (1 - leverage)) ** 2),
            jnp.sum(leverage),
            jnp.stack(roughness),
            jnp.stack(determined),
            rows.scale.sum(axis=0),
            leverage @ rows.scale,
            found.gradient - prior.gradient,
            metric,
            objective.limited(objective.nodes(x, setup), path.values),
        )


@dataclasses.dataclass(frozen=True)
class Maximiser:
    """Rows are subjects, or copies of them. The weights and the SDs stay as they are given."""

    problem: InputProblem
    lifted: bool  # whether the states are unknowns too
    tolerance: float = 1e-9

    def _search(self, setup: Setup, start: np.ndarray, jointly: bool) -> Solved:
        problem, driver = self.problem, self.problem.study.driver.quiet()
        hyper, priors = problem.is_sd | problem.is_weight, setup.posed.priors
        joint = jointly and bool((problem.shared & ~hyper).any())
        plain = np.ones(start.shape, bool)
        plain[:, : problem.objective.parameters] = (priors.space.scale == LINEAR) & np.isinf(
            priors.space.upper - priors.space.lower
        )
        for form, at in zip(problem.objective.forms, problem.objective.spans()):
            plain[:, at] = not form.is_parametric
        space = search_space(start, plain, problem.shared & joint)
        search = Search(space._replace(held=space.held | hyper | (problem.shared & (not joint))), setup)
        optimiser = LevenbergMarquardt(tolerance=self.tolerance, max_iterations=500)
        if self.lifted:
            found: Any = driver.iterate(MultipleShooting(problem.objective, optimiser), search).search
        else:
            found = Finder(driver, problem.objective, optimiser, joint, len(start) if joint else 1, False)(search)
        return Solved(found.point, found.status, found.out_of_steps)

    def appraise(self, setup: Setup, point: np.ndarray) -> Appraisal:
        problem = self.problem
        integrated = np.broadcast_to(~(problem.is_sd | problem.is_weight | problem.shared), point.shape)
        return problem.study.driver.quiet().map(_Appraise(problem.objective), point, integrated, setup)

    def __call__(self, setup: Setup, start: np.ndarray, jointly: bool = True) -> Solved:
        """Unless `jointly`, the shared parameters are held too."""
        if (limits := setup.limits) is None:
            return self._search(setup, start, jointly)
        limits, values = jax.tree.map(np.array, limits), self.appraise(setup, start).limited
        finite = np.where(np.isfinite([limits.lower, limits.upper]), abs(np.array([limits.lower, limits.upper])), 0)
        size = np.maximum(np.nan_to_num(abs(values)), finite.max(axis=0)).max(axis=1, keepdims=True)
        size[..., : len(self.problem.objective.solve.own)] = 1
        size, running = np.where(size > 0, size, 1.0), np.arange(len(start))
        solved = Solved(start.copy(), np.zeros(len(start), np.int32), np.zeros(len(start), bool))
        for count in range(_ROUNDS):
            limits.stiffness[...] = min(3.0 ** (count + 1), 1e4) / size
            own = take(setup._replace(limits=limits), running)
            put(solved, running, found := self._search(own, solved.point[running], jointly))
            values = self.appraise(own, found.point).limited
            shift = own.limits.excess(values)
            unsettled = (abs(shift - own.limits.shift) > _FEASIBLE * size[running]).any(axis=(1, 2)) & ~failed(
                found.status
            )
            # The multiplier is stiffness² × shift, and must not change as the stiffness grows.
            limits.shift[running] = shift * (min(3.0 ** (count + 1), 1e4) / min(3.0 ** (count + 2), 1e4)) ** 2
            far = (abs(values - values.clip(own.limits.lower, own.limits.upper)) > 1e-4 * size[running]).any(
                axis=(1, 2)
            )
            solved.status[running[far & unsettled]] = Status.BEYOND_BOUNDS
            if not unsettled.any():
                break
            running = running if jointly and self.problem.shared.any() else running[unsettled]
        return solved
