"""What the charts and the report of a fit show. A large study is represented by a choice of its subjects."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..data.dataset import DOSE, RESET
from ..objective.continuous import LogNormal
from ..objective.observation import Observation
from ..objective.space import LOG
from ..report.charts import ACCENT, CURVE, GUIDE, INK, SERIES, Chart, Layer, view_of
from ..report.page import Section, overview, page
from ..report.tables import summary_tables
from ..status import failed
from .bands import bands_of
from .profile import Profile, profile
from .result import Fit

_MOST_PANELS, _MOST_POINTS, _MOST_PROFILED, _MOST_PARAMETERS = 72, 3000, 8, 24


def _misfit(fit: Fit) -> np.ndarray:
    pairs = zip(fit.weighted_residual, fit.measured)
    squares = sum(np.where(np.isnan(it.value), 0, np.nan_to_num(z) ** 2).sum(axis=1) for z, it in pairs)
    return np.where(failed(fit.status), np.inf, squares / np.maximum(fit.counts, 1))


def _groups(fit: Fit) -> list[np.ndarray]:
    """The subjects of each panel: one, or in a pooled fit all those that have the same curve."""
    observed, data = np.flatnonzero(fit.counts), fit.data
    if not fit.common().any() or not all(fit.description.shared):
        return list(observed[:, None])
    problem, design = fit.study().problem, [data.start, np.where(data.kind & RESET, data.time, 0).sum(axis=1)]
    if data.doses is not None:
        given = np.arange(data.doses.record.shape[1]) < np.count_nonzero(data.kind & DOSE, axis=1)[:, None]
        design += [
            np.take_along_axis(data.time, data.doses.record, axis=1) * given,
            *(it for it in data.doses[1:] if it is not None),
        ]
    design += [data.columns[name] for name in problem.subject.columns]
    design += [value for value in problem.values if isinstance(value, np.ndarray)]
    table = pd.DataFrame(np.column_stack([np.reshape(it, (len(data), -1)) for it in design])[observed]).fillna(np.inf)
    labels = table.groupby(list(table), sort=False).ngroup()
    return [observed[members] for members in labels.groupby(labels).indices.values()]


def _shown_groups(fit: Fit) -> tuple[list[np.ndarray], int]:
    """All if they fit on a page; otherwise the worst fitted, and others evenly spread. Also how many there are."""
    groups, room = _groups(fit), max(4, _MOST_PANELS // len(fit.measured))
    if len(groups) <= room:
        return groups, len(groups)
    misfit = _misfit(fit)
    worst = np.argsort([-misfit[group].mean() for group in groups], kind="stable")[: room // 4]
    others = np.setdiff1d(np.linspace(0, len(groups) - 1, room - len(worst)).astype(int), worst)
    return [groups[i] for i in (*worst, *others)], len(groups)


def _thinned(size: np.ndarray) -> np.ndarray:
    """Positions of at most `_MOST_POINTS` points: the largest in `size`, and others evenly spread."""
    even = np.linspace(0, len(size) - 1, min(len(size), _MOST_POINTS)).astype(int)
    return np.union1d(even, np.argsort(-np.nan_to_num(size))[:30])


def fit_charts(fit: Fit) -> list[Chart]:
    groups, charts, ids, data = _shown_groups(fit)[0], [], fit.ids, fit.data
    leaders = np.array([group[np.argmax(data.time[group].max(axis=1))] for group in groups])
    bands, observed = bands_of(fit, leaders, None, 0.95).groupby(["id", "output"], sort=False), fit.observed()
    for group, leader in zip(groups, leaders):
        who = f"Subject {ids[leader]}" if len(group) == 1 else f"{len(group):,} subjects like {ids[leader]}"
        for k, name in enumerate(fit.description.outputs):
            present, curve = ~np.isnan(observed[k][group]), bands.get_group((ids[leader], name))
            if not present.any():
                continue
            censoring = fit.measured[k].censoring
            censored = np.zeros(present.shape, bool) if censoring is None else censoring[group] != 0
            keep = _thinned(abs(fit.weighted_residual[k][group][present]))
            x, y, censored = (it[present][keep] for it in (data.time[group], observed[k][group], censored))
            title = f"{who}: {name}" + " (failed)" * bool(failed(fit.status[leader]))
            charts.append(curve_chart(title, name, fit.observations[k], curve, x, y, censored))
    return charts


def curve_chart(title: str, name: str, error: Observation, curve: pd.DataFrame, x: Any, y: Any, censored: Any) -> Chart:
    """An output's bands, with its observations. Periods whose clocks overlap get a colour each."""
    layers, log, periods = [], isinstance(error, LogNormal), curve.groupby("period")
    overlap = 1 < periods.ngroups <= len(SERIES) and not curve["time"].is_monotonic_increasing
    legend = tuple((f"period {period}", colour) for period, colour in zip(periods.groups, SERIES)) if overlap else ()
    for (_, part), colour in zip(periods, SERIES if overlap else itertools.repeat(CURVE)):
        time, columns = part["time"].to_numpy(), {key: part[key].to_numpy() for key in part}
        layers += [
            Layer("band", time, columns["prediction_lower"], colour, 0.10, columns["prediction_upper"]),
            Layer("band", time, columns["lower"], colour, 0.25, columns["upper"]),
            Layer("line", time, columns["predicted"], colour),
        ]
    layers += [
        Layer("points", x[~censored], y[~censored], INK, 0.85),
        Layer("rings", x[censored], y[censored], ACCENT),
    ]
    # The bands widen the view, but one that runs wild must not flatten the data.
    low, high = view_of(y, curve["predicted"].clip(lower=y.min() / 3 if log else None), log=log)
    reach = (low / 2, high * 2) if log else (low - (high - low) / 4, high + (high - low) / 4)
    edges = curve[["prediction_lower", "prediction_upper"]].clip(*reach)
    views = view_of(x, curve["time"]), view_of(low, high, edges, log=log)
    return Chart(title, "time", name, layers, *views, log_y=log, legend=legend)


