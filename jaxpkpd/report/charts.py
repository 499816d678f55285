"""Charts as plain descriptions, which `svg` draws for a page and `figure` for matplotlib."""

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
