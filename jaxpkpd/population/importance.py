"""The exact marginal likelihood, by importance sampling."""

import functools
from typing import Any

import numpy as np
from scipy import special

from ..individual.virtual import generator
from .algebra import precision_of, solved, turned
from .conditional import Conditional, Visit

_STREAM = 5
_DF, _FROM_PRIOR = 6.0, 0.05  # heavy tails and some draws from the prior keep the weights bounded
_MOST_DRAWS, _LEAST_DRAWS, _ALL_DRAWS = 2048, 512, 400_000  # for a subject, and for all together
_ROWS, _SHIFTS = 2**14, 4
_UNEVEN = 4.0  # the weights' variance, relative to their mean squared


@functools.cache
def _chi_squared() -> tuple[np.ndarray, np.ndarray]:
    """Its distribution function and its values, to interpolate: the exact inverse takes longer than a solve."""
    values = np.geomspace(1e-3, 80, 2000)
    return special.chdtr(_DF, values), values


def _evenly(rng: np.random.Generator, count: int, length: int, size: int) -> np.ndarray:
    """(count, shifts, 1, length, size) points in the unit cube: a Kronecker sequence, shifted at random."""
    root = 2.0
    for _ in range(40):  # the root of x^(size + 1) = x + 1, whose powers fill the cube most evenly
        root = (1 + root) ** (1 / (size + 1))
    sequence = np.outer(np.arange(length), root ** -np.arange(1.0, size + 1))
    return np.clip((sequence + rng.random((count, _SHIFTS, 1, 1, size))) % 1, 1e-12, 1 - 1e-12)


def _weighted(
    conditional: Conditional,
    subjects: np.ndarray,
    centre: np.ndarray,
    factor: np.ndarray,
    proposal: tuple,
    rng: np.random.Generator,
    draws: int,
) -> tuple[np.ndarray, np.ndarray]:
    """(subjects, draws) values of z, in `_SHIFTS` independent sets, and the logarithms of their weights."""
    (mean, covariance), size, length = proposal, factor.shape[-1], draws // (2 * _SHIFTS)
    root, spread = np.linalg.cholesky(covariance), _evenly(rng, len(subjects), length, size + 1)
    stretch = np.sqrt(_DF / np.interp(spread[..., :1], *_chi_squared()))
    noise = special.ndtri(spread[..., 1:]) * np.array([1, -1])[:, None, None]
    z = mean[:, None] + (noise * stretch).reshape(len(subjects), draws, size) @ turned(root)
    is_plain = np.arange(draws) % length < round(_FROM_PRIOR * length)
    z[:, is_plain], plain = noise.reshape(z.shape)[:, is_plain], np.count_nonzero(is_plain)
    distance = (((z - mean[:, None]) @ turned(solved(root))) ** 2).sum(axis=-1)
    log_t = special.gammaln((_DF + size) / 2) - special.gammaln(_DF / 2) - size / 2 * np.log(_DF * np.pi)
    log_t = log_t - np.linalg.slogdet(root)[1][:, None] - (_DF + size) / 2 * np.log1p(distance / _DF)
    log_prior = -((z * z).sum(axis=-1) + size * np.log(2 * np.pi)) / 2
    log_proposal = np.logaddexp(log_t + np.log1p(-plain / draws), log_prior + np.log(plain / draws))
    points = (centre[:, None] + z @ turned(factor)).reshape(-1, centre.shape[1])
    misfit = conditional.predict(subjects.repeat(z.shape[1]), points, trial=True).misfit.reshape(z.shape[:2])
    return z, np.nan_to_num(log_prior - misfit - log_proposal, nan=-np.inf, neginf=-np.inf)


def _adapted(proposal: tuple, z: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The proposal's mean and scale, moved towards the weighted draws' as far as their effective number warrants."""
    weights = np.nan_to_num(special.softmax(log_weights, axis=1))[..., None]
    trust = 1 / (1 + 5 * z.shape[-1] * (weights**2).sum(axis=1))
    mean = proposal[0] + trust * ((weights * (z - proposal[0][:, None])).sum(axis=1))
    spread = turned(weights * (z - mean[:, None])) @ (z - mean[:, None])
    return mean, proposal[1] + np.minimum(trust, 0.99)[..., None] * (spread - proposal[1])


def _slab(
    conditional: Conditional, subjects: np.ndarray, centre: Any, factor: Any, proposal: tuple, rng: Any, draws: int
) -> tuple[np.ndarray, ...]:
    """The estimates; their variances, as found and as independent draws would have them; and an adapted proposal."""
    z, log_weights = _weighted(conditional, subjects, centre[subjects], factor[subjects], proposal, rng, draws)
    weights = special.softmax(log_weights, axis=1)
    variances = _SHIFTS * weights.reshape(len(subjects), _SHIFTS, -1).sum(axis=2).var(axis=1, ddof=1)
    # The logarithm of a mean is too small by half its variance.
    values = np.log(draws) - special.logsumexp(log_weights, axis=1) - variances / 2
    return values, variances, (weights**2).sum(axis=1) - 1 / draws, *_adapted(proposal, z, log_weights)


@np.errstate(all="ignore")
def sampled_likelihood(
    conditional: Conditional, centre: np.ndarray, factor: np.ndarray, modes: Visit
) -> tuple[np.ndarray, np.ndarray]:
    """Minus each subject's log-likelihood, and its Monte Carlo variance.

    The proposal is a t around the mode. A first, small and wide sample adapts it to the shape of the density. Subjects
    whose weights are still uneven go on to further, larger samples.
    """
    population, count = conditional.population, len(centre)
    rng, pending = generator(population.settings.seed, _STREAM), np.arange(count)
    usual = int(np.clip(_ALL_DRAWS // count, _LEAST_DRAWS, _MOST_DRAWS))
    usual = 32 * (max(usual, _ALL_DRAWS // max(int(population.study.counts.sum()), 10)) // 32)  # more in a tiny study
    mean, covariance = modes.z.copy(), 1.5 * solved(precision_of(factor, modes.found.fisher))
    values, variances, bounds = np.zeros((3, count))
    for draws in (usual // 4, usual, usual, 2 * usual, 4 * usual, 16 * usual):
        size = max(1, _ROWS * 32 // max(32, population.data.time.shape[1]) // draws)
        for rows in np.split(pending, range(size, len(pending), size)):
            found = _slab(conditional, rows, centre, factor, (mean[rows], covariance[rows]), rng, draws)
            values[rows], variances[rows], bounds[rows], mean[rows], covariance[rows] = found
        if draws >= usual and not len(pending := np.flatnonzero(bounds > _UNEVEN / usual)):
            break
    return values, variances
