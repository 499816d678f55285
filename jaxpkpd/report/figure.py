"""Charts as a matplotlib figure."""

import math
from collections.abc import Sequence
from typing import Any

from .charts import Chart, ticks_of

_PLAIN_TEXT: dict[str, Any] = {"fontsize": 10, "parse_math": False}  # an ID may hold a $
_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.4},
    "guide": {"linewidth": 1, "linestyle": "--"},
    "points": {"linestyle": "", "marker": "o", "markersize": 3.5, "markeredgewidth": 0},
    "rings": {"linestyle": "", "marker": "o", "markersize": 4, "fillstyle": "none"},
}


def to_figure(charts: Sequence[Chart]) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("plot() needs matplotlib: pip install matplotlib. report() needs nothing more.") from None
    columns = min(len(charts), 4 if len(charts) <= 24 else 6)
    rows = math.ceil(len(charts) / columns)
    figure = pyplot.figure(figsize=(3.2 * columns, 2.5 * rows), layout="constrained")
    for position, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, position)
        for layer in chart.layers:
            if layer.kind == "band":
                axes.fill_between(layer.x, layer.y, layer.top, color=layer.colour, alpha=layer.opacity, linewidth=0)
            else:
                axes.plot(layer.x, layer.y, color=layer.colour, alpha=layer.opacity, **_STYLES[layer.kind])
        if chart.legend:
            lines = [axes.plot([], [], color=colour)[0] for _, colour in chart.legend]
            names = [name.replace("$", r"\$") for name, _ in chart.legend]
            axes.legend(lines, names, fontsize=7, frameon=False, handlelength=1)
        scales = ("log" if log else "linear" for log in (chart.log_x, chart.log_y))
        axes.set(xscale=next(scales), yscale=next(scales), xlim=chart.x_range, ylim=chart.y_range)
        for axis, limits, log in (axes.xaxis, chart.x_range, chart.log_x), (axes.yaxis, chart.y_range, chart.log_y):
            if log:  # matplotlib's own labels, such as 4 × 10⁻¹, run into each other on a small chart
                axis.set_ticks(ticks_of(*limits, log))
                axis.set_major_formatter("{x:.6g}")
                axis.set_minor_formatter("")
        axes.set_title(chart.title, **_PLAIN_TEXT)
        axes.set_xlabel(chart.x_label, **_PLAIN_TEXT)
        axes.set_ylabel(chart.y_label, **_PLAIN_TEXT)
    return figure