def residual_charts(fit: Fit) -> list[Chart]:
    charts, table = [], fit.predictions().dropna(subset="residual")
    for name, model in zip(fit.description.outputs, fit.observations):
        rows = table[table["output"] == name]
        z = rows["weighted_residual"].fillna(rows["residual"]).to_numpy()
        keep, log = _thinned(abs(z)), isinstance(model, LogNormal)
        opacity, normal = (
            0.7 if len(z) < 500 else 0.25,
            special.ndtri((np.argsort(np.argsort(z)) + 0.5) / max(len(z), 1))[keep],
        )
        time, observed, predicted, z = (
            np.asarray(it)[keep] for it in (rows["time"], rows["observed"], rows["predicted"], z)
        )
        both, spread = view_of(observed, predicted, log=log), view_of(z, -z)
        label = "weighted residual" if rows["weighted_residual"].notna().any() else "residual"

        def chart(
            title: str,
            x_label: str,
            y_label: str,
            x: Any,
            y: Any,
            guide: Any,
            *view: Any,
            name: str = name,
            opacity: float = opacity,
        ) -> Chart:
            layers = [Layer("guide", np.array(view[0]), np.array(guide), GUIDE), Layer("points", x, y, CURVE, opacity)]
            return Chart(f"{name}: {title}", x_label, y_label, layers, *view)

        charts += [
            chart(
                "observed against predicted", "predicted", "observed", predicted, observed, both, both, both, log, log
            ),
            chart("residuals against predicted", "predicted", label, predicted, z, (0, 0), both, spread, log),
            chart("residuals over time", "time", label, time, z, (0, 0), view_of(time), spread),
            chart(
                "residuals against a normal",
                "normal quantile",
                label,
                normal,
                z,
                view_of(normal),
                view_of(normal),
                spread,
            ),
        ]
    return charts


def estimate_charts(fit: Fit) -> list[Chart]:
    """Each parameter's estimates in order, with their intervals."""
    charts, (lower, upper) = [], fit.intervals()
    for j in np.flatnonzero(~fit.common())[:_MOST_PARAMETERS]:
        order = np.argsort(fit.entries[:, j])[: np.count_nonzero(~np.isnan(fit.entries[:, j]))]
        rank = np.unique(np.linspace(0, len(order) - 1, min(len(order), 150)).astype(int))
        estimate, low, high = (it[order[rank], j] for it in (fit.entries, lower, upper))
        log, ok = bool(j < fit.size and fit.space.scale[0, j] == LOG), fit.entry_status[order[rank], j] == 0
        bars = Layer("line", np.repeat(rank + 1.0, 3), np.column_stack([low, high, low * np.nan]).ravel(), CURVE, 0.35)
        dots = [Layer("points", rank[ok] + 1, estimate[ok], INK), Layer("rings", rank[~ok] + 1, estimate[~ok], ACCENT)]
        ends = [np.quantile(it[ok], share) for it, share in ((low, 0.05), (high, 0.95))] if ok.any() else estimate
        name = fit.description.labels()[j]
        charts.append(
            Chart(
                name,
                "subjects, in order of their estimate",
                name,
                [bars, *dots],
                view_of(rank + 1),
                view_of(estimate[ok], ends, log=log),
                log_y=log,
            )
        )
    return charts


