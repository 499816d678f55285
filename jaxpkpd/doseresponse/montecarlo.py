"""`compare_estimators`: how well each estimator would do on a design, by simulating it many times."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..errors import InputError, suggest
from .analysis import Analysis, analyse
from .assays import Assays
from .curve import Curve, Shape
from .findings import Finding
from .reading import Experiment
from .result import DoseResponse
from .rows import LN10, Rows
from .settings import CHOICES, Settings, is_number

_CONTINUOUS = {"least squares": None, "robust": True}
_MOST_OBSERVATIONS = 20_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class EstimatorComparison:
    """`to_frame()` has a row for each estimator, size, noise level and parameter."""

    table: pd.DataFrame
    replicates: int
    level: float

    def to_frame(self) -> pd.DataFrame:
        return self.table

    def plot(self) -> Any:
        """A matplotlib figure of bias, mean squared error, coverage and the share of assays with an estimate."""
        from ..report.figure import to_figure
        from .plots import estimator_charts

        return to_figure(estimator_charts(self.table, self.level))

    def __repr__(self) -> str:
        table = self.table.to_string(index=False, float_format="{:.3g}".format, max_rows=120)
        return f"Estimators over {self.replicates:,} simulated assays each\n{table}"


@dataclasses.dataclass(frozen=True)
class _Truth:
    curve: Curve
    shape: Shape  # of numbers
    sign: float
    design: Assays  # of one curve
    settings: Settings
    sd: float | None  # of a continuous response
    values: dict[str, float]


def _from_fit(fit: DoseResponse, name: str | None) -> _Truth:
    analysis, ids = fit.analysis, fit.ids.tolist()
    if (name is None and len(ids) > 1) or (name is not None and str(name) not in ids):
        raise InputError(f"say which curve is the design, with curve{suggest(name or '', ids[:1000])}")
    k = 0 if name is None else ids.index(str(name))
    values = {row: float(fit[row][k]) for row in _rows(analysis.settings, analysis.is_quantal)}
    if np.isnan(list(values.values())).any():
        raise InputError(f"this curve cannot serve as the truth: {fit.statistics()['status'][k]}")
    shape = jax.tree.map(lambda it: it[k], analysis.fitted.shape(analysis.curve))
    sd = None if analysis.is_quantal else float(fit.statistics()["sd"][k])
    design, settings = analysis.assays.take(np.array([k])), analysis.settings.replace(shared=(), ed=())
    if analysis.experiment.kind == "proportions":
        design = design.replace(total=design.y * np.nan)
    return _Truth(analysis.curve, shape, analysis.fitted.sign[k], design, settings, sd, values)


def _from_doses(doses: Any, total: Any, ed50: Any, slope: Any, settings: Settings) -> _Truth:
    try:
        doses, totals = np.broadcast_arrays(np.array(doses, float), np.array(total, float))
    except (TypeError, ValueError):
        raise InputError("the design must be a fit, or a list of doses with one total or one for each") from None
    if doses.ndim != 1 or not np.all(np.isfinite(doses) & ((doses >= 0) | (not settings.log_dose))):
        raise InputError("the doses must be a list of numbers" + " from 0" * settings.log_dose)
    if not (is_number(ed50) and is_number(slope) and slope != 0 and (ed50 > 0 or not settings.log_dose)):
        raise InputError("a list of doses needs the true ed50, above 0, and the true slope")
    order, settings = np.argsort(doses), settings.for_quantal()
    x, location = (np.log(it) if settings.log_dose else it for it in (doses[order], ed50))
    curve, unit = Curve(settings.link or "", ("location", "slope"), settings.log_dose), LN10**settings.log_dose
    shape = curve.shape([location, slope / unit], curve.anchored(np.sign(slope)))
    values = dict(zip(_rows(settings, True), (location / unit, slope)))
    return _Truth(
        curve, shape, np.sign(slope), Assays(x, x, totals[order], np.array([0, len(x)])), settings, None, values
    )


def _rows(settings: Settings, is_quantal: bool) -> list[str]:
    names = ["log10(ED50)" if settings.log_dose else "ED50", "slope" if is_quantal else "hill"]
    return [name for name in names if name.removeprefix("log10(").rstrip(")") not in settings.fixed]


def _simulated(
    truth: _Truth, size: int | None, noise: float, replicates: int, rng: np.random.Generator
) -> tuple[Any, ...]:
    """x, y and the totals, each (replicates, rows)."""
    x, curve, shape = truth.design.x, truth.curve, truth.shape
    if truth.design.total is None:
        x = x if size is None else np.unique(x).repeat(size)
        y = curve.response(shape, truth.sign, x)[0] + noise * rng.standard_normal((replicates, len(x)))
        return np.broadcast_to(x, y.shape), y, None
    total = truth.design.total if size is None else np.full(len(x), float(size))
    if not np.all((total >= 1) & (total % 1 == 0) & (total < 2**53)):
        raise InputError("give the number in each group, a whole number from 1, as total or as sizes")
    shifted = shape._replace(offset=shape.offset + noise * rng.standard_normal((replicates, len(x))))
    y = rng.binomial(total.astype(int), np.clip(curve.response(shifted, truth.sign, x)[0], 0, 1)).astype(float)
    return np.broadcast_to(x, y.shape), y, np.broadcast_to(total, y.shape)


def _scored(analysis: Analysis, truth: _Truth, cases: int) -> list[pd.DataFrame]:
    rows, tables = Rows(analysis), []
    for name, value in truth.values.items():
        estimate, _, lower, upper, finding = (it.reshape(cases, -1) for it in rows[name][:5])
        usable = np.isfinite(estimate) & (finding != Finding.STEP)
        count, error = usable.sum(axis=1), np.where(usable, estimate - value, 0.0)
        bias, mse = error.sum(axis=1) / count, (error**2).sum(axis=1) / count
        columns = {
            "parameter": name,
            "truth": value,
            "bias": bias,
            "bias_se": np.sqrt((mse - bias**2) / count),
            "mse": mse,
        }
        covered = (usable & (lower <= value) & (value <= upper)).sum(axis=1)
        tables.append(pd.DataFrame(columns | {"coverage": covered / count, "estimable": usable.mean(axis=1)}))
    return tables


def _listed(name: str, given: Any, is_valid: Any, kind: str) -> list[Any]:
    values = [given] if isinstance(given, str) or not hasattr(given, "__len__") else list(given)
    if not values or not all(map(is_valid, values)):
        raise InputError(f"{name} must be {kind}, not {given!r}")
    return values


def compare_estimators(
    design: DoseResponse | Sequence[float],
    *,
    curve: str | None = None,
    ed50: float | None = None,
    slope: float | None = None,
    total: int | Sequence[int] | None = None,
    estimators: Sequence[str] | None = None,
    sizes: Sequence[int] | None = None,
    noise: Sequence[float] | None = None,
    replicates: int = 2000,
    seed: int = 0,
    **options: Any,
) -> EstimatorComparison:
    """The bias, mean squared error and coverage of each estimator, on simulated repeats of an assay.

    Every estimator sees the same assays. Those for which it has no estimate, as under separation, do not enter its
    figures; `estimable` is the share that do.

    Args:
        design: A fit, whose doses, totals, options and fitted curve are used; or the doses of a quantal assay.
        curve: Which of a fit's curves.
        ed50, slope, total: With a list of doses: the true curve, and the number in each group.
        estimators: By default all five for a quantal assay; `"least squares"` and `"robust"` for a continuous one.
        sizes: The numbers in each group, or of replicates at each dose, to try in place of the design's.
        noise: Quantal: SDs of a random shift of each group's logit, as between tanks; by default 0.
            Continuous: residual SDs; by default the fit's.
        options: With a list of doses: options of `fit_dose_response`, such as `link`.

    >>> found = compare_estimators([1, 2, 4, 8], ed50=3, slope=4, sizes=[10, 40], estimators=["ml"], replicates=200)
    >>> found.to_frame()["size"].tolist()
    [10, 10, 40, 40]
    """
    with np.errstate(all="ignore"):
        if isinstance(design, DoseResponse):
            if options or not ed50 is slope is total is None:
                raise InputError("a fit brings its own curve, totals and options; to change them, give a list of doses")
            truth = _from_fit(design, curve)
        else:
            truth = _from_doses(design, total, ed50, slope, Settings(**options))
        known = tuple(_CONTINUOUS) if truth.sd is not None else CHOICES["estimator"]
        estimators = _listed(
            "estimators",
            estimators or [it for it in known if _suits(truth, it)],
            known.__contains__,
            f"among {', '.join(known)}",
        )
        counts = [None] if sizes is None else _listed("sizes", sizes, _is_count, "whole numbers from 1")
        levels = _listed(
            "noise", (truth.sd or 0.0) if noise is None else noise, lambda it: is_number(it) and 0 <= it < np.inf, "SDs"
        )
        if not (_is_count(replicates) and replicates > 1 and isinstance(seed, int) and seed >= 0):
            raise InputError("replicates must be a whole number from 2, and seed one from 0")
        cases = list(itertools.product(counts, levels))
        if (
            replicates * len(truth.design.x) * sum((truth.sd is not None and n) or 1 for n, _ in cases)
            > _MOST_OBSERVATIONS
        ):
            raise InputError(f"that is more than {_MOST_OBSERVATIONS:,} simulated observations; ask for fewer")
        return EstimatorComparison(
            _study(truth, estimators, cases, int(replicates), seed), replicates, truth.settings.level
        )


def _settings_for(truth: _Truth, estimator: str) -> Settings:
    plain = truth.settings.replace(information="expected", interval=None)
    if truth.sd is None:
        return plain.replace(estimator=estimator).for_quantal()
    return plain.replace(robust=_CONTINUOUS[estimator])


def _suits(truth: _Truth, estimator: str) -> bool:
    """Not every estimator takes every option."""
    try:
        return bool(_settings_for(truth, estimator))
    except InputError:
        return False


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 1 and value % 1 == 0


def _study(truth: _Truth, estimators: list[str], cases: list[Any], replicates: int, seed: int) -> pd.DataFrame:
    rng, is_quantal = np.random.default_rng(seed), truth.sd is None
    drawn = [_simulated(truth, size and int(size), noise, replicates, rng) for size, noise in cases]
    x, y, total = (None if it[0] is None else np.concatenate([part.ravel() for part in it]) for it in zip(*drawn))
    assert x is not None and y is not None
    edges = np.append(0, np.cumsum(np.repeat([it[0].shape[1] for it in drawn], replicates)))
    kind = "counts" if is_quantal else "continuous"
    experiment = Experiment(Assays(x, y, total, edges), x, None, np.arange(len(edges) - 1), kind, "the design")
    sizes = [round(float(it[2].mean() if is_quantal else it[0].shape[1] / len(np.unique(it[0][0])))) for it in drawn]
    tables = []
    for name in estimators:
        about = pd.DataFrame({"size": sizes, "noise": [float(noise) for _, noise in cases], "estimator": name})
        tables += [about.join(it) for it in _scored(analyse(experiment, _settings_for(truth, name)), truth, len(cases))]
    return pd.concat(tables).sort_index(kind="stable", ignore_index=True)
