"""A chart as inline SVG. It takes a millisecond, where importing and driving a plotting library takes seconds."""

import html
import math
from collections.abc import Callable

import numpy as np

from .charts import Chart, Layer, ticks_of

_WIDTH, _HEIGHT = 300, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 290, 24, 182
CHART_STYLE = """
.chart text { font-size: 10.5px; fill: #52606d; text-anchor: middle } .chart .end { text-anchor: end }
.chart .title { font-size: 11.5px; font-weight: 600; fill: #1f2933 }
.grid { stroke: #eef0f3 } .frame { fill: none; stroke: #cbd2d9 }
.line, .guide { fill: none; stroke-width: 1.5; stroke-linejoin: round }
.guide { stroke-width: 1; stroke-dasharray: 4 3 }
"""
Scale = Callable[[np.ndarray], np.ndarray]


def _scale(bounds: tuple[float, float], log: bool, first: int, last: int) -> Scale:
    def position(values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            low, high, values = (
                np.log(np.maximum(it, 0)) if log else np.asarray(it, float) for it in (*bounds, values)
            )
            return np.clip(first + (values - low) / (high - low) * (last - first), -1000, 1000)

    return position


def _layer(layer: Layer, across: Scale, up: Scale) -> str:
    x, y = across(layer.x), up(layer.y)
    top = y if layer.top is None else up(layer.top)
    drawn, paint = (
        ~np.isnan(x + y + top),
        f'"{layer.colour}" fill-opacity="{layer.opacity:g}" stroke-opacity="{layer.opacity:g}"',
    )
    if layer.kind in ("points", "rings"):
        radius = 2.6 if drawn.sum() < 200 else 1.6
        dots = "".join(f'<circle cx="{a:.1f}" cy="{b:.1f}" r="{radius}"/>' for a, b in zip(x[drawn], y[drawn]))
        return f"<g fill={paint}>{dots}</g>" if layer.kind == "points" else f'<g fill="none" stroke={paint}>{dots}</g>'
    path = ""
    for run in np.split(np.arange(len(x)), np.flatnonzero(~drawn)):  # a NaN breaks the line
        if len(run := run[drawn[run]]):
            corners = [*zip(x[run], y[run]), *(zip(x[run][::-1], top[run][::-1]) if layer.kind == "band" else ())]
            path += "M" + " ".join(f"{a:.1f},{b:.1f}" for a, b in corners)
    if layer.kind == "band":
        return f'<path d="{path}" fill={paint}/>'
    return f'<path d="{path}" class="{layer.kind}" stroke={paint}/>'


def to_svg(chart: Chart) -> str:
    across, up = _scale(chart.x_range, chart.log_x, _LEFT, _RIGHT), _scale(chart.y_range, chart.log_y, _BOTTOM, _TOP)
    area = f'x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP}"'
    title, x_label, y_label = (html.escape(it if len(it) <= 42 else it[:41] + "…") for it in chart[:3])
    parts = [f"<title>{html.escape(chart.title)}</title>"]
    for tick, x in zip(ticks := ticks_of(*chart.x_range, chart.log_x), across(ticks)):
        parts.append(
            f'<path class="grid" d="M{x:.1f},{_TOP}V{_BOTTOM}"/><text x="{x:.1f}" y="{_BOTTOM + 14}">{tick:.6g}</text>'
        )
    for tick, y in zip(ticks := ticks_of(*chart.y_range, chart.log_y), up(ticks)):
        parts.append(
            f'<path class="grid" d="M{_LEFT},{y:.1f}H{_RIGHT}"/>'
            f'<text class="end" x="{_LEFT - 4}" y="{y + 3.5:.1f}">{tick:.6g}</text>'
        )
    layers, middle = "".join(_layer(layer, across, up) for layer in chart.layers), (_LEFT + _RIGHT) // 2
    parts += [
        f'<svg {area} viewBox="{_LEFT} {_TOP} {_RIGHT - _LEFT} {_BOTTOM - _TOP}">{layers}</svg>',
        f'<rect class="frame" {area}/>',
        f'<text class="title" x="{middle}" y="16">{title}</text><text x="{middle}" y="{_HEIGHT - 8}">{x_label}</text>',
        f'<text transform="translate(12,{(_TOP + _BOTTOM) // 2}) rotate(-90)">{y_label}</text>',
    ]
    for i, (name, colour) in enumerate(chart.legend):  # under the chart, three in a line
        x, y, text = 24 + 92 * (i % 3), _HEIGHT + 8 + 13 * (i // 3), name if len(name) <= 14 else name[:13] + "…"
        parts.append(f'<path class="line" d="M{x},{y - 3.5}h10" stroke="{colour}"/>')
        parts.append(f'<text x="{x + 13}" y="{y}" style="text-anchor:start">{html.escape(text)}</text>')
    height = _HEIGHT + 13 * math.ceil(len(chart.legend) / 3)
    return f'<svg class="chart" role="img" viewBox="0 0 {_WIDTH} {height}">{"".join(parts)}</svg>'
