"""The report of a population fit."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..report.page import Section, overview, page
from .plots import effect_charts, history_charts, relation_charts, residual_charts, shown_subjects, subject_charts
from .result import PopulationFit


def _predictive_checks(fit: PopulationFit, options: Mapping[str, Any]) -> Section:
    checks = [fit.vpc(**{**options, "corrected": corrected}) for corrected in (False, True)]
    text = (
        "Lines are the data's median and their 5th and 95th percentiles. Each should stay within its band, which holds "
        f"95% of that percentile in {len(fit.simulated):,} simulations of this study. Prediction correction takes out "
        "differences in dose and covariates within a bin."
    )
    return Section("Visual predictive checks", text, [chart for it in checks for chart in it.charts()], checks[0].table)


def _diagnostics(fit: PopulationFit) -> Iterator[Section]:
    text = (
        "PRED is the typical subject's prediction and IPRED the subject's own. Points should scatter evenly about the "
        "dashed lines, and residuals mostly within ±2. The orange line is their trend. Where epsilon shrinkage is "
        "above 30%, IPRED and IWRES look good even for a wrong model; CWRES and NPDE do not."
    )
    yield Section("Goodness of fit", text, residual_charts(fit))
    shrinkage = pd.DataFrame([fit.shrinkage]).mul(100).round(1).set_axis(["shrinkage %"]).reset_index(names="")
    text = (
        "Each subject's effects, against a normal with the estimated omega. Shrinkage flattens them, and above 30% "
        "it also hides or invents the relations below."
    )
    yield Section("Random effects", text, effect_charts(fit), fit.etas(), tables=[shrinkage])
    if charts := relation_charts(fit):
        text = (
            "The strongest rank correlations of the effects with each other and with the data's columns. A clear one "
            "suggests a correlated block or a covariate effect."
        )
        yield Section("Relations", text, charts)
    subjects, count = shown_subjects(fit), np.count_nonzero(fit.population.study.counts)
    text = "The solid line is the subject's own curve, and the dashed one that of a typical subject in its place."
    text += " Rings are censored values, drawn at their limit." * (fit.measured[0].censoring is not None)
    text += f" Of {count:,} in all, the worst fitted come first, then an even selection." * bool(len(subjects) < count)
    yield Section("Subjects", text, subject_charts(fit, subjects), fit.individuals().to_frame())


def page_of(fit: PopulationFit, vpc: Mapping[str, Any], bootstrap: Any, comparison: pd.DataFrame | None) -> str:
    sections = []
    if comparison is not None:
        text = (
            "Each model is tested against the one with the next fewest parameters. The test holds if that one is a "
            "special case of it, and is conservative if the special case is an omega of 0."
        )
        sections.append(Section("Comparison", text, tables=[comparison.reset_index(names="model")]))
    if bootstrap is not None:
        text = f"{len(bootstrap.values):,} fits to subjects drawn with replacement, with 95% percentile limits."
        sections.append(Section("Bootstrap", text, tables=[bootstrap.to_frame().drop(columns="id")]))
    if fit.population.can_draw:
        sections.append(_predictive_checks(fit, vpc))
    sections += _diagnostics(fit)
    if fit.iterations:
        text = "Each estimate on its way from its starting value."
        text += " From the dashed line on, the iterations were averaged." * bool(fit.solution.averaged)
        sections.append(Section("Convergence", text, history_charts(fit)))
    if equations := getattr(fit.population.model, "equations", None):
        sections.append(Section("Model", "", code=equations.text.strip()))
    opening = overview(fit.heading(), fit.warnings, [fit.summary()])
    return page(f"Population fit to {Path(fit.data.layout.source).name}", opening, sections)
