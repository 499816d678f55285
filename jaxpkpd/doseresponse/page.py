"""The report of a dose-response fit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..report.page import Section, overview, page
from .comparing import GroupComparison
from .montecarlo import EstimatorComparison
from .plots import MOST_PANELS, chosen_curves, curve_charts, estimator_charts, overlay_chart, screen_charts
from .result import DoseResponse
from .rows import Rows
from .tables import estimates


def _section(item: Any) -> Section:
    if isinstance(item, GroupComparison):
        text = (
            "A small p rejects the hypothesis. Potency is the ED50 of the reference, "
            f"{item.reference}, over that of the group, with the curves held parallel."
        )
        return Section("Groups", text, tables=[item.tests, item.potency])
    if isinstance(item, EstimatorComparison):
        text = (
            f"Each estimator on the same {item.replicates:,} simulated repeats of this assay, with the fitted curve as "
            "the truth. An assay without an estimate does not enter the bias, the error or the coverage."
        )
        return Section("Estimators", text, estimator_charts(item.table, item.level), item.table)
    if isinstance(item, pd.DataFrame) and "link" in item:
        return Section("Links", "The lower AIC fits better. The links differ most in the tails.", tables=[item])
    if isinstance(item, pd.DataFrame) and "interval" in item:
        text = "Where the methods disagree, the data are few: trust the profile, and the delta method least."
        return Section("Intervals by each method", text, tables=[item])
    raise InputError("a report takes results of intervals, compare_links, compare_groups and compare_estimators")


def page_of(fit: DoseResponse, rows: Rows, more: Sequence[Any]) -> str:
    count, shown = len(fit.ids), chosen_curves(rows, None)
    text = f"The band is the {rows.settings.level:.0%} confidence band; the orange bar is the ED50's interval."
    sections = []
    if count > MOST_PANELS:
        text += (
            f" These are {len(shown)} of {count:,}: from the most potent to the least, then examples of each warning."
        )
        sections.append(Section("The screen", "The curves whose ED50 has the status ok.", screen_charts(rows)))
    table = estimates(Rows(rows.analysis.take(shown))) if count > 4 else None
    sections.append(Section("Data and fitted curves", text, overlay_chart(rows) + curve_charts(rows, shown), table))
    opening = overview(" ".join([f"{fit.heading()}.", *fit.notes]), fit.warnings, fit.summary())
    return page(
        f"Dose-response of {Path(rows.analysis.experiment.source).name}", opening, [*sections, *map(_section, more)]
    )
