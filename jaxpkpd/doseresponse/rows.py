"""The rows of the table of estimates, each with its error, its limits, and what is the matter with it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .analysis import Analysis
from .curve import Shape
from .derived import Derived, covariance, derive, fieller, mean_response, reaching
from .findings import WITHOUT_ED50, Finding, first_found, has_fit
from .fitted import critical_value
from .profile import profile_limits

LN10 = np.log(10)
_UNBOUNDED_FITS = (Finding.SEPARATED, Finding.STEP, Finding.RUNS_OFF, Finding.ALREADY)  # the ED50 is only bracketed
_OVERRULING = (*WITHOUT_ED50, Finding.WEAK, Finding.PENALISED, *_UNBOUNDED_FITS)


class Row(NamedTuple):
    """Arrays over curves."""

    estimate: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    finding: np.ndarray
    shown: Any = True
    is_shared: bool = False

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], slope: Any) -> "Row":
        """Through a monotone function, whose derivative at the estimate is `slope`."""
        one, other = function(self.lower), function(self.upper)
        lower, upper = np.where(one > other, other, one), np.where(one > other, one, other)
        return Row(function(self.estimate), self.se * abs(slope), lower, upper, *self[4:])

    def exp(self) -> "Row":
        return self.mapped(np.exp, np.exp(self.estimate))

    def times(self, factor: Any) -> "Row":
        return self.mapped(lambda it: it * factor, factor)

    def with_limits(self, lower: Any, upper: Any, *, where: Any = True) -> "Row":
        return self._replace(lower=np.where(where, lower, self.lower), upper=np.where(where, upper, self.upper))

    def without_errors(self, where: Any) -> "Row":
        if not np.any(where):
            return self
        return self.with_limits(np.nan, np.nan, where=where)._replace(se=np.where(where, np.nan, self.se))

    def without(self, where: Any) -> "Row":
        if not np.any(where):
            return self
        return self.without_errors(where)._replace(estimate=np.where(where, np.nan, self.estimate))

    def found(self, cases: dict[Finding, Any]) -> "Row":
        """With these findings ahead of its own."""
        return self._replace(finding=first_found(cases, self.finding))


def effect_name(percent: float) -> str:
    return f"ED{percent:g}"


class Rows:
    """Each row is computed when it is first asked for."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.settings = analysis, analysis.settings
        self.fitted, self.curve = analysis.fitted, analysis.curve
        self.t = critical_value(self.fitted.df, self.settings.level)
        self.flat, self.bracketed = (np.isin(self.fitted.finding, it) for it in (WITHOUT_ED50, _UNBOUNDED_FITS))
        self.recipes = self._quantal() if analysis.is_quantal else self._continuous()
        self._made: dict[Any, Row] = {}

    def __getitem__(self, name: str) -> Row:
        if name not in self._made:
            with np.errstate(all="ignore"):
                row, fails = self.recipes[name](), ~has_fit(self.fitted.finding)
            row = row.without(fails).found({Finding.NO_ERROR: (row.finding == Finding.OK) & np.isnan(self.t)})
            self._made[name] = row._replace(finding=np.where(fails, self.fitted.finding, row.finding))
        return self._made[name]

    def _derive(self, function: Callable[[Shape], np.ndarray]) -> Derived:
        return derive(self.curve, self.fitted, function)

    def _wald(self, found: Derived, is_determined: bool = False) -> Row:
        se = np.sqrt(covariance(self.fitted, found, found))
        entangled = (self.fitted.spread.undetermined & (found.slopes != 0)).any(axis=1) & (not is_determined)
        vague, half = entangled | (np.isnan(se) & ~np.isnan(self.t)), self.t * se
        row = Row(found.value, se, found.value - half, found.value + half, first_found({Finding.NOT_DETERMINED: vague}))
        return row.without_errors(vague)

    def _of_curve(self, row: Row, *findings: Finding) -> Row:
        """With the curve's finding, if it is among these or none are given. A shared row outlives one flat curve."""
        finding = self.fitted.finding
        applies = np.isin(finding, findings) if findings else finding != Finding.OK
        if row.is_shared:
            applies, finding = np.all(applies | ~has_fit(finding)), finding[has_fit(finding)].max(initial=0)
        return row._replace(finding=np.where(applies, finding, row.finding))

    def _coordinate(self, name: str) -> Row:
        """As it was estimated."""
        j, point = self.curve.index(name), self.fitted.point
        value, lower, upper = (it[:, j] for it in self.fitted.setup[1:4])
        row = self._wald(Derived(value, np.broadcast_to(np.eye(point.shape[1])[j], point.shape)))
        ends = (value <= lower) & (lower < upper), (value >= upper) & (lower < upper)
        if name == "log_slope":  # a falling curve's steepest hill is its least
            ends = tuple(np.where(self.fitted.sign > 0, ends, ends[::-1]))
        row = row.found({Finding.AT_LOWER_BOUND: ends[0], Finding.AT_UPPER_BOUND: ends[1]})
        row = row.without_errors((value <= lower) | (value >= upper))
        return row._replace(is_shared=name in self.analysis.fitter.shared)

    def _steepness(self, row: Row) -> Row:
        """For what has no finite estimate once the slope has none."""
        row = self._of_curve(row)
        unmeasured = np.isin(row.finding, (Finding.FLAT, Finding.ALREADY)) & ~(row.se > 0)  # all at 0%, or all at 100%
        return row.without(np.isin(row.finding, (Finding.SEPARATED, Finding.STEP)) | unmeasured)

    def _plateau(self, name: str) -> Row:
        row, fitted, assays = self._coordinate(name), self.fitted, self.analysis.assays
        own = fitted.free[:, self.curve.index(name)] & (not row.is_shared)
        middle = self.curve.position(fitted.shape(self.curve), fitted.sign, 0.5)
        is_last, has_start = (fitted.sign > 0) == (name == "top"), assays.controls > 0
        unseen = own & (row.finding != Finding.AT_LOWER_BOUND) & (row.finding != Finding.AT_UPPER_BOUND)
        short = np.where(is_last, middle > assays.highest, (middle < assays.lowest) & ~has_start)
        open_ended = np.isinf(np.where(is_last, fitted.bracket[:, 1], np.where(has_start, 0, fitted.bracket[:, 0])))
        lost = unseen & open_ended & self.bracketed
        row = row.found({Finding.NOT_DETERMINED: lost, Finding.NO_PLATEAU: unseen & short}).without(lost)
        row = self._of_curve(row, Finding.FLAT, Finding.WEAK, Finding.NOT_CONVERGED)
        if not self.analysis.is_quantal:  # a flat curve's plateaus would be those of its noise
            upside_down = (fitted.point[:, 1] < fitted.point[:, 0]) & ~self.flat
            return row.found({Finding.REVERSED: upside_down & (name == "top")}).without(self.flat & own)
        shown = fitted.free[:, self.curve.index(name)] | (abs(row.estimate - (name == "top")) > 0)
        return row.with_limits(np.clip(row.lower, 0, 1), np.clip(row.upper, 0, 1))._replace(shown=shown)

    def _in_range(self, row: Row) -> Row:
        assays, slack = self.analysis.assays, 1e-9 * abs(row.estimate)
        low, high = (assays.lowest.min(), assays.highest.max()) if row.is_shared else (assays.lowest, assays.highest)
        cases = {
            Finding.NOT_REACHED: np.isnan(row.estimate),
            Finding.BELOW_RANGE: row.estimate < low - slack,
            Finding.ABOVE_RANGE: row.estimate > high + slack,
            Finding.UNBOUNDED: np.isinf(row.lower) | np.isinf(row.upper),
            Finding.VAGUE: (row.lower < low) & (row.upper > high) & (not self.analysis.is_quantal),
        }
        return row.found(cases)

    def _judged(self, row: Row) -> Row:
        """A position, with what its curve and the tested range say of it."""
        row = self._of_curve(self._in_range(self._of_curve(row, Finding.NOT_CONVERGED)), *_OVERRULING)
        return row.without(np.isin(row.finding, WITHOUT_ED50)).without_errors(row.finding == Finding.STEP)

    def position(self, percent: float, interval: str) -> Row:
        """An effective dose, as x."""
        if (key := (percent, interval.replace("symmetric", "delta"))) in self._made:
            return self._made[key]
        fitted, effect = self.fitted, percent / 100
        found = self._derive(lambda it: reaching(self.curve, it, fitted.sign, effect))
        is_coordinate = percent == 50 and "location" in self.curve and "hormesis" not in self.curve
        row = self._coordinate("location") if is_coordinate else self._wald(found)
        if interval == "fieller":
            slope = self._derive(lambda it: it.slope)
            moments = covariance(fitted, found, slope), slope.value, covariance(fitted, slope, slope)
            row = row.with_limits(*(row.estimate + fieller(row.se**2, *moments, self.t)))
        elif interval == "profile":
            estimate = np.where(self.flat | self.bracketed, np.nan, row.estimate)
            row = row.with_limits(*profile_limits(self.analysis, effect, estimate, row.se))
            row = row.found({Finding.NO_PROFILE: np.isnan(row.lower + row.upper) & ~np.isnan(estimate + self.t)})
        row = self._judged(row)
        bracketed = np.isin(row.finding, _UNBOUNDED_FITS)
        row = row.without(bracketed)
        if percent == 50:  # a continuous step is put halfway between its doses, so that a screen can be ranked
            middle = fitted.bracket.mean(axis=1)
            estimate = np.where((row.finding == Finding.STEP) & np.isfinite(middle), middle, row.estimate)
            row = row._replace(estimate=estimate).with_limits(*fitted.bracket.T, where=bracketed)
        self._made[key] = row
        return row

    def dose(self, row: Row, interval: str) -> Row:
        row = row.exp() if self.curve.log_dose else row
        half = self.t * row.se
        return row.with_limits(
            row.estimate - half, row.estimate + half, where=(interval == "symmetric") & ~np.isnan(half)
        )

    def effective_dose(self, percent: float, interval: str) -> Row:
        return self.dose(self.position(percent, interval), interval)

    def _effective_doses(self) -> dict[str, Callable[[], Row]]:
        interval, recipes = self.settings.interval or "", dict[str, Callable[[], Row]]()
        for percent in self.settings.ed:
            recipes[effect_name(percent)] = functools.partial(self.effective_dose, percent, interval)
            if self.curve.log_dose and percent == 50:
                recipes["log10(ED50)"] = lambda: self.position(50, interval).times(1 / LN10)
        return recipes

    def _quantal(self) -> dict[str, Callable[[], Row]]:
        link, unit = self.curve.link, LN10 if self.curve.log_dose else 1.0

        def tolerance_mean() -> Row:
            if link.mean == 0:  # it is the ED50, so it has the same limits
                return self.position(50, self.settings.interval or "").times(1 / unit)
            row = self._wald(self._derive(lambda it: it.location + (link.mean - it.offset) / it.slope))
            return self._steepness(row).without(self.flat | self.bracketed).times(1 / unit)

        def tolerance_sd() -> Row:
            slope = self["slope"].times(np.sign(self["slope"].estimate))
            row = slope.mapped(lambda b: link.sd / np.maximum(b, 0), link.sd / slope.estimate**2)
            return row.without(np.isin(row.finding, (*WITHOUT_ED50, Finding.ALREADY)))

        recipes: dict[str, Callable[[], Row]] = {
            "intercept": lambda: self._steepness(
                self._wald(self._derive(lambda it: it.offset - it.slope * it.location))
            ),
            "slope": lambda: self._steepness(self._coordinate("slope")).times(unit),
        }
        if "top" in self.curve:
            recipes |= {"natural_response": lambda: self._plateau("bottom"), "plateau": lambda: self._plateau("top")}
        return recipes | self._effective_doses() | {"tolerance_mean": tolerance_mean, "tolerance_sd": tolerance_sd}

    def _continuous(self) -> dict[str, Callable[[], Row]]:
        curve, sign, level = self.curve, self.fitted.sign, self.settings.absolute

        def hill() -> Row:
            row = self._steepness(self._coordinate("log_slope")).exp().times(sign)
            row = row.without((row.finding == Finding.FLAT) & ("hill" not in self.settings.fixed))
            return row.with_limits(row.estimate - self.t * row.se, row.estimate + self.t * row.se)

        def at_level(shape: Shape) -> np.ndarray:
            share = ((shape.top / 2 if level is None else level) - shape.bottom) / (shape.top - shape.bottom)
            return reaching(curve, shape, sign, np.where(sign > 0, share, 1 - share))

        def absolute() -> Row:
            found = self._wald(self._derive(at_level))
            row = self._judged(found)
            # It needs no far plateau, so a curve that runs off may well have it.
            row = row._replace(
                finding=np.where(row.finding == Finding.RUNS_OFF, self._in_range(found).finding, row.finding)
            )
            row = row.found({Finding.NOT_REACHED: np.isnan(row.estimate) & ~self.flat})
            return self.dose(row, self.settings.interval or "")._replace(shown=(level is not None) | (sign < 0))

        def area() -> Row:  # the data determine it even where they do not determine the parameters
            found = self._derive(lambda it: mean_response(curve, it, sign, self.analysis.assays))
            return self._wald(found, is_determined=True).without_errors(self.fitted.finding == Finding.STEP)

        recipes: dict[str, Callable[[], Row]] = {
            name: functools.partial(self._plateau, name) for name in ("bottom", "top")
        }
        recipes["hill"] = hill
        if "log_asymmetry" in curve:
            recipes["asymmetry"] = lambda: self._steepness(self._coordinate("log_asymmetry")).exp()
        if "hormesis" in curve:
            recipes["midpoint"] = lambda: self._of_curve(self._coordinate("location")).exp()
            recipes["hormesis"] = lambda: self._of_curve(self._coordinate("hormesis"))
        return recipes | self._effective_doses() | {"absolute_ED50": absolute, "AUC": area}
