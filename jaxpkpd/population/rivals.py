"""Looking for a better optimum near the starting values than the one that they led to.

Where two rates can change places, as in a flip-flop, a rough start can converge on the wrong side without complaint.
Such optima belong to the typical curve, so they also show in a pooled fit of a few subjects, where many starts cost
little. Each one that it finds is then tried as a start, for as long as it has a hope of winning.

The two sides differ only in how well Ω suits them, and the wrong one can be the better: it is for theophylline. So
a rival must also be nearer to the starting values, which are all that says which side is meant.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

from ..objective.likelihood import Evaluation
from ..objective.space import LINEAR
from ..status import failed
from .algebra import times
from .conditional import Conditional, Found
from .marginal import Rows, evaluate
from .problem import Population
from .search import Descent

CLEAR_LEAD = 2.0  # in the log-likelihood; below it, the given start decides
_RANDOM, _ITERATIONS, _MOST_TRIED = 4, 14, 2
_LEAST_SUBJECTS, _LEAST_OBSERVATIONS = 8, 80
_APART, _RUN_OFF = 1.0, 5.0  # on a log scale


def _pooled(conditional: Conditional, theta: np.ndarray, rows: Rows, _: Any = None) -> tuple[Found, None]:
    population = conditional.population
    chain = np.eye(theta.shape[1], population.typical) @ population.spread
    each = conditional.at(rows.subject, (theta @ chain)[rows.group], trial=True)
    value, gradient, fisher, noise = (rows.total(it) for it in each[:4])
    status = np.maximum.reduceat(each.status, rows.starts)
    return Evaluation._make([value, gradient @ chain.T, chain @ fisher @ chain.T, noise, status < 0, status]), None


def _some_subjects(counts: np.ndarray) -> np.ndarray:
    """Weights for the best observed, taken evenly through the study where there are many alike."""
    wanted = max(_LEAST_SUBJECTS, np.searchsorted(np.cumsum(np.sort(counts)[::-1]), _LEAST_OBSERVATIONS) + 1)
    weights = np.zeros(len(counts))
    weights[np.lexsort((np.arange(len(counts)) * 0.618 % 1, -counts))[:wanted]] = 1
    return weights


def _distance(population: Population, theta: np.ndarray, estimate: np.ndarray) -> Any:
    """From the starting values, on the model's log and logit scales, but for those where `estimate` has run off."""
    space, typical = population.space, slice(population.typical)
    counted = (
        (space.scale != LINEAR)[typical] & ~population.is_error & (abs(estimate - space.start) < _RUN_OFF)[typical]
    )
    return np.linalg.norm((theta - space.start)[..., typical] * counted, axis=-1)


def _scattered(theta: np.ndarray, start: np.ndarray, movable: np.ndarray) -> np.ndarray:
    """A rival differs from `theta` in a few entries, which lie on the other side of the start. So these starts put
    each pair of the furthest entries there, and then the furthest three; a few more move entries at random."""
    away, rng = start - theta, np.random.default_rng(0)
    furthest = np.argsort(-abs(away) * movable * (abs(away) < _RUN_OFF))[:4]
    groups = [*map(list, itertools.combinations(furthest, 2)), list(furthest[:3])]
    chosen = np.array([np.isin(np.arange(len(theta)), group) for group in groups])
    mirrored = np.where(chosen & movable, start + np.clip(away, -_APART, _APART), theta)
    moved = (rng.random((_RANDOM, len(theta))) < 0.6) & movable
    return np.r_[mirrored, np.where(moved, start + rng.uniform(-1.5, 1.5, moved.shape), theta)]


def _pooled_optima(conditional: Conditional, theta: np.ndarray) -> np.ndarray:
    """Those that are about as good as the one that `theta` leads to, and far from it; the best first."""
    population = conditional.population
    space, size = population.space, len(theta)
    free = ~space.held & (np.arange(size) < population.typical) & (space.scale != LINEAR)  # these have a step limit
    structural = free & ~np.isin(np.arange(size), np.flatnonzero(population.is_error))
    starts = np.r_[theta[None], _scattered(theta, space.start, structural)]
    starts[:, population.sds] += free[population.sds]  # without random effects, the errors take up more
    starts = np.clip(starts, space.lower, space.upper)
    rows = Rows.of(np.tile(_some_subjects(population.study.counts), (len(starts), 1)))
    found = Descent(conditional, free, 0.05, _ITERATIONS, _pooled)(starts, rows, *_pooled(conditional, starts, rows))
    values, kept = np.where(failed(found.status), np.inf, found.found.value), [0]
    near = _distance(population, found.theta, theta) < _distance(population, theta, theta) + _APART
    for k in np.argsort(values):
        apart = (found.theta[k] - found.theta[kept]) * structural
        distinct = ((apart * times(found.information[kept], apart)).sum(axis=1) > 100) & (
            abs(apart).max(axis=1) > _APART
        )
        if near[k] and values[k] < values[0] + 5 * CLEAR_LEAD and distinct.all():
            kept.append(k)
    return np.where(structural, found.theta[kept[1 : 1 + _MOST_TRIED]], theta)


def better_start(conditional: Conditional, theta: np.ndarray, value: float) -> np.ndarray | None:
    """A θ whose objective is clearly below `value`, that of `theta`."""
    population = conditional.population
    if _distance(population, theta, theta) < _APART or not len(starts := _pooled_optima(conditional, theta)):
        return None
    space, cells = population.space, slice(population.typical, None)
    is_diagonal, held = space.scale[cells] != LINEAR, space.held[cells]
    starts[:, cells] = np.where(held, theta[cells], np.where(is_diagonal, np.maximum(theta[cells], np.log(0.3)), 0.0))
    ceiling = value - CLEAR_LEAD
    descend = dataclasses.replace(Descent.of(conditional), tolerance=0.05, limit=3 * _ITERATIONS, ceiling=ceiling)
    rows = Rows.of(np.ones((len(starts), len(population.data))))
    found = descend(starts, rows, *evaluate(conditional, starts, rows, trial=True))
    elsewhere = abs(found.theta - theta)[:, : population.typical].max(axis=1) > _APART / 2
    nearer = _distance(population, found.theta, theta) < _distance(population, theta, theta)
    values = np.where(elsewhere & nearer & ~failed(found.status), found.found.value, np.inf)
    return found.theta[values.argmin()] if values.min() < ceiling else None
