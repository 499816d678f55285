"""Profile-likelihood limits of an effective dose. The curve is pinned there, and all else is fitted again."""

import numpy as np

from ..batch.task import take
from ..errors import InputError
from ..optimise.limits import LimitSearch
from ..status import failed
from .analysis import Analysis
from .fitted import critical_value, pooled
from .plateaus import explained
from .settings import REGRESSIONS
from .squares import means_of

_MOST_ROWS = 2**16
_MOST_SHARING = 200  # curves; each point of each curve's profile is a fit of them all
_FARTHEST = 30.0  # times the range of the doses


def can_profile(analysis: Analysis) -> bool:
    settings = analysis.settings
    too_many = settings.shared and len(analysis.assays) > _MOST_SHARING
    constrained = settings.constrains("ED50") and (len(settings.ed) > 1 or "ED50" in settings.fixed)
    return not (too_many or constrained or settings.estimator in REGRESSIONS or "hormesis" in analysis.curve)


class _Search(LimitSearch):
    def __init__(self, analysis: Analysis, effect: float, curves: np.ndarray, x: np.ndarray, se: np.ndarray) -> None:
        fitted, curve, assays = analysis.fitted, analysis.curve, analysis.assays
        self.analysis, self.effect, self.side = analysis, effect, np.repeat([-1.0, 1.0], len(curves))
        self.curve, self.origin = (curves := np.tile(curves, 2)), x[curves]
        together = np.flatnonzero(np.isfinite(fitted.value))
        self.members = np.tile(together, (len(curves), 1)) if analysis.fitter.shared else curves[:, None]
        self.held = curve.index("offset" if "offset" in curve else "location")
        self.assays = explained(assays, curve, fitted.setup) if analysis.is_quantal else assays
        if analysis.fitter.objective.loss == "squares":
            self.assays = means_of(assays)

        width = (assays.highest - assays.lowest)[curves]
        self.first = np.where(se[curves] > 0, np.minimum(se[curves], width + (width == 0)), width / 3)
        self.farthest = _FARTHEST * np.maximum(width, self.first)
        self.room, self.is_fixed = np.full(len(curves), np.inf), np.zeros(len(curves), bool)
        self.point, self.least = fitted.point[self.members], fitted.value[self.members].sum(axis=1)
        self.drift = np.zeros_like(self.point)
        t, df = critical_value(fitted.df[curves], analysis.settings.level), fitted.df[curves]
        if analysis.is_quantal or (analysis.fitter.shared and not analysis.settings.robust):
            self.critical = t * np.sqrt(fitted.dispersion[curves])
        else:  # the SD is fitted again at each point; this limit is exact for a linear model
            self.critical = np.sqrt(pooled(analysis.fitter, assays.count)[curves] * np.log1p(t * t / df))

    def fit_at(self, k: np.ndarray, x: np.ndarray, inner: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        analysis, members, curve = self.analysis, self.members[k], self.analysis.curve
        setup, size = take(analysis.fitted.setup, members.ravel()), members.shape[1]
        pinned = ((members == self.curve[k, None]) | ("location" in analysis.fitter.shared)).ravel()
        there = np.repeat(self.origin[k] + self.side[k] * x, size)
        offset = curve.anchored(setup.anchor.sign, self.effect).offset
        if "offset" in curve:
            anchor, value = setup.anchor._replace(location=np.where(pinned, there, setup.anchor.location)), offset
        else:
            anchor, value = setup.anchor._replace(offset=np.where(pinned, offset, setup.anchor.offset)), there
        setup.lower[pinned, self.held] = setup.upper[pinned, self.held] = value[pinned]
        setup = setup._replace(anchor=anchor, start=self.point[k].reshape(setup.start.shape))
        found = analysis.fitter.solve(self.assays.take(members.ravel()), setup, size)
        total = np.where(failed(found.status), np.inf, found.value).reshape(members.shape).sum(axis=1)
        return x, 2 * (total - self.least[k]), found.point.reshape(*members.shape, -1)


def profile_limits(analysis: Analysis, effect: float, x: np.ndarray, se: np.ndarray) -> np.ndarray:
    """(2, curves), as x: infinite where the profile is open. `x` is the estimate, or NaN to pass a curve over."""
    if not can_profile(analysis):
        raise InputError(
            "profile intervals need a likelihood or χ² estimator, an ED50 that is free (or else no other effective "
            f"dose), and at most {_MOST_SHARING} curves that share a parameter"
        )
    limits, curves = np.full((2, len(x)), np.nan), np.flatnonzero(np.isfinite(x) & ~np.isnan(analysis.fitted.df))
    batch = _MOST_ROWS // (2 * len(x) if analysis.fitter.shared else 2)
    for part in np.split(curves, range(batch, len(curves), batch)) if len(curves) else ():
        search = _Search(analysis, effect, part, x, se)
        limits[:, part] = (search.origin + search.side * search.distances(1e-6)[0]).reshape(2, -1)
    return limits
