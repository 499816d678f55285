"""The least-squares optimum of each continuous curve alone, from starts of its own."""

import copy
from typing import Any

import numpy as np

from ..batch.task import Common, put, take
from ..status import Status
from .assays import Assays
from .fitted import interior, log_range
from .scan import Limits, Row, scan
from .settings import Settings
from .solving import FIRST_ROUND, LATER_ROUND, Fitter, Setup, Solution

_STEEPEST, _SHALLOWEST = 40.0, 0.01  # the change in η over the closest two doses, and over them all
_ASYMMETRY = 100.0  # beyond this factor from 1, the shape no longer changes
_FIRST_SCAN = (8, 10.0)  # the number of locations, and the change in η over the doses
_TRIAL = 14  # evaluations that a rival start gets to prove itself
_ON_SLOPE, _UNTOUCHED = 3.0, 11.0  # logits
_CLEAR = 0.9  # a fit with this R² has no rival worth looking for


def means_of(assays: Assays) -> Assays:
    """Replicates enter a sum of squares only through their mean and their number."""
    merged = assays.merged()
    return merged.replace(y=merged.y / merged.total) if len(merged.x) < len(assays.x) else merged


def _or_else(stated: Any, lower: Any, upper: Any) -> tuple[Any, Any]:
    """The stated ends, and where there is none a usual one that leaves room beside the other."""
    (least, most), width = stated, upper - lower
    return (
        np.where(np.isfinite(least), least, np.where(most > lower, lower, most - width)),
        np.where(np.isfinite(most), most, np.where(least < upper, upper, least + width)),
    )


def _keep_better(
    best: tuple[Setup, Solution], curves: np.ndarray, rival: tuple[Setup, Solution], margin: float
) -> None:
    """Where the rival fits of some `curves` lead by more than `margin`, they replace the best."""
    better = np.flatnonzero(rival[1].value < best[1].value[curves] - margin)
    put(best, curves[better], take(rival, better))


