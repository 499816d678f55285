"""What is wrong with a fit, in plain words and with what to do next.

Each statistical test is allowed `FALSE_ALARMS` over all the subjects together, so that a large study that is
modelled rightly draws no more warnings than a small one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..errors import listed
from ..model.parameter import take_apart
from ..objective.continuous import Continuous, Gaussian, Normal, StudentT
from ..report.tables import describe_statuses, in_file_order, name_subjects
from ..status import Status, failed
from .baseline import FALSE_ALARMS
from .result import Fit

_CLOSE_RIVAL = 3.0  # in the objective: the data favour the best optimum by less than 20 to 1
_LEAST_SPARE = 3  # observations beyond the parameters
_LEAST_CORRELATION = 0.2  # over many subjects, less than this is not worth a warning


def warnings_of(fit: Fit) -> list[str]:
    status, settings = np.asarray(fit.status), fit.description.settings
    found = [*fit.data.layout.notices, *describe_statuses(np.where(status == Status.NO_MAXIMUM, 0, status), fit.ids)]
    if settings.method == "pooled" and any(it.omega is not None for it in take_apart(fit.initial_model).settings):
        found.append("a pooled fit has no variability between subjects, so omega was not used")
    with np.errstate(all="ignore"):
        found += [*_estimates(fit), *_rivals(fit)]
        if settings.checks:
            found += [*_few_observations(fit), *_baseline(fit)]
            for k in range(len(fit.measured)):
                found += _residuals(fit, k)
    return found


def _estimates(fit: Fit) -> Iterator[str]:
    codes, labels = np.asarray(fit.entry_status), np.array(fit.description.labels())
    codes = np.where(codes == np.asarray(fit.status)[:, None], Status.OK, codes)
    if (codes == Status.NO_STANDARD_ERROR).any():
        yield Status.NO_STANDARD_ERROR.message
        return
    flat, one, common = codes == Status.NOT_DETERMINED, fit.representative(), fit.common()
    for label, is_common, column in zip(labels, common, np.where(flat, Status.OK, codes).T):
        yield from describe_statuses(
            *((column[one : one + 1], np.array([""])) if is_common else (column, fit.ids)), label
        )
    flat = flat[:, : fit.size]
    patterns, which, counts = np.unique(flat, axis=0, return_inverse=True, return_counts=True)
    shown = [k for k in np.argsort(-counts, kind="stable") if patterns[k].any()]
    for k in shown[:5]:
        names, whose = (
            labels[: fit.size][patterns[k]],
            "" if common.all() else f", {name_subjects(fit.ids[which == k])}",
        )
        along = "it" if len(names) == 1 else "a direction in these, so they can trade off"
        yield f"{listed(names)}{whose}: the fit is flat along {along}; fix one, share it or give it a prior"
    if len(others := fit.ids[np.isin(which, shown[5:])]):
        yield f"{name_subjects(others)}: other parameters are not determined; see their status"


@np.errstate(invalid="ignore")  # a start that failed has an infinite excess
def _distinct(fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts' ends from best to worst: their points, their excess, and how many starts each stands for."""
    size = fit.size
    if fit.rivals is None:
        return np.asarray(fit.point)[:, None], np.zeros((len(fit.data), 1)), np.ones((len(fit.data), 1), int)
    order = np.argsort(np.round(fit.rivals.excess, 3), axis=1, kind="stable")
    point, excess = (
        np.take_along_axis(fit.rivals.point, order[..., None], 1),
        np.take_along_axis(fit.rivals.excess, order, 1),
    )
    # Two ends are one optimum unless their objectives differ, or some determined estimate does by a standard error.
    spread = np.inf if fit.point_covariance is None else np.sqrt(np.diagonal(fit.point_covariance, axis1=1, axis2=2))
    spread = np.where(np.asarray(fit.entry_status)[:, :size] == Status.OK, spread, np.inf)
    found, rows = np.zeros(excess.shape, int), np.arange(len(excess))
    for k in range(excess.shape[1]):
        near = (abs(point[:, : k + 1, :size] - point[:, k : k + 1, :size]) <= spread[:, None]).all(axis=2)
        if any(fit.description.shared):
            near = np.broadcast_to(near[~failed(fit.status)].all(axis=0), near.shape)
        same = (
            near
            & (abs(excess[:, : k + 1] - excess[:, k : k + 1]) < 0.5)
            & ((found[:, : k + 1] > 0) | (np.arange(k + 1) == k))
        )
        found[rows, same.argmax(axis=1)] += same.any(axis=1)
    return point, excess, np.where(failed(fit.status)[:, None], 0, found)


def optima_of(fit: Fit) -> pd.DataFrame:
    point, excess, found = _distinct(fit)
    values = np.stack([fit.space.natural(point[:, k])[0] for k in range(point.shape[1])], axis=1)
    columns = {label: values[..., j] for j, label in enumerate(fit.description.labels()[: fit.size])}
    mask, ids = found > 0, fit.ids
    if all(fit.description.shared):
        mask, ids = mask & (np.arange(len(ids)) == fit.representative())[:, None], np.full(len(ids), "")
    return in_file_order(ids, 0, mask, {"excess": np.maximum(excess, 0), "starts": found, **columns})


def _rivals(fit: Fit) -> Iterator[str]:
    _, excess, found = _distinct(fit)
    torn = ((found > 0) & (excess < _CLOSE_RIVAL)).sum(axis=1) > 1
    if torn.any():
        whose = "" if any(fit.description.shared) else f"{name_subjects(fit.ids[torn])}: "
        yield (
            f"{whose}the answer depends on the start, "
            "since another optimum fits about as well (absorption and elimination may be swapped); see the table of "
            "optima, and choose between them with a bound or a prior"
        )


