"""Fitted curves with confidence and prediction bands, by the delta method."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from ..batch.driver import with_retries
from ..batch.task import take
from ..data.dataset import RESET, SAMPLE, Data
from ..data.grid import resampled
from ..objective.continuous import Continuous, StudentT
from ..objective.counts import Binomial, Poisson
from ..objective.likelihood import Likelihood, Problem
from ..report.tables import in_file_order
from ..status import Status
from .result import Fit, quantile
from .setup import subject_arguments

BAND_COLUMNS = ("predicted", "lower", "upper", "prediction_lower", "prediction_upper")
_STEP, _WIDEST = 0.003, 10.0  # in standard errors, and in the coordinates of the space


@dataclasses.dataclass(frozen=True)
class Laws:
    """Each output's law at each record, taking no account of earlier values."""

    likelihood: Likelihood

    def __call__(self, point: Array, problem: Problem) -> Any:
        values = self.likelihood.values_at(point, problem)
        predictions, status = self.likelihood.predict(values, problem.subject)
        pairs = zip(self.likelihood.models(values), predictions)
        return [(it, [jnp.broadcast_to(part, it.shape) for part in model.law(it)[:3]]) for model, it in pairs], status


@np.errstate(all="ignore")  # a failed subject's NaNs are expected
def bands_of(fit: Fit, subjects: np.ndarray, times: Any, level: float) -> pd.DataFrame:
    """Differences along the covariance's axes give the derivatives, from the plain solve that compiles quickest."""
    study, data, size, probability = fit.study(), resampled(fit.data, subjects, times), fit.size, quantile(level)
    known = np.zeros((len(subjects), size, size)) if fit.point_covariance is None else fit.point_covariance[subjects]
    variances, axes = np.linalg.eigh(np.nan_to_num(known, posinf=0, neginf=0))
    sds = np.minimum(np.sqrt(np.maximum(variances, 0)), _WIDEST)
    steps = _STEP / np.maximum(sds, 1)
    point = np.repeat(np.asarray(fit.point)[subjects][:, None], size + 1, axis=1)
    point[:, 1:, :size] += (axes * (sds * steps)[:, None, :]).swapaxes(1, 2)
    point = np.clip(point, fit.space.lower[subjects][:, None], fit.space.upper[subjects][:, None])
    problem = take(study.problem._replace(subject=None, measured=[]), subjects)  # type: ignore[arg-type]
    problem = problem._replace(subject=subject_arguments(study.likelihoods[0].program, data))
    (outputs, _), _ = with_retries(
        lambda likelihood, args: study.driver.map(Laws(likelihood), *args),
        study.likelihoods,
        (np.concatenate(point), take(problem, np.arange(len(subjects)).repeat(size + 1))),
        stalled=lambda results: results[1] == Status.TOO_MANY_STEPS,
    )

    df = np.min(np.asarray(fit.df)[subjects], axis=1, initial=np.inf)[:, None]
    inflation = np.where(np.isfinite(df), np.max(np.asarray(fit.n / fit.df)[subjects], axis=1, initial=1)[:, None], 1.0)
    usable = np.where(np.isnan(np.asarray(fit.log_likelihood))[subjects], np.nan, 1.0)[:, None]
    reach, found = special.stdtrit(df, probability) * (np.nan if fit.point_covariance is None else usable), {}
    for name, model, (prediction, law) in zip(fit.description.outputs, fit.observations, outputs):
        prediction, *law = (
            it.reshape(len(subjects), size + 1, -1)[..., : data.time.shape[1]] for it in (prediction, *law)
        )
        changes = np.where(law[0][:, 1:] == law[0][:, :1], 0.0, law[0][:, 1:] - law[0][:, :1])
        centre, half = law[0][:, 0], reach * np.sqrt(((changes / steps[..., None]) ** 2).sum(axis=1))
        if isinstance(model, Continuous):
            tails = special.stdtrit(np.minimum(law[2][:, 0], df), probability) if isinstance(model, StudentT) else reach
            wide = np.hypot(half, tails * law[1][:, 0] * np.sqrt(inflation))
            limits = [model.restore(centre + step) for step in (-half, half, -wide, wide)]
        else:
            bounds = 0 if isinstance(model, Poisson) else -np.inf, 1 if isinstance(model, Binomial) else np.inf
            limits = [np.clip(centre + step, *bounds) for step in (-half, half, np.nan, np.nan)]
        found[name] = [prediction[:, 0] * usable, *limits]
    return band_frame(data, found)


def band_frame(data: Data, outputs: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    """A row for each output at each sample of `data`, from the arrays of `BAND_COLUMNS`."""
    resets, ids = data.kind & RESET > 0, np.array(data.ids)
    places = {"period": 1 + np.cumsum(resets, axis=1) - resets[:, :1], "time": data.time}
    frames = [
        in_file_order(ids, 0, data.kind & SAMPLE > 0, places | {"output": name, **dict(zip(BAND_COLUMNS, columns))})
        for name, columns in outputs.items()
    ]
    return pd.concat(frames, ignore_index=True)
