"""What the draws predict: curves with credible bands, and the bands that should hold new observations."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from ..batch.nested import in_kernel, map_chunks
from ..batch.task import take
from ..data.dataset import Data
from ..data.grid import resampled
from ..individual.bands import BAND_COLUMNS, Laws, band_frame
from ..individual.problem import Study
from ..individual.result import observed_values, quantile
from ..individual.setup import subject_arguments
from ..mcmc.frame import Layout
from ..model.base import Model
from ..objective.continuous import Continuous, StudentT
from ..objective.counts import Binomial, Poisson
from ..objective.likelihood import Likelihood
from ..objective.observation import Observation
from ..report.tables import in_file_order
from .density import Posed

CURVES = 400  # draws that are solved for a band
_NUMBERS_AT_ONCE = 2**23


def evenly(positions: np.ndarray, count: int = CURVES) -> np.ndarray:
    """`count` of each group's (groups, chains, draws, size)."""
    flat = positions.reshape(len(positions), -1, positions.shape[3])
    return flat[:, np.linspace(0, flat.shape[1] - 1, count).astype(int)]


@np.errstate(all="ignore")  # a failed subject's NaNs are expected
def limits_of(error: Observation, prediction: np.ndarray, law: list[np.ndarray], level: float) -> list[np.ndarray]:
    """The columns of a band from (subjects, draws, records) arrays.

    Each draw gets one of evenly spaced quantiles of the error, the same at all times, so that the bands are smooth.
    """
    count, tails = prediction.shape[1], [1 - quantile(level), quantile(level)]
    chance = (np.random.default_rng(0).permutation(count)[None, :, None] + 0.5) / count
    if isinstance(error, Continuous):
        noise = special.stdtrit(law[2][..., :1], chance) if isinstance(error, StudentT) else special.ndtri(chance)
        new = np.concatenate([error.restore(law[0] + sign * law[1] * noise) for sign in (1, -1)], axis=1)
    elif isinstance(error, Poisson) and not isinstance(error, Binomial):
        new = np.maximum(np.ceil(special.pdtrik(chance, prediction)), 0)
    else:
        new = prediction[:, :1] * np.nan
    return [*quantiles(prediction, [0.5, *tails]), *quantiles(new, tails)]


def quantiles(values: np.ndarray, shares: list[float]) -> np.ndarray:
    """Over the second axis, leaving out the draws that could not be solved."""
    ordered, last = np.sort(values, axis=1), np.maximum(np.count_nonzero(~np.isnan(values), axis=1), 1) - 1
    place = np.array(shares)[None, :, None] * last[:, None]
    below, above = (np.take_along_axis(ordered, f(place).astype(int), axis=1) for f in (np.floor, np.ceil))
    return (below + place % 1 * (above - below)).swapaxes(0, 1)


@dataclasses.dataclass(frozen=True)
class _LawsOfDraws:
    likelihood: Likelihood

    def __call__(self, points: Array, posed: Posed) -> Any:
        return jax.vmap(lambda x: in_kernel(Laws(self.likelihood), posed.priors.bounded(x)[0], posed.problem)[0])(
            points
        )


def in_slabs(limits: Callable[[np.ndarray], Any], data: Data) -> Any:
    """`limits` of a few of the subjects of `data` at a time, since all their curves may not fit in memory."""
    rows, most = np.arange(len(data)), max(1, _NUMBERS_AT_ONCE // (CURVES * data.time.shape[1]))
    return jax.tree.map(lambda *it: np.concatenate(it), *map(limits, np.split(rows, rows[most::most])))


def predictions_frame(data: Data, observe: Mapping[str, Observation], measured: Any, limits: Any) -> pd.DataFrame:
    observed = np.stack(observed_values(measured, observe.values()), axis=-1)
    predicted, *others = (np.stack(it, axis=-1) for it in zip(*limits))
    columns = {"time": data.time[..., None], "output": np.array(list(observe), object), "observed": observed}
    columns |= {"predicted": predicted, "residual": observed - predicted, **dict(zip(BAND_COLUMNS[1:], others))}
    if (censoring := measured[0].censoring) is not None:
        columns["censored"] = censoring[..., None]
        columns["residual"] = np.where(censoring[..., None] == 0, columns["residual"], np.nan)
    return in_file_order(np.array(data.ids), data.row[..., None], ~np.isnan(observed), columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Predictive:
    study: Study
    likelihood: Likelihood
    posed: Posed
    data: Data
    observe: Mapping[str, Observation]
    model: Model
    layout: Layout
    positions: np.ndarray

    def fixed(self) -> dict[str, np.ndarray]:
        """The fixed parameters, shaped to go with (subjects, chains, draws) arrays."""
        _, names, values, settings = self.study.parts
        return {
            name: value[:, None, None] if it.per_subject else value
            for name, value, it in zip(names, values, settings)
            if it.fixed
        }

    def _limits(self, data: Data, subjects: np.ndarray, level: float) -> Any:
        """For each output, the columns of its band at the records of `data`, which holds these subjects."""
        points = self.layout.spread(evenly(self.positions)).swapaxes(1, 2)
        points, posed = np.concatenate(points)[subjects], take(self.posed, subjects)
        problem = posed.problem._replace(subject=subject_arguments(self.likelihood.program, data), measured=[])

        def limits(rows: np.ndarray) -> Any:
            arguments = take((points, posed._replace(problem=problem)), rows)
            outputs = map_chunks(_LawsOfDraws(self.likelihood), *arguments, cores=self.study.driver.cores, lanes=1)
            return [
                limits_of(error, curves, law, level) for error, (curves, law) in zip(self.observe.values(), outputs)
            ]

        return in_slabs(limits, data)

    def bands(self, subjects: np.ndarray, times: Any, level: float) -> pd.DataFrame:
        data = resampled(self.data, subjects, times)
        return band_frame(data, dict(zip(self.observe, self._limits(data, subjects, level))))

    def predictions(self) -> pd.DataFrame:
        limits = self._limits(self.data, np.arange(len(self.data)), 0.95)
        return predictions_frame(self.data, self.observe, self.study.measured, limits)
