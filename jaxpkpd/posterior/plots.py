"""What the charts and the report of a posterior show. A large study is represented by a choice of its subjects."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..data.dataset import Data
from ..errors import listed
from ..individual.plots import curve_chart
from ..individual.result import observed_values
from ..objective.observation import Observation
from ..report.charts import ACCENT, CURVE, INK, SERIES, Chart, Layer, view_of
from ..report.page import Section, overview, page
from ..report.tables import summary_tables
from ..status import Status, failed
from .priors import LINEAR_DF, LINEAR_SCALE, LOG_SD
from .result import Posterior

BANDS = (
    "The line is the median, and the dark band holds the curve with 95% probability. The light one should hold 95% "
    "of new observations."
)
_MOST_PANELS, _MOST_PARAMETERS, _MOST_PAIRS, _MOST_DENSITIES = 48, 16, 12, 32


def shown_subjects(status: np.ndarray, most: int) -> np.ndarray:
    """Those with draws: first some whose status is not ok, then others evenly spread."""
    sound = np.flatnonzero(~failed(status))
    if len(sound) <= most:
        return sound
    flagged = sound[status[sound] != Status.OK][: most // 4]
    others = np.setdiff1d(sound, flagged)
    return np.r_[flagged, others[np.linspace(0, len(others) - 1, most - len(flagged)).astype(int)]]


def named(subject: str) -> str:
    """For a title, which has little room."""
    return subject if len(subject) > 8 else f"Subject {subject}"


def _on_own_scale(values: np.ndarray) -> tuple[np.ndarray, bool]:
    low, high = np.quantile(values, [0.005, 0.995])
    log = bool(values.min() > 0 and high > 5 * low)
    return np.log(values) if log else values, log


def curve_charts(
    bands: pd.DataFrame, data: Data, observe: Mapping[str, Observation], measured: Any, subjects: np.ndarray
) -> list[Chart]:
    curves, ids = bands.groupby(["id", "output"], sort=False), data.ids
    outputs = list(zip(observe.items(), measured, observed_values(measured, observe.values())))
    return [
        curve_chart(
            f"{named(ids[i])}: {name}",
            name,
            error,
            curves.get_group((ids[i], name)),
            data.time[i][present],
            observed[i][present],
            np.zeros(present.sum(), bool) if it.censoring is None else it.censoring[i][present] != 0,
        )
        for i in subjects
        for (name, error), it, observed in outputs
        if (present := ~np.isnan(observed[i])).any()
    ]


def band_charts(posterior: Posterior) -> list[Chart]:
    if (source := posterior.predictive) is None or failed(posterior.status).all():
        return []
    subjects = shown_subjects(posterior.status, _MOST_PANELS // len(source.observe))
    return curve_charts(
        source.bands(subjects, None, 0.95), source.data, source.observe, source.study.measured, subjects
    )


def _varying(posterior: Posterior, subject: int) -> np.ndarray:
    values = posterior.values[subject]
    return np.flatnonzero(np.isfinite(values).all(axis=(0, 1)) & (np.ptp(values, axis=(0, 1)) > 0))[:_MOST_PARAMETERS]


def density(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A kernel estimate on a grid over the middle of the draws. It is scaled up where the kernel overhangs them."""
    low, first, third, high = np.quantile(values, [0.001, 0.25, 0.75, 0.999])
    width = 1.1 * min(values.std(), (third - first) / 1.34 or np.inf) * values.size**-0.2
    grid, counts, edges = np.linspace(low, high, 60), *np.histogram(values, 240, (low, high))
    kernel = np.exp(-(((grid[:, None] - (edges[1:] + edges[:-1])[None] / 2) / width) ** 2) / 2)
    return grid, kernel @ counts / np.maximum(kernel.sum(axis=1), 1e-300) / (values.size * (edges[1] - edges[0]))


def density_chart(label: str, values: np.ndarray) -> Chart:
    """A line for each row of `values`."""
    values, log = _on_own_scale(values)
    curves = [(np.exp(x) if log else x, y) for x, y in (density(it.ravel()) for it in values if np.ptp(it) > 0)]
    layers = [Layer("line", x, y, CURVE, 1.0 if len(curves) == 1 else 0.5) for x, y in curves]
    if len(curves) == 1:
        layers.insert(0, Layer("band", curves[0][0], 0 * curves[0][1], CURVE, 0.15, curves[0][1]))
    top = 1.05 * max((y.max() for _, y in curves), default=1.0)
    view = view_of(*(x for x, _ in curves), log=log) if curves else view_of(values)
    return Chart(label, label, "density of the logarithm" if log else "density", layers, view, (0, top), log_x=log)


def density_charts(posterior: Posterior) -> list[Chart]:
    subjects, labels = shown_subjects(posterior.status, _MOST_DENSITIES), posterior.entries.labels()
    return [
        density_chart(labels[j], posterior.values[subjects[:1] if posterior.common[j] else subjects, ..., j])
        for j in (_varying(posterior, subjects[0]) if len(subjects) else ())
    ]


