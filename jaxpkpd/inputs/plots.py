"""What the charts and the report of estimated inputs show."""

from pathlib import Path

import numpy as np

from ..posterior.plots import chain_sections, curve_charts, density_chart, named, shown_subjects
from ..report.charts import ACCENT, CURVE, GUIDE, INK, SERIES, Chart, Layer, view_of
from ..report.page import Section, overview, page
from ..report.tables import summary_tables
from .quantities import grid_of
from .result import InputEstimate
from .weights import OFFSETS

_MOST_SUBJECTS, _MOST_SWEPT = 24, 12
_BANDS = {
    "mcmc": "The line is the posterior mean, and the band holds the curve at each time with 95% probability, by MCMC.",
    "quadratic": "The line is the MAP, and the band is a 95% pointwise one from the quadratic approximation there.",
    "bootstrap": "The line is the MAP, and the band holds 95% of the bootstrap's replicates at each time.",
    "none": "The line is the MAP.",
}


def _from_zero(*values: np.ndarray) -> tuple[float, float]:
    low, high = view_of(*values)
    return (0.0, high) if min(np.nanmin(it) for it in values) >= 0 and low < high / 2 else (low, high)


def subject_charts(result: InputEstimate) -> list[Chart]:
    """For each subject its inputs, their integrals, and its observed outputs."""
    subjects, problem = shown_subjects(result.status, _MOST_SUBJECTS), result.maximiser.problem
    if not len(subjects):
        return []
    inputs, bands, charts = result.inputs(subjects=subjects), result.bands(subjects=subjects), []
    for i, who in zip(subjects, result.ids[subjects]):
        for label, rows in inputs[inputs["id"] == who].groupby("input", sort=False):
            for title, names in (
                (label, ("estimate", "lower", "upper")),
                (f"cumulative {label}", ("cumulative", "cumulative_lower", "cumulative_upper")),
            ):
                time, (line, lower, upper) = rows["time"].to_numpy(), (rows[name].to_numpy() for name in names)
                layers = [Layer("band", time, lower, ACCENT, 0.22, upper), Layer("line", time, line, ACCENT)]
                # A band that runs wild where there are no data must not flatten the curve.
                reach = np.ptp(line) + 0.1 * abs(line).max()
                view = _from_zero(
                    line,
                    *(
                        np.nan_to_num(it, nan=line[0]).clip(line.min() - reach, line.max() + reach)
                        for it in (lower, upper)
                    ),
                )
                charts.append(Chart(f"{named(who)}: {title}", "time", title, layers, view_of(time), view))
        charts += curve_charts(bands, problem.data, result.observe, problem.study.measured, np.array([i]))
    return charts


def weight_charts(result: InputEstimate) -> list[Chart]:
    """The MAP at a tenth of the chosen weight and at ten times it; and how the total and each criterion move."""
    charts, table, chosen = [], result.sweep(), int(np.argmin(abs(OFFSETS)))
    subjects = shown_subjects(result.status, _MOST_SWEPT)
    for j, swept in result.sweeps.items():
        piece = result.maximiser.problem.pieces[j]
        for i in subjects[piece.present()[subjects]]:
            window, who = piece.windows[i], result.ids[i]
            assert window is not None
            time = window.begin + window.length * (at := grid_of(window))
            curves = result.quantities.values(j, i, swept.point[i, [chosen - 2, chosen + 2, chosen]], at)
            legend = ("weight ÷ 10", SERIES[2]), ("weight × 10", CURVE), ("chosen", ACCENT)
            layers = [Layer("line", time, curve, colour) for curve, (_, colour) in zip(curves, legend)]
            view = _from_zero(curves.clip(None, 2 * abs(curves[2]).max()))
            charts.append(
                Chart(f"{named(who)}: {piece.label}", "time", piece.label, layers, view_of(time), view, legend=legend)
            )
            rows = table[(table["id"] == who) & (table["input"] == piece.label)]
            rule = piece.setting.weight if piece.setting.weight in rows else "marginal"
            weight = np.exp(swept.log_weight[i, chosen]) * piece.unit_of_weight(result.maximiser.problem.levels()[j])[i]
            x, y, names = rows["weight"].to_numpy(), rows[rule].to_numpy(), ("weight", f"{rule} criterion")
            y = y - np.nanmin(y)
            view = view_of(y.clip(None, 20))
            layers = [
                Layer("guide", np.full(2, weight), np.array(view), GUIDE),
                Layer("line", x, y, INK),
                Layer("points", x, y, INK),
            ]
            if rule == "l-curve":
                x, y, names = (
                    rows["squares"].to_numpy(),
                    rows["roughness"].to_numpy(),
                    ("squared residuals", "roughness"),
                )
                here = abs(np.log(rows["weight"].to_numpy() / weight)) < 1e-6
                layers, view = (
                    [Layer("line", x, y, INK), Layer("points", x[here], y[here], ACCENT)],
                    view_of(y, log=True),
                )
            charts.append(
                Chart(
                    f"{named(who)}: choosing the weight",
                    *names,
                    layers,
                    view_of(x, log=True),
                    view,
                    True,
                    rule == "l-curve",
                )
            )
    return charts


def total_charts(result: InputEstimate) -> list[Chart]:
    subjects, charts = shown_subjects(result.status, 32), []
    for name, draws in result.draws.items():
        rows = (
            [it[np.isfinite(it)] for it in draws[subjects]] if name.startswith(("total(", "bioavailability(")) else []
        )
        if rows := [it for it in rows if len(it)]:
            charts.append(density_chart(name, np.array([it[: min(map(len, rows))] for it in rows])))
    return charts


def page_of(result: InputEstimate) -> str:
    estimates = result.to_frame()
    text = f"{_BANDS[result.uncertainty]} In an output's chart, the light band should hold 95% of new observations."
    sections = [
        Section("Inputs and fitted curves", text, subject_charts(result)),
        Section(
            "Totals", "How much of each input there was in all, for each subject.", total_charts(result), estimates
        ),
    ]
    if result.sweeps:
        text = (
            "The MAP at the chosen weight, and with ten times more or less smoothing. What all three show is in the "
            "data; the rest is the prior's. Beside it is the criterion, least where it is best."
        )
        sections.append(Section("How much the weight matters", text, weight_charts(result), result.sweep()))
    if result.posterior:
        sections += [it for it in chain_sections(result.posterior) if it.title in ("Traces", "Sampler")]
    if equations := getattr(result.model, "equations", None):
        sections.append(Section("Model", "", code=equations.text.strip()))
    opening = overview(result.heading(), result.warnings, summary_tables(estimates))
    return page(f"Inputs estimated from {Path(result.data.layout.source).name}", opening, sections)
