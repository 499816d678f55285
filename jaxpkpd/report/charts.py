"""Charts as plain descriptions, which `svg` draws for a page and `figure` for matplotlib."""

from typing import Any, NamedTuple

INK, CURVE, ACCENT, GUIDE = "#1f2933", "#1c64b4", "#d9480f", "#9aa5b1"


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
