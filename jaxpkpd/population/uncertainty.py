"""Standard errors of a population's estimates, and what is wrong with each."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..batch.task import take
from ..errors import listed
from ..individual.result import quantile
from ..objective.space import LINEAR, LOG, LOGIT, Space
from ..optimise.information import covariance
from ..status import Status, failed
from .conditional import Conditional
from .estimation import Solution, everyone
from .marginal import evaluate
from .problem import Population
from .variability import OMEGAS

_LEAST_FOR_SANDWICH = 8  # subjects
_MOST_FOR_CENTRAL = 300  # subjects; with more, a standard error is so short a step that one side will do
_ROWS = 2**13
_CURVED, _CLEARLY_CURVED = 1e-7, 0.02
_THIN = 0.05  # a sandwich's variance over the Hessian's; it is 0 for a parameter that only one subject informs
_RUN_OFF = (Status.AT_LOWER_BOUND, Status.AT_UPPER_BOUND, Status.RUNS_TO_ZERO, Status.RUNS_AWAY)


class Uncertainty(NamedTuple):
    """For the values that go with `Population.labels`."""

    covariance: np.ndarray
    cautious: np.ndarray  # errors for the limits: a sandwich can be far too small by chance, so at least the Hessian's
    status: np.ndarray
    notes: list[str]

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.diagonal(self.covariance))


def _invert(space: Space, theta: Any, gradient: Any, information: Any, held: Any, _: Any) -> Any:
    return covariance(theta, gradient, information, space._replace(held=held))


def _hessian(conditional: Conditional, solution: Solution, entries: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Over `entries`, from differences of the gradient, as one batch. NaN if the objective is not smooth there."""
    space, theta, count = conditional.population.space, solution.theta, len(solution.scores)
    steps = np.eye(len(theta))[entries] * np.minimum(0.1 * errors, np.where(space.scale == LINEAR, np.inf, 0.03))
    steps *= np.where(theta + steps > space.upper, -1, 1)
    central = count <= _MOST_FOR_CENTRAL and not solution.averaged  # for SAEM it is an approximation anyway
    points = np.clip(theta + (np.r_[steps, -steps] if central else steps / 2), space.lower, space.upper)
    gradients: list[Any] = []
    for part in np.array_split(points, min(len(points), -(-len(points) * count // _ROWS))):
        rows = everyone(conditional, len(part))
        found, _ = evaluate(conditional, part, rows, take(solution.shares.visit, rows.subject))
        gradients.append(np.where(failed(found.status)[:, None], np.nan, found.gradient))
    if not central:
        points = np.r_[points, [theta] * len(points)]
        gradients.append(
            [solution.shares.score.sum(axis=0) @ conditional.population.chain(theta[None])[0]] * len(entries)
        )
    (up, down), (above, below) = np.split(np.concatenate(gradients), 2), np.split(points, 2)
    hessian = np.zeros((len(theta), len(theta)))
    hessian[np.ix_(entries, entries)] = ((up - down) / (above - below).sum(axis=1, keepdims=True))[:, entries]
    size = np.sqrt(abs(np.diagonal(hessian)))
    return np.where(abs(hessian - hessian.T) <= 0.1 * np.outer(size, size), (hessian + hessian.T) / 2, np.nan)


def _least_curvature(matrix: np.ndarray, entries: np.ndarray) -> float:
    """The least eigenvalue over `entries`, with the diagonal scaled to 1."""
    part = matrix[np.ix_(entries, entries)]
    size = np.sqrt(abs(np.diagonal(part))) + 1e-150
    return np.linalg.eigvalsh(part / np.outer(size, size)).min(initial=1) if np.isfinite(part).all() else np.nan


def _of_theta(conditional: Conditional, solution: Solution) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """The covariance that was asked for, the inverse curvature that it rests on, the statuses, and notes."""
    population = conditional.population
    notes: list[str] = []
    settings, space, theta = population.settings, population.space, solution.theta
    _, pull, prior = (it[0] for it in population.prior_terms(theta[None]))
    # Only an entry that the data hardly determine can be on its way off. Elsewhere the gradient is noise.
    gradient = np.where(np.diagonal(solution.information + prior) < 0.25, solution.gradient + pull, 0.0)

    def invert(information: np.ndarray, held: np.ndarray) -> Any:
        arguments = (it[None] for it in (theta, gradient, information + prior, held))
        return [it[0] for it in population.resident_space.map(_invert, np.zeros(1), *arguments)]

    # An entry that has run off has nearly no information, whatever the sign of what is left of its gradient.
    information = solution.information + prior
    faint = (space.scale != LINEAR) & (np.diagonal(information) < 1e-3) & (abs(theta - space.start) > 2)
    inverse, status = invert(solution.information, space.held | faint)
    vanishes = (theta < space.start) & np.isinf(space.lower) & np.isinf(space.high)
    status = np.where(faint & (status == Status.OK), np.where(vanishes, Status.RUNS_TO_ZERO, Status.RUNS_AWAY), status)
    if settings.information == "none":
        return inverse * np.nan, inverse * np.nan, status, notes
    if settings.information != "expected":  # SAEM has no objective to differentiate, so FOCEI's stands in
        held = space.held | faint | np.isin(status, (Status.AT_LOWER_BOUND, Status.AT_UPPER_BOUND))
        hessian = _hessian(conditional, solution, np.flatnonzero(~held), 1 / np.sqrt(np.diagonal(information)))
        # Where the expected information is flat, the Hessian must clearly say otherwise: its rounding is not enough.
        doubted = status == Status.NOT_DETERMINED
        for left_out, least, overrules in (
            (held, _CLEARLY_CURVED if doubted.any() else _CURVED, True),
            (held | (np.diagonal(inverse) == 0), _CURVED, False),
            (held | (status != Status.OK), _CURVED, False),
        ):
            if _least_curvature(hessian + prior, np.flatnonzero(~left_out)) > least:
                inverse, verdict = invert(np.nan_to_num(hessian), left_out)
                status = np.where(left_out | (doubted & (not overrules)), status, verdict)
                break
        else:
            notes.append(
                "the objective's Hessian is not positive definite or not smooth at the estimates, so the standard "
                "errors rest on the expected information; check them with the bootstrap"
            )
    if settings.information == "sandwich" and np.count_nonzero(population.study.counts) >= _LEAST_FOR_SANDWICH:
        sandwich = inverse @ (solution.scores.T @ solution.scores + prior) @ inverse
        thin = ((np.diagonal(sandwich) < _THIN * np.diagonal(inverse)) & (status == Status.OK))[: population.typical]
        if not thin.any():
            return sandwich, inverse, status, notes
        notes.append(
            f"{listed(np.array(population.labels)[np.flatnonzero(thin)])}: too few subjects bear on it for a sandwich, "
            "so all standard errors are from the inverse Hessian"
        )
    return inverse, inverse, status, notes


def _statuses(
    population: Population, theta: np.ndarray, status: np.ndarray, errors: np.ndarray, notes: list[str]
) -> np.ndarray:
    """From the statuses of the numbers in L to those of the SDs and correlations."""
    values, status = population.described(theta), status.copy()
    for block, span in population.spans:
        (i, j), value, error = np.tril_indices(len(block.names)), values[span], errors[span]
        factor = block.unpacked(population.space.natural(theta)[0][span])
        ended = np.isin(status[span][i == j], _RUN_OFF) & (theta < population.space.start)[span][i == j]
        ended |= status[span][i == j] == Status.AT_LOWER_BOUND
        collapsed = ended & (np.linalg.norm(factor, axis=1) < 0.03 * np.linalg.norm(block.factor, axis=1))
        collapsed[0] = ended[0]
        unknown = ~(error > 0) | (error > np.where(i == j, 2 * value, 1.0))
        flat = (status[span] == Status.NOT_DETERMINED) & ((len(i) == 1) | (i != j))
        status[span] = np.select(
            [(i == j) & collapsed[i], collapsed[i] | collapsed[j], (i != j) & (abs(value) > 0.995)],
            [
                Status.RUNS_TO_ZERO,
                Status.NOT_DETERMINED,
                np.where(value > 0, Status.AT_UPPER_BOUND, Status.AT_LOWER_BOUND),
            ],
            np.where((unknown & ~np.isnan(error)) | flat, Status.NOT_DETERMINED, Status.OK),
        )
        for name in np.array(block.names)[ended & ~collapsed]:
            notes.append(
                f"the random effect of {name} is a combination of others in its block, so the block has more "
                "correlations than the data support; split it"
            )
    return status


@np.errstate(all="ignore")
def uncertainty(conditional: Conditional, solution: Solution) -> Uncertainty:
    population, theta, size = conditional.population, solution.theta, len(solution.theta)
    if solution.status != Status.OK or not population.settings.estimates or population.space.held.all():
        unknown = np.full((size, size), np.nan)
        return Uncertainty(unknown, unknown[0], np.full(size, solution.status or Status.NO_STANDARD_ERROR), [])
    matrix, inverse, status, notes = _of_theta(conditional, solution)
    steps = 1e-6 * np.eye(size)
    slopes = (population.described(theta + steps) - population.described(theta - steps)).T / 2e-6
    described = slopes @ matrix @ slopes.T
    status = _statuses(population, theta, status, np.sqrt(np.diagonal(described)), notes)
    usable = np.where(status == Status.OK, 1.0, np.nan)
    cautious = np.sqrt(np.maximum(np.diagonal(described), np.diagonal(slopes @ inverse @ slopes.T)))
    return Uncertainty(described * np.outer(usable, usable), cautious * usable, status, notes)


def limits(population: Population, value: np.ndarray, errors: np.ndarray, level: float) -> np.ndarray:
    """Lower and upper. An SD is taken on the log scale, and a correlation on Fisher's z, which is a logit."""
    space, is_sd = population.space, np.array([label.startswith(OMEGAS) for label in population.labels])
    is_typical = np.arange(len(value)) < population.typical
    scale = np.where(is_typical, space.scale, np.where(is_sd, LOG, LOGIT))
    low, high = (
        np.where(is_typical, space.low, is_sd - 1.0),
        np.where(is_typical, space.high, np.where(is_sd, np.inf, 1)),
    )
    reach = special.stdtrit(max(np.count_nonzero(population.study.counts) - 1, 1), quantile(level))
    step = np.array([[-reach], [reach]]) * errors
    with np.errstate(all="ignore"):
        share = (value - low) / (high - low)
        logit = low + (high - low) * special.expit(special.logit(share) + step / ((value - low) * (1 - share)))
        return np.clip(
            np.select([scale == LINEAR, scale == LOG], [value + step, value * np.exp(step / value)], logit),
            low,
            high,
        )
