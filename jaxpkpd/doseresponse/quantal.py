"""Quantal assays: P(response) = natural_response + (plateau − natural_response) × F(offset + slope × x)."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..batch.driver import Driver
from ..batch.task import put, take
from ..status import Status, failed
from .assays import Assays
from .curve import Curve
from .degenerate import differs_from_controls, separation
from .findings import Finding, first_found
from .fitted import Fitted, at_rows, by_distinct, interior, is_significant, pooled, spare_of
from .objective import Objective
from .plateaus import Plateau, corrected, direction, explained, needs_plateaus, plateaus_of, with_plateaus
from .regression import for_lines, lacks_partial, regress, start_of
from .settings import REGRESSIONS, Settings
from .solving import Fitter, Setup, Solution, Spread

HETEROGENEITY_LEVEL = 0.15  # Finney's: a test this weak needs a generous level
COORDINATES = {"ED50": "location", "slope": "slope", "natural_response": "bottom", "plateau": "top"}
_LOSSES = {"ml": "binomial", "firth": "firth", "pearson": "pearson", "berkson": "line", "unweighted": "line"}
_SATURATED = 1e-4  # a fitted share this near 0 or 1 says nothing of the slope
_LIKE_A_GROUP = 20.0  # the size that proportions without totals are taken to have, for their start alone


class _Optimum(NamedTuple):
    setup: Setup
    found: Solution
    spread: Spread
    separated: np.ndarray
    bracket: np.ndarray
    scatter: tuple[np.ndarray, np.ndarray] | None = None  # an estimator's own dispersion, and its degrees of freedom
    lacking: Any = False  # the partial responses that a regression needs


def fitter_for(assays: Assays, settings: Settings, driver: Driver) -> Fitter:
    """The offset is estimated, which keeps the likelihood concave, unless the ED50 has to be a coordinate."""
    first = "location" if settings.constrains("ED50") else "offset"
    coordinates = (first, "slope", *["bottom", "top"] * needs_plateaus(assays, settings))
    objective = Objective(Curve(settings.link or "", coordinates, settings.log_dose), _LOSSES[settings.estimator or ""])
    return Fitter(objective, driver, tuple(COORDINATES[name] for name in settings.shared))


def unusable(assays: Assays, fitter: Fitter, settings: Settings) -> np.ndarray:
    """Why a curve cannot be fitted at all."""
    needed = max(1, sum(name not in settings.fixed and name not in settings.shared for name in ("ED50", "slope")))
    cases = {Finding.TOO_FEW_DOSES: assays.doses < needed}
    if settings.estimator in REGRESSIONS and settings.shared:  # such a curve would lead the others astray
        plateaus = plateaus_of(assays, fitter.objective.curve, settings, direction(assays, settings))
        cases[Finding.TOO_FEW_PARTIAL] = lacks_partial(assays, settings, corrected(assays, plateaus))
    return first_found(cases)


def _by_regression(
    assays: Assays, fitter: Fitter, settings: Settings, sign: np.ndarray, plateaus: list[Plateau]
) -> _Optimum:
    line = for_lines(fitter)
    data, setup, found = regress(assays, line, settings, sign, plateaus)
    covariance, undetermined, loadings = line.spread(data, setup, found, interior(setup, found.point), "expected")
    held = [(0, 0), (0, len(plateaus)), (0, len(plateaus))]
    loadings = None if loadings is None else np.pad(loadings, held)
    spread, scatter = Spread(np.pad(covariance, held), np.pad(undetermined, held[:2]), loadings), None
    if settings.estimator == "unweighted":  # as an ordinary regression judges itself
        spare = spare_of(line, setup, data.observations)
        spare[spare <= 0] = np.nan
        scatter = 2 * pooled(line, found.value) / spare, spare
    shares = corrected(assays, plateaus)
    separated, bracket = separation(assays, settings, sign, shares)
    lacking = lacks_partial(assays, settings, shares)
    return _Optimum(with_plateaus(setup, plateaus), found, spread, separated & lacking, bracket, scatter, lacking)


def _or_steeper(assays: Assays, fitter: Fitter, setup: Setup, found: Solution) -> Solution:
    """What the low doses show may be the foot of a shallow curve, or all natural, before a steep one. Try that too."""
    curve, sign, (first, slope, bottom, top) = fitter.objective.curve, setup.anchor.sign, found.point.T
    shares = curve.shares(*at_rows(assays, curve, setup._replace(start=found.point)))[0]
    early = (shares < 0.5) == assays.spread(sign > 0)
    rate = np.clip(np.nan_to_num(assays.sum(assays.y * early) / assays.sum(assays.totals * early)), 1e-3, 1 - 1e-3)
    # η becomes 4 (η − ½), or 4 (η + ½) where it falls.
    first = 4 * (first - sign / 2) if "offset" in curve else first + 0.5 / np.maximum(abs(slope), 0.1)
    start = np.column_stack([first, 4 * slope, np.where(sign > 0, rate, bottom), np.where(sign > 0, top, rate)])
    other = fitter.solve(assays, setup._replace(start=start))
    better = np.flatnonzero((other.value < found.value - 1e-4) & (other.status == Status.OK))
    put(found, better, take(other, better))
    return found


def _by_iteration(
    assays: Assays, fitter: Fitter, settings: Settings, sign: np.ndarray, plateaus: list[Plateau], has_totals: bool
) -> _Optimum:
    curve, size = fitter.objective.curve, assays.totals if has_totals else _LIKE_A_GROUP
    setup = with_plateaus(start_of(assays, fitter, settings, sign, corrected(assays, plateaus), size), plateaus)
    data = explained(assays, curve, setup)
    found = fitter.solve(data, setup)
    if not fitter.shared and any(np.any(it.lower < it.upper) for it in plateaus):
        found = _or_steeper(data, fitter, setup, found)
    if plateaus:  # the information grows without end near 0 and 1, so the steps fall just short of them
        rates = found.point[:, 2:]
        rates[:] = np.where(abs(rates - rates.round()) < 1e-8, rates.round(), rates)
    setup = setup._replace(start=np.clip(found.point, setup.lower, setup.upper))
    if (penalised := settings.estimator == "firth") or curve.coordinates == ("offset", "slope"):
        separated, bracket = separation(assays, settings, sign, corrected(assays, plateaus))
    else:  # the data alone do not show it
        shares = curve.shares(*at_rows(assays, curve, setup))[0]
        separated, bracket = separation(assays, settings, sign, shares, _SATURATED)
    moving = interior(setup, setup.start)
    moving[separated & (not penalised), :2] = False
    return _Optimum(setup, found, fitter.spread(data, setup, found, moving, settings.information), separated, bracket)


def _pearson(counted: Assays, curve: Curve, setup: Setup) -> np.ndarray:
    p, q = curve.response(*at_rows(counted, curve, setup))
    excess = counted.y * q - (counted.totals - counted.y) * p
    return counted.sum(np.where(excess != 0, excess**2 / (counted.totals * p * q), 0.0))


def _trend(assays: Assays, fitter: Fitter) -> np.ndarray:
    """Cochran and Armitage's χ² over the doses above 0, which is the score test of a slope of 0."""
    _, rate, squares, products = assays.moments(assays.proportion, assays.totals * assays.treated)
    variance = rate * (1 - rate) * squares
    if "slope" in fitter.shared:
        return np.where(rate * (1 - rate) > 0, pooled(fitter, products) ** 2 / pooled(fitter, variance), 0.0)
    return np.where(variance > 0, products**2 / variance, 0.0)


