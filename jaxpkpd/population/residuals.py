"""Predictions and residuals: PRED, IPRED, IWRES, CWRES and NPDE."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from scipy import special

from ..individual.virtual import generator
from ..objective.continuous import Continuous, LogNormal, StudentT
from ..objective.counts import Binomial
from ..report.tables import in_file_order
from .algebra import times, turned
from .individuals import Individuals
from .problem import Population

_STREAM = 8
_STEP = 1e-3  # in SDs of the population
_NUMBERS = 2**22


def totals_of(population: Population) -> np.ndarray:
    """What to divide a value by to put it on the scale of its prediction: a binomial count becomes a proportion."""
    pairs = zip(population.study.measured, population.observe.values())
    return population.by_record(
        [it.extra if isinstance(model, Binomial) else np.ones_like(it.value) for it, model in pairs]
    )


def _alike(mask: np.ndarray, numbers: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Subjects with equally many true entries in a (subjects, ...) mask, and the flat positions of those entries."""
    mask = mask.reshape(len(mask), -1)
    counts = mask.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        members = np.flatnonzero(counts == count)
        for subjects in np.array_split(
            members, min(len(members), 1 + len(members) * count * (count + numbers) // _NUMBERS)
        ):
            yield subjects, np.nonzero(mask[subjects])[1].reshape(len(subjects), count)


def _cwres(individuals: Individuals) -> np.ndarray:
    """C^(−1/2) (y − f + G z) with C = G Gᵀ + R and G = ∂f/∂z at the mode. The root is symmetric, as in NONMEM."""
    population, conditional, own = individuals.population, individuals.conditional, individuals.predicted
    factor, exact = (
        population.each_subject(individuals.theta)[1][0],
        population.present & (population.censoring == 0),
    )
    exact = exact & population.observed_as(Continuous) & np.isfinite(individuals.point).all(axis=1)[:, None, None]
    tails = [np.asarray(it.df).mean() if isinstance(it, StudentT) else np.inf for it in population.observe.values()]
    widening = np.array([1 + 2 / (df - 2) if df > 2 else 1.0 for df in tails])  # a t's variance, if it has one
    scale = population.by_record(own.scale)
    variance, misfit = (
        it.reshape(len(exact), -1) for it in (scale**2 * widening, population.by_record(own.residual) * scale)
    )
    moves, result = _STEP * np.r_[factor.T, -factor.T], np.full(variance.shape, np.nan)
    for subjects, at in _alike(exact, len(moves) * 4 * exact[0].size):
        points = (individuals.point[subjects, None] + moves).reshape(-1, moves.shape[1])
        near = population.by_record(conditional.predict(subjects.repeat(len(moves)), points).location)
        near = np.take_along_axis(near.reshape(len(subjects), len(moves), -1), at[:, None], axis=2)
        slopes = turned(np.subtract(*np.split(near, 2, axis=1))) / (2 * _STEP)
        covariance = slopes @ turned(slopes) + variance[subjects[:, None], at][:, None] * np.eye(at.shape[1])
        sizes, axes = np.linalg.eigh(np.nan_to_num(covariance))
        residual = misfit[subjects[:, None], at] + times(slopes, individuals.modes.z[subjects])
        result[subjects[:, None], at] = times(axes, times(turned(axes), residual) / np.sqrt(sizes))
    return result.reshape(exact.shape)


@np.errstate(all="ignore")
def npde(population: Population, simulated: np.ndarray, seed: int) -> np.ndarray:
    """Each observation's rank among its simulations, as a normal quantile, after each subject's are decorrelated.

    Counts are ranked as they are, with ties broken at random. A censored value has none.
    """
    present, count = population.present, len(simulated)
    logged = np.broadcast_to(population.observed_as(LogNormal), present.shape)[present]
    values = np.vstack([population.observed[present], simulated])
    values[:, logged] = np.log(values[:, logged])
    exact, column = present & (population.censoring == 0), (np.cumsum(present) - 1).reshape(len(present), -1)
    for subjects, at in _alike(exact & population.observed_as(Continuous), count):
        if at.shape[1] > count // 4:  # too many for their covariance to be estimated
            continue
        block = values[:, (columns := column[subjects[:, None], at])].transpose(1, 2, 0)
        solvable = np.isfinite(block).all(axis=1, keepdims=True)
        block = np.where(
            solvable, block - np.nanmean(np.where(solvable, block, np.nan)[..., 1:], axis=2, keepdims=True), 0.0
        )
        block /= np.sqrt((block[..., 1:] ** 2).sum(axis=2, keepdims=True)) + 1e-300
        root = np.linalg.cholesky(block[..., 1:] @ turned(block[..., 1:]) + 1e-10 * np.eye(at.shape[1]))
        values[:, columns] = np.where(solvable, np.linalg.inv(root) @ block, np.nan).transpose(2, 0, 1)
    below, equal, solved = (
        it.sum(axis=0) for it in (values[1:] < values[0], values[1:] == values[0], ~np.isnan(values[1:]))
    )
    share = (below + equal * generator(seed, _STREAM).random(len(below))) / solved
    result = np.full(present.shape, np.nan)
    result[present] = special.ndtri(np.clip(share, 0.5 / solved, 1 - 0.5 / solved))
    return np.where(exact, result, np.nan)


@np.errstate(all="ignore")
def table_of(individuals: Individuals, more: Mapping[str, np.ndarray]) -> pd.DataFrame:
    population, own = individuals.population, individuals.predicted
    data, censoring, centre = population.data, population.censoring, population.each_subject(individuals.theta)[0]
    typical = individuals.conditional.predict(np.arange(len(data)), centre)
    observed = population.observed / totals_of(population)
    predicted = population.by_record(own.prediction)
    columns = {
        "time": np.asarray(data.time)[..., None],
        "output": np.array(list(population.observe), object),
        "observed": observed,
        "predicted": predicted,
        "residual": np.where(censoring == 0, observed - predicted, np.nan),
        "PRED": population.by_record(typical.prediction),
        "IPRED": predicted,
        "IWRES": np.where(censoring == 0, population.by_record(own.residual), np.nan),
        "CWRES": _cwres(individuals),
        **more,
    }
    if population.study.measured[0].censoring is not None:
        columns["censored"] = censoring
    return in_file_order(individuals.ids, np.asarray(data.row)[..., None], population.present, columns)
