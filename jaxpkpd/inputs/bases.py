"""Bases for an input, with their priors. Time runs from 0 to 1 here.

A basis is rotated so that its prior is diagonal: minus the log prior is λ/2 Σ roughness × coefficient². The
Karhunen-Loève basis is then just the smoothest few of a fine spline basis.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import linalg

from .settings import DERIVATIVES, KERNELS, PARAMETRIC, Input

_MOST_BY_DEFAULT = 60  # intervals, where the measurements set them
_GRADED = 40  # intervals for a parametric input


class Basis(NamedTuple):
    breakpoints: np.ndarray
    degree: int
    mixing: np.ndarray  # (B-splines, coefficients)
    roughness: np.ndarray  # 0 for an unpenalised term; for the entropy, the width that a coefficient stands for
    constant: np.ndarray  # the coefficients of the function 1
    variance: float = 1.0  # of a kernel; it is taken out of `roughness`

    def at(self, times: np.ndarray) -> np.ndarray:
        """(..., coefficients): each function's values."""
        return _splines(self.breakpoints, self.degree, times) @ self.mixing


def _splines(breakpoints: np.ndarray, degree: int, times: np.ndarray, derivative: int = 0) -> np.ndarray:
    from scipy.interpolate import BSpline  # slow to import

    knots = np.r_[[0.0] * degree, breakpoints, [1.0] * degree]
    return BSpline(knots, np.eye(len(knots) - degree - 1), degree)(times, derivative)


def quadrature(edges: np.ndarray, count: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's points and weights, (intervals, count)."""
    (points, weights), half = _gauss(count), np.diff(edges)[:, None] / 2
    return edges[:-1, None] + half * (1 + points), half * weights


_gauss = functools.cache(np.polynomial.legendre.leggauss)


def _breakpoints(setting: Input, measured: np.ndarray, begin: float, length: float) -> np.ndarray:
    if setting.basis in PARAMETRIC:  # it is followed by cubics, which must be short where it is steep
        return np.linspace(0, 1, _GRADED + 1) ** 3
    if setting.basis == "karhunen-loeve":
        return np.linspace(0, 1, 4 + 3 * (setting.size or 20) // 2)
    if setting.size:
        return np.linspace(0, 1, setting.size + 1)
    inner = np.unique((np.array(measured if setting.breakpoints is None else setting.breakpoints) - begin) / length)
    inner = inner[(inner > 1e-9) & (inner < 1 - 1e-9)]
    inner = inner[np.diff(inner, prepend=0) > 1e-9]
    if setting.breakpoints is None and len(inner) >= _MOST_BY_DEFAULT:
        inner = inner[np.linspace(0, len(inner) - 1, _MOST_BY_DEFAULT - 1).astype(int)]
    return np.r_[0.0, inner, 1.0]


def _differences(breakpoints: np.ndarray, order: int) -> np.ndarray:
    """D, such that |D c|² stands in for the integral of the squared derivative of steps."""
    places, rows = (breakpoints[1:] + breakpoints[:-1]) / 2, np.eye(len(breakpoints) - 1)
    for _ in range(order):
        gaps = np.diff(places)[:, None]
        places, rows = (places[1:] + places[:-1]) / 2, np.diff(rows, axis=0) / gaps
    return rows * np.sqrt(gaps)


@functools.lru_cache(maxsize=256)
def basis_for(setting: Input, measured: tuple[float, ...], begin: float, length: float) -> Basis:
    """For an input that begins at `begin`, lasts for `length`, and shows in measurements at these times."""
    breakpoints, degree = (
        _breakpoints(setting, np.array(measured), begin, length),
        setting.degree * (setting.basis != "steps"),
    )
    if setting.basis in PARAMETRIC:
        count = (setting.size or 2) * (2 if setting.basis == "exponentials" else 3)
        return Basis(breakpoints, 3, np.eye(0), np.zeros(count), np.zeros(count))
    points, weights = (it.ravel() for it in quadrature(breakpoints))
    weighted = _splines(breakpoints, degree, points) * np.sqrt(weights)[:, None]
    gram, count, variance = weighted.T @ weighted, weighted.shape[1], 1.0
    if setting.prior in ("entropy", "none"):
        return Basis(
            breakpoints, degree, np.eye(count), gram.sum(axis=1) * (setting.prior == "entropy"), np.ones(count)
        )
    orthonormal = linalg.solve_triangular(np.linalg.cholesky(gram).T, np.eye(count))
    if order := DERIVATIVES.get(setting.prior, 0):  # type: ignore[arg-type]
        slopes = _differences(breakpoints, order)
        if degree:
            slopes = _splines(breakpoints, degree, points, order) * np.sqrt(weights)[:, None]
        # Singular values keep the digits that eigenvalues would lose where the breakpoints are very uneven.
        _, values, vectors = np.linalg.svd(slopes @ orthonormal)
        roughness, mixing = np.r_[values, np.zeros(count)][:count][::-1] ** 2, orthonormal @ vectors[::-1].T
        roughness[:order] = 0
    else:
        times = begin + length * points
        if callable(setting.prior):
            covariance = np.asarray(setting.prior(times[:, None], times[None, :]), float)
        else:
            covariance = KERNELS[setting.prior](abs(times[:, None] - times[None, :]) / setting.length)
        projection, variance = (
            np.sqrt(weights)[:, None] * weighted @ orthonormal,
            float(np.diagonal(covariance) @ weights),
        )
        values, vectors = np.linalg.eigh(projection.T @ covariance @ projection / variance)
        kept = np.flatnonzero(values > 1e-10 * values[-1])[::-1]
        order, roughness, mixing = (
            1,
            np.r_[0, 1 / values[kept]],
            np.column_stack([np.ones(count), orthonormal @ vectors[:, kept]]),
        )
    if setting.basis == "karhunen-loeve":
        roughness, mixing = roughness[: order + (setting.size or 20)], mixing[:, : order + (setting.size or 20)]
    constant = np.where(roughness == 0, mixing.T @ gram.sum(axis=1), 0.0)
    return Basis(breakpoints, degree, mixing, roughness, constant, variance)
