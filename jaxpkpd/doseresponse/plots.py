"""The charts of a dose-response fit. A screen is shown by its distributions and a choice of its curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..batch.task import take
from ..errors import InputError, suggest
from ..report.charts import ACCENT, CURVE, GUIDE, INK, SERIES, Chart, Layer, view_of
from .analysis import Analysis
from .derived import covariance, derive
from .findings import MESSAGES, Finding, has_fit
from .rows import Rows

MOST_PANELS, _MOST_POINTS, _GRID = 24, 3000, 160
_CONTROL_GAP = 0.18  # how far left of the lowest dose the controls stand, as a share of the range


def _evenly(items: np.ndarray, most: int) -> np.ndarray:
    return items if len(items) <= most else items[np.linspace(0, len(items) - 1, most).astype(int)]


def chosen_curves(rows: Rows, ids: str | Sequence[str] | None) -> np.ndarray:
    """Those named, or all; from a screen, some from the most potent to the least, then two of each finding."""
    known = rows.analysis.ids
    if ids is not None:
        names = [str(name) for name in ([ids] if isinstance(ids, str | int) else ids)]
        if (found := pd.Index(known).get_indexer(names)).min(initial=0) < 0 or not names:
            name = names[found.argmin()] if names else ""
            raise InputError(f'there is no curve "{name}"{suggest(name, known[:1000])}')
        return found
    if len(known) <= MOST_PANELS:
        return np.arange(len(known))
    row = rows["ED50"]
    flagged = [_evenly(np.flatnonzero(row.finding == it), 2) for it in np.unique(row.finding) if it and has_fit(it)]
    sound = np.flatnonzero(row.finding == Finding.OK)
    sound = _evenly(sound[np.argsort(row.estimate[sound])], MOST_PANELS - sum(map(len, flagged)))
    return np.concatenate([sound, *flagged])


def _band(rows: Rows, k: int, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """The curve, and its confidence limits by the delta method; for a probability, on the scale of its logit."""
    fitted, curve = take(rows.fitted, np.full(len(x), k)), rows.curve
    found = derive(curve, fitted, lambda shape: curve.response(shape, fitted.sign, x)[0])
    mean, half = found.value, rows.t[k] * np.sqrt(covariance(fitted, found, found))
    half = half if rows.fitted.finding[k] in (Finding.OK, Finding.WEAK, Finding.PENALISED) else half * np.nan
    if not rows.analysis.is_quantal:
        return mean, mean - half, mean + half
    odds = np.exp(np.where(half == 0, 0.0, np.minimum(half / (mean * (1 - mean)), 50)))
    return mean, mean / (mean + (1 - mean) * odds), mean / (mean + (1 - mean) / odds)


def _observed(analysis: Analysis, k: int) -> tuple[np.ndarray, np.ndarray]:
    assays = analysis.assays
    rows = _evenly(assays.rows_of(np.array([k])), _MOST_POINTS)
    return assays.x[rows], assays.y[rows] / (1 if assays.total is None else assays.total[rows])


def _axis(analysis: Analysis, x: np.ndarray) -> tuple[np.ndarray, float]:
    """A grid over these doses, and where the controls go."""
    treated = x[x > -np.inf]
    low, high = (treated.min(), treated.max()) if len(treated) else (0.0, 0.0)
    width = high - low or 1.0
    return np.linspace(low - 0.04 * width, high + 0.04 * width, _GRID), low - _CONTROL_GAP * width


def _chart(
    analysis: Analysis, title: str, layers: list[Layer], has_controls: bool, usual: Any = (), legend: Any = ()
) -> Chart:
    experiment, log = analysis.experiment, analysis.curve.log_dose
    x_label = ("dose" if analysis.settings.already_log else experiment.dose_name) + " (rings: controls)" * has_controls
    y_label = f"{experiment.response_name}, as a proportion" if analysis.is_quantal else experiment.response_name
    drawn = [it for it in layers if it.kind not in ("band", "guide")]
    heights = (-0.04, 1.04) if analysis.is_quantal else view_of(*(it.y for it in drawn if it.kind != "line"), usual)
    return Chart(
        title, x_label, y_label, layers, view_of(*(it.x for it in drawn), log=log), heights, log, legend=legend
    )


def _data_layers(analysis: Analysis, x: np.ndarray, y: np.ndarray, left: float, colour: str) -> list[Layer]:
    controls = x == -np.inf
    rings = Layer("rings", np.full(controls.sum(), analysis.as_dose(left)), y[controls], colour)
    return [Layer("points", analysis.as_dose(x[~controls]), y[~controls], colour, 0.85), rings]


def curve_charts(rows: Rows, curves: np.ndarray) -> list[Chart]:
    analysis, charts, ed50 = rows.analysis, [], rows["ED50"]
    # In a screen, noise should look like noise beside the real effects, unless each curve has a scale of its own.
    low, high = (
        np.nanquantile(_evenly(analysis.assays.y, 10**5), [0.02, 0.98]) if len(analysis.ids) > MOST_PANELS else (0, 0)
    )
    for k in curves:
        x, y = _observed(analysis, k)
        grid, left = _axis(analysis, x)
        (mean, lower, upper), dose = _band(rows, k, grid), analysis.as_dose(grid)
        layers = [Layer("band", dose, lower, CURVE, 0.2, upper), Layer("line", dose, mean, CURVE)]
        if ed50.finding[k] == Finding.OK:
            middle = np.interp(ed50.estimate[k], dose, mean)
            limits = np.clip([ed50.lower[k], ed50.upper[k]], dose[0], dose[-1])
            layers += [
                Layer("line", limits, np.full(2, middle), ACCENT),
                Layer("points", ed50.estimate[k : k + 1], middle[None], ACCENT),
            ]
        verdict = MESSAGES[ed50.finding[k]].split(":")[0].replace("outside the tested", "out of")
        title = ": ".join(filter(None, (analysis.ids[k], verdict.replace("ok", f"ED50 {ed50.estimate[k]:.3g}"))))
        usual = (low, high) if np.ptp(y) > (high - low) / 50 and low <= np.median(y) <= 2 * high - low else ()
        layers += _data_layers(analysis, x, y, left, INK)
        charts.append(_chart(analysis, title, layers, bool(np.isinf(x).any()), usual))
    return charts


def overlay_chart(rows: Rows) -> list[Chart]:
    """A few curves in one chart."""
    analysis, layers = rows.analysis, []
    if not 1 < len(analysis.ids) <= len(SERIES):
        return []
    _, left = _axis(analysis, analysis.assays.x)
    for k, colour in enumerate(SERIES[: len(analysis.ids)]):
        x, y = _observed(analysis, k)
        grid, _ = _axis(analysis, x)
        layers += [
            Layer("line", analysis.as_dose(grid), _band(rows, k, grid)[0], colour),
            *_data_layers(analysis, x, y, left, colour),
        ]
    return [
        _chart(
            analysis, "All groups", layers, not analysis.assays.treated.all(), legend=tuple(zip(analysis.ids, SERIES))
        )
    ]


def screen_charts(rows: Rows) -> list[Chart]:
    """Potency against steepness and against effect, and how the ED50s are distributed."""
    ed50, log = rows["ED50"], rows.curve.log_dose
    if not len(sound := np.flatnonzero(ed50.finding == Finding.OK)):
        return []
    ranked = np.sort(ed50.estimate[sound])
    ranks, shown = _evenly(np.arange(len(ranked)), 200), _evenly(sound, _MOST_POINTS)
    view, count = view_of(ranked, log=log), Layer("line", ranked[ranks], ranks + 1.0, CURVE)
    charts = [Chart("Curves with an ED50 up to", "ED50", "curves", [count], view, view_of(0, len(ranked)), log)]
    others = {"slope": rows["slope"].estimate} if rows.analysis.is_quantal else {"hill": rows["hill"].estimate}
    if not rows.analysis.is_quantal:
        others |= {"top − bottom": rows["top"].estimate - rows["bottom"].estimate, "AUC": rows["AUC"].estimate}
    for name, values in others.items():
        dots = Layer("points", ed50.estimate[shown], values[shown], CURVE, 0.7 if len(shown) < 500 else 0.3)
        charts.append(
            Chart(f"{name} against ED50", "ED50", name, [dots], view, view_of(np.quantile(dots.y, [0.01, 0.99])), log)
        )
    return charts


def estimator_charts(table: pd.DataFrame, level: float) -> list[Chart]:
    """Against the size, or against the noise if there is one size; a row of charts for each parameter."""
    along, other = ("noise", "size") if table["size"].nunique() == 1 < table["noise"].nunique() else ("size", "noise")
    colours, charts = dict(zip(table["estimator"].unique(), SERIES)), []
    measures = {"bias": 0.0, "mse": None, "coverage": level, "estimable": None}
    for (value, parameter), part in table.groupby([other, "parameter"], sort=False):
        log_x = along == "size" and part[along].max() > 4 * part[along].min()
        view, which = view_of(part[along], log=log_x), f", {other} {value:g}" * (table[other].nunique() > 1)
        for measure, aim in measures.items():
            layers = [] if aim is None else [Layer("guide", np.array(view), np.full(2, aim), GUIDE)]
            for name, own in part.sort_values(along).groupby("estimator", sort=False):
                layers += [
                    Layer(kind, own[along].to_numpy(), own[measure].to_numpy(), colours[name])
                    for kind in ("line", "points")
                ]
            log_y = bool(measure == "mse" and part[measure].min() > 0)
            heights = view_of(*(it.y for it in layers), *[[0.9, 1.0]] * (measure == "estimable"), log=log_y)
            label = {"mse": "mean squared error", "estimable": "share with an estimate"}.get(measure, measure)
            x_label = "number at each dose" if along == "size" else "noise SD"
            legend = tuple(colours.items())
            charts.append(Chart(f"{parameter}{which}", x_label, label, layers, view, heights, log_x, log_y, legend))
    return charts
