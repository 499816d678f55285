"""Visual predictive checks: do simulations of the study look like the study?"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError, InputError
from ..objective.continuous import LogNormal
from ..report.charts import ACCENT, CURVE, INK, Chart, Layer, view_of
from .columns import column_of, labels_of, time_after_dose
from .residuals import totals_of
from .result import PopulationFit

PERCENTILES = (5, 50, 95)
_MOST_BINS, _MOST_STRATA, _MOST_POINTS = 100, 24, 1500
_BELOW = "below the limit"


@dataclasses.dataclass(frozen=True, repr=False)
class PredictiveCheck:
    """`to_frame()` has a row for each output, stratum, bin and statistic: the `observed` value, and the simulations'
    median and 95% range, `simulated`, `lower` and `upper`."""

    table: pd.DataFrame
    points: pd.DataFrame
    against: str
    corrected: bool
    logged: frozenset[str]  # the outputs to draw on a log scale

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def charts(self) -> list[Chart]:
        charts, against = [], self.against.replace("_", " ")
        for (output, stratum), rows in self.table.groupby(["output", "stratum"], sort=False):
            points = self.points[(self.points["output"] == output) & (self.points["stratum"] == stratum)]
            points = points.iloc[:: 1 + len(points) // _MOST_POINTS]
            title, across = ", ".join(filter(None, (output, stratum))), view_of(points["x"], rows["x"])
            values, shares = rows[rows["statistic"] != _BELOW], rows[rows["statistic"] == _BELOW]
            dots, log = Layer("points", points["x"].to_numpy(), points["y"].to_numpy(), INK, 0.2), output in self.logged
            view = view_of(points["y"], values[["lower", "upper"]], log=log)
            label = f"{output}, corrected" if self.corrected else output
            heading = title + ", prediction-corrected" * self.corrected
            charts.append(Chart(heading, against, label, [dots, *_layers(values)], across, view, log_y=log))
            if len(shares):
                charts.append(Chart(f"{title}: {_BELOW}", against, "share", _layers(shares), across, (-0.05, 1.05)))
        return charts

    def plot(self) -> Any:
        """A matplotlib figure."""
        from ..report.figure import to_figure

        return to_figure(self.charts())

    def __repr__(self) -> str:
        return self.table.to_string(index=False, float_format="{:.4g}".format, max_rows=60)


def _layers(table: pd.DataFrame) -> list[Layer]:
    bands, lines = [], []
    for statistic, rows in table.groupby("statistic", sort=False):
        colour = CURVE if statistic in ("5%", "95%") else ACCENT
        x, lower, upper, observed = (rows[name].to_numpy() for name in ("x", "lower", "upper", "observed"))
        if len(rows) == 1:  # a band needs two ends
            x, lower, upper, observed = (
                np.r_[rows["from"], rows["to"]],
                *(it.repeat(2) for it in (lower, upper, observed)),
            )
        bands.append(Layer("band", x, lower, colour, 0.25, upper))
        lines.append(Layer("line", x, observed, colour))
    return [*bands, *lines]


def _edges(x: np.ndarray, bins: Any) -> np.ndarray:
    """Bins of about equal counts, cut at the widest gap nearby, so that samples planned for one time stay together."""
    if np.ndim(bins):
        return np.asarray(bins, float)
    values, counts = np.unique(x, return_counts=True)
    wanted = bins or int(np.clip(len(x) // 20, 1, 10))
    if len(values) <= (bins or 20) and (bins or np.median(counts) >= 6):
        return np.r_[values[0], (values[1:] + values[:-1]) / 2, values[-1]]
    share, cuts = np.cumsum(counts)[:-1] / len(x) * wanted, set()
    gaps = np.diff(values) / (values[1:] - values[0] + 0.02 * np.ptp(values))  # early samples lie closer
    for k in range(1, wanted if len(gaps) else 0):
        near = abs(share - k) <= max(0.4, abs(share - k).min())
        cuts.add(int(np.argmax(np.where(near, gaps * (1 - abs(share - k) / (2 * wanted)), -1))))
    return np.r_[values[0], [(values[i] + values[i + 1]) / 2 for i in sorted(cuts)], values[-1]]


def _rows(values: np.ndarray, limits: np.ndarray, censoring: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each statistic of one bin. The first row of `values` is the data, and the others the simulations."""
    quantiles = np.nanquantile if np.isnan(values).any() else np.quantile
    ranked = values.copy()
    ranked[0] = np.where(censoring == 0, values[0], np.where(censoring > 0, -1e300, 1e300))
    for percentile, found in zip(PERCENTILES, quantiles(ranked, np.array(PERCENTILES) / 100, axis=1)):
        yield f"{percentile}%", np.where(abs(found) < 1e200, found, np.nan)  # one among the censored is unknown
    if not np.isnan(limits).all():
        yield _BELOW, np.r_[np.mean(censoring > 0), np.mean(values[1:] < limits, axis=1)]


