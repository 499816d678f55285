"""The tables of a dose-response fit."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..objective.counts import log_binomial_coefficient
from .analysis import Analysis
from .findings import BRACKETED, MESSAGES, Finding, between, has_fit
from .fitted import at_rows, count_parameters, pooled, tail_of_f
from .plateaus import explained
from .profile import can_profile
from .rows import Row, Rows, effect_name


def _texts(labels: Any, positions: np.ndarray) -> Any:
    return pd.array(labels, "str").take(positions)


def in_words(analysis: Analysis, findings: np.ndarray, curves: np.ndarray) -> Any:
    """The message of each finding, with the doses around a step. `curves` says whose each is."""
    words, codes = [MESSAGES[it] for it in Finding], findings.astype(np.int32)
    if len(at := np.flatnonzero(np.isin(findings, BRACKETED))):
        low, high = analysis.as_dose(analysis.fitted.bracket[curves[at]]).T
        position, distinct = pd.MultiIndex.from_arrays([findings[at], low, high]).factorize()
        codes[at] = len(words) + position
        words += [MESSAGES[finding].format(between(a, b, analysis.curve.log_dose)) for finding, a, b in distinct]
    return _texts(words, codes)


def long_table(analysis: Analysis, rows: dict[Any, Row], key: str = "parameter") -> pd.DataFrame:
    """The shared rows, then each curve's own."""
    count, leader = len(analysis.assays), int(np.argmax(has_fit(analysis.fitted.finding)))
    shared = np.array([row.is_shared for row in rows.values()])
    shown = np.column_stack([np.broadcast_to(row.shown, count) & (not row.is_shared) for row in rows.values()])
    cells = np.append(leader * len(rows) + np.flatnonzero(shared), np.flatnonzero(shown))
    curves = cells // len(rows)
    which, owners = cells - curves * len(rows), np.r_[np.full(shared.sum(), count), curves[shared.sum() :]]
    columns = {"id": _texts(np.append(analysis.ids, ""), owners), key: _texts(list(rows), which)}
    for field in Row._fields[:5]:
        values = np.stack([getattr(row, field) for row in rows.values()]).T.ravel()
        columns[field] = values if shown.all() else values[cells]
    columns["status"] = in_words(analysis, columns.pop("finding"), curves)
    return pd.DataFrame(columns, copy=False)


def estimates(rows: Rows) -> pd.DataFrame:
    hidden = set(rows.settings.fixed) - {"ED50"}
    return long_table(rows.analysis, {name: rows[name] for name in rows.recipes if name not in hidden})


def intervals(rows: Rows) -> pd.DataFrame:
    analysis = rows.analysis
    methods = ["delta", "fieller" if analysis.is_quantal else "symmetric", *["profile"] * can_profile(analysis)]
    found = {
        f"{effect_name(p)} {method}": rows.effective_dose(p, method) for p in rows.settings.ed for method in methods
    }
    table = long_table(analysis, found)
    table.insert(2, "interval", table["parameter"].str.split().str[1])
    return table.assign(parameter=table["parameter"].str.split().str[0])


