"""What a fit has to say in words: what was done with the data, and what is wrong."""

import numpy as np

from ..errors import listed
from .analysis import Analysis
from .findings import BRACKETED, MESSAGES, Finding, has_fit
from .plateaus import explained
from .quantal import HETEROGENEITY_LEVEL
from .rows import Rows
from .tables import in_words

_MOST_SINGLED_OUT = 4
_ESTIMATORS = {
    "ml": "maximum likelihood",
    "pearson": "minimum Pearson χ²",
    "berkson": "Berkson's minimum logit χ²",
    "firth": "Firth's penalised likelihood",
    "unweighted": "unweighted regression",
}


def heading(analysis: Analysis) -> str:
    settings, count = analysis.settings, len(analysis.assays)
    if analysis.is_quantal:
        quasi = analysis.experiment.kind == "proportions" and settings.estimator == "ml"
        model, method = settings.link, "quasi-likelihood" if quasi else _ESTIMATORS[settings.estimator or ""]
    else:
        model = f"{settings.parameters}-parameter {settings.model}"
        method = "maximum likelihood with t errors" if settings.robust else "least squares"
    curves = f": {np.count_nonzero(has_fit(analysis.fitted.finding)):,} of {count:,} curves fitted" * (count > 1)
    return f"Dose-response ({model} on {'log dose' if settings.log_dose else 'dose as given'}, {method}){curves}"


def _about(analysis: Analysis, curves: np.ndarray, row: str = "") -> str:
    """The start of a sentence about some curves."""
    ids = analysis.ids[np.flatnonzero(curves)]
    who = listed(ids) if len(ids) <= _MOST_SINGLED_OUT else f"{len(ids):,} curves, such as {ids[0]}"
    who = "" if len(curves) == 1 else "all curves" if curves.all() else who
    return f"{subject}: " if (subject := " of ".join(filter(None, (row, who)))) else ""


def _controls(analysis: Analysis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The curves whose controls inform a plateau, those where they hold it at 0 or 1, and those that leave them out."""
    assays, fitted = analysis.assays, analysis.fitted
    if not analysis.is_quantal or assays.treated.all():
        return (np.zeros(len(assays), bool),) * 3
    counted = explained(assays, analysis.curve, fitted.setup)
    present, used = has_fit(fitted.finding) & (assays.controls > 0), counted.sum(counted.totals * ~assays.treated) > 0
    agree = assays.sum(abs(assays.y - assays.spread(fitted.sign < 0) * assays.totals) * ~assays.treated) == 0
    return present & used, present & ~used & agree, present & ~used & ~agree


def notes(analysis: Analysis) -> list[str]:
    (used, held, _), rises, said = _controls(analysis), analysis.fitted.sign > 0, list(analysis.experiment.notes)
    used &= np.where(rises, *(name not in analysis.settings.fixed for name in ("natural_response", "plateau")))
    cases = {
        "the controls set the natural response (the row natural_response)": used & rises,
        "the controls set the plateau from which the curve falls (the row plateau)": used & ~rises,
        "no control responded, which sets the natural response to 0": held & rises,
        "every control responded, which sets the plateau to 1": held & ~rises,
    }
    for text, curves in cases.items():
        if curves.any():
            about = _about(analysis, curves)
            said.append(f"{about}{text}." if about else f"{text[0].upper()}{text[1:]}.")
    return said


def warnings(rows: Rows) -> list[str]:
    analysis, said = rows.analysis, []
    finding, dispersion = analysis.fitted.finding, analysis.fitted.dispersion
    for code in np.unique(finding[finding != Finding.OK]):
        curves = np.flatnonzero(finding == code)
        if code in BRACKETED and len(curves) <= _MOST_SINGLED_OUT:
            messages = in_words(analysis, finding[curves], curves)
            said += [_about(analysis, np.arange(len(finding)) == k) + it for k, it in zip(curves, messages)]
        else:
            said.append(_about(analysis, finding == code) + MESSAGES[code].format("within the limits in its row"))
    if (left_out := _controls(analysis)[2]).any():
        text = "the controls are left out: their response is impossible without a natural response or plateau"
        said.append(_about(analysis, left_out) + text)
    scattered = np.isfinite(analysis.fitted.df) & (finding == Finding.OK) & (analysis.experiment.kind == "counts")
    if scattered.any() and analysis.settings.estimator != "unweighted":
        factors = "a factor of " + " to ".join(
            dict.fromkeys(f"{f(dispersion[scattered]):.3g}" for f in (np.min, np.max))
        )
        said.append(
            f"{_about(analysis, scattered)}heterogeneity: the counts scatter more than binomial ones (Pearson's p < "
            f"{HETEROGENEITY_LEVEL}), so variances are raised by {factors}, and limits use Student's t"
        )
    for name in rows.recipes:
        if name not in analysis.settings.fixed and not name.startswith(("log10", "tolerance")):
            row = rows[name]
            own = np.where((row.finding != finding) & row.shown, row.finding, Finding.OK)
            if name == "absolute_ED50" and analysis.settings.absolute is None:  # nobody asked for it
                continue
            for code in np.unique(own[own != Finding.OK]):
                curves = (own == code) & (not row.is_shared)
                said.append(_about(analysis, curves, "" if code == Finding.NO_ERROR else name) + MESSAGES[code])
    return list(dict.fromkeys(said))