def _check_bins(bins: Any) -> None:
    try:
        edges = np.asarray(1 if bins is None else bins, float)
    except (TypeError, ValueError):
        edges = np.asarray(np.nan)
    counted = bins is None or (isinstance(bins, int) and 1 <= bins <= _MOST_BINS)
    if not counted and not (edges.ndim == 1 and 2 <= len(edges) <= _MOST_BINS + 1 and np.all(np.diff(edges) > 0)):
        raise InputError(f"bins must be a whole number from 1 to {_MOST_BINS}, or their edges in rising order")


def layout_of(data: Any, against: str, by: str | None, bins: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each record's place on the axis, and its stratum. Raises if the options do not suit the data."""
    _check_bins(bins)
    if against in ("time", "time_after_dose"):
        x = np.asarray(data.time) if against == "time" else time_after_dose(data)
        if np.isnan(x).all():
            raise DataError(f"{data.layout.source}: no record follows a dose, so there is no time after one")
    else:
        column, x = column_of(data, against)
        if column.why_not_numbers:
            raise DataError(column.why_not_numbers)
    if by is None:
        return x, np.full(x.shape, "", object)
    column, values = column_of(data, by)
    if len(levels := np.unique(values)) > _MOST_STRATA:
        raise DataError(f"column {column.name} has {len(levels):,} values; a check can have {_MOST_STRATA} strata")
    names = np.array([f"{column.name} = {label}" for label in labels_of(column, levels)], object)
    return x, names[np.searchsorted(levels, values)]


@np.errstate(all="ignore")
def check_of(fit: PopulationFit, corrected: bool, against: str, by: str | None, bins: Any) -> PredictiveCheck:
    fit.require_success()
    population, (x, strata) = fit.population, layout_of(fit.data, against, by, bins)
    present, centre = population.present, population.each_subject(fit.solution.theta)[0]

    def flat(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, present.shape)[present]

    observed = flat(population.observed)
    typical = flat(population.by_record(fit.conditional.predict(np.arange(len(centre)), centre).prediction))
    x, strata, censoring, totals = map(
        flat, (x[..., None], strata[..., None], population.censoring, totals_of(population))
    )
    outputs, rows, points = flat(np.arange(len(fit.measured))), [], []
    for k, name in enumerate(population.observe):
        # The limit of a value that was not censored is unknown; it is taken to be the usual one of those that were.
        below = (outputs == k) & (censoring > 0)
        limits = np.where(below, observed, np.median(observed[below]) if below.any() else np.nan)
        for stratum in sorted(set(strata[members := (outputs == k) & ~np.isnan(x)])):
            edges = _edges(x[own := np.flatnonzero(members & (strata == stratum))], bins)
            places = np.where(x[own] == edges[-1], len(edges) - 1, np.searchsorted(edges, x[own], "right")) - 1
            for place in np.unique(places[(places >= 0) & (places < len(edges) - 1)]):
                at = own[places == place]
                scale = np.median(typical[at]) / typical[at] if corrected else np.ones(len(at))
                scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1.0) / totals[at]
                values = np.vstack([observed[at], fit.simulated[:, at]]) * scale
                where = name, stratum, np.median(x[at]), *edges[place : place + 2], len(at)
                for statistic, found in _rows(values, limits[at] * scale, censoring[at]):
                    rows.append((*where, statistic, found[0], *np.nanquantile(found[1:], [0.5, 0.025, 0.975])))
                points.append(
                    pd.DataFrame({"output": name, "stratum": stratum, "x": x[at], "y": values[0]})[censoring[at] == 0]
                )
    if not rows:
        raise InputError("no observation lies within the bins' edges")
    names = (
        "output",
        "stratum",
        "x",
        "from",
        "to",
        "observations",
        "statistic",
        "observed",
        "simulated",
        "lower",
        "upper",
    )
    logged = frozenset(name for name, model in population.observe.items() if isinstance(model, LogNormal))
    return PredictiveCheck(pd.DataFrame(rows, columns=names), pd.concat(points), against, bool(corrected), logged)
