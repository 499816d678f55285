"""Curves whose best fit is a limit rather than a curve, and the doses that then bracket their ED50.

Each function returns which curves those are, and (curves, 2) brackets as x, infinite at an open end.
"""

import numpy as np
from scipy import special

from .assays import Assays
from .curve import Curve
from .settings import Settings
from .solving import Setup

_SATURATED = 11.0  # a logit this far from 0 says nothing of the slope
_NEAR_A_PLATEAU = 2.2  # a logit: within a tenth of the height
_BARELY_BEGUN = 0.005  # a curve that has come no farther than this by the last dose is only its own tail
Found = tuple[np.ndarray, np.ndarray]


def nowhere(count: int) -> Found:
    return np.zeros(count, bool), np.full((count, 2), np.nan)


def _may_steepen(settings: Settings, name: str, sign: np.ndarray) -> np.ndarray:
    return np.isinf(settings.range_of(name))[(sign > 0).astype(int)]


def _ends(assays: Assays, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first dose that is not `before` a transition, and the last that is not `after` it."""
    return assays.min(assays.x, ~before & assays.treated), assays.max(assays.x, ~after & assays.treated)


def _around(assays: Assays, begun: np.ndarray, unfinished: np.ndarray) -> np.ndarray:
    below, above = assays.x < assays.spread(begun), assays.x > assays.spread(unfinished)
    return np.column_stack([assays.max(assays.x, below), assays.min(assays.x, above)])


def separation(assays: Assays, settings: Settings, sign: np.ndarray, shares: np.ndarray, margin: float = 0.0) -> Found:
    """The shares jump from one end to the other, with at most one dose between."""
    (separated, bracket), none, full = nowhere(len(assays)), shares <= margin, shares >= 1 - margin
    candidates = _may_steepen(settings, "slope", sign)
    if len(assays.x) == assays.doses.sum():  # without replicates, two partial rows are two doses
        candidates &= assays.sum(none | full) >= assays.count - 1
    if len(curves := np.flatnonzero(candidates)):
        part, rows = assays.take(curves), assays.rows_of(curves)
        rises = part.spread(sign[curves] > 0)
        begun, unfinished = _ends(part, *np.where(rises, (none[rows], full[rows]), (full[rows], none[rows])))
        separated[curves], bracket[curves] = unfinished <= begun, _around(part, begun, unfinished)
    return separated & (separated.all() or "slope" not in settings.shared), bracket


def differs_from_controls(assays: Assays, level: float) -> np.ndarray:
    """Whether all the treated together do, by Yates's χ²."""
    hits, total = assays.sum(assays.y), assays.sum(assays.totals)
    own_hits, own_total = (assays.sum(it * ~assays.treated) for it in (assays.y, assays.totals))
    excess = np.maximum(abs(own_hits * total - hits * own_total) - total / 2, 0)
    return total * excess**2 > special.chdtri(1, level) * hits * (total - hits) * own_total * (total - own_total)


def steps(means: Assays, curve: Curve, setup: Setup, settings: Settings) -> Found:
    """A continuous curve that jumps from plateau to plateau, with at most one dose between."""
    sign, width = setup.anchor.sign, curve.link.relative_width / np.exp(setup.start[:, 3])
    # A dose that stands apart at the end is a step too, however far beyond it the location has gone.
    logits = (means.x - means.spread(np.clip(setup.start[:, 2], means.lowest, means.highest))) / means.spread(width)
    found = _may_steepen(settings, "hill", sign) & (means.sum(abs(logits) < _SATURATED) <= 1) & (means.count > 1)
    bracket = nowhere(len(means))[1]
    if len(curves := np.flatnonzero(found)):
        part, logits = means.take(curves), logits[means.rows_of(curves)]
        begun, unfinished = _ends(part, logits < -_NEAR_A_PLATEAU, logits > _NEAR_A_PLATEAU)
        low, high = _around(part, begun, unfinished).T
        # One dose alone is no plateau: the response may be going on beyond it, unless a bound stops that.
        boundless = np.isinf([setup.lower[curves, 0], setup.upper[curves, 1]])
        first, last = np.where(sign[curves] > 0, boundless, boundless[::-1])
        low[
            first & (begun > part.lowest) & (part.sum(part.x < part.spread(begun)) == 1) & (unfinished < begun)
        ] = -np.inf
        high[last & (high == part.highest) & (unfinished < begun)] = np.inf
        bracket[curves] = np.column_stack([low, high])
    return found, bracket


def tails(means: Assays, curve: Curve, setup: Setup, settings: Settings) -> Found:
    """A continuous fit that has run off above or below the doses, which then see one tail of a boundless curve."""
    if settings.constrains("ED50") or "hormesis" in curve:
        return nowhere(len(means))
    shape, sign, location = curve.shape(list(setup.start.T), setup.anchor), setup.anchor.sign, setup.start[:, 2]
    above = (curve.position(shape, sign, _BARELY_BEGUN) > means.highest) | (location >= setup.upper[:, 2])
    below = (curve.position(shape, sign, 1 - _BARELY_BEGUN) < means.lowest) & (means.controls == 0)
    ends = np.where(above, means.highest, -np.inf), np.where(above, np.inf, means.lowest)
    return above | below | (location <= setup.lower[:, 2]), np.column_stack(ends)
