"""One way in to every method, with other starts, progress and checkpoints."""

from typing import Any, NamedTuple

import numpy as np

from ..batch.checkpoint import Entry
from ..batch.task import take
from ..individual.virtual import generator
from ..objective.space import LINEAR
from ..status import Status, failed
from . import saem
from .conditional import Conditional, Visit
from .importance import sampled_likelihood
from .information import on_theta
from .marginal import Rows, Shares, evaluate
from .rivals import CLEAR_LEAD, better_start
from .search import Descent, search

_STREAM = 4
_SCATTER = 0.8  # of other starts, on a log scale


class Solution(NamedTuple):
    """Where a search has ended, for one population."""

    theta: np.ndarray
    value: float  # minus the log-likelihood and the log prior; under SAEM, FOCEI's
    status: Status
    iterations: int
    history: np.ndarray  # (iterations, θ)
    gradient: np.ndarray  # of minus the log-likelihood
    information: np.ndarray  # the expected
    scores: np.ndarray  # (subjects, θ)
    shares: Shares  # under SAEM, those of FOCEI at the same θ
    lost: np.ndarray  # each subject's status
    averaged: int = 0  # of SAEM's iterations
    escaped: float = 0.0  # by how much −2 log-likelihood was higher where the given start led, if that was left
    rivals: np.ndarray = np.zeros(0)  # by how much each start's −2 log-likelihood is above the best


def everyone(conditional: Conditional, groups: int = 1) -> Rows:
    return Rows.of(np.ones((groups, len(conditional.population.data))))


def _starts(conditional: Conditional) -> np.ndarray:
    """The model's own values, then others scattered around its typical values."""
    population = conditional.population
    space, settings = population.space, population.settings
    noise = generator(settings.seed, _STREAM).normal(size=(settings.starts or 1, len(space.start)))
    moves = ~space.held & (np.arange(len(space.start)) < population.typical) & (np.arange(len(noise)) > 0)[:, None]
    scatter = _SCATTER * np.where(space.scale == LINEAR, 0.5 * abs(space.start), 1.0)
    return np.clip(space.start + np.where(moves, scatter * noise, 0.0), space.lower, space.upper)


def _at(conditional: Conditional, theta: np.ndarray, status: Any, near: Visit | None = None) -> Solution:
    found, shares = evaluate(conditional, theta[None], everyone(conditional), near, thorough=True)
    scores = shares.score @ conditional.population.chain(theta[None])[0]
    status = Status(int(found.status[0] if failed(found.status[0]) else status))
    return Solution(
        theta,
        found.value[0],
        status,
        0,
        theta[None],
        found.gradient[0],
        found.fisher[0],
        scores,
        shares,
        shares.visit.found.status,
    )


def _by_search(conditional: Conditional, starts: np.ndarray, stage: Entry, bar: Any) -> Solution:
    population, saved = conditional.population, stage.load()
    theta, history = (saved["history"][-1], list(saved["history"][:-1])) if saved else (starts, [])
    rows, done = everyone(conditional, len(theta)), len(history)

    def watch(groups: np.ndarray, best: np.ndarray, values: np.ndarray) -> None:
        history.append(theta := (history[-1] if history else best).copy())
        theta[groups] = best
        stage.save(history=history)
        bar.set_postfix_str(f"OFV {2 * values.min() - population.constants.sum():.3f}", refresh=False)
        bar.update()

    best = search(conditional, theta, rows, None, watch)
    values = np.where(failed(best.status), np.inf, best.found.value)
    winner = int(np.argmin(values + 1e-2 * (best.status != Status.OK)))
    shares, chain = take(best.shares, np.flatnonzero(rows.group == winner)), population.chain(best.theta[winner][None])
    scores = shares.score @ chain[0]
    return Solution(
        theta=best.theta[winner],
        value=values[winner],
        status=Status(int(best.status[winner])),
        iterations=done + int(best.iterations[winner]),
        history=np.stack([*history, best.theta])[:, winner],
        gradient=scores.sum(axis=0),
        information=best.information[winner],
        scores=scores,
        shares=shares,
        lost=shares.visit.found.status,
        rivals=2 * (values - values[winner]) if np.isfinite(values[winner]) else np.zeros(0),
    )