def _binomial(analysis: Analysis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each curve's log-likelihood, deviance and number of groups."""
    found = np.empty((3, len(analysis.assays)))
    for span, part, setup in analysis.batches():
        part = explained(part, analysis.curve, setup)
        (p, q), hits, total = analysis.curve.response(*at_rows(part, analysis.curve, setup)), part.y, part.totals
        fitted = part.sum(special.xlogy(hits, p) + special.xlogy(total - hits, q))
        best = part.sum(
            special.xlogy(hits, hits) + special.xlogy(total - hits, total - hits) - special.xlogy(total, total)
        )
        ways = part.sum(log_binomial_coefficient(hits, total, special.gammaln))
        found[:, span] = fitted + ways, np.maximum(2 * (best - fitted), 0), part.sum(total > 0)
    return found[0] if analysis.experiment.kind == "counts" else found[0] * np.nan, found[1], found[2]


def statistics(analysis: Analysis) -> pd.DataFrame:
    fitted, fitter, count = analysis.fitted, analysis.fitter, analysis.assays.count.astype(float)
    spare, own = np.where(fitted.spare > 0, fitted.spare, np.nan), count_parameters(fitter, fitted.setup)
    if analysis.is_quantal:
        log_likelihood, deviance, count = _binomial(analysis)
        tested = spare if analysis.experiment.kind == "counts" else spare * np.nan
        fit = {
            "pearson": fitted.misfit,
            "p_pearson": special.chdtrc(tested, pooled(fitter, fitted.misfit)),
            "deviance": deviance,
            "p_deviance": special.chdtrc(tested, pooled(fitter, deviance)),
            "heterogeneity": fitted.dispersion,
        }
    else:
        count[~has_fit(fitted.finding)] = np.nan
        variance, own = pooled(fitter, fitted.misfit) / pooled(fitter, count), own + (not fitter.shared)
        log_likelihood = -(count * np.log(2 * np.pi * variance) + np.nan_to_num(fitted.misfit / variance)) / 2
        log_likelihood = -fitted.value if analysis.settings.robust else log_likelihood
        variation = np.concatenate([part.variation for _, part, _ in analysis.batches()])
        sd = np.exp(fitted.point[:, -1]) if analysis.settings.robust else np.sqrt(pooled(fitter, fitted.misfit) / spare)
        fit = {
            "rss": fitted.misfit,
            "rmse": np.sqrt(fitted.misfit / count),
            "sd": sd,
            "r2": 1 - fitted.misfit / variation,
        }
    columns = {"n": count, "df": fitted.spare, "log_likelihood": log_likelihood, "aic": 2 * (own - log_likelihood)}
    columns |= fit | {"p_flat": tail_of_f(*fitted.trend.T)}
    table = pd.DataFrame({name: np.where(has_fit(fitted.finding), it, np.nan) for name, it in columns.items()})
    table = table.astype({"n": "Int64", "df": "Int64"})
    table.insert(0, "id", pd.array(analysis.ids, "str"))
    return table.assign(status=in_words(analysis, fitted.finding, np.arange(len(table))))


def by_curve(rows: Rows, statistics: pd.DataFrame, *more: str) -> pd.DataFrame:
    """As a paper has it. The status is the ED50's, or else that of the first effective dose with something to say."""
    analysis = rows.analysis
    steepness, columns = "slope" if analysis.is_quantal else "hill", {"id": statistics["id"]}
    if analysis.experiment.kind == "counts":
        columns["exposed"] = analysis.assays.observations.astype(int)
    columns |= {steepness: rows[steepness].estimate, f"{steepness}_se": rows[steepness].se}
    curves = np.arange(len(statistics))
    status = pd.Series(in_words(analysis, rows["ED50"].finding, curves))
    for name in map(effect_name, rows.settings.ed):
        row = rows[name]
        columns |= {name: row.estimate, f"{name}_lower": row.lower, f"{name}_upper": row.upper}
        if (speaks := (status == "ok") & (row.finding != Finding.OK)).any():
            status = status.mask(speaks, f"{name}: " + pd.Series(in_words(analysis, row.finding, curves)))
    fit = ["pearson", "df", "p_pearson", "heterogeneity"] if analysis.is_quantal else ["sd", "df", "r2"]
    return pd.DataFrame(columns).join(statistics[[*fit, *more]]).assign(status=status)


def predictions(analysis: Analysis) -> pd.DataFrame:
    assays, experiment, curve = analysis.assays, analysis.experiment, analysis.curve
    predicted = np.concatenate(
        [curve.response(*at_rows(part, curve, setup))[0] for _, part, setup in analysis.batches()]
    )
    observed = assays.y if assays.total is None else assays.y / assays.total
    columns = {"id": _texts(analysis.ids, assays.spread(np.arange(len(assays)))), "dose": experiment.dose}
    columns |= {"total": assays.total} if experiment.kind == "counts" else {}
    table = pd.DataFrame(columns | {"observed": observed, "predicted": predicted, "residual": observed - predicted})
    table = table if experiment.order is None else table.take(np.argsort(experiment.order))
    return table.dropna(subset="observed").reset_index(drop=True)


def of_screen(rows: Rows) -> list[pd.DataFrame]:
    """How many curves have each kind of ED50, the shared estimates, and the spread of the others where they are ok."""
    counts, words = np.bincount(rows["ED50"].finding), [it.split(": the")[0].split(";")[0] for it in MESSAGES.values()]
    kinds = pd.DataFrame({"ED50": words[: len(counts)], "curves": counts})[counts > 0]
    names = [name for name in rows.recipes if name not in rows.settings.fixed]
    spread = []
    for name in (name for name in names if not rows[name].is_shared):
        values = rows[name].estimate[(rows[name].finding == Finding.OK) & rows[name].shown]
        if len(values):
            spread.append([name, len(values), *np.quantile(values, [0.05, 0.5, 0.95])])
    found = [kinds, pd.DataFrame(spread, columns=["parameter", "curves ok", "5%", "median", "95%"])]
    if shared := {name: rows[name] for name in names if rows[name].is_shared}:
        found.append(long_table(rows.analysis, shared).drop(columns="id"))
    return [table for table in found if len(table)]
