"""`bootstrap`: the same fit to many replicates of the data, as one batch. And `compare`, for nested fits."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from ..batch.task import take
from ..errors import InputError, listed, suggest
from ..objective.continuous import Continuous
from ..objective.likelihood import Likelihood, Problem
from ..status import Status, failed
from .optimum import changed
from .profile import constants_at
from .result import Fit, quantile
from .setup import count_true, padded
from .virtual import generator, random_keys

KINDS = ("parametric", "residual")
MAX_REPLICATES, _MOST_ROWS = 100_000, 2**15


@dataclasses.dataclass(frozen=True, repr=False)
class Bootstrap:
    """`samples[name]` is a (replicates, subjects) array of estimates, NaN where a replicate could not be fitted."""

    fit: Fit
    entries: np.ndarray

    @property
    def samples(self) -> dict[str, np.ndarray]:
        return self.fit.by_name(self.entries)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """For each estimate: the replicates' SD, their percentile limits, and how many of them `failed`."""
        probability, frame = quantile(level), pd.DataFrame(self.entries.reshape(len(self.entries), -1))
        columns = {
            "se": frame.std(),
            "lower": frame.quantile(1 - probability),
            "upper": frame.quantile(probability),
            "failed": frame.isna().sum(),
        }
        return self.fit.table(
            {"estimate": self.fit.entries}
            | {name: it.to_numpy().reshape(self.fit.entries.shape) for name, it in columns.items()}
        )

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.4g}".format, max_rows=60)
        return f"Bootstrap of {len(self.entries)} replicates\n{table}"


@dataclasses.dataclass(frozen=True)
class Replicate:
    """New values for each output: from `noise` if given, or else at random, scattered `inflation` times as wide."""

    likelihood: Likelihood

    def __call__(
        self, point: Array, problem: Problem, predicted: list[Array], noise: Any, key: Array, inflation: Any
    ) -> list[Array]:
        models = self.likelihood.models(self.likelihood.values_at(point, problem))
        keys, drawn = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), len(models)), []
        for k, (model, prediction, measured) in enumerate(zip(models, predicted, problem.measured)):
            law = model.law(prediction)
            if isinstance(model, Continuous):
                scaled = (
                    model.noise(keys[k], law) * (inflation if self.likelihood.free_sds[k] else 1)
                    if noise is None
                    else noise[k]
                )
                drawn.append(model.realise(scaled, law, measured))
            else:
                drawn.append(model.draw(keys[k], law, measured))
        return drawn


