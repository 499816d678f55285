"""Functions of a fitted curve, with their errors by the delta method and by Fieller's theorem."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .assays import Assays
from .curve import Curve, Shape
from .fitted import Fitted

_NUDGE = 1e-5  # in standard errors
_EDGES = np.array([-np.inf, -12, -3, 3, 12, np.inf])  # of η, for the pieces of an integral
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


class Derived(NamedTuple):
    value: np.ndarray
    slopes: np.ndarray  # (curves, coordinates)


def derive(curve: Curve, fitted: Fitted, function: Callable[[Shape], np.ndarray]) -> Derived:
    """By central differences, which cost no compiling."""
    point, anchor = list(fitted.point.T), fitted.setup.anchor
    errors = np.sqrt(np.einsum("kii->ik", fitted.spread.covariance))
    slopes = np.zeros(fitted.point.shape)
    for j, (error, name) in enumerate(zip(errors, curve.coordinates)):
        size = abs(point[j]) if name in ("slope", "bottom", "top", "hormesis") else 1.0
        step = np.maximum(
            _NUDGE * (np.fmin(error, 1) if curve.scales()[j] else np.fmin(error, size + error / 1e3)), 1e-7 * size
        )
        above, below = (
            function(curve.shape([*point[:j], point[j] + it, *point[j + 1 :]], anchor)) for it in (step, -step)
        )
        slopes[:, j] = np.where(error == 0, 0.0, (above - below) / (2 * step))
    return Derived(function(curve.shape(point, anchor)), slopes)


def covariance(fitted: Fitted, one: Derived, other: Derived) -> np.ndarray:
    return np.einsum("ki,ki->k", np.einsum("kij,kj->ki", fitted.spread.covariance, other.slopes), one.slopes)


def fieller(
    variance: np.ndarray, with_slope: np.ndarray, slope: np.ndarray, slope_variance: np.ndarray, t: np.ndarray
) -> np.ndarray:
    """How far the limits of a ratio are from it, given its variance and covariance with the denominator b.

    They are the δ with b²δ² = t² (b² var − 2 b δ cov + δ² var b), and are infinite unless g = t² var b / b² < 1.
    """
    g, lean = t * t * slope_variance / slope**2, t * t * with_slope / slope
    half = np.sqrt(lean**2 + (1 - g) * t * t * variance)
    return np.where(g >= 1, np.array([[-np.inf], [np.inf]]), np.stack([-lean - half, -lean + half]) / (1 - g))


def reaching(curve: Curve, shape: Shape, sign: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    """The x at which the response has come this share of the way from its zero-dose plateau to the other."""
    x = curve.position(shape, sign, share)
    if shape.hormesis is None:
        return x
    first, last = np.where(sign > 0, shape.bottom, shape.top), np.where(sign > 0, shape.top, shape.bottom)
    low, high = x - 60, x + 60  # after its bump the curve passes each level once

    def arrived(x: np.ndarray) -> np.ndarray:
        return (curve.response(shape, sign, x)[0] - first) / (last - first) > share

    reached = arrived(high) & ~arrived(low)
    for _ in range(56):
        middle = (low + high) / 2
        low, high = np.where(there := arrived(middle), low, middle), np.where(there, middle, high)
    return np.where(reached, low, np.nan)


def mean_response(curve: Curve, shape: Shape, sign: np.ndarray, assays: Assays) -> np.ndarray:
    """The area under the curve from the lowest dose to the highest, over the width of that range."""
    low, high = assays.lowest, assays.highest
    if curve.link_name == "logit" and shape.asymmetry is None and shape.hormesis is None:
        first, last = (np.logaddexp(0, curve.eta(shape, x)) for x in (low, high))
        return shape.bottom + (shape.top - shape.bottom) * (last - first) / (shape.slope * (high - low))
    edges = np.clip(shape.location + _EDGES[:, None] / abs(shape.slope) - shape.offset / shape.slope, low, high)
    area, stacked = np.zeros(len(low)), jax.tree.map(lambda it: it[None], shape)
    for start, end in itertools.pairwise(edges):
        x = start + (end - start) * (_NODES[:, None] + 1) / 2
        area += _WEIGHTS @ curve.response(stacked, sign, x)[0] * (end - start) / 2
    return area / (high - low)
