"""Tempered sequential Monte Carlo: particles pass from a normal q as wide as the prior to the posterior p.

The stages are q^(1 − β) p^β. The mean weights of the stages multiply to the evidence. Each chain of the result is
a run of its own, so that R-hat compares independent answers.
"""

import numpy as np
from scipy import special

from ..batch.task import take
from ..mcmc.density import Order, status_of
from ..mcmc.frame import Frame, power
from ..status import Status
from .approximate import normal_draws
from .draws import Draws, Sampling, Watch, figures_of, mixing_of
from .target import Batch

_KEPT = 0.6  # of the particles' effective number, at each stage
_MEMORY = 0.1  # particles move until no coordinate is more correlated than this with where it was
_MOST_STAGES, _MOST_MOVES = 200, 50
_RHAT = 1.05


def _next_rise(gains: np.ndarray, room: np.ndarray) -> np.ndarray:
    """The largest rise of β, up to `room`, that keeps enough of the particles. It is found on the log scale."""

    def keeps(rise: np.ndarray) -> np.ndarray:
        weights = special.softmax(rise[:, None] * gains, axis=1)
        return 1 / np.sum(weights**2, axis=1) >= _KEPT * np.isfinite(gains).sum(axis=1)

    low, high = room * 1e-30, room
    for _ in range(14):
        enough = keeps(middle := np.sqrt(low * high))
        low, high = np.where(enough, middle, low), np.where(enough, high, middle)
    return np.where(keeps(room), room, low)


class _Runs:
    """Particles are (runs, particles, size), in the coordinates in which q is standard normal."""

    def __init__(self, batch: Batch, wide: Frame, count: int) -> None:
        self.batch, self.wide, self.generators = batch, wide, batch.generators()
        runs, size = wide.centre.shape
        self.failures, self.stalls, self.evaluations, self.beta, self.log_evidence, self.stages = np.zeros((6, runs))
        self.step = np.full(runs, 0.5)
        self.z = normal_draws(self.generators, count, size)
        self.gain = self.gains(np.arange(runs), self.z)

    def gains(self, runs: np.ndarray, z: np.ndarray) -> np.ndarray:
        """log p − log q."""
        wide = take(self.wide, runs)
        value = self.batch.part(runs).at(wide.position(z), Order.VALUE).value
        status, late = status_of(value), self.beta[runs] > 0.5
        self.evaluations[runs] += z.shape[1]
        self.failures[runs] += np.count_nonzero(status, axis=1)
        self.stalls[runs] = late * (status == Status.TOO_MANY_STEPS).mean(axis=1)
        return np.where(status == Status.OK, value - wide.log_density(z), -np.inf)

    def temper(self, runs: np.ndarray) -> None:
        rise, count = _next_rise(self.gain[runs], room := 1 - self.beta[runs]), self.z.shape[1]
        self.beta[runs] = np.where(rise == room, 1.0, self.beta[runs] + rise)
        self.stages[runs] += 1
        for run, log_weights in zip(runs, rise[:, None] * self.gain[runs]):
            self.log_evidence[run] += special.logsumexp(log_weights) - np.log(count)
            evenly = (np.arange(count) + self.generators[run].random()) / count
            chosen = np.minimum(np.searchsorted(np.cumsum(special.softmax(log_weights)), evenly), count - 1)
            chosen = self.generators[run].permutation(chosen)
            self.z[run], self.gain[run] = self.z[run, chosen], self.gain[run, chosen]

    def move(self, runs: np.ndarray) -> None:
        """Metropolis steps that leave the particles' own normal unchanged, so they are long where that fits well."""
        count, size = self.z.shape[1:]
        centre = self.z[runs].mean(axis=1, keepdims=True)
        covariance = (self.z[runs] - centre).mT @ (self.z[runs] - centre) / count
        root, inverse = power(covariance, 0.5), power(covariance, -0.5)
        first = (self.z[runs] - centre) @ inverse
        for _ in range(_MOST_MOVES):
            generators, old = [self.generators[run] for run in runs], (self.z[runs] - centre) @ inverse
            shares, chances = np.stack([it.random((2, count)) for it in generators], axis=1)
            step = np.minimum(self.step[runs, None] * 8 ** (2 * shares - 1), 1.0)[..., None]
            new = np.sqrt(1 - step**2) * old + step * normal_draws(generators, count, size)
            gain = self.gains(runs, z := centre + new @ root)
            ratio = self.beta[runs, None] * (gain - self.gain[runs])
            accepted = np.log(chances) < ratio + np.sum(self.z[runs] ** 2 - z**2 + new**2 - old**2, axis=2) / 2
            self.z[runs] = np.where(accepted[..., None], z, self.z[runs])
            self.gain[runs] = np.where(accepted, gain, self.gain[runs])
            self.step[runs] = np.clip(self.step[runs] * np.exp(2 * (accepted.mean(axis=1) - 0.4)), 1e-4, 4)
            memory = np.mean(first * np.where(accepted[..., None], new, old), axis=1).max(axis=1)
            runs, centre, root, inverse, first = take(
                (runs, centre, root, inverse, first), np.flatnonzero(memory > _MEMORY)
            )
            if not len(runs):
                return


@np.errstate(invalid="ignore")  # a run with no sound particle
def run_smc(batch: Batch, wide: Frame, settings: Sampling, watch: Watch) -> Draws:
    groups, chains, count, _ = shape = settings.shape(*wide.centre.shape)
    owner = np.arange(groups).repeat(chains)
    batch = batch.part(owner)
    batch = batch._replace(seeds=np.column_stack([batch.seeds, np.tile(np.arange(chains, dtype=np.uint64), groups)]))
    runs = _Runs(batch, take(wide, owner), count)
    for _ in range(_MOST_STAGES):
        if not len(going := np.flatnonzero((runs.beta < 1) & np.isfinite(runs.gain).any(axis=1))):
            break
        runs.temper(going)
        runs.move(going)

    def by_group(array: np.ndarray) -> np.ndarray:
        return array.reshape(groups, chains, *array.shape[1:])

    values = watch(position := by_group(runs.wide.position(runs.z)), np.arange(groups))
    mixing = mixing_of(values, batch.cores)
    poor = (by_group(runs.beta) < 1).any(axis=1) | (mixing[..., 2] > _RHAT).any(axis=1)
    return Draws(
        position,
        by_group(runs.gain + runs.wide.log_density(runs.z)),
        np.zeros(shape[:3], bool),
        values,
        mixing,
        np.where(poor, Status.POOR_APPROXIMATION, Status.OK).astype(np.int32),
        by_group(runs.stalls).mean(axis=1) > 0.01,
        figures_of(
            groups,
            iterations=by_group(runs.stages).mean(axis=1),
            evaluations=by_group(runs.evaluations).sum(axis=1),
            failed_solves=by_group(runs.failures).sum(axis=1),
            log_evidence=special.logsumexp(by_group(runs.log_evidence), axis=1) - np.log(chains),
        ),
    )