class LeastSquares:
    """`curves` are positions among the assays, or a slice of them all."""

    def __init__(self, assays: Assays, fitter: Fitter, settings: Settings) -> None:
        self.fitter, self.settings, self.curve = fitter, settings, fitter.objective.curve
        self.means, self.count, self.variation = (means := means_of(assays)), assays.count, assays.variation
        self.width = np.where(means.highest > means.lowest, means.highest - means.lowest, 1.0)
        gaps = np.append(np.inf, np.diff(means.x))
        gaps[means.edges[:-1]] = np.inf
        self.closest = np.minimum(means.min(gaps), self.width)
        self.within = np.zeros(len(assays))  # the replicates' sum of squares
        if len(means.x) < len(assays.x):
            self.within = assays.sum(np.square(assays.y - means.y.repeat(np.asarray(means.total, int))))
        # Residuals this small are rounding, and a perfect fit must not have an infinite likelihood.
        self.floor = 1e-18 * self.variation / self.count + np.square(1e-13 * assays.mean)
        self.floor[self.floor == 0] = 1.0

    def under(self, settings: Settings) -> "LeastSquares":
        (other := copy.copy(self)).settings = settings
        return other

    def _stated(self, name: str) -> tuple[float, float]:
        """A coordinate's range, as far as the user gave it."""
        if name == "location":
            limits = self.settings.range_of("midpoint" if "hormesis" in self.curve else "ED50")
            return log_range(limits) if self.curve.log_dose else limits
        least, most = self.settings.range_of(name.removeprefix("log_"))
        if name == "log_asymmetry":
            return log_range((least, most))
        # Top is above bottom, so a bound on one is a bound on the other; or the fit would swap them to evade it.
        other, (falling, rising) = {"bottom": "top", "top": "bottom"}.get(name, ""), self.settings.range_of("hill")
        if other in self.settings.bounds and falling < 0 < rising:
            low, high = self.settings.range_of(other)
            return (min(max(least, low), most), most) if name == "top" else (least, max(min(most, high), least))
        return least, most

    def bounds(self, curves: Any, sign: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unstated ones are so wide that the data cannot tell a curve there from one beyond."""
        width, (least, most) = self.width[curves], self.settings.range_of("hill")
        margin = np.maximum(width, np.log(1e3)) if self.curve.log_dose else 3 * width
        sizes = [np.where(sign > 0, *pair) for pair in zip(log_range((least, most)), log_range((-most, -least)))]
        usual = {
            "location": (self.means.lowest[curves] - margin, self.means.highest[curves] + margin),
            "log_slope": (np.log(_SHALLOWEST / width), np.log(_STEEPEST / self.closest[curves])),
            "log_asymmetry": (-np.log(_ASYMMETRY), np.log(_ASYMMETRY)),
        }
        lower, upper = np.empty((2, len(sign), len(self.curve.coordinates)))
        for j, name in enumerate(self.curve.coordinates):
            stated = sizes if name == "log_slope" else self._stated(name)
            lower[:, j], upper[:, j] = _or_else(stated, *usual[name]) if name in usual else stated
        return lower, upper

    def _setup(self, curves: Any, sign: np.ndarray, start: np.ndarray) -> Setup:
        least_sd = np.sqrt(self.within[curves] / self.count[curves] + self.floor[curves])
        return Setup(self.curve.anchored(sign), start, *self.bounds(curves, sign), -least_sd)

    def _scanned(self, curves: Any, part: Assays, count: Any, change: Any) -> Setup:
        """The best of `count` curves, whose η changes by this much over the doses."""
        settings, like_logit = self.settings, self.curve.link.relative_width
        least, most = settings.range_of("hill")
        steepness = np.clip(change / self.width[curves] * like_logit, max(least, -most, 0), max(most, -least))
        # The curve may have ended before the lowest dose, which the controls then show.
        lowest = part.lowest - (part.controls > 0) * self.width[curves] / np.maximum(part.doses - 1, 1)
        first, last = (np.clip(it, *self._stated("location")) for it in (lowest, part.highest))
        step, count = (last - first) / count, np.broadcast_to(np.int32(count), len(part))
        limits = Limits(*map(np.array, (self._stated("bottom"), self._stated("top"), (most > 0, least < 0))))
        row = Row(first + step / 2, step, count, steepness / like_logit)
        guess = self.fitter.driver.map(scan, part.points(), row, Common(limits))
        start = np.zeros((len(part), len(self.curve.coordinates)))
        start[:, :4] = np.column_stack([guess.bottom, guess.top, guess.location, np.log(steepness)])
        return self._setup(curves, guess.sign, start)

    def _solved(self, curves: np.ndarray, setup: Setup) -> tuple[Setup, Solution]:
        found = self.fitter.solve(self.means.take(curves), setup, first=LATER_ROUND)
        return setup._replace(start=found.point), found

    def variance(self, found: Solution) -> np.ndarray:
        """What the objective divides by: RSS/n, above its floor."""
        return np.exp(2 * found.value / self.count)

    def squares(self, found: Solution) -> np.ndarray:
        return self.count * np.maximum(self.variance(found) - self.floor, 0)

    def run(self) -> tuple[Setup, Solution]:
        """A noisy curve has several optima: a gentle trend, a step, a last dose that stands apart."""
        setup = self._scanned(slice(None), self.means, *_FIRST_SCAN)
        found = self.fitter.advance(self.means, setup, FIRST_ROUND)
        best = (setup := setup._replace(start=found.point)), found
        inside = interior(setup, found.point) | (setup.lower == setup.upper)
        clear = (self.squares(found) <= (1 - _CLEAR) * self.variation) & inside[:, 2] & inside[:, 3]
        if len(curves := np.flatnonzero(~clear & (self.variation > 0))):
            gaps, thrice = np.clip(self.means.doses[curves] - 1, 1, 24), np.tile(curves, 3)
            counts, changes = np.r_[4 * gaps, 2 * gaps, 0 * gaps + 4], np.r_[8 * gaps, 2.5 * gaps, 0 * gaps + 2.5]
            rivals = self._scanned(thrice, part := self.means.take(thrice), counts, changes)
            ends = self.fitter.advance(part, rivals, _TRIAL)
            chosen = np.argmin(ends.value.reshape(3, -1), axis=0) * len(curves) + np.arange(len(curves))
            _keep_better(best, curves, take((rivals._replace(start=ends.point), ends), chosen), 1e-6)
        if len(curves := np.flatnonzero(found.status == Status.RUNNING)):
            put(best, curves, self._solved(curves, take(setup, curves)))
        return self._upright(*self._sharpened(*best))

    def _sharpened(self, setup: Setup, found: Solution) -> tuple[Setup, Solution]:
        """With only one dose on its slope a curve creeps towards a step, so the step itself is tried."""
        means, steepness = self.means, np.exp(setup.start[:, 3]) / self.curve.link.relative_width
        distance = means.x - means.spread(setup.start[:, 2])
        on_slope = means.sum(abs(distance) < means.spread(_ON_SLOPE / steepness))
        creeping = (on_slope <= 1) & (setup.lower[:, 3] < setup.upper[:, 3]) & (self.variation > 0)
        if len(curves := np.flatnonzero(creeping)):
            step, part, distance = take(setup, curves), means.take(curves), distance[means.rows_of(curves)]
            nearest = part.max(part.x, abs(distance) == part.spread(part.min(abs(distance))))
            shrink = np.exp(step.start[:, 3] - step.upper[:, 3])  # which keeps η at the nearest dose
            step.start[:, 2], step.start[:, 3] = nearest + (step.start[:, 2] - nearest) * shrink, step.upper[:, 3]
            step.lower[:, 3] = step.upper[:, 3]
            sharp, end = self._solved(curves, step)
            self._centre(part, sharp.start)
            _keep_better((setup, found), curves, (sharp._replace(lower=setup.lower[curves]), end), -1e-6)
        return setup, found

    def _centre(self, part: Assays, start: np.ndarray) -> None:
        """A step that touches no dose fits as well anywhere between two, and is put halfway."""
        beyond = part.x - part.spread(start[:, 2])
        low, high = part.max(part.x, beyond < 0), part.min(part.x, beyond >= 0)
        reach = part.min(abs(beyond)) * np.exp(start[:, 3]) / self.curve.link.relative_width
        loose = (reach > _UNTOUCHED) & np.isfinite(low + high) & (not self.settings.constrains("ED50"))
        start[loose, 2] = (low + high)[loose] / 2

    def _turned(self, setup: Setup, which: np.ndarray) -> Setup:
        """The same curves, `which` of them with the other sign and their plateaus swapped."""
        start = setup.start.copy()
        start[which, :2] = start[which, 1::-1]
        return self._setup(slice(None), np.where(which, -setup.anchor.sign, setup.anchor.sign), start)

    def _upright(self, setup: Setup, found: Solution) -> tuple[Setup, Solution]:
        """With top above bottom, where the bounds allow the same fit that way round."""
        wrong, (least, most) = setup.start[:, 1] < setup.start[:, 0], self.settings.range_of("hill")
        if len(curves := np.flatnonzero(wrong & (least < 0 < most))):
            other, end = self._solved(curves, take(self._turned(setup, wrong), curves))
            end.value[end.point[:, 1] < end.point[:, 0]] = np.inf
            _keep_better((setup, found), curves, (other, end), -1e-6)
        return setup, found
