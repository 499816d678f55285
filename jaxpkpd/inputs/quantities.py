"""What is reported of a point: the parameters, the weights, and each input's values and total."""

import dataclasses
from typing import Any

import numpy as np

from ..batch.task import take
from ..individual.entries import Entries
from ..posterior.sample import parameters_and_constants
from .bases import quadrature
from .problem import InputProblem
from .windows import Window

_WATCHED = 12  # times at which a sampler's convergence is judged
_POINTS = 240  # about, on the grid of an input


def grid_of(window: Window) -> np.ndarray:
    """Times from 0 to 1 that divide each interval, so they are dense where the measurements are."""
    edges = window.basis.breakpoints
    inner = np.interp(
        np.arange(0, len(edges) - 1, 1 / max(2, _POINTS // 2 // (len(edges) - 1))), np.arange(len(edges)), edges
    )
    return np.unique(np.round(np.r_[inner, np.linspace(0, 1, _POINTS // 2 + 1)], 12))


@dataclasses.dataclass(frozen=True, eq=False)
class Quantities:
    problem: InputProblem

    def values(self, piece: int, subject: int, points: np.ndarray, times: np.ndarray) -> np.ndarray:
        """An input at times from 0 to 1 of its window, for (..., entries) points."""
        problem, (_, _, form, windows) = self.problem, self.problem.pieces[piece]
        coefficients, window = points[..., problem.objective.spans()[piece]], windows[subject]
        assert window is not None
        with np.errstate(all="ignore"):
            if form.is_parametric:
                return problem.levels()[piece][subject] * form.terms(coefficients, times)
            f = coefficients[..., : len(window.basis.roughness)] @ window.basis.at(times).T
            return problem.levels()[piece][subject] * (np.exp(f) if form.is_log else f)

    def cumulative(self, piece: int, subject: int, points: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Its integral up to those times."""
        window = self.problem.pieces[piece].windows[subject]
        assert window is not None
        edges = np.unique(np.r_[window.basis.breakpoints, np.linspace(0, 1, 17), times])
        nodes, weights = quadrature(edges)
        parts = self.values(piece, subject, points, nodes.ravel()).reshape(*points.shape[:-1], *nodes.shape) * weights
        sums = np.concatenate([np.zeros_like(points[..., :1]), np.cumsum(parts.sum(axis=-1), axis=-1)], axis=-1)
        return window.length * sums[..., np.searchsorted(edges, times)]

    def _names(self, piece: int) -> list[str]:
        setting = self.problem.pieces[piece].setting
        return ["total", *["bioavailability"] * (setting.dose is not None), *["weight"] * setting.has_weight]

    def entries(self, watched: bool = True) -> Entries:
        labels = [piece.label for piece in self.problem.pieces]
        own = [(f"{name}({label})", ()) for j, label in enumerate(labels) for name in self._names(j)]
        return Entries((*self.problem.study.entries().shapes, *own, *((it, (_WATCHED,)) for it in labels if watched)))

    def __call__(self, points: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """(subjects, ..., quantities) for (subjects, ..., entries) points. A subject without an input has NaN."""
        problem, first = self.problem, self.problem.objective.parameters
        flat, parts, watched = points.reshape(len(points), -1, points.shape[-1]), [], []
        posed = take(problem.setup.posed, subjects)
        parts.append(
            parameters_and_constants(problem.objective.model, flat[..., :first], posed, problem.study.driver.cores)
        )
        for j, piece in enumerate(problem.pieces):
            total, values = np.full(flat.shape[:2], np.nan), np.full((*flat.shape[:2], _WATCHED), np.nan)
            for i, subject in enumerate(subjects):
                if window := piece.windows[subject]:
                    edges = window.basis.breakpoints
                    times = np.interp((np.arange(_WATCHED) + 0.5) / _WATCHED, np.linspace(0, 1, len(edges)), edges)
                    total[i], values[i] = (
                        self.cumulative(j, subject, flat[i], np.ones(1))[:, 0],
                        self.values(j, subject, flat[i], times),
                    )
            dose, unit = piece.each("dose")[subjects, None], piece.unit_of_weight(problem.levels()[j])[subjects, None]
            with np.errstate(all="ignore"):
                found: dict[str, Any] = {"total": total, "bioavailability": total / np.where(dose > 0, dose, np.nan)}
                found["weight"] = np.exp(flat[..., first + j]) * unit
            parts.append(np.stack([found[name] for name in self._names(j)], axis=-1))
            watched.append(values)
        return np.concatenate([*parts, *watched], axis=-1).reshape(*points.shape[:-1], -1)
