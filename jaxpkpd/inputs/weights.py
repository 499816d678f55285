"""Choosing the weights of the priors, and the SDs of the errors."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..batch.task import take
from ..status import failed
from .appraisal import Appraisal
from .optimum import Maximiser
from .settings import RULES
from .shooting import Solved

OFFSETS = np.log(10) * np.arange(-8, 8) / 2  # of the logarithms of a sweep's weights, which fill a chunk
_SURVEY = 2 - 1.4 * np.arange(16)  # the logarithms of the weights that are tried first
_BRIEFLY = 40  # iterations for those; one that is far too small would take hundreds
_RANGE = -25.0, 14.0  # of the logarithm of a weight
_ROUNDS, _SETTLED = 60, 1e-3


class Sweep(NamedTuple):
    """One curve's weights, with the rest held: (subjects, weights, ...) arrays."""

    log_weight: Any
    point: Any
    found: Appraisal


def _likeliest(maximiser: Maximiser, start: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """The MAP at the best of a wide range of the `moving` weights, with the SDs as given.

    The marginal likelihood can have a second optimum, in which the input is flat and all the rest is noise.
    """
    problem, count, first = maximiser.problem, len(_SURVEY), np.arange(len(start)) * len(_SURVEY)
    rows, tried = np.arange(len(start)).repeat(count), np.tile(_SURVEY, len(start))[:, None]
    solved = maximiser(take(problem.setup, rows), np.where(moving[rows], tried, start[rows]), False, _BRIEFLY)
    evidence = np.where(~failed(solved.status), np.nan_to_num(solved.seen.log_evidence, nan=-1e300), -1e300)
    evidence = evidence.reshape(len(start), count)
    if (problem.shared & problem.is_weight).any():
        evidence = np.tile(
            np.sum(evidence, axis=0, where=evidence.max(axis=1, keepdims=True) > -1e300), (len(start), 1)
        )
    return solved.point[first + evidence.argmax(axis=1)]


def _settle(maximiser: Maximiser, start: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Maximise the marginal likelihood over the `moving` weights and SDs, by MacKay's fixed-point iteration.

    A weight becomes (directions that the data determine) / 2R, and a variance Σ z² / (n − Σ h) times itself. The
    joint mode would not do: with a flexible input, it has an SD of 0 or a weight without end.
    """
    problem, setup = maximiser.problem, maximiser.problem.setup
    points, weights = start.copy(), np.flatnonzero(problem.is_weight)
    running, last, pace = np.arange(len(start)), np.zeros(start.shape), np.ones(start.shape)
    rates = np.stack([curve.weight_prior[:, 1] for curve in setup.curves], axis=1)
    for count in range(_ROUNDS):
        point, status, _, seen = maximiser(take(setup, running), points[running])
        sound = ~failed(status)[:, None]
        above, below = seen.informing - seen.gradient, seen.informing - seen.absorbed
        above[:, weights] = np.maximum(seen.determined, 0)
        below[:, weights] = 2 * np.exp(point[:, weights]) * (seen.roughness + rates[running])
        above, below = (np.where(problem.shared, np.sum(it, axis=0, where=sound), it) for it in (above, below))
        # The logarithm of their ratio, damped where both are small and the likelihood has little to say.
        ratio = abs(above - below) / (np.maximum(np.minimum(above, below), 0) + np.where(problem.is_sd, 1.0, 0.05))
        step = np.nan_to_num(np.sign(above - below) * np.log1p(ratio) / (1 + problem.is_sd))
        # The iteration creeps where the likelihood is flat, so its steps grow while they keep their direction.
        growth = 1.4 if count < _ROUNDS // 2 else 1.0  # later they only shrink, which ends any cycle
        pace[running] = np.where(step * last[running] < 0, pace[running] / 3, np.minimum(pace[running] * growth, 30))
        last[running], most = step, np.where(problem.is_sd, 0.7, 1.5)
        new = point + np.clip(pace[running] * step, -most, most) * (moving[running] & (sound | problem.shared))
        new[:, weights] = np.where(moving[running][:, weights], np.clip(new[:, weights], *_RANGE), new[:, weights])
        points[running], unsettled = new, (abs(new - point) > _SETTLED).any(axis=1)
        if not unsettled.any():
            break
        running = running if problem.shared.any() else running[unsettled]
    return points


def sweep(maximiser: Maximiser, point: np.ndarray, piece: int) -> Sweep:
    """The MAP at weights either side of those in `point`, all as one batch."""
    problem, rows = maximiser.problem, np.arange(len(point)).repeat(len(OFFSETS))
    start, setup, entry = point[rows], take(problem.setup, rows), problem.objective.parameters + piece
    start[:, entry] += np.tile(OFFSETS, len(point))
    solved = maximiser(setup, start, jointly=False)
    found = solved.seen._replace(metric=None, limited=None)

    def shaped(array: np.ndarray) -> np.ndarray:
        array = np.where(failed(solved.status).reshape(-1, *[1] * (array.ndim - 1)), np.nan, array)
        return array.reshape(len(point), len(OFFSETS), *array.shape[1:])

    return Sweep(start[:, entry].reshape(len(point), -1), *jax.tree.map(shaped, (solved.point, found)))


@np.errstate(all="ignore")
def criteria(swept: Sweep, piece: int, counts: np.ndarray) -> dict[str, np.ndarray]:
    """For each rule, what it minimises."""
    found, n = swept.found, counts[:, None]
    misfit, rough = np.log(found.squares), np.log(found.roughness[..., piece])
    dx, dy = (np.gradient(it, axis=1) for it in (misfit, rough))
    # Where the curve hardly moves, it turns sharply without that being a corner. The 0.1 blunts those turns.
    bend = (dx * np.gradient(dy, axis=1) - dy * np.gradient(dx, axis=1)) / (dx**2 + dy**2 + 0.1) ** 1.5
    return {
        "marginal": -found.log_evidence,
        "discrepancy": np.log(found.squares / n) ** 2,
        "cross-validation": np.log(found.left_out / n),
        "generalised-cross-validation": np.log(n * found.squares / (n - found.freedom) ** 2),
        "l-curve": -bend,
    }


def _least(values: np.ndarray, root: bool) -> tuple[np.ndarray, np.ndarray]:
    """Where along the sweep each row is least, or 0, by interpolation; and whether that is at an end."""
    from scipy.interpolate import CubicSpline  # slow to import

    fine, places = np.linspace(OFFSETS[0], OFFSETS[-1], 3001), np.zeros(len(values))
    for i, row in enumerate(values):
        if (known := np.isfinite(row)).sum() > 2:
            curve = CubicSpline(OFFSETS[known], row[known], extrapolate=False)(fine)
            places[i] = fine[np.nanargmin(abs(curve) if root else curve)]
    return places, (places == OFFSETS[0]) | (places == OFFSETS[-1])


def choose(maximiser: Maximiser) -> tuple[Solved, np.ndarray]:
    """The MAP at the chosen weights and SDs; and for each subject and curve, whether its rule found no optimum."""
    problem, first = maximiser.problem, maximiser.problem.objective.parameters
    start, moving = problem.start.copy(), np.tile(problem.is_sd, (len(problem.start), 1))
    for k, (piece, curve) in enumerate(zip(problem.pieces, problem.setup.curves), first):
        if not isinstance(weight := piece.setting.weight, str):
            start[:, k] = np.nan_to_num(np.log(weight / piece.unit_of_weight(curve.level)))
        moving[:, k] = isinstance(weight, str) & ((curve.rank > 0) | (problem.shared[k] & (curve.rank > 0).any()))
    if (moving & problem.is_weight).any():
        start = _likeliest(maximiser, start, moving & problem.is_weight)
    point = _settle(maximiser, start, moving) if moving.any() else start
    at_end = np.zeros((len(start), len(problem.pieces)), bool)
    for j, piece in enumerate(problem.pieces):
        # MacKay's iteration leaves out how the curvature moves with the weight, so it is exact for linear models only.
        if (rule := piece.setting.weight) in RULES[1:] and piece.setting.has_weight and not piece.setting.shared_weight:
            swept, root = sweep(maximiser, point, j), rule == "discrepancy"
            with np.errstate(all="ignore"):
                values = np.log(swept.found.squares / problem.study.counts[:, None])
            offset, at_end[:, j] = _least(values if root else criteria(swept, j, problem.study.counts)[str(rule)], root)
            if rule == "l-curve":  # without a corner, the likeliest weight stands
                at_end[:, j] = ~(np.nanmin(criteria(swept, j, problem.study.counts)[rule], axis=1, initial=0) < -0.05)
                offset[at_end[:, j]] = 0
            nearest = swept.point[np.arange(len(point)), abs(OFFSETS[None] - offset[:, None]).argmin(axis=1)]
            nearest[:, first + j], usable = (
                point[:, first + j] + offset,
                moving[:, first + j] & np.isfinite(nearest).all(axis=1),
            )
            point, at_end[:, j] = np.where(usable[:, None], nearest, point), at_end[:, j] & usable
    return maximiser(problem.setup, point), at_end
