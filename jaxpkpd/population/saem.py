"""SAEM: draw each subject's random effects by MCMC, and move θ by stochastic approximation.

The mean gradient of the complete-data likelihood is that of the marginal likelihood, so its root is the exact maximum.
A plain EM step divides it by the information that there would be if the effects were known, and crawls wherever that
is much more than there is: for covariate effects, small variances and sparse subjects. Here it is divided by the
expected marginal information. The gain stays constant until θ stops drifting, and then falls while θ is averaged.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..individual.virtual import generator
from ..objective.likelihood import Evaluation
from ..objective.space import LINEAR
from ..status import Status, failed
from .algebra import precision_of, solved, times, turned
from .chains import Chains, Draws
from .conditional import Conditional, Visit
from .information import expected_information, on_theta
from .marginal import Rows, by_sd, find_modes
from .problem import Population

MAX_ITERATIONS, TOLERANCE = 500, 0.15  # the tolerance is on the Monte Carlo error, in standard errors
_LEAST_ROWS = 64  # subjects × chains
_STEPS = 2  # of each chain in an iteration
_WINDOW, _LEAST_AVERAGED, _REFRESH = 10, 25, 5  # iterations
_GAIN, _LONGEST, _COLLAPSED = 0.6, 0.3, 2.5  # the last two are on a log scale
_STREAM = 3


class State(NamedTuple):
    """All that a run needs to go on. Arrays have a row for each group, or for each of the `Rows`."""

    iteration: Any
    averaged: Any  # how many iterations; 0 while θ still drifts
    theta: np.ndarray
    history: np.ndarray  # (iterations, groups, θ)
    status: np.ndarray
    information: np.ndarray  # the expected, on the centre and the cells of L
    curvature: np.ndarray  # the same, on θ
    size: np.ndarray  # of the gradient, lately
    sums: np.ndarray  # (2, groups, θ): of the Newton steps while averaging, and of their squares
    z: np.ndarray
    fisher: np.ndarray
    bend: np.ndarray  # see `Chains.score`
    scores: np.ndarray  # summed while averaging
    lost: np.ndarray  # each row's status

    def estimate(self) -> np.ndarray:
        return self.history[-self.averaged :].mean(axis=0) if self.averaged else self.theta


def begin(conditional: Conditional, theta: np.ndarray, rows: Rows, near: Visit) -> State:
    """From a FOCEI fit and its modes. An SD that has collapsed there gets another chance."""
    population, size, space = conditional.population, theta.shape[1], conditional.population.space
    lifted = population.is_sd & ~space.held & (theta < space.start - _COLLAPSED)
    theta = np.where(lifted, space.start - _COLLAPSED, theta)
    chains = population.settings.chains or max(2, math.ceil(_LEAST_ROWS / len(population.data)))
    centre, factor = (it[rows.group] for it in population.centre_and_factor(theta))
    visit = find_modes(conditional, rows.subject, centre, factor, near, thorough=False)
    status, fisher = np.maximum.reduceat(visit.found.status, rows.starts), visit.found.fisher
    fisher = np.where(failed(visit.found.status)[:, None, None], 0.0, fisher)
    scored = centre.shape[1] + len(population.cells.rows)
    return State(
        iteration=0,
        averaged=0,
        theta=theta,
        history=theta[None],
        status=np.where(failed(status), status, Status.RUNNING),
        information=np.zeros((len(theta), scored, scored)),
        curvature=np.zeros((len(theta), size, size)),
        size=np.ones_like(theta),
        sums=np.zeros((2, *theta.shape)),
        z=np.repeat(visit.z[:, None], chains, axis=1),
        fisher=fisher,
        bend=np.zeros((len(fisher), len(population.sds), *[population.cells.effects] * 2)),
        scores=np.zeros((len(fisher), scored)),
        lost=visit.found.status,
    )


def _refreshed(state: State, chains: Chains, draws: Draws, rows: Rows, chain: np.ndarray) -> State:
    """The expected information, linearised at one chain's draws. It changes slowly, so it serves a few iterations."""
    conditional, own = chains.conditional, Draws(*(it[:, state.iteration % draws.z.shape[1]] for it in draws))
    found = Evaluation._make([own.misfit, own.gradient, own.fisher, None, own.collapsed, own.status])
    slopes = by_sd(conditional, rows.subject, Visit(own.z, chains.centre + times(chains.factor, own.z), found, None))
    information = rows.total(expected_information(conditional.population, chains.factor, own.fisher, slopes))
    reach = (factor := chains.factor) @ solved(precision_of(factor, own.fisher))
    forget = 1 / (2 + state.averaged / _REFRESH) if state.iteration else 1.0
    return state._replace(
        bend=state.bend + forget * (turned(factor)[:, None] @ slopes @ reach[:, None] - state.bend),
        information=(information := state.information + forget * (information - state.information)),
        curvature=on_theta(chain, information),
    )