def _few_observations(fit: Fit) -> Iterator[str]:
    space, counts = fit.space, np.asarray(fit.counts)
    unaided = ((space.weight == 0) & (space.a == 0) & (space.b == 0) & (space.c == 0))[:, : fit.size]
    own, shared = ((unaided & (np.array(fit.description.shared, bool) == it)).sum(axis=1) for it in (False, True))
    scarce = ((own > 0) & (counts - own < _LEAST_SPARE)) | (
        (shared > 0) & ((counts - own).sum() - shared < _LEAST_SPARE)
    )
    if (scarce := scarce & ~failed(fit.status)).any():
        yield (
            f"{name_subjects(fit.ids[scarce])}: too few observations for so many parameters, so a misfit would not "
            "show; fix or share some, or give them priors"
        )


def _baseline(fit: Fit) -> Iterator[str]:
    if fit.baseline_shift is not None and (moved := abs(fit.baseline_shift) > 1).any():
        names = listed(np.array(fit.description.labels()[: fit.size])[moved.any(axis=0)])
        yield (
            f"{name_subjects(fit.ids[moved.any(axis=1)])}: the data contradict the assumed initial condition, and with "
            f"it estimated {names} would move by up to {abs(fit.baseline_shift).max():.1f} standard errors; give the "
            "initial value a parameter of its own (R_init in a library model)"
        )


def _ranks(values: np.ndarray) -> np.ndarray:
    """Within each subject, centred, with ties averaged; 0 where missing."""
    ranks = pd.DataFrame(values).rank(axis=1, pct=True).to_numpy()
    count = np.maximum(np.count_nonzero(~np.isnan(values), axis=1, keepdims=True), 1)
    return np.nan_to_num(ranks - 0.5 - 0.5 / count)


def _correlated(fit: Fit, a: np.ndarray, b: np.ndarray, pairs: np.ndarray, alpha: float) -> str | None:
    """Who shows a clear positive correlation of `a` and `b`: all together (""), some subjects, or none."""
    sums = [(a * b).sum(axis=1), (a * a).sum(axis=1), (b * b).sum(axis=1)]
    overall = sums[0].sum() / np.sqrt(sums[1].sum() * sums[2].sum())
    if overall > _LEAST_CORRELATION and overall * np.sqrt(pairs.sum()) > -special.ndtri(alpha):
        return ""
    each = sums[0] / np.sqrt(sums[1] * sums[2]) * np.sqrt(pairs) > -special.ndtri(alpha / len(a))
    return f", {name_subjects(fit.ids[each])}" if each.any() else None


def _residuals(fit: Fit, k: int) -> Iterator[str]:
    name, model, measured = fit.description.outputs[k], fit.observations[k], fit.measured[k]
    exact: Any = True if measured.censoring is None else measured.censoring == 0
    z = np.where(~np.isnan(measured.value) & exact, fit.weighted_residual[k], np.nan)
    counts, alpha = np.count_nonzero(~np.isnan(z), axis=1), FALSE_ALARMS / len(fit.measured)
    pairs = np.maximum(counts - 1, 0)
    if not counts.any():
        return

    packed = np.nan_to_num(np.take_along_axis(z, np.argsort(np.isnan(z), axis=1, kind="stable"), axis=1))
    if (who := _correlated(fit, packed[:, :-1], packed[:, 1:], pairs, alpha)) is not None:
        yield (
            f"{name}{who}: neighbouring residuals go together, so the standard errors are too small; the model may "
            "miss a trend or a difference between subjects, or else the error needs a correlation_time"
        )
    if isinstance(model, Continuous):
        sizes, levels = _ranks(abs(z)), _ranks(np.where(np.isnan(z), np.nan, abs(fit.predicted[k])))
        is_additive = isinstance(model, Normal | StudentT) and model.proportional is None
        trends = [(1, "grows", "a proportional term" if is_additive else "a larger proportional term, or a power")]
        trends += [] if is_additive else [(-1, "shrinks", "more of an additive term")]
        for sign, trend, remedy in trends:
            if (who := _correlated(fit, sign * sizes, levels, pairs, alpha / 2)) is not None:
                yield f"{name}{who}: the residuals' spread {trend} with the prediction; the error needs {remedy}"

    spans = fit.description.spans()
    sd = next((spans[key][0].start for it in model.sds if (key := f"{it}({name})") in spans), None)
    squares = np.nansum(z * z, axis=1)
    if sd is None and (isinstance(model, Gaussian) or not isinstance(model, Continuous)):
        ratio = squares.sum() / counts.sum()
        if ratio > 1.5 and special.chdtrc(counts.sum(), squares.sum()) < alpha:
            yield (
                f"{name}: the residuals are {np.sqrt(ratio):.1f} times as large as the error model allows, so the "
                "standard errors are too small; estimate the SD, use the sandwich errors, or improve the model"
            )
    if isinstance(model, Gaussian):
        tail = special.ndtr(-abs(z))
        if sd is not None:  # judge each residual by the SD of the others, which it has not inflated
            n, whole = (
                (counts.sum(), squares.sum()) if fit.description.shared[sd] else (counts[:, None], squares[:, None])
            )
            df = n * (fit.df[:, sd] / fit.n[:, sd])[:, None] - 1
            tail = special.stdtr(df, -abs(z) * np.sqrt(df / (whole - z * z)))
        if (outlying := 2 * tail * counts.sum() < alpha).any():
            subject, record = np.nonzero(outlying)
            places = (f"subject {fit.ids[i]} at time {fit.data.time[i, j]:g}" for i, j in zip(subject, record))
            yield f"{name}: outliers: {listed(places, 5)}; check them, or use a Student's t error, which resists them"
