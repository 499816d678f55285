"""From an optimum to estimates, standard errors and predictions."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, namespace, product
from ..batch.driver import Driver
from ..objective.likelihood import Likelihood, Problem
from ..objective.space import Space
from ..optimise.information import covariance, eliminate, movable
from ..optimise.search import diagonal
from ..status import Status, first_of
from ..tracing import jacobian
from .optimum import Optimum

_MOST_FOR_ERRORS = 200  # estimated numbers; the matrix takes a solve for each


class Summary(NamedTuple):
    """The estimated numbers come first, then the outputs that are constant in time."""

    estimate: Any
    se: Any
    status: Any
    covariance: Any  # of the point
    leverage: Any  # for each estimated number, the part of it that the data determine, rather than its prior
    log_likelihood: Any
    predicted: list[Any]
    weighted_residual: list[Any]


@dataclasses.dataclass(frozen=True)
class Information:
    """A subject's matrix of one kind: the Fisher matrix, the objective's Hessian, or the scores' outer products."""

    likelihood: Likelihood
    kind: str
    differentiates = True

    def __call__(self, point: Array, problem: Problem) -> Any:
        forward = dataclasses.replace(self.likelihood.forward(), empirical=self.kind == "empirical")
        if self.kind != "observed":
            return forward.evaluate(point, problem).fisher
        _, hessian = jacobian(lambda u: forward.evaluate(u[0], problem).gradient, [point], jnp.ones(len(point)), False)
        return (hessian + hessian.T) / 2


def _shared_parts(point: Array, information: Array, meat: Array | None, space: Space) -> tuple[Array, Array | None]:
    """What a subject knows about the shared parameters, with its own ones free to follow them."""
    blocks = eliminate(information, ~space.shared & movable(point, space), space.shared)
    return blocks.schur, None if meat is None else product(blocks.response.T, meat, blocks.response)


@dataclasses.dataclass(frozen=True)
class _Summarise:
    likelihood: Likelihood

    def __call__(self, point: Array, gradient: Array, information: Any, meat: Any, problem: Problem) -> Summary:
        likelihood, space = self.likelihood, problem.space
        (theta, slope), values = space.natural(point), likelihood.values_at(point, problem)
        predicted, _ = likelihood.predict(values, problem.subject)
        laws = likelihood.laws(values, predicted, problem.measured)
        residuals = [it.residual(data, law) for it, data, law in zip(likelihood.models(values), problem.measured, laws)]
        fitted = -likelihood.misfit(values, laws, problem.measured), predicted, residuals
        constants, rows = likelihood.constants(point, problem)
        estimate = jnp.concatenate([theta, constants])
        if information is None:
            unknown = jnp.full(len(estimate), Status.NO_STANDARD_ERROR, jnp.int32)
            return Summary(estimate, jnp.full(len(estimate), np.nan), unknown, None, jnp.ones(len(point)), *fitted)

        _, pull, shared_prior = space.penalty(point, space.shared)
        matrix, status = covariance(point, gradient + pull, information + shared_prior, space)
        leverage = jnp.where(space.held, 0.0, 1 - dot(space.penalty(point, np.True_)[2], matrix))
        if meat is not None:
            matrix = product(matrix, meat + shared_prior, matrix)
        # The delta method. A constant that moves with a doubtful estimate is doubtful too.
        doubtful = jnp.any((rows != 0) & (status >= Status.NOT_DETERMINED)[None, :], axis=1)
        inherited = first_of((doubtful, Status.NOT_DETERMINED), otherwise=np.zeros(len(constants)))
        status = jnp.concatenate([status, inherited])
        se = jnp.concatenate([slope * jnp.sqrt(diagonal(matrix)), jnp.sqrt(dot(product(rows, matrix), rows))])
        return Summary(estimate, jnp.where(status == Status.OK, se, np.nan), status, matrix, leverage, *fitted)


def summarise(
    driver: Driver, likelihood: Likelihood, problem: Problem, optimum: Optimum, joint: bool, kind: str, clusters: Any
) -> Summary:
    """With `clusters` above 1, a sandwich takes that many subjects as its independent units, not the observations."""
    point, space, xp = optimum.point, problem.space, namespace(optimum)
    information, gradient, meat = optimum.found.fisher, optimum.found.gradient, None
    if 0 < point.shape[1] <= _MOST_FOR_ERRORS:
        if kind == "observed" or information is None:
            information = driver.map(Information(likelihood, kind), point, problem)
        if kind.endswith("sandwich"):
            if kind == "observed sandwich":
                information = driver.map(Information(likelihood, "observed"), point, problem)
            if clusters > 1:
                scores = gradient - gradient.sum(axis=0)[None] / clusters * (gradient != 0).any(axis=1)[:, None]
                meat = scores[:, :, None] * scores[:, None, :] * clusters / (clusters - 1)
            else:
                meat = driver.map(Information(likelihood, "empirical"), point, problem)
    if joint:  # give each subject what the others know about the shared parameters
        gradient = xp.where(space.shared, gradient.sum(axis=0)[None], gradient)
        if information is not None:
            known, scattered = driver.map(_shared_parts, point, information, meat, space)
            information = information + (known.sum(axis=0)[None] - known)
            meat = None if meat is None else meat + (scattered.sum(axis=0)[None] - scattered)
    return driver.map(_Summarise(likelihood), point, gradient, information, meat, problem)


def degrees_of_freedom(summary: Summary, counts: Any, shared: Any, is_error: np.ndarray) -> tuple[Any, Any]:
    """n and n − p for each subject, then for the study. p counts the model's parameters by their leverage."""
    xp = namespace(summary, counts)
    leverage = xp.where(~is_error[None] & (counts > 0)[:, None], xp.nan_to_num(summary.leverage), 0.0)
    common = xp.where(shared, leverage, 0.0).sum(axis=1).max()
    left = counts - xp.where(shared, 0.0, leverage).sum(axis=1) - common * counts / counts.sum()
    return xp.append(counts, counts.sum()), xp.append(left, left.sum())
