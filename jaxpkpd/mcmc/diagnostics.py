"""How far draws can be trusted. Arrays are (..., chains, draws), except where said."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from blackjax import diagnostics
from jax import Array
from scipy import special


def mixing(draws: Array) -> Array:
    """Bulk ESS, tail ESS and the rank-normalised split R-hat of one quantity's (chains, draws)."""
    return jnp.stack([diagnostics.ess_bulk(draws), diagnostics.ess_tail(draws), diagnostics.rhat(draws)])


def pareto_shape(log_weights: Array) -> Array:
    """k̂ of importance weights. Above 0.7, no practical number of draws corrects the proposal."""
    return diagnostics.psis_weights(log_weights)[1]


def _variance_of_mean(series: np.ndarray) -> np.ndarray:
    """The spectrum at 0 over the length, from the autoregression (Yule-Walker) whose order has the least AIC."""
    n = series.shape[-1]
    centred, most = series - series.mean(axis=-1, keepdims=True), min(n - 1, int(10 * np.log10(n)))
    r = np.stack([np.sum(centred[..., lag:] * centred[..., : n - lag], axis=-1) / n for lag in range(most + 1)])
    weights, noise = r[:0], r[0]
    best, spectrum = n * np.log(noise), noise * n / (n - 1)
    for order in range(1, most + 1):  # Levinson and Durbin's recursion
        last = (r[order] - np.sum(weights * r[order - 1 : 0 : -1], axis=0)) / noise
        weights, noise = np.concatenate([weights - last * weights[::-1], last[None]]), noise * (1 - last**2)
        better = (criterion := n * np.log(noise) + 2 * order) < best
        spectrum = np.where(better, noise * n / (n - order - 1) / (1 - weights.sum(axis=0)) ** 2, spectrum)
        best = np.where(better, criterion, best)
    return spectrum / n


@np.errstate(all="ignore")
def geweke(draws: np.ndarray) -> np.ndarray:
    """For each chain, the difference of the means of its first tenth and its last half, in standard errors."""
    span = draws.shape[-1] - 1
    early, late = draws[..., : int(np.ceil(1 + 0.1 * span))], draws[..., span // 2 :]
    return (early.mean(axis=-1) - late.mean(axis=-1)) / np.sqrt(_variance_of_mean(early) + _variance_of_mean(late))


def _runs(below: np.ndarray, length: int) -> np.ndarray:
    """How often each pattern of `length` successive yes or no values occurs: (..., 2, ..., 2)."""
    steps = below.shape[-1] - length + 1
    codes: Any = sum(below[..., i : i + steps].astype(np.uint8) << (length - 1 - i) for i in range(length))
    counts = np.stack([np.count_nonzero(codes == code, axis=(-2, -1)) for code in range(2**length)], axis=-1)
    return counts.reshape(*below.shape[:-2], *[2] * length)


@np.errstate(all="ignore")
def raftery_lewis(draws: np.ndarray, quantile: float = 0.025, accuracy: float = 0.005) -> np.ndarray:
    """The draws, burn-in included, that fix the probability below a quantile to ± `accuracy` with 95% confidence.

    Whether a draw lies below the quantile is thinned until it is a Markov chain by BIC. The chains count together.
    """
    below = draws <= np.quantile(draws, quantile, axis=(-2, -1), keepdims=True)
    needed = np.full(draws.shape[:-2], np.nan)
    for thin in range(1, draws.shape[-1] // 3):
        triples, pairs = _runs(below[..., ::thin], 3), _runs(below[..., ::thin], 2)
        markov = triples.sum(-1, keepdims=True) * triples.sum(-3, keepdims=True) / triples.sum((-3, -1), keepdims=True)
        deviance = 2 * np.nansum(special.xlogy(triples, triples / markov), axis=(-3, -2, -1))
        settled = deviance < 2 * np.log(triples.sum(axis=(-3, -2, -1)))
        a, b = pairs[..., 0, 1] / pairs[..., 0, :].sum(-1), pairs[..., 1, 0] / pairs[..., 1, :].sum(-1)
        burn_in = np.log(0.001 * (a + b) / np.maximum(a, b)) / np.log(abs(1 - a - b))
        kept = (2 - a - b) * a * b / (a + b) ** 3 * (special.ndtri(0.975) / accuracy) ** 2
        found = np.nan_to_num(thin * (np.ceil(burn_in) + np.ceil(kept)), nan=np.inf, posinf=np.inf)
        needed = np.where(np.isnan(needed) & settled, found, needed)
        if not np.isnan(needed).any():
            break
    return np.where(np.isfinite(needed), needed, np.nan)