def _verdict(assays: Assays, settings: Settings, optimum: _Optimum, shares: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """`flat`: the doses above 0 show no clear trend. `optimum.bracket` is completed."""
    setup, found, _, separated, bracket, _, lacking = optimum
    highest, lowest = assays.max(assays.proportion), assays.min(assays.proportion)
    already = np.zeros(len(assays), bool)
    if flat.any() and not assays.treated.all():
        effect = np.where(assays.spread(setup.anchor.sign) > 0, shares, 1 - shares)
        already = flat & (assays.min(effect, assays.treated) > 0.5) & differs_from_controls(assays, settings.flat)
        bracket[already] = np.column_stack([assays.lowest - np.inf, assays.lowest])[already]
    # A step from 0 to 1 needs no test. One at the edge of the doses, or from a natural response, may be chance.
    plain = np.isfinite(bracket).all(axis=1) & (highest == 1) & (lowest == 0)
    cases = {
        Finding.IMPOSSIBLE: failed(found.status),
        Finding.ALREADY: already,
        Finding.FLAT: (flat & ~(separated & plain)) | ((highest == lowest) & ((assays.doses > 1) | (highest % 1 == 0))),
        Finding.TURNS_BACK: (assays.controls > 0) & (setup.start[:, 1] * setup.anchor.sign < 0),
        Finding.PENALISED if settings.estimator == "firth" else Finding.SEPARATED: separated,
        Finding.TOO_FEW_PARTIAL: lacking,
        Finding.NOT_CONVERGED: found.status != Status.OK,
    }
    return first_found(cases)


def estimate(assays: Assays, fitter: Fitter, settings: Settings, has_totals: bool) -> Fitted:
    curve, sign, everywhere = fitter.objective.curve, direction(assays, settings), np.ones(len(assays))
    given = assays, fitter, settings, sign, (plateaus := plateaus_of(assays, curve, settings, sign))
    optimum = _by_regression(*given) if settings.estimator in REGRESSIONS else _by_iteration(*given, has_totals)

    counted = explained(assays, curve, setup := optimum.setup)
    groups = counted.sum(counted.totals > 0) - sum(it.from_controls for it in plateaus)
    misfit, spare = _pearson(counted, curve, setup), spare_of(fitter, setup, groups)
    tested = np.where(spare > 0, spare, np.nan)
    mean_square, estimated = pooled(fitter, misfit) / tested, not has_totals or optimum.scatter is not None
    if settings.heterogeneity and not estimated:
        estimated = mean_square * spare > by_distinct(lambda df: special.chdtri(df, HETEROGENEITY_LEVEL), spare)
    factor, df = optimum.scatter or (mean_square, tested)
    dispersion, df = np.where(estimated, factor, 1.0), np.where(estimated, df, np.inf)

    scale, lower = (1.0, everywhere * np.inf) if has_totals else (mean_square, tested)
    trend = np.column_stack([_trend(assays, fitter) / scale, everywhere, lower])
    flat = ~is_significant(trend, settings.flat) & ~np.isnan(lower) & ("slope" not in settings.fixed)
    finding, spread = (
        _verdict(assays, settings, optimum, corrected(assays, plateaus), flat),
        optimum.spread.times(dispersion),
    )
    return Fitted(setup, spread, finding, optimum.bracket, optimum.found.value, misfit, spare, dispersion, df, trend)
