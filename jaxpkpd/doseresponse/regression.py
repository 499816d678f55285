"""Weighted regressions of observed logits: two estimators of their own, and the start of the others."""

import numpy as np

from .assays import Assays
from .curve import Anchor, Curve
from .fitted import at_rows, log_range, pooled
from .plateaus import Plateau, corrected
from .settings import Settings
from .solving import Fitter, Setup, Solution


def _line(
    assays: Assays, fitter: Fitter, settings: Settings, sign: np.ndarray, eta: np.ndarray, weight: np.ndarray
) -> Setup:
    """The closed form. With a bound or a shared ED50 it is only near the optimum."""
    curve, everywhere = fitter.objective.curve, np.ones(len(assays))
    centre, offset, squares, products = assays.moments(eta, weight)
    if "slope" in fitter.shared:
        squares, products = pooled(fitter, squares), pooled(fitter, products)
    slopes = np.array(settings.range_of("slope")) / (np.log(10) if curve.log_dose else 1)
    slope = np.clip(np.where(squares > 0, products / squares, 0.0), *slopes)
    if "offset" in curve:
        anchor, first, limits = Anchor(sign, location=centre), offset, (-np.inf, np.inf)
    else:
        anchor, limits = curve.anchored(sign), settings.range_of("ED50")
        limits = log_range(limits) if curve.log_dose else limits
        first = np.clip(np.nan_to_num(centre + (anchor.offset - offset) / slope), assays.lowest, assays.highest)
        first = everywhere * np.median(first) if "location" in fitter.shared else first
    lower, upper = (np.tile(it, (len(assays), 1)) for it in zip(limits, slopes))
    return Setup(anchor, np.column_stack([first, slope]), lower, upper)


def start_of(
    assays: Assays, fitter: Fitter, settings: Settings, sign: np.ndarray, shares: np.ndarray, size: np.ndarray | float
) -> Setup:
    """Half an individual more on each side, out of `size`, keeps the logits finite."""
    shrunk = (shares * size + 0.5) / (size + 1)
    weight = assays.treated * size * shrunk * (1 - shrunk)
    return _line(assays, fitter, settings, sign, fitter.objective.curve.link.quantile(shrunk), weight)


def _is_partial(assays: Assays, shares: np.ndarray) -> np.ndarray:
    return assays.treated & (shares > 0) & (shares < 1)


def lacks_partial(assays: Assays, settings: Settings, shares: np.ndarray) -> np.ndarray:
    """Whether too few doses have a response between 0% and 100% to draw a line through their logits."""
    partial = _is_partial(assays, shares)
    width = assays.max(assays.x, partial) - assays.min(assays.x, partial)
    is_given = any(name in settings.fixed or name in settings.shared for name in ("ED50", "slope"))
    return width < 0 if is_given else width <= 0


def for_lines(fitter: Fitter) -> Fitter:
    """Without the plateaus, which a regression has taken out of the data."""
    curve = fitter.objective.curve
    return fitter.with_loss(curve=Curve(curve.link_name, curve.coordinates[:2], curve.log_dose))


def regress(
    assays: Assays, fitter: Fitter, settings: Settings, sign: np.ndarray, plateaus: list[Plateau]
) -> tuple[Assays, Setup, Solution]:
    """Berkson's rule: fit without the groups at 0% and 100%, put each halfway to that fit, and fit again.

    Returns the logits with their weights, too. A weight is 1 over the logit's variance: n p q, or its like for
    another link or with plateaus.
    """
    curve, shares = fitter.objective.curve, corrected(assays, plateaus)
    bottom, top = (assays.spread(it.start) for it in plateaus) if plateaus else (0.0, 1.0)

    def fit(shares: np.ndarray) -> tuple[Assays, Setup, Solution]:
        used, eta, p = _is_partial(assays, shares), curve.link.quantile(shares), bottom + (top - bottom) * shares
        weight = assays.totals * ((top - bottom) * curve.link.density(eta)) ** 2 / (p * (1 - p))
        weight = np.where(used, weight if settings.estimator == "berkson" else 1.0, 0.0)
        data = assays.replace(y=np.where(used, eta, 0.0), total=weight)
        found = fitter.solve(data, setup := _line(data, fitter, settings, sign, data.y, weight))
        return data, setup._replace(start=found.point), found

    lacking = assays.spread(lacks_partial(assays, settings, shares))  # these get no estimate, only a line to draw
    shares = np.where(lacking, np.clip(shares, 0.01, 0.99), shares)
    predicted = curve.shares(*at_rows(assays, curve, fit(shares)[1]))[0]
    return fit(np.where(_is_partial(assays, shares), shares, (shares + predicted) / 2))
