"""The charts of a population fit. A large study is represented by a choice of its subjects and points."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..data.dataset import CONSTANT, RESET, SAMPLE
from ..data.grid import resampled
from ..individual.simulate import by_sample, simulate
from ..model.parameter import take_apart, with_values
from ..objective.continuous import LogNormal
from ..report.charts import ACCENT, CURVE, GUIDE, INK, Chart, Layer, view_of
from .columns import column_of
from .restating import model_at
from .result import PopulationFit

_MOST_PANELS, _MOST_POINTS, _MOST_PARAMETERS, _MOST_PAIRS = 72, 2000, 32, 12
_TREND_BINS = 8


def _scatter(
    title: str, x_label: str, y_label: str, x: Any, y: Any, guide: str, log: tuple[bool, bool] = (False, False)
) -> Chart:
    """Points about the line y = x or y = 0. About 0, a line through the means of a few bins shows their trend."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    x, y = x[(known := np.isfinite(x + y))], y[known]
    shown = np.union1d(np.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).astype(int), np.argsort(-abs(y))[:20])
    across = view_of(x, y, log=log[0]) if guide == "identity" else view_of(x, log=log[0])
    layers = [
        Layer("guide", np.array(across), np.array(across) * (guide == "identity"), GUIDE),
        Layer("points", x[shown], y[shown], CURVE, 0.7 if len(x) < 500 else 0.25),
    ]
    if guide == "zero" and len(x) >= 20:
        cuts = np.unique(np.quantile(x, np.linspace(0, 1, min(_TREND_BINS, len(x) // 10) + 1))[:-1])
        bins = np.searchsorted(np.unique(x) if len(np.unique(x)) <= _TREND_BINS else cuts, x, "right")
        trend = pd.DataFrame({"x": x, "y": y}).groupby(bins).mean()
        layers.append(Layer("line", trend["x"].to_numpy(), trend["y"].to_numpy(), ACCENT))
    return Chart(title, x_label, y_label, layers, across, across if guide == "identity" else view_of(y, -y), *log)


def _against_normal(title: str, label: str, values: Any, sd: float = 1.0) -> Chart:
    values = np.sort(np.asarray(values, float)[np.isfinite(values)])
    normal = sd * special.ndtri((np.arange(len(values)) + 0.5) / max(len(values), 1))
    return _scatter(title, "normal quantile", label, normal, values, "identity")


def residual_charts(fit: PopulationFit) -> list[Chart]:
    charts, table = [], fit.predictions().dropna(subset="residual")
    for name, model in fit.population.observe.items():
        rows, log = table[table["output"] == name], isinstance(model, LogNormal)
        for kind in ("PRED", "IPRED"):
            charts.append(
                _scatter(
                    f"{name}: observed against {kind}",
                    kind,
                    "observed",
                    rows[kind],
                    rows["observed"],
                    "identity",
                    (log, log),
                )
            )
        for residual, against in (
            ("CWRES", "time"),
            ("CWRES", "PRED"),
            ("IWRES", "IPRED"),
            ("NPDE", "time"),
            ("NPDE", "PRED"),
        ):
            if rows[residual].notna().any():
                title, scales = f"{name}: {residual} against {against}", (log and against != "time", False)
                charts.append(_scatter(title, against, residual, rows[against], rows[residual], "zero", scales))
        if rows["NPDE"].notna().any():
            charts.append(_against_normal(f"{name}: NPDE against a normal", "NPDE", rows["NPDE"]))
    return charts


def shown_subjects(fit: PopulationFit) -> np.ndarray:
    """All if they fit on a page; otherwise the worst fitted, and others evenly spread."""
    population = fit.population
    observed, room = np.flatnonzero(population.study.counts), max(4, _MOST_PANELS // len(fit.measured))
    if len(observed) <= room:
        return observed
    residuals = np.nan_to_num(population.by_record(fit.individuals().predicted.residual)) * population.present
    misfit = ((residuals**2).sum(axis=(1, 2)) + (fit.individuals().modes.z ** 2).sum(axis=1))[observed]
    worst = np.argsort(-misfit / population.study.counts[observed], kind="stable")[: room // 4]
    return observed[np.r_[worst, np.setdiff1d(np.linspace(0, len(observed) - 1, room - len(worst)).astype(int), worst)]]


def _curves(fit: PopulationFit, subjects: np.ndarray) -> tuple[Any, np.ndarray]:
    """A simulation on a fine grid of these subjects, then of their typical twins; and each sample's period."""
    population, twice = fit.population, np.tile(subjects, 2)
    points = np.r_[fit.individuals().point[subjects], population.each_subject(fit.solution.theta)[0][subjects]]
    parts = take_apart(population.solved)
    given = {i: value[twice] for i, (value, it) in enumerate(zip(parts.values, parts.settings)) if it.per_subject}
    model, data = (
        model_at(population, points, with_values(population.solved, given, {})),
        resampled(population.data, twice),
    )
    settings = population.settings
    curves = simulate(
        model, data, outputs=list(population.observe), solver=settings.solver, cores=settings.cores, progress=False
    )
    return curves, by_sample(np.cumsum((data.kind & RESET > 0) & (data.kind & SAMPLE == 0), axis=1), data)


def subject_charts(fit: PopulationFit, subjects: np.ndarray) -> list[Chart]:
    (curves, periods), charts, ids = _curves(fit, subjects), [], fit.individuals().ids
    table = dict(list(fit.predictions().query("id in @ids[@subjects]").groupby(["id", "output"], sort=False)))
    for row, subject in enumerate(subjects):
        breaks = np.flatnonzero(np.diff(periods[row][curves.mask[row]])) + 1

        def line(values: np.ndarray, row: int = row, breaks: np.ndarray = breaks) -> np.ndarray:
            return np.insert(values[curves.mask[row]], breaks, np.nan)

        for name, model in fit.population.observe.items():
            if (rows := table.get((ids[subject], name))) is None:
                continue
            time, own, typical = map(line, (curves.time[row], curves[name][row], curves[name][row + len(subjects)]))
            x, y, log = rows["time"].to_numpy(), rows["observed"].to_numpy(), isinstance(model, LogNormal)
            censored = rows["censored"].to_numpy() != 0 if "censored" in rows else np.zeros(len(rows), bool)
            layers = [
                Layer("guide", time, typical, INK, 0.6),
                Layer("line", time, own, CURVE),
                Layer("points", x[~censored], y[~censored], INK, 0.85),
                Layer("rings", x[censored], y[censored], ACCENT),
            ]
            view = view_of(y, np.maximum([own, typical], y.min() / 3 if log else -np.inf), log=log)
            charts.append(
                Chart(f"Subject {ids[subject]}: {name}", "time", name, layers, view_of(x, time), view, log_y=log)
            )
    return charts


def _etas(fit: PopulationFit) -> pd.DataFrame:
    """Of the subjects with observations, and without the effects that have collapsed."""
    etas, flagged = fit.etas()[fit.population.study.counts > 0], fit.shrinkage
    return etas[[name for name in etas if name.startswith("eta(") and flagged[name] < 0.98][:_MOST_PARAMETERS]]


def effect_charts(fit: PopulationFit) -> list[Chart]:
    etas = _etas(fit)
    return [
        _against_normal(f"{name} against its normal", name, etas[name], fit[name.replace("eta", "omega", 1)])
        for name in etas
    ]


def relation_charts(fit: PopulationFit) -> list[Chart]:
    """The strongest relations of the effects with the subjects' constant columns, and with each other."""
    etas, data, observed = _etas(fit), fit.data, fit.population.study.counts > 0
    others = {name: etas[name].to_numpy() for name in etas}
    for column in data.layout.columns:
        if column.varies == CONSTANT and not column.why_no_covariate and len(column.labels or ()) <= 2:
            codes = ", ".join(f"{code} = {label}" for code, label in enumerate(column.labels or ()))
            others[column.name + f" ({codes})" * bool(codes)] = column_of(data, column.name)[1][observed, 0]
    strength = pd.DataFrame(others).corr(method="spearman").fillna(0)
    pairs = [(name, other) for i, name in enumerate(etas) for other in list(others)[i + 1 :] if np.ptp(others[other])]
    return [
        _scatter(
            f"{name} against {other}, r = {strength.loc[name, other]:.2f}",
            other,
            name,
            others[other],
            etas[name],
            "zero",
        )
        for name, other in sorted(pairs, key=lambda pair: -abs(strength.loc[pair]))[:_MOST_PAIRS]
    ]


def history_charts(fit: PopulationFit) -> list[Chart]:
    population, solution, charts = fit.population, fit.solution, []
    history, steps = population.described(solution.history), np.arange(len(solution.history))
    for k in np.flatnonzero(~population.space.held)[:_MOST_PARAMETERS]:
        layers, view = [Layer("line", steps, history[:, k], CURVE)], view_of(history[:, k])
        if solution.averaged:
            layers.append(Layer("guide", np.full(2, steps[-1] - solution.averaged), np.array(view), ACCENT))
        charts.append(Chart(population.labels[k], "iteration", population.labels[k], layers, view_of(steps), view))
    return charts