def trace_charts(posterior: Posterior, subject: int) -> list[Chart]:
    charts, labels, count = [], posterior.entries.labels(), posterior.values.shape[2]
    kept = np.arange(0, count, 1 + count // 300)
    for j in _varying(posterior, subject):
        chains, (ess, _, rhat) = posterior.values[subject, :4, :, j][:, kept], posterior.mixing[subject, j]
        layers = [Layer("line", kept + 1, chain, colour, 0.5) for chain, colour in zip(chains, SERIES)]
        title, log = labels[j] + f": ESS {ess:,.0f}, R-hat {rhat:.3f}" * bool(ess > 0), _on_own_scale(chains)[1]
        charts.append(Chart(title, "draw", labels[j], layers, (0, count), view_of(chains, log=log), log_y=log))
    return charts


def pair_charts(posterior: Posterior, subject: int) -> list[Chart]:
    """The pairs that go together most."""
    labels, varying = posterior.entries.labels(), _varying(posterior, subject)
    values = posterior.values[subject].reshape(-1, len(labels))
    divergent = posterior.groups.divergent[0 if posterior.joint else subject].ravel()
    ranks: Any = np.corrcoef(np.argsort(np.argsort(values[:, varying], axis=0), axis=0).T) if len(varying) > 1 else None
    pairs = sorted(itertools.combinations(range(len(varying)), 2), key=lambda it: -abs(ranks[it]))
    charts, kept = [], slice(None, None, 1 + len(values) // 700)
    for a, b in pairs[:_MOST_PAIRS]:
        (x, y), (across, up) = values[:, varying[[a, b]]].T, (labels[j] for j in varying[[a, b]])
        log_x, log_y = (_on_own_scale(it)[1] for it in (x, y))
        layers = [
            Layer("points", x[kept], y[kept], INK, 0.3),
            Layer("rings", x[divergent][:99], y[divergent][:99], ACCENT),
        ]
        views = view_of(x, log=log_x), view_of(y, log=log_y)
        charts.append(Chart(f"{up} against {across}: {ranks[a, b]:.2f}", across, up, layers, *views, log_x, log_y))
    return charts


def chain_sections(posterior: Posterior) -> list[Section]:
    """Densities, and the traces and pairs of the subject that mixed worst."""
    if failed(posterior.status).all():
        return []
    ess = np.nan_to_num(posterior.mixing[..., 0], nan=np.inf).min(axis=1)
    worst = int(np.nanargmin(np.where(failed(posterior.status), np.nan, np.minimum(ess, 1e300))))
    whose = f" These are of {posterior.unit} {posterior.ids[worst]}, whose ESS is least." * (
        len(ess) > 1 and not posterior.common.all()
    )
    lines = f" There is a line for each {posterior.unit}, up to {_MOST_DENSITIES}." * bool(whose)
    pairs = "The parameters that go together most, with their rank correlation. A ring marks a divergent transition."
    return [
        Section(
            "Densities", f"The posterior of each parameter.{lines}", density_charts(posterior), posterior.to_frame()
        ),
        Section(
            "Traces",
            f"Each colour is a chain. They should overlap, and look like noise.{whose}",
            trace_charts(posterior, worst),
            posterior.diagnostics(),
        ),
        *([Section("Pairs", pairs + whose, charts)] if (charts := pair_charts(posterior, worst)) else []),
        Section("Sampler", "What the sampler did after its warm-up, and why it ended.", folded=posterior.runs()),
    ]


def page_of(posterior: Posterior) -> str:
    sections, source = chain_sections(posterior), posterior.predictive
    if charts := band_charts(posterior):
        text = BANDS
        sections.insert(0, Section("Data and posterior curves", text, charts))
    if posterior.defaulted:
        text = (
            f"{listed(posterior.defaulted, 50)}: no prior was given. A positive parameter is then log-normal around "
            f"its starting value, with an SD of {LOG_SD:g} on the log scale; one between two bounds is uniform if "
            "the lower is 0 or less; "
            f"any other follows Student's t with {LINEAR_DF:g} degrees of freedom around its starting value, with "
            f"{LINEAR_SCALE:g} times that value, or {LINEAR_SCALE:g} if it is 0, as its scale."
        )
        if any(label.startswith(("omega", "correlation(")) for label in posterior.defaulted):
            text += " An omega is half-t with 4 degrees of freedom and a scale of 1; a block's correlations are LKJ(2)."
        sections.append(Section("Default priors", text))
    if source and (equations := getattr(source.model, "equations", None)):
        sections.append(Section("Model", "", code=equations.text.strip()))
    title = f"Posterior from {Path(source.data.layout.source).name}" if source else "Posterior"
    return page(
        title, overview(posterior.heading(), posterior.warnings, summary_tables(posterior.to_frame())), sections
    )
