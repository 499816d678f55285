"""Continuous responses: least squares, or Student's t from there; and what the data leave open."""

from typing import NamedTuple

import numpy as np

from ..batch.driver import Driver
from ..batch.task import put, take
from ..status import Status, failed
from . import degenerate
from .assays import Assays
from .curve import Curve
from .findings import Finding, first_found
from .fitted import Fitted, at_rows, count_parameters, interior, is_significant, pooled, spare_of
from .objective import ROBUST_DF, Objective, student_loss
from .settings import MODELS, Settings
from .solving import Fitter, Setup, Solution
from .squares import LeastSquares

COORDINATES = {
    "bottom": "bottom",
    "top": "top",
    "ED50": "location",
    "midpoint": "location",
    "hill": "log_slope",
    "asymmetry": "log_asymmetry",
    "hormesis": "hormesis",
}
_MOST_SEARCHES = 4
_STEEPEST_START = 20.0  # the change in η over the doses
_PLAIN = 0.02  # a curve that leaves less than this share of the variation is not called flat


class _Optimum(NamedTuple):
    setup: Setup
    found: Solution
    squares: np.ndarray  # the residual sum of squares
    gain: np.ndarray  # the fall in that sum from a flat response, or what stands for it
    variance: np.ndarray  # that the objective divides by


def fitter_for(settings: Settings, driver: Driver) -> Fitter:
    link, hand, extra = MODELS[settings.model or ""]
    more = [extra] if extra else ["log_asymmetry"] * (settings.parameters == 5)
    shared, sd = [COORDINATES[name] for name in settings.shared], ["log_sd"] * bool(settings.robust)
    curve = Curve(link, ("bottom", "top", "location", "log_slope", *more, *sd), settings.log_dose, hand)
    return Fitter(Objective(curve, "robust" if sd else "squares"), driver, (*shared, *sd) if shared else ())


def unusable(assays: Assays, fitter: Fitter, settings: Settings) -> np.ndarray:
    """Why a curve cannot be fitted at all."""
    size = len(fitter.objective.curve.coordinates) - bool(settings.robust)
    needed = size - len(settings.fixed) - len(settings.shared)
    return first_found({Finding.TOO_FEW_DOSES: (assays.doses + (assays.controls > 0) < needed) | (assays.doses < 1)})


def _given(search: LeastSquares, settings: Settings, point: np.ndarray, sign: float) -> Setup:
    """Each curve's best fit, from all its starts, when the shared parameters have these values."""
    values = {name: point[search.curve.index(COORDINATES[name])] for name in settings.shared}
    logarithms = {"hill", "asymmetry", *["ED50", "midpoint"] * search.curve.log_dose}
    fixed = {
        name: np.exp(it) * (sign if name == "hill" else 1) if name in logarithms else it for name, it in values.items()
    }
    return search.under(settings.replace(fixed={**settings.fixed, **fixed}, shared=())).run()[0]


def _jointly(search: LeastSquares, fitter: Fitter, setup: Setup, squares: np.ndarray) -> _Optimum:
    """From the medians of the separate fits, led by the clear ones.

    A curve's best shape depends on the shared values, so each is searched afresh whenever those have settled.
    """
    weight, shared = np.maximum(search.variation - squares, 0) + 1e-300, fitter.is_shared
    point = np.quantile(setup.start, 0.5, axis=0, weights=weight, method="inverted_cdf")
    if "log_slope" in fitter.shared:  # a step has no gradient to leave it by
        point[3] = max(min(point[3], np.log(_STEEPEST_START / np.median(search.width))), setup.lower[:, 3].min())
    sign = 1.0 if weight @ setup.anchor.sign >= 0 else -1.0
    sd = np.full(len(weight), np.sqrt(np.sum(squares + 1e-10 * search.variation) / search.count.sum()) or 1.0)
    best: tuple[Setup, Solution] | None = None
    for _ in range(_MOST_SEARCHES):
        setup = _given(search, search.settings, point, sign)
        lower, upper = search.bounds(slice(None), setup.anchor.sign)
        setup.lower[:, shared], setup.upper[:, shared] = lower[:, shared].min(axis=0), upper[:, shared].max(axis=0)
        setup = setup._replace(sd=sd)
        if best is not None:
            lead = best[1].value - fitter.advance(search.means, setup, 1).value
            if lead.max() < 1e-3:
                break
            put(setup, worse := np.flatnonzero(lead < 0), take(best[0], worse))
        found = fitter.solve(search.means, setup)
        best, point = (setup._replace(start=found.point), found), found.point[0]
    assert best is not None
    squares = 2 * best[1].value * sd**2 + search.within
    return _Optimum(*best, squares, search.variation - squares, sd**2)


