"""Markov chains on each subject's random effects, and the estimate of the score that they give.

The chains are steered by a metric H = I + LᵀFL, with F a running mean of the subject's Fisher matrix. With r the
gradient of minus the log-density, the proposal z − (1 − ρ) H⁻¹r + √(1 − ρ²) H^(−1/2) ε is always accepted if the
density is normal, and at ρ = 0 is then an independent draw.
"""

from typing import Any, NamedTuple

import numpy as np

from ..status import Status
from .algebra import precision_of, solved, turned
from .conditional import Conditional

_FROM_PRIOR, _WALKS, _SHORT = 0.08, 0.16, 0.4  # cumulative shares of the kinds of proposal; the rest are long


class Draws(NamedTuple):
    """(rows, chains, ...) arrays."""

    z: np.ndarray
    misfit: np.ndarray  # infinite where the subject failed
    gradient: np.ndarray
    fisher: np.ndarray
    status: np.ndarray
    collapsed: np.ndarray


class Chains:
    """For one population: `centre`, `factor` and `fisher` have a row for each of `subjects`."""

    def __init__(self, conditional: Conditional, subjects: np.ndarray, centre: Any, factor: Any, fisher: Any) -> None:
        self.conditional, self.subjects, self.centre, self.factor = conditional, subjects, centre, factor
        self.precision = precision_of(factor, fisher)
        self.inverse = solved(self.precision)
        scales, axes = np.linalg.eigh(self.precision)
        self.root = turned(axes / np.sqrt(np.maximum(scales, 1.0))[:, None])  # ε @ root has the covariance H⁻¹
        self.pulled = fisher @ factor @ self.inverse

    def at(self, z: np.ndarray) -> Draws:
        points = self.centre[:, None] + z @ turned(self.factor)
        found = self.conditional.at(self.subjects.repeat(z.shape[1]), points.reshape(-1, points.shape[-1]), trial=True)
        misfit, gradient, fisher = found[:3]
        if (lost := found.status != Status.OK).any():
            misfit[lost], gradient[lost], fisher[lost] = np.inf, 0.0, 0.0
        columns: Any = misfit, gradient, fisher, found.status, found.collapsed
        return Draws(z, *(it.reshape(*z.shape[:2], *it.shape[1:]) for it in columns))

    def pull(self, draws: Draws) -> np.ndarray:
        """r."""
        return draws.gradient @ self.factor + draws.z

    def step(self, old: Draws, rng: np.random.Generator) -> tuple[Draws, float]:
        """One Metropolis-Hastings step of every chain, and the share of proposals on which the solver gave up.

        Short steps and random walks serve where the metric is wrong. Draws from the prior reach other modes.
        """
        (kind, share, chance), noise = rng.random((3, *old.misfit.shape)), rng.standard_normal(old.z.shape)
        drift = np.where(kind < _SHORT, 0.3 * 0.01**share, 1 - 0.7 * share)  # 1 − ρ
        spread = np.sqrt(drift * (2 - drift))[..., None]
        drift = np.where(kind < _WALKS, 0.0, drift)[..., None]
        z = old.z - drift * (self.pull(old) @ self.inverse) + spread * (noise @ self.root)
        new = self.at(np.where((kind < _FROM_PRIOR)[..., None], noise, z))
        back = (old.z - new.z + drift * (self.pull(new) @ self.inverse)) / spread
        excess = (new.z**2 - old.z**2 + back * (back @ self.precision) - noise**2).sum(axis=-1) / 2
        accepted = -np.log(chance) > new.misfit - old.misfit + np.where(kind < _FROM_PRIOR, 0.0, excess)
        stalled = np.count_nonzero((new.status == Status.TOO_MANY_STEPS) & (kind >= _FROM_PRIOR)) / kind.size
        rejected = ~accepted
        for kept, before in zip(new, old):
            kept[rejected] = before[rejected]
        return new, stalled

    def score(self, draws: Draws, bend: np.ndarray) -> np.ndarray:
        """For each row, an unbiased estimate of the objective's derivatives by the centre and by the cells of L.

        They are E[g] and E[g zᵀ]. Terms whose mean is known, since E[r] = 0 and E[r zᵀ] = I, take out all the noise
        that a linear model would have. Their coefficients come from a chain's neighbours, so as not to depend on it.
        `bend` is Lᵀ(∂F/∂u)L H⁻¹ for each of the errors' SDs.
        """
        population, r, chains = self.conditional.population, self.pull(draws), draws.z.shape[1]
        steady, newton = draws.gradient - r @ turned(self.pulled), r @ self.inverse
        others = (steady.sum(axis=1, keepdims=True) - steady) / (chains - 1)
        by_factor = (turned(steady) @ draws.z - turned(others) @ newton) / chains + self.pulled
        by_centre = steady.sum(axis=1) / chains
        modes = draws.z - newton
        away = draws.z - (modes.sum(axis=1, keepdims=True) - modes) / (chains - 1)
        surplus = turned(away) @ r / chains - np.eye(r.shape[-1])
        by_centre[:, population.sds] -= (bend * surplus[:, None]).sum(axis=(2, 3)) / 2
        return np.concatenate([by_centre, by_factor[:, population.cells.rows, population.cells.columns]], axis=1)
