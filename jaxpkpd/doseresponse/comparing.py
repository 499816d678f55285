"""Fits side by side: links against each other, and groups against each other."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, suggest
from .analysis import Analysis, analyse
from .derived import covariance, derive, fieller, reaching
from .findings import WITHOUT_ED50, Finding, has_fit
from .fitted import count_parameters, critical_value, tail_of_f
from .quantal import HETEROGENEITY_LEVEL
from .rows import Row, Rows
from .tables import by_curve, in_words, statistics


def compare_links(analysis: Analysis, links: tuple[str, ...]) -> pd.DataFrame:
    if not analysis.is_quantal:
        raise InputError("links are for a quantal response; compare continuous models by their statistics()")
    tables = []
    for link in links:
        other = analysis if link == analysis.settings.link else analysis.again(link=link)
        table = by_curve(Rows(other), statistics(other), "deviance", "aic")
        table.insert(1, "link", link)
        tables.append(table)
    return pd.concat(tables).sort_index(kind="stable", ignore_index=True)


@dataclasses.dataclass(frozen=True, repr=False)
class GroupComparison:
    """`tests` of parallel curves and of equal ED50s, and each group's `potency` relative to the `reference`."""

    tests: pd.DataFrame
    potency: pd.DataFrame
    reference: str

    def __repr__(self) -> str:
        tests, potency = (it.to_string(index=False, float_format="{:.4g}".format) for it in (self.tests, self.potency))
        return f"{tests}\nRelative to {self.reference}, with parallel curves:\n{potency}"


class _Size(NamedTuple):
    """Of a fit of all the groups."""

    misfit: float  # twice the objective, or the residual sum of squares
    parameters: float


def _size(analysis: Analysis) -> _Size:
    fitted, fitter = analysis.fitted, analysis.fitter
    misfit = 2 * fitted.value if analysis.is_quantal else fitted.misfit
    return _Size(misfit.sum(), count_parameters(fitter, fitted.setup).sum() + len(fitter.shared))


def _test(name: str, apart: Analysis, together: Analysis) -> dict[str, Any]:
    """A likelihood-ratio test, or an F test where the scatter is estimated."""
    wide, narrow, fitted = _size(apart), _size(together), apart.fitted
    df, spare = wide.parameters - narrow.parameters, fitted.spare[0] if apart.fitter.shared else fitted.spare.sum()
    change, scatter = max(narrow.misfit - wide.misfit, 0.0), fitted.misfit.sum() / spare
    binomial = apart.experiment.kind == "counts"
    if binomial and apart.settings.heterogeneity and spare > 0:
        binomial = tail_of_f(*np.array([[scatter], [spare], [np.inf]]))[0] >= HETEROGENEITY_LEVEL
    ratio, lower = (change / df, np.inf) if binomial else (change / df / scatter, spare)
    p = tail_of_f(*np.array([[ratio], [df], [lower]]))[0]
    found = {"hypothesis": name, "chi2": change if apart.is_quantal else np.nan, "df": int(df)}
    return found | {"F": np.nan if binomial else ratio, "residual_df": int(spare), "p": p}


def _potency(parallel: Analysis, reference: int, parallel_p: float) -> pd.DataFrame:
    """The distance between two parallel curves is a ratio with the slope below, so Fieller's theorem holds for it."""
    fitted, curve, spread = parallel.fitted, parallel.curve, parallel.fitted.spread
    assert spread.loadings is not None
    middle = derive(curve, fitted, lambda it: reaching(curve, it, fitted.sign, 0.5))
    loads, variances = np.einsum("ki,kis->ks", middle.slopes, spread.loadings), covariance(fitted, middle, middle)
    shift, t = middle.value[reference] - middle.value, critical_value(fitted.df, parallel.settings.level)
    se = np.sqrt(variances + variances[reference] - 2 * loads @ loads[reference])
    limits = np.outer([-1, 1], t * se)
    if parallel.is_quantal:
        slope = derive(curve, fitted, lambda it: it.slope)
        with_slope = covariance(fitted, middle, slope)
        limits = fieller(se**2, with_slope[reference] - with_slope, slope.value, covariance(fitted, slope, slope), t)
    own = Rows(parallel)["ED50"]
    row = Row(
        shift, se, shift + limits[0], shift + limits[1], np.where(own.finding, own.finding, own.finding[reference])
    )
    row = row.without(np.isnan(own.estimate + own.estimate[reference]))
    row = row._replace(finding=np.where(row.finding, row.finding, Finding.NOT_PARALLEL * (parallel_p < 0.05)))
    name, row = ("potency", row.exp()) if curve.log_dose else ("shift", row)
    table = pd.DataFrame({"id": parallel.ids, name: row.estimate, "se": row.se, "lower": row.lower, "upper": row.upper})
    status = in_words(parallel, row.finding, np.where(own.finding, np.arange(len(shift)), reference))
    return table.assign(status=status).drop(reference).reset_index(drop=True)


def comparable(analysis: Analysis) -> np.ndarray:
    """The curves that show a response to compare."""
    finding = analysis.fitted.finding
    return np.flatnonzero(has_fit(finding) & ~np.isin(finding, WITHOUT_ED50))


def _shape(analysis: Analysis) -> list[str]:
    """What parallel curves have in common."""
    names = ["hill", "bottom", "top", *["asymmetry"] * ("log_asymmetry" in analysis.curve)]
    return [name for name in (["slope"] if analysis.is_quantal else names) if name not in analysis.settings.fixed]


def can_compare(analysis: Analysis) -> bool:
    free = _shape(analysis) and "ED50" not in analysis.settings.fixed and "hormesis" not in analysis.curve
    return bool(free) and len(comparable(analysis)) > 1


def compare_groups(analysis: Analysis, reference: str | None) -> GroupComparison:
    curves, settings = comparable(analysis), analysis.settings
    ids = analysis.ids[curves].tolist()
    if reference is not None and str(reference) not in ids:
        why = (
            "has no curve to compare" if str(reference) in analysis.ids else f"is not a group{suggest(reference, ids)}"
        )
        raise InputError(f'the reference "{reference}" {why}')
    if not can_compare(analysis):
        raise InputError("comparing needs two curves that are not flat, a free slope and ED50, and no hormesis")
    shape = _shape(analysis)
    experiment, kept = analysis.experiment.take(curves), [it for it in settings.shared if it not in (*shape, "ED50")]
    plain = settings.replace(estimator="ml") if analysis.is_quantal else settings.replace(robust=None)
    plain = plain.replace(information=plain.information.replace("sandwich", "expected"), interval=None)
    apart, parallel, equal = (analyse(experiment, plain.replace(shared=[*kept, *it])) for it in ((), shape, ("ED50",)))
    tests = pd.DataFrame([_test("parallel", apart, parallel), _test("equal ED50", apart, equal)])
    first = 0 if reference is None else ids.index(str(reference))
    return GroupComparison(tests.dropna(axis=1, how="all"), _potency(parallel, first, tests["p"][0]), ids[first])