def _newton(state: State, population: Population, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step to subtract, and the matrix that gave it."""
    space, (_, pull, prior) = population.space, population.prior_terms(state.theta)
    gradient, identity = gradient + pull, np.eye(gradient.shape[1])
    pressed = ((state.theta <= space.lower) & (gradient > 0)) | ((state.theta >= space.upper) & (gradient < 0))
    free = ~space.held & ~pressed
    # The brake keeps a parameter that the data hardly determine from wandering with the noise.
    diagonal = np.diagonal(state.curvature, axis1=1, axis2=2)
    brake = np.where(space.scale == LINEAR, 1e-300, 0.3 + state.size) + 0.02 * diagonal
    matrix = np.where(free[:, :, None] & free[:, None], state.curvature + prior + identity * brake[:, None], identity)
    return np.nan_to_num(times(solved(matrix), gradient * free), posinf=0, neginf=0), matrix


def _moved(state: State, conditional: Conditional, step: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    population = conditional.population
    space, error = population.space, 1 / np.sqrt(np.diagonal(matrix, axis1=1, axis2=2))
    longest = np.where(space.scale == LINEAR, np.maximum(_LONGEST * abs(state.theta), 3 * error), _LONGEST)
    step = step * _GAIN / (1 + state.averaged / 10) ** 0.6
    step /= np.maximum((abs(step) / longest).max(axis=1, keepdims=True), 1.0)
    return np.clip(state.theta - step * (state.status == Status.RUNNING)[:, None], space.lower, space.upper)


def _is_settled(state: State, matrix: np.ndarray) -> bool:
    """Whether θ has lately gone no further than a random walk with its steps would."""
    if state.iteration < _WINDOW + 2:
        return False
    steps = np.diff(state.history[-_WINDOW - 1 :], axis=0)
    walked, drift = (steps * times(matrix, steps)).sum(axis=(0, 2)), steps.sum(axis=0)
    return bool(np.mean((drift * times(matrix, drift)).sum(axis=1) < np.maximum(0.7 * walked, 0.05)) > 0.7)


def monte_carlo_error(state: State, matrix: np.ndarray) -> np.ndarray:
    """Of each entry of θ, in standard errors. The factor 2 allows for the chains' memory."""
    mean, square = state.sums / max(state.averaged, 1)
    return np.sqrt(2 * abs(square - mean**2) / max(state.averaged, 1) / np.diagonal(solved(matrix), axis1=1, axis2=2))


def _simulated(state: State, conditional: Conditional, rows: Rows) -> tuple[State, Chains, Draws]:
    """The chains at θ. If a subject fails there with all its chains, θ goes back towards where it came from."""
    for _ in range(12):
        centre, factor = (it[rows.group] for it in conditional.population.centre_and_factor(state.theta))
        chains = Chains(conditional, rows.subject, centre, factor, state.fisher)
        draws = chains.at(state.z)
        if not (draws.status != Status.OK).any():
            return state, chains, draws
        # A chain that has failed takes the place of a neighbour that has not.
        sound = np.where(failed(draws.status), draws.status.argmin(axis=1)[:, None], np.arange(draws.z.shape[1]))
        draws = Draws(*(it[np.arange(len(sound))[:, None], sound] for it in draws))
        worst = np.maximum.reduceat(draws.status[:, 0], rows.starts)
        if not (back := failed(worst) & (state.status == Status.RUNNING)).any():
            return state, chains, draws
        conditional.patient |= bool(np.any(worst == Status.TOO_MANY_STEPS))
        earlier = state.history[max(-2, -len(state.history))]
        state = state._replace(theta=np.where(back[:, None], (state.theta + 2 * earlier) / 3, state.theta))
    lost = np.where(back[rows.group], draws.status[:, 0], state.lost)
    return state._replace(status=np.where(back, worst, state.status), lost=lost), chains, draws


def _iterate(state: State, conditional: Conditional, rows: Rows) -> State:
    population = conditional.population
    settings, rng = population.settings, generator(population.settings.seed, _STREAM, state.iteration)
    state, chains, draws = _simulated(state, conditional, rows)
    chain, scores = population.chain(state.theta), np.zeros_like(state.scores)
    if state.iteration % _REFRESH == 0:
        state = _refreshed(state, chains, draws, rows, chain)
    for _ in range(_STEPS):
        draws, stalled = chains.step(draws, rng)
        scores += chains.score(draws, state.bend) / _STEPS
        conditional.patient |= stalled > 0.01
    gradient = times(turned(chain), rows.total(scores))
    step, matrix = _newton(state, population, gradient)
    theta = _moved(state, conditional, step, matrix)

    # The chains follow θ as they would in a linear model, so that they stay at home in their new density.
    centre, factor = (it[rows.group] for it in population.centre_and_factor(theta))
    shift = (centre - chains.centre)[:, None] + draws.z @ turned(factor - chains.factor)
    collapsed = np.logical_or.reduceat(draws.collapsed.all(axis=1), rows.starts)
    averages = bool(state.averaged) or _is_settled(state, matrix)
    state = state._replace(
        iteration=state.iteration + 1,
        averaged=state.averaged + averages,
        theta=theta,
        history=np.concatenate([state.history[:-1], state.theta[None], theta[None]]),
        status=np.where(collapsed & (state.status == Status.RUNNING), Status.SD_COLLAPSED, state.status),
        size=0.8 * state.size + 0.2 * abs(gradient),
        sums=state.sums + np.stack([step, step**2]) * averages,
        z=draws.z - shift @ chains.pulled,
        fisher=state.fisher + 0.1 * (draws.fisher.mean(axis=1) - state.fisher),
        scores=state.scores + scores * averages,
    )
    verdict = Status.RUNNING
    if state.averaged >= _LEAST_AVERAGED:
        error = np.median(monte_carlo_error(state, matrix).max(axis=1))
        verdict = Status.OK if error < (settings.tolerance or TOLERANCE) else verdict
    if verdict == Status.RUNNING and state.iteration >= (settings.max_iterations or MAX_ITERATIONS):
        verdict = Status.OK if state.averaged >= _LEAST_AVERAGED and error < 0.5 else Status.NOT_CONVERGED
    return state._replace(status=np.where(state.status == Status.RUNNING, verdict, state.status))


@np.errstate(all="ignore")  # a rejected proposal's NaNs are expected
def run(conditional: Conditional, state: State, rows: Rows, watch: Callable[[State], None]) -> State:
    while (state.status == Status.RUNNING).any():
        watch(state := _iterate(state, conditional, rows))
    return state
