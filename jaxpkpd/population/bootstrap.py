"""The bootstrap over subjects. A replicate is the study with a weight on each subject, so many run as one batch."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from ..batch.task import take
from ..errors import DataError, InputError
from ..individual.resampling import check_replicates
from ..individual.result import quantile
from ..individual.virtual import generator
from ..status import Status
from . import saem
from .columns import column_of
from .marginal import Rows
from .result import PopulationFit
from .search import search

_STREAM = 9
_MOST_ROWS, _MOST_GROUPS = 2**13, 100


@dataclasses.dataclass(frozen=True, repr=False)
class PopulationBootstrap:
    """`samples[name]` has each replicate's estimate; NaN where its fit failed or did not converge."""

    fit: PopulationFit
    values: np.ndarray  # (replicates, labels)

    @property
    def samples(self) -> dict[str, np.ndarray]:
        return {name: self.values[:, self.fit.population.labels.index(name)] for name in self.fit.estimates}

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """For each estimate: the replicates' median and SD, their percentile limits, and how many of them `failed`."""
        probability, frame = quantile(level), pd.DataFrame(self.samples)
        columns = {
            "estimate": pd.Series(self.fit.estimates),
            "median": frame.median(),
            "se": frame.std(),
            "lower": frame.quantile(1 - probability),
            "upper": frame.quantile(probability),
            "failed": frame.isna().sum(),
        }
        return pd.DataFrame({"id": "", "parameter": frame.columns, **columns}).reset_index(drop=True)

    def __repr__(self) -> str:
        table = self.to_frame().drop(columns="id").to_string(index=False, float_format="{:.4g}".format)
        return f"Bootstrap of {len(self.values)} replicates\n{table}"


def strata_of(data: Any, by: str | None) -> np.ndarray:
    if by is None:
        return np.zeros(len(data))
    column, values = column_of(data, by)
    if column.varies:
        raise DataError(f"column {column.name} varies within a subject, so subjects cannot be drawn by it")
    return values[:, 0]


def _weights(strata: np.ndarray, seed: int, replicate: int) -> np.ndarray:
    """How often each subject is drawn. Those whose stratum is NaN never are."""
    rng, weights = generator(seed, _STREAM, replicate), np.zeros(len(strata))
    for level in np.unique(strata[~np.isnan(strata)]):
        members = np.flatnonzero(strata == level)
        weights[members] = np.bincount(rng.integers(len(members), size=len(members)), minlength=len(members))
    return weights


@np.errstate(all="ignore")
def _refit(fit: PopulationFit, weights: np.ndarray) -> np.ndarray:
    rows, theta = Rows.of(weights), np.tile(fit.solution.theta, (len(weights), 1))
    best = search(fit.conditional, theta, rows, take(fit.solution.shares.visit, rows.subject), lambda *news: None)
    theta, status = best.theta, best.status
    if fit.population.settings.method == "saem":
        state = saem.begin(fit.conditional, theta, rows, best.shares.visit)
        state = saem.run(fit.conditional, state, rows, lambda state: None)
        theta, status = state.estimate(), state.status
    return np.where((status == Status.OK)[:, None], fit.population.described(theta), np.nan)


def bootstrap(fit: PopulationFit, replicates: int, seed: int, by: str | None) -> PopulationBootstrap:
    check_replicates(replicates)
    fit.require_success()
    population = fit.population
    if not population.settings.estimates or not fit.estimates:
        raise InputError("nothing was estimated, so there is nothing to bootstrap")
    strata = np.where(population.study.counts > 0, strata_of(fit.data, by), np.nan)
    size = min(max(1, _MOST_ROWS // len(strata)), _MOST_GROUPS)
    with population.study.driver.bar(replicates, " replicates") as bar:
        stage = population.checkpoint().part(f"bootstrap {seed} {by}")
        values = stage.load().get("values", np.zeros((0, len(population.labels))))[:replicates]
        bar.update(len(values))
        while len(values) < replicates:
            weights = np.stack(
                [_weights(strata, seed, k) for k in range(len(values), min(len(values) + size, replicates))]
            )
            stage.save(values=(values := np.concatenate([values, _refit(fit, weights)])))
            bar.update(len(weights))
    return PopulationBootstrap(fit, values)