def _least_squares(search: LeastSquares, fitter: Fitter) -> _Optimum:
    setup, found = search.run()
    squares = search.squares(found)
    if fitter.shared:
        return _jointly(search, fitter, setup, squares)
    return _Optimum(setup, found, squares, search.variation - squares, search.variance(found))


def _residuals(assays: Assays, curve: Curve, setup: Setup) -> np.ndarray:
    return assays.y - curve.response(*at_rows(assays, curve, setup))[0]


def _flat_student(assays: Assays, sd: np.ndarray | None) -> np.ndarray:
    """Minus the log-likelihood of the best flat response under t errors, by reweighting."""
    weight = np.ones(len(assays.y))
    for _ in range(25):
        deviation = assays.y - assays.spread(assays.sum(weight * assays.y) / assays.sum(weight))
        scale = assays.spread(np.sqrt(assays.sum(weight * deviation**2) / assays.sum(weight)) if sd is None else sd)
        weight = 1 / (ROBUST_DF + (deviation / scale) ** 2)
    return assays.sum(student_loss(deviation, scale))


def _without_spikes(assays: Assays) -> Assays:
    """The median of each response and its neighbours leaves a monotone curve as it is. The worst spike goes first."""

    def smoothed(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, after, first, last = np.roll(y, 1), np.roll(y, -1), assays.edges[:-1], assays.edges[1:] - 1
        before[first], after[last] = y[first], y[last]
        return np.clip(y, np.minimum(before, after), np.maximum(before, after)), (before + after) / 2

    assays = assays.replace(y=assays.y[np.lexsort((assays.y, np.cumsum(assays.is_new_dose)))])  # whatever the row order
    median, between = smoothed(assays.y)
    spike = abs(assays.y - median)
    worst = (spike > 0) & (spike == assays.spread(assays.max(spike)))
    return assays.replace(y=smoothed(np.where(worst, between, assays.y))[0])


def _robust(assays: Assays, fitter: Fitter, settings: Settings, plain: Fitter, start: Setup) -> _Optimum:
    """An outlier can drag least squares anywhere, so a fit without the spikes is a second start."""
    count, curve, best = pooled(fitter, assays.count), fitter.objective.curve, None
    least = np.log(1e-5 * np.sqrt(pooled(fitter, assays.variation) / count) + 1e-150)
    for setup in start, _least_squares(LeastSquares(_without_spikes(assays), plain.alone(), settings), plain).setup:
        misses = abs(_residuals(assays, plain.objective.curve, setup))
        for _ in range(3):  # a scale that the outliers hardly raise
            misses = np.minimum(misses, 2 * assays.spread(size := pooled(fitter, assays.sum(misses)) / count))
        columns = zip(setup[1:4], (np.log(size + 1e-150), least, least + np.inf))
        found = fitter.solve(assays, setup := Setup(setup.anchor, *map(np.column_stack, columns)))
        best = best or (setup._replace(start=found.point), found)
        better = np.flatnonzero(pooled(fitter, found.value - best[1].value) < -1e-6)
        put(best, better, take((setup._replace(start=found.point), found), better))
    assert best is not None
    squares, sd = assays.sum(_residuals(assays, curve, best[0]) ** 2), np.exp(best[0].start[:, -1])
    ratio = 2 * (_flat_student(assays, sd if fitter.shared else None) - best[1].value)
    gain = pooled(fitter, squares) * (ratio / count if fitter.shared else np.expm1(ratio / count))  # as if normal
    return _Optimum(*best, squares, gain, np.ones(len(assays)))


def _hubers_factor(assays: Assays, fitter: Fitter, setup: Setup, df: np.ndarray, information: str) -> np.ndarray:
    """On the covariance of a robust fit, so that it holds whether or not the errors do follow Student's t.

    With ψ the slope of the loss, and m the mean of ψ′:

        covariance = K² σ² (JᵀJ)⁻¹ Σψ² / ((n − p) m²),      K = 1 + p var(ψ′) / (n m²)
    """
    squared = (_residuals(assays, fitter.objective.curve, setup) / assays.spread(np.exp(setup.start[:, -1]))) ** 2
    weight, count = (ROBUST_DF + 1) / (ROBUST_DF + squared), pooled(fitter, assays.count)
    bend = weight * (ROBUST_DF - squared) / (ROBUST_DF + squared)
    pulls, mean, second = (pooled(fitter, assays.sum(it)) / count for it in (weight**2 * squared, bend, bend**2))
    assumed = mean if information == "observed" else (ROBUST_DF + 1) / (ROBUST_DF + 3)  # for ψ′, by the information
    return (1 + (1 - df / count) * (second / mean**2 - 1)) ** 2 * pulls * count / df / mean**2 * assumed


def estimate(assays: Assays, fitter: Fitter, settings: Settings) -> Fitted:
    plain, curve = fitter_for(settings.replace(robust=None), fitter.driver), fitter.objective.curve
    search = LeastSquares(assays, plain.alone(), settings)
    optimum, means = _least_squares(search, plain), search.means
    spare = spare_of(plain, optimum.setup, assays.count)
    own, df = np.maximum(count_parameters(plain, optimum.setup) - 1, 1), np.where(spare > 0, spare, np.nan)
    if settings.robust:
        optimum = _robust(assays, fitter, settings, plain, optimum.setup)
    setup, found, squares, gain, variance = optimum
    mean_square, by_row = pooled(fitter, squares) / df, settings.robust or settings.information == "sandwich"
    trend = np.column_stack([np.where(assays.variation > 0, gain / own / mean_square, 0.0), own, df])
    dispersion = pooled(fitter, assays.count) / df if by_row else mean_square / variance
    if settings.robust:
        dispersion = _hubers_factor(assays, fitter, setup, df, settings.information)

    (steps, around), (tails, beyond) = (
        it(means, curve, setup, settings) for it in (degenerate.steps, degenerate.tails)
    )
    doubtful = ~is_significant(trend, settings.flat) & (spare > 0)
    steps &= "log_slope" not in fitter.shared or bool(np.all(steps | doubtful))
    bracket, moving = np.where(steps[:, None], around, beyond), interior(setup, setup.start)
    moving[:, 2:4] &= ~np.column_stack([tails, steps]) | fitter.is_shared[2:4]
    there = setup if settings.robust else setup._replace(sd=np.sqrt(variance))
    spread = fitter.spread(assays if by_row else means, there, found, moving, settings.information).times(dispersion)
    cases = {
        Finding.IMPOSSIBLE: failed(found.status),
        Finding.FLAT: (doubtful & (squares > _PLAIN * assays.variation)) | (assays.variation == 0),
        Finding.STEP: steps,
        Finding.RUNS_OFF: tails,
        Finding.WEAK: doubtful,
        Finding.NOT_CONVERGED: found.status != Status.OK,
    }
    return Fitted(setup, spread, first_found(cases), bracket, found.value, squares, spare, dispersion, df, trend)
