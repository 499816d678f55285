"""From an optimum to estimates, standard errors and predictions."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, namespace, outer
from ..batch.driver import Driver
from ..objective.likelihood import Likelihood, Problem
from ..objective.space import Space
from ..optimise.information import covariance, eliminate, inside_bounds
from ..optimise.search import diagonal, plus_diagonal
from ..solve.dynamics import Dynamics
from ..status import Status, first_of
from ..tracing import jacobian
from .optimum import Optimum

_MOST_FOR_ERRORS = 200  # estimated numbers; the matrix takes a solve for each


class Summary(NamedTuple):
    """The estimated numbers come first, then the outputs that are constant in time."""

    estimate: Any
    se: Any
    status: Any
    covariance: Any  # of the estimated numbers
    leverage: Any  # for each estimated number, the part of it that the data determine, rather than its prior
    log_likelihood: Any
    predicted: list[Any]
    weighted_residual: list[Any]


@dataclasses.dataclass(frozen=True)
class Information:
    """A subject's information matrix by forward sensitivities: the Fisher matrix, or the objective's Hessian."""

    likelihood: Likelihood
    observed: bool
    differentiates = True

    def __call__(self, point: Array, problem: Problem) -> Any:
        program = self.likelihood.program
        forward = dataclasses.replace(self.likelihood, program=dataclasses.replace(program, way=program.way.forward()))
        if not self.observed:
            return forward.evaluate(point, problem).fisher
        _, hessian = jacobian(lambda u: forward.evaluate(u[0], problem).gradient, [point], jnp.ones(len(point)), False)
        return (hessian + hessian.T) / 2


def shared_part(point: Array, information: Array, space: Space) -> Array:
    return eliminate(information, ~space.shared & inside_bounds(point, space), space.shared).schur


@dataclasses.dataclass(frozen=True)
class _Summarise:
    likelihood: Likelihood

    def __call__(self, point: Array, gradient: Array, information: Array | None, problem: Problem) -> Summary:
        likelihood, space = self.likelihood, problem.space
        theta, slope = space.natural(point)
        estimates = likelihood.split(theta, problem.values)
        values = likelihood.merge(estimates, problem.values)
        predicted, _ = likelihood.predict(values, problem.subject)
        pairs = likelihood.distributions(values, predicted, problem.measured)
        residuals = [
            (model.transform(data.value)[0] - location) / scale
            for model, data, (location, scale) in zip(likelihood.models(values), problem.measured, pairs)
        ]
        fitted = -likelihood.misfit(values, pairs, problem.measured), predicted, residuals
        if information is None:
            estimate = jnp.concatenate([theta, self._constants(estimates, problem)])
            unknown = jnp.full(len(estimate), Status.NO_STANDARD_ERROR, jnp.int32)
            return Summary(estimate, jnp.full(len(estimate), np.nan), unknown, None, jnp.ones(len(point)), *fitted)

        _, pull, prior = space.penalty(point, np.True_)
        information = plus_diagonal(information, jnp.where(space.shared, prior, 0.0))
        matrix, status = covariance(point, gradient + jnp.where(space.shared, pull, 0.0), information, space)
        constants, rows = jacobian(lambda estimates: self._constants(estimates, problem), estimates, slope)
        rows = jnp.zeros((len(constants), len(point))) if rows is None else rows
        # The delta method. A constant that moves with a doubtful estimate is doubtful too.
        variances = dot(jnp.sum(rows[:, None, :] * matrix[None], axis=-1), rows)
        doubtful = jnp.any((rows != 0) & (status >= Status.NOT_DETERMINED)[None, :], axis=1)
        inherited = first_of((doubtful, Status.NOT_DETERMINED), otherwise=np.zeros(len(constants)))
        status = jnp.concatenate([status, inherited])
        se = jnp.concatenate([slope * jnp.sqrt(diagonal(matrix)), jnp.sqrt(variances)])
        leverage = jnp.where(diagonal(matrix) > 0, 1 - prior * diagonal(matrix), 0.0)
        estimate, se = jnp.concatenate([theta, constants]), jnp.where(status == Status.OK, se, np.nan)
        return Summary(estimate, se, status, matrix * outer(slope, slope), leverage, *fitted)

    def _constants(self, estimates: list[Array], problem: Problem) -> Array:
        program = self.likelihood.program
        if not program.constants:
            return jnp.zeros(0)
        values = self.likelihood.merge(estimates, problem.values)[: len(program.skeleton.places)]
        dynamics = Dynamics(program, program.skeleton.build(values), problem.subject)
        return jnp.stack(dynamics.report(program.constants, *dynamics.example))


def summarise(
    driver: Driver, likelihood: Likelihood, problem: Problem, optimum: Optimum, joint: bool, observed: bool
) -> Summary:
    point, space = optimum.point, problem.space
    information, gradient = optimum.found.fisher, optimum.found.gradient
    if (observed or information is None) and 0 < point.shape[1] <= _MOST_FOR_ERRORS:
        information = driver.map(Information(likelihood, observed), point, problem)
    if joint:  # give each subject what the others know about the shared parameters
        gradient = namespace(gradient).where(space.shared, gradient.sum(axis=0)[None], gradient)
        if information is not None:
            own = driver.map(shared_part, point, information, space)
            information = information + (own.sum(axis=0)[None] - own)
    return driver.map(_Summarise(likelihood), point, gradient, information, problem)


def degrees_of_freedom(summary: Summary, counts: Any, shared: Any, is_sd: np.ndarray) -> tuple[Any, Any]:
    """n and n − p for each subject, then for the study. p counts the model's parameters by their leverage."""
    xp = namespace(summary, counts)
    leverage = xp.where(~is_sd[None] & (counts > 0)[:, None], xp.nan_to_num(summary.leverage), 0.0)
    common = xp.where(shared, leverage, 0.0).sum(axis=1).max()
    left = counts - xp.where(shared, 0.0, leverage).sum(axis=1) - common * counts / counts.sum()
    return xp.append(counts, counts.sum()), xp.append(left, left.sum())