def _with_rivals(conditional: Conditional, stages: Entry, bar: Any) -> Solution:
    population = conditional.population
    first = _by_search(conditional, _starts(conditional), stages.part("fit"), bar)
    if failed(first.status) and first.iterations == 1:
        # From a rough start a prediction can be 0 to the solver. Wider omegas let each subject reach its data.
        effects = population.is_sd & (np.arange(len(first.theta)) >= population.typical) & ~population.space.held
        wide = np.minimum(np.where(effects, np.maximum(first.theta, 0.0) + 0.5, first.theta), population.space.upper)
        second = _by_search(conditional, wide[None], stages.part("wide fit"), bar)
        first = first if failed(second.status) else second
    if population.settings.starts or failed(first.status) or first.iterations >= Descent.of(conditional).limit:
        return first
    if (start := better_start(conditional, first.theta, first.value)) is None:
        return first
    second = _by_search(conditional, start[None], stages.part("second fit"), bar)
    if not first.value - second.value > CLEAR_LEAD:
        return first
    history, iterations = np.concatenate([first.history, second.history]), first.iterations + second.iterations
    return second._replace(history=history, iterations=iterations, escaped=2 * (first.value - second.value))


def _by_saem(conditional: Conditional, rough: Solution, stage: Entry, bar: Any) -> Solution:
    """From a `rough` FOCEI fit, which can reject a bad step and so finds its way from far off more surely."""
    population, rows, saved = conditional.population, everyone(conditional), stage.load()
    state = saem.State(**saved) if saved else saem.begin(conditional, rough.theta[None], rows, rough.shares.visit)

    def watch(state: saem.State) -> None:
        stage.save(**state._asdict())
        bar.set_postfix_str("averaging" if state.averaged else "exploring", refresh=False)
        bar.update()

    state = saem.run(conditional, state, rows, watch)
    (theta,), (status,) = state.estimate(), state.status
    history = np.concatenate([rough.history[:-1], state.history[:, 0]])
    solution = _at(conditional, theta, status, rough.shares.visit)._replace(
        iterations=rough.iterations + int(state.iteration),
        history=history,
        averaged=int(state.averaged),
        escaped=rough.escaped,
        rivals=rough.rivals,
    )
    if failed(status):
        return solution._replace(status=Status(int(status)), lost=state.lost)
    if not state.averaged:
        return solution
    chain = population.chain(theta[None])
    scores, information = state.scores @ chain[0] / state.averaged, on_theta(chain, state.information)[0]
    return solution._replace(scores=scores, gradient=scores.sum(axis=0), information=information)


def misfits(conditional: Conditional, solution: Solution) -> tuple[np.ndarray, float]:
    """Minus each subject's log-likelihood, and the Monte Carlo error of their sum."""
    population = conditional.population
    if failed(solution.status):
        return np.full(len(population.data), np.nan), np.nan
    if population.settings.method != "saem":
        return solution.shares.value, 0.0
    values, variances = sampled_likelihood(conditional, *population.each_subject(solution.theta), solution.shares.visit)
    return values, float(np.sqrt(variances.sum()))


@np.errstate(all="ignore")  # a failed subject's NaNs are expected
def estimate(conditional: Conditional) -> Solution:
    population = conditional.population
    if not population.settings.estimates or population.space.held.all():
        return _at(conditional, population.space.start, Status.OK)
    with population.study.driver.bar(None, " iterations") as bar:
        solution = _with_rivals(conditional, stages := population.checkpoint(), bar)
        if population.settings.method != "saem" or failed(solution.status):
            return solution
        return _by_saem(conditional, solution, stages.part("saem"), bar)
