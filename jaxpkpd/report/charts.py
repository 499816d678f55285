"""Charts as plain descriptions, which `svg` draws for a page and `figure` for matplotlib."""

import math
from typing import Any, NamedTuple

import numpy as np

INK, CURVE, ACCENT, GUIDE = "#1f2933", "#1c64b4", "#d9480f", "#9aa5b1"
SERIES = (CURVE, ACCENT, "#2b8a3e", "#862e9c", INK, "#0c8599", "#c99700", "#d6336c")  # for lines that a legend names


class Layer(NamedTuple):
    kind: str  # "line", "points", "rings", "band" from `y` to `top`, or "guide", a dashed line
    x: Any
    y: Any
    colour: str = INK
    opacity: float = 1.0
    top: Any = None


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    layers: list[Layer]
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    log_x: bool = False
    log_y: bool = False
    legend: tuple[tuple[str, str], ...] = ()  # names and their colours


def view_of(*arrays: Any, log: bool = False) -> tuple[float, float]:
    """Limits with a margin."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(float)
    values = values[np.isfinite(values) & ((values > 0) | (not log))]
    values = (np.log(values) if log else values) if len(values) else np.zeros(1)
    margin = 0.05 * np.ptp(values) if np.ptp(values) > 1e-9 * abs(values).max() else 0.1 * abs(values[0]) or 1.0
    low, high = values.min() - margin, values.max() + margin
    return (float(np.exp(low)), float(np.exp(high))) if log else (float(low), float(high))


def ticks_of(low: float, high: float, log: bool) -> np.ndarray:
    """Round values, few enough to label a small axis."""
    if log and high / low > 4:
        decades = math.log10(high / low)
        powers = 10.0 ** np.arange(math.floor(math.log10(low)), math.log10(high) + 1, math.ceil(decades / 5))
        ticks = np.outer(powers, [1] if decades > 2.2 else [1, 3] if decades > 1.3 else [1, 2, 5]).ravel()
    else:
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = power * next(k for k in (1, 2, 5, 10) if (high - low) / (power * k) <= 5.5)
        ticks = np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step
    return ticks[(ticks >= low) & (ticks <= high)]