def profile_charts(found: Profile) -> list[Chart]:
    charts, critical = [], special.chdtri(1, 1 - found.level)
    for name, points in list(found.curves.groupby("parameter", sort=False))[:_MOST_PARAMETERS]:
        points = points[points["id"].isin(points["id"].unique()[:32])]
        near = points["value"][points["rise"] < 1.5 * critical]
        log = bool(near.min() > 0 and near.max() > 5 * near.min())
        view = view_of(near, log=log)
        layers = [Layer("guide", np.array(view), np.full(2, critical), ACCENT)]
        for _, own in points.groupby("id", sort=False):
            # The signed root is nearly straight, so interpolating it gives a smooth curve from few points.
            at, rise = np.log(own["value"].clip(lower=1e-300)) if log else own["value"], own["rise"].to_numpy()
            root = np.sqrt(np.maximum(rise, 0)) * np.sign(np.arange(len(rise)) - rise.argmin())
            grid = np.union1d(np.linspace(at.min(), at.max(), 60), at)
            layers.append(Layer("line", np.exp(grid) if log else grid, np.interp(grid, at, root) ** 2, CURVE, 0.8))
        charts.append(Chart(name, name, "rise in −2 log-likelihood", layers, view, (-0.2, 1.5 * critical), log_x=log))
    return charts


def page_of(fit: Fit, profiled: Profile | None) -> str:
    groups, count = _shown_groups(fit)
    estimates, labels = fit.to_frame(), np.array(fit.description.labels())[: fit.size]
    if profiled is None and 0 < fit.size <= _MOST_PARAMETERS:
        shared, first = np.array(fit.description.shared), np.flatnonzero(~failed(fit.status))[:_MOST_PROFILED]
        profiled = profile(fit, list(labels[shared] if shared.any() else labels), subjects=list(fit.ids[first]))
    chosen = (
        "" if len(groups) == count else f" Of {count:,} in all, the worst fitted come first, then an even selection."
    )
    rings = "" if fit.measured[0].censoring is None else " Rings are censored values, drawn at their limit."
    sections = [
        Section(
            "Data and fitted curves",
            "The dark band is the 95% confidence band of the curve. The light one should hold 95% of new "
            f"observations.{rings}{chosen}",
            fit_charts(fit),
        ),
        Section(
            "Goodness of fit",
            "Points should scatter evenly about the dashed lines, and weighted residuals mostly within ±2.",
            residual_charts(fit),
        ),
    ]
    if len(fit.data) > 1 and not fit.common().all():
        text = "Each subject's estimates with their 95% Wald intervals. A ring marks one whose status is not ok."
        sections.append(Section("Estimates", text, estimate_charts(fit), estimates))
    if profiled is not None:
        lines = profiled.intervals["id"].nunique()
        text = (
            "How much worse the fit gets as one parameter is moved and the rest are fitted again"
            f"{f', with a line for each of {min(lines, 32)} subjects' * (lines > 1)}. The {profiled.level:.0%} "
            "interval ends at the dashed line, or a little above it where an SD was estimated. Priors count as data."
        )
        sections.append(Section("Profile likelihood", text, profile_charts(profiled), profiled.intervals))
    optima = fit.optima()
    if optima["id"].duplicated().any():
        text = (
            "Different starts ended at different optima. The excess is minus the log-likelihood, less that of the best."
        )
        sections.append(Section("Optima", text, folded=optima[optima["id"].duplicated(keep=False)]))
    if equations := getattr(fit.initial_model, "equations", None):
        sections.append(Section("Model", "", code=equations.text.strip()))
    return page(
        f"Fit to {Path(fit.data.layout.source).name}",
        overview(fit.heading(), fit.warnings, summary_tables(estimates)),
        sections,
    )
