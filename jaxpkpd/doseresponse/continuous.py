"""Continuous responses: least squares, or Student's t from there; and what the data leave open."""

from typing import NamedTuple

import numpy as np

from ..batch.driver import Driver
from ..status import Status, failed
from .assays import Assays
from .curve import Curve
from .findings import Finding, first_found
from .fitted import Fitted, at_rows, count_parameters, interior, is_significant, pooled, spare_of
from .objective import ROBUST_DF, Objective, student_loss
from .settings import MODELS, Settings
from .solving import Fitter, Setup, Solution
from .squares import LeastSquares, keep_better

COORDINATES = {
    "bottom": "bottom",
    "top": "top",
    "ED50": "location",
    "midpoint": "location",
    "hill": "log_slope",
    "asymmetry": "log_asymmetry",
    "hormesis": "hormesis",
}
_SATURATED = 11.0  # a logit this far from 0 says nothing of the slope
_BARELY_BEGUN = 0.005  # a curve that has come no farther than this by the last dose is only its own tail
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


def _least_squares(search: LeastSquares, fitter: Fitter) -> _Optimum:
    """A shared coordinate starts at the median of the separate fits, led by the clear ones."""
    setup, found = search.run()
    squares, variance = search.squares(found), search.variance(found)
    if fitter.shared:
        weight = np.maximum(search.variation - squares, 0) + 1e-300
        if "log_slope" in fitter.shared:
            setup = search.turned(setup, setup.anchor.sign != (1 if weight @ setup.anchor.sign >= 0 else -1))
        for j in np.flatnonzero(fitter.is_shared):
            setup.start[:, j] = np.quantile(setup.start[:, j], 0.5, weights=weight, method="inverted_cdf")
            setup.lower[:, j], setup.upper[:, j] = setup.lower[:, j].min(), setup.upper[:, j].max()
        variance = np.full(len(weight), np.sum(squares + 1e-10 * search.variation) / search.count.sum() or 1.0)
        found = fitter.solve(search.means, setup := setup._replace(sd=np.sqrt(variance)))
        setup, squares = setup._replace(start=found.point), 2 * found.value * variance + search.within
    return _Optimum(setup, found, squares, search.variation - squares, variance)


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


def _robust(assays: Assays, fitter: Fitter, search: LeastSquares, plain: Setup) -> _Optimum:
    """An outlier can drag least squares into a step, so a gentle curve is a second start."""
    count, curve, best = pooled(fitter, assays.count), fitter.objective.curve, None
    least = np.log(1e-5 * np.sqrt(pooled(fitter, assays.variation) / count) + 1e-150)
    for setup in [plain] if fitter.shared else [plain, search.first_guess()]:
        size = pooled(fitter, assays.sum(abs(_residuals(assays, search.curve, setup)))) / count
        columns = zip(setup[1:4], (np.log(size / 2 + 1e-150), least, least + np.inf))
        found = fitter.solve(assays, setup := Setup(setup.anchor, *map(np.column_stack, columns)))
        best = best or (setup._replace(start=found.point), found)
        keep_better(best, np.arange(len(assays)), (setup._replace(start=found.point), found), 1e-6)
    assert best is not None
    squares, sd = assays.sum(_residuals(assays, curve, best[0]) ** 2), np.exp(best[0].start[:, -1])
    ratio = 2 * (_flat_student(assays, sd if fitter.shared else None) - best[1].value)
    gain = pooled(fitter, squares) * (ratio / count if fitter.shared else np.expm1(ratio / count))  # as if normal
    return _Optimum(*best, squares, gain, np.ones(len(assays)))


def _steps(means: Assays, curve: Curve, setup: Setup, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Whether the curve jumps from plateau to plateau with at most one dose between; and the doses around that."""
    steps, bracket = np.zeros(len(means), bool), np.full((len(means), 2), np.nan)
    stated = np.isfinite(settings.range_of("hill"))[(setup.anchor.sign > 0).astype(int)]
    reach = _SATURATED * curve.link.relative_width / np.exp(setup.start[:, 3])
    # A dose that stands apart at the end is a step too, however far beyond it the location has gone.
    beyond = means.x - means.spread(np.clip(setup.start[:, 2], means.lowest, means.highest))
    before, after = beyond < -means.spread(reach), beyond > means.spread(reach)
    steps = ~stated & (means.sum(~before & ~after) <= 1) & (means.doses + (means.controls > 0) > 1)
    if len(curves := np.flatnonzero(steps)):
        rows = means.rows_of(curves)
        bracket[curves] = means.take(curves).bracket(before[rows], after[rows])
    return steps, bracket


def _tails(means: Assays, curve: Curve, setup: Setup, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Whether the fit has run off above the doses, and whether below: it is then one tail, of a boundless curve."""
    if settings.constrains("ED50") or "hormesis" in curve:
        return np.zeros(len(means), bool), np.zeros(len(means), bool)
    shape, sign, location = curve.shape(list(setup.start.T), setup.anchor), setup.anchor.sign, setup.start[:, 2]
    above = (curve.position(shape, sign, _BARELY_BEGUN) > means.highest) | (location >= setup.upper[:, 2])
    below = (curve.position(shape, sign, 1 - _BARELY_BEGUN) < means.lowest) & (means.controls == 0)
    return above, below | (location <= setup.lower[:, 2])


def estimate(assays: Assays, fitter: Fitter, settings: Settings) -> Fitted:
    plain, curve = fitter_for(settings.replace(robust=None), fitter.driver), fitter.objective.curve
    search = LeastSquares(assays, plain.alone(), settings)
    optimum, means = _least_squares(search, plain), search.means
    spare = spare_of(plain, optimum.setup, assays.count)
    own, df = np.maximum(count_parameters(plain, optimum.setup) - 1, 1), np.where(spare > 0, spare, np.nan)
    setup, found, squares, gain, variance = (
        _robust(assays, fitter, search, optimum.setup) if settings.robust else optimum
    )
    mean_square, by_row = pooled(fitter, squares) / df, settings.robust or settings.information == "sandwich"
    trend = np.column_stack([np.where(assays.variation > 0, gain / own / mean_square, 0.0), own, df])
    dispersion = pooled(fitter, assays.count) / df if by_row else mean_square / variance

    (steps, bracket), (above, below) = _steps(means, curve, setup, settings), _tails(means, curve, setup, settings)
    doubtful = ~is_significant(trend, settings.flat) & (spare > 0)
    steps &= "log_slope" not in fitter.shared or bool(np.all(steps | doubtful))
    bracket[above & ~steps] = np.column_stack([means.highest, means.highest + np.inf])[above & ~steps]
    bracket[below & ~steps] = np.column_stack([means.lowest - np.inf, means.lowest])[below & ~steps]
    moving = interior(setup, setup.start)
    moving[:, 2:4] &= ~np.column_stack([above | below, steps]) | fitter.is_shared[2:4]
    there = setup if settings.robust else setup._replace(sd=np.sqrt(variance))
    spread = fitter.spread(assays if by_row else means, there, found, moving, settings.information).times(dispersion)
    cases = {
        Finding.IMPOSSIBLE: failed(found.status),
        Finding.FLAT: (doubtful & (squares > _PLAIN * assays.variation)) | (assays.variation == 0),
        Finding.STEP: steps,
        Finding.RUNS_OFF: above | below,
        Finding.WEAK: doubtful,
        Finding.NOT_CONVERGED: found.status != Status.OK,
    }
    return Fitted(setup, spread, first_found(cases), bracket, found.value, squares, spare, dispersion, df, trend)