def _resampled(residuals: np.ndarray, present: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each of `rows`, residuals drawn with replacement from that subject's own, centred."""
    counts = np.maximum(present.sum(axis=1, keepdims=True), 1)
    centred = residuals - np.where(present, residuals, 0).sum(axis=1, keepdims=True) / counts
    packed = np.take_along_axis(centred, np.argsort(~present, axis=1, kind="stable"), axis=1)
    return packed[rows[:, None], rng.integers(counts[rows], size=(len(rows), present.shape[1]))]


def check_replicates(replicates: Any) -> None:
    if not isinstance(replicates, int) or not 2 <= replicates <= MAX_REPLICATES:
        raise InputError(f"replicates must be a whole number from 2 to {MAX_REPLICATES:,}, not {replicates!r}")


def bootstrap(fit: Any, replicates: int = 1000, *, kind: str | None = None, seed: int = 0) -> Any:
    """Fit again to data simulated from the fit, starting from its estimates.

    Args:
        kind: `"parametric"`, the default, draws from the observation models. `"residual"` draws from each subject's
            own weighted residuals, and so assumes nothing about their distribution.

    The scatter is widened by √(n/(n − p)), since a fit's residuals are smaller than the errors. A population fit
    is instead repeated on subjects drawn with replacement: see `PopulationFit.bootstrap`.
    """
    if not isinstance(fit, Fit):
        if not hasattr(fit, "bootstrap"):
            raise InputError(f"bootstrap needs the result of fit or fit_population, not a {type(fit).__name__}")
        if kind is not None:
            raise InputError("the bootstrap of a population fit draws subjects, and has no other kind")
        return fit.bootstrap(replicates, seed=seed)
    if (kind := kind or "parametric") not in KINDS:
        raise InputError(f'there is no bootstrap "{kind}"{suggest(kind, KINDS)}')
    check_replicates(replicates)
    if any(it.censoring is not None for it in fit.measured):
        raise InputError(
            "censored data cannot be bootstrapped, since the limits of the other values are unknown; use profile"
        )
    if kind == "residual" and not all(isinstance(model, Continuous) for model in fit.observations):
        raise InputError("a residual bootstrap needs continuous observations; use the parametric one")
    study, rng, count = fit.study(), generator(seed, 2), len(fit.data)
    driver, lengths, parts = study.driver.quiet(), count_true(fit.data.kind), []
    inflation = np.sqrt(np.nan_to_num(np.max(fit.n / fit.df, axis=1, initial=1), nan=1))
    residual_inflation = np.sqrt(fit.counts / np.maximum(fit.spare, 1))
    with study.driver.bar(replicates, " replicates") as bar, np.errstate(all="ignore"):
        for first in range(0, replicates, batch := max(1, _MOST_ROWS // count)):
            rows = np.tile(np.arange(count), min(batch, replicates - first))
            problem, measured, noise = take(study.problem, rows), take(fit.measured, rows), None
            if kind == "residual":
                pairs = zip(fit.weighted_residual, fit.measured)
                noise = [_resampled(z * residual_inflation[:, None], ~np.isnan(it.value), rows, rng) for z, it in pairs]
            columns = padded((take(fit.predicted, rows), noise), lengths[rows])
            keys = random_keys(seed, first, len(rows))
            drawn = driver.map(
                Replicate(study.likelihoods[0]), fit.point[rows], problem, *columns, keys, inflation[rows]
            )
            measured = [
                it._replace(value=np.where(np.isnan(it.value), np.nan, new[:, : it.value.shape[1]]))
                for it, new in zip(measured, drawn)
            ]
            problem = changed(problem, start=_restart(fit, study.problem.space.start)[rows])._replace(
                measured=padded(measured, lengths[rows])
            )
            found = study.refit(problem, driver=driver)
            entries = np.hstack(
                [problem.space.natural(found.point)[0][:, : fit.size], constants_at(study, found.point, problem)[0]]
            )
            usable = (found.status == Status.OK) & ~failed(fit.status[rows])
            parts.append(np.where(usable[:, None], entries, np.nan).reshape(-1, count, entries.shape[1]))
            bar.update(len(parts[-1]))
    return Bootstrap(fit, np.concatenate(parts))


def _restart(fit: Fit, start: np.ndarray) -> Any:
    """The estimates, but the original start for those that have run off: from there nothing would bring them back."""
    ran_off = np.isin(fit.entry_status[:, : fit.size], (Status.RUNS_TO_ZERO, Status.RUNS_AWAY))
    return np.where(np.pad(ran_off, [(0, 0), (0, start.shape[1] - fit.size)]), start, fit.point)


def compare(**fits: Any) -> pd.DataFrame:
    """AIC, BIC and likelihood-ratio tests for fits to the same data, as in `compare(simple=a, full=b)`.

    Each is tested against the one with the next fewest parameters. The test holds only if that one is a special
    case of it and neither has priors; it is conservative if the special case lies on a bound. Population fits
    must all be by one method. A fit that did not converge gets no test.
    """
    if len(fits) < 2:
        raise InputError("compare needs at least two fits, by name: compare(simple=a, full=b)")

    first, *others = fits.values()
    if len(methods := dict.fromkeys(getattr(fit, "method", "pk.fit") for fit in fits.values())) > 1:
        raise InputError(f"these fits are by different methods ({listed(methods)}), whose likelihoods differ in kind")

    def observations(fit: Fit) -> np.ndarray:
        values = np.concatenate([np.asarray(it.value)[~failed(fit.status)].ravel() for it in fit.measured])
        return np.sort(values[~np.isnan(values)])

    if not all(np.array_equal(observations(first), observations(other)) for other in others):
        raise InputError(
            "these fits rest on different observations, or different subjects failed, so they cannot be compared"
        )
    table = pd.DataFrame({name: fit.totals() for name, fit in fits.items()}).T.sort_values("parameters", kind="stable")
    table = table.astype({"parameters": int, "observations": int})
    df = table["parameters"].diff().where(lambda it: it > 0)
    sound = pd.Series({name: not np.any(fit.status == Status.NOT_CONVERGED) for name, fit in fits.items()})[table.index]
    statistic = (2 * table["log_likelihood"].diff()).where(df.notna() & sound & sound.shift(fill_value=True))
    return table.assign(converged=sound, statistic=statistic, df=df, p=special.chdtrc(df, statistic.clip(lower=0)))
