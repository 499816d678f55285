"""The population's objective under FO, FOCE and Laplace: its value, gradient and expected information.

With ℓ minus a subject's log-likelihood at u = centre + L z, g its gradient, A its Hessian and F its Fisher matrix,

    value = ℓ + ½ zᵀz + ½ log det H,      H = I + LᵀFL (FOCE) or I + LᵀAL (Laplace),

at the mode, where r = Lᵀg + z = 0. The mode moves with θ, and the determinant with it. With M = L H⁻¹Lᵀ,
t = ½ tr(M ∂F/∂u) and s = (I + LᵀAL)⁻¹Lᵀt, the implicit function theorem gives

    ∂value/∂centre = a = g + t − A L s,        ∂value/∂L = a zᵀ − g sᵀ + F L H⁻¹.

FOCE takes A and ∂F/∂u from differences of g and F, which are exact. That needs no second compiled function.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..batch.task import put, take
from ..objective.likelihood import Evaluation
from ..status import Status, failed
from .algebra import precision_of, solved, times, turned
from .conditional import Conditional, Found, Visit, predicted_mode
from .information import expected_information, on_theta

_SLAB = 2**21  # numbers in the largest array of one pass
_JUMP = 1e-3  # in ½ log det H, over one step of the differences
_KINK, _ACROSS, _STEEP = 1e-2, 1e-4, 1e8  # in z: the least |r| at a kink, a step over it, and its curvature


class Rows(NamedTuple):
    """The subjects of several populations, sorted by population: other starts, or the replicates of a bootstrap."""

    group: np.ndarray
    subject: np.ndarray
    weight: np.ndarray  # how many times the subject counts
    starts: np.ndarray  # each group's first row

    @staticmethod
    def of(weights: np.ndarray) -> "Rows":
        """From a (groups, subjects) table."""
        group, subject = np.nonzero(weights)
        return Rows._made(group, subject, weights[group, subject].astype(float))

    @staticmethod
    def _made(group: np.ndarray, subject: np.ndarray, weight: np.ndarray) -> "Rows":
        return Rows(group, subject, weight, np.flatnonzero(np.diff(group, prepend=-1)))

    def within(self, groups: np.ndarray) -> tuple["Rows", np.ndarray]:
        """The rows of some groups, numbered afresh, and their positions."""
        kept = np.flatnonzero(np.isin(self.group, groups))
        return Rows._made(np.searchsorted(groups, self.group[kept]), self.subject[kept], self.weight[kept]), kept

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * self.weight.reshape(-1, *[1] * (values.ndim - 1)), self.starts)

    def slabs(self, numbers: int) -> Iterator[tuple["Rows", slice]]:
        """A few rows at a time, if each needs an array of so many numbers."""
        size = max(16, _SLAB // numbers)
        for first in range(0, len(self.group), size):
            part = slice(first, first + size)
            yield self if len(self.group) <= size else Rows._made(*(column[part] for column in self[:3])), part


class Shares(NamedTuple):
    """Each row's part in the objective."""

    visit: Visit
    value: np.ndarray
    score: np.ndarray  # the derivatives by the centre, then by the cells of L


class _Slopes(NamedTuple):
    hessian: Any  # A
    by_log_det: Any  # t
    by_sd: Any  # ∂F/∂u for the errors' SDs


def _around(
    conditional: Conditional, subjects: np.ndarray, visit: Visit, entries: np.ndarray, central: bool = True
) -> tuple[Any, ...]:
    """Steps along `entries`, and the changes in g and F to each side: (rows, sides, entries, ...) arrays."""
    size, found, sides = visit.point.shape[1], visit.found, np.array([1, -1][: 1 + central])
    width = np.minimum(1.0, 10 / np.sqrt(np.diagonal(found.fisher, axis1=1, axis2=2)[:, entries] + 1e-300))
    steps = width * (np.clip(3 * np.sqrt(conditional.population.precision), 1e-4, 1e-2) if central else 2e-7)
    points = visit.point[:, None, None] + steps[:, None, :, None] * sides[:, None, None] * np.eye(size)[entries]
    near = conditional.at(subjects.repeat(len(sides) * len(entries)), points.reshape(-1, size))
    gradient = near.gradient.reshape(points.shape) - found.gradient[:, None, None]
    fisher = near.fisher.reshape(*points.shape, size) - found.fisher[:, None, None]
    lost = failed(near.status).reshape(points.shape[:3])
    if central and lost.any():  # past a bound, such as a lag's: mirror the other side
        gradient = np.nan_to_num(np.where(lost[..., None], -gradient[:, ::-1], gradient))
        fisher = np.nan_to_num(np.where(lost[..., None, None], -fisher[:, ::-1], fisher))
    return steps, gradient, fisher


def _by_differences(
    conditional: Conditional, subjects: np.ndarray, visit: Visit, weights: np.ndarray, central: bool = False
) -> _Slopes:
    """With t = ½ tr(weights × ∂F/∂u). Where the solve is exact, one side will do unless F jumps there."""
    size, sds = visit.point.shape[1], conditional.population.sds
    central |= conditional.population.precision > 1e-12
    steps, gradient, fisher = _around(conditional, subjects, visit, np.arange(size), central)
    changes = np.einsum("rskij,rij->srk", fisher, weights) / 2
    change, gradient, fisher = changes[0], _across(gradient), _across(fisher[:, :, sds])
    if central:  # F jumps where a lag passes a sample. That is no slope, so the side without the jump stands for both.
        up, down = changes
        smooth = abs(up + down) < _JUMP + 0.3 * abs(up - down)
        change = np.where(smooth, (up - down) / 2, np.where(abs(up) < abs(down), up, -down))
    hessian = gradient / steps[..., None]
    slopes = _Slopes((hessian + turned(hessian)) / 2, change / steps, fisher / steps[:, sds, None, None])
    if not central and len(rough := np.flatnonzero(~(abs(change) < _JUMP / 10).all(axis=1))):
        put(slopes, rough, _by_differences(conditional, subjects[rough], take(visit, rough), weights[rough], True))
    return slopes


def _across(changes: np.ndarray) -> np.ndarray:
    """The change over one step, from those to each side."""
    return changes[:, 0] if changes.shape[1] == 1 else (changes[:, 0] - changes[:, 1]) / 2


def _is_positive(matrices: np.ndarray) -> np.ndarray:
    return (np.linalg.eigvalsh(np.nan_to_num(matrices, posinf=0, neginf=0))[:, 0] > 1e-6)[:, None, None]


def _exactly(conditional: Conditional, subjects: np.ndarray, visit: Visit, factor: np.ndarray) -> _Slopes:
    """For Laplace. Third derivatives are symmetric, so with M = Σ c cᵀ, 2t is the sum of the slopes of A c along c."""
    (count, size, effects), point, fisher = factor.shape, visit.point, visit.found.fisher
    hessian = conditional.bend(subjects.repeat(size), point.repeat(size, axis=0), np.tile(np.eye(size), (count, 1)))
    hessian = (hessian.reshape(fisher.shape) + turned(hessian.reshape(fisher.shape))) / 2
    hessian = np.where(_is_positive(precision_of(factor, hessian)), hessian, fisher)  # a mode on a kink has no A
    scales, axes = np.linalg.eigh(precision_of(factor, hessian))
    axes = np.repeat(turned(factor @ axes / np.sqrt(abs(scales))[:, None])[:, None], 2, axis=1)
    step = np.clip(30 * np.sqrt(conditional.population.precision), 1e-3, 0.1)
    points = point[:, None, None] + step * np.array([1, -1])[:, None, None] * axes
    bends = conditional.bend(subjects.repeat(2 * effects), points.reshape(-1, size), axes.reshape(-1, size))
    changes = bends.reshape(axes.shape) - (axes[:, 0] @ hessian)[:, None]
    up, down = np.nan_to_num(np.where(np.isnan(changes), -changes[:, ::-1], changes)).swapaxes(0, 1) / 2
    # A jumps where a lag passes a sample, even along an axis that hardly moves the lag.
    even, odd, above, below = (
        np.linalg.norm(it @ turned(axes[:, 0]), axis=2, keepdims=True) for it in (up + down, up - down, up, down)
    )
    smooth, nearer = even < 10 * step * step + 0.3 * odd, above < below
    change = np.where(smooth, (up - down) / 2, np.where(nearer, up, -down))
    return _Slopes(hessian, change.sum(axis=1) / step, by_sd(conditional, subjects, visit))


def by_sd(conditional: Conditional, subjects: np.ndarray, visit: Visit) -> np.ndarray:
    """∂F/∂u for the errors' SDs."""
    if not len(sds := conditional.population.sds):
        return visit.found.fisher[:, None][:, :0]
    steps, _, fisher = _around(conditional, subjects, visit, sds)
    return _across(fisher) / steps[..., None, None]


def _on_kinks(conditional: Conditional, subjects: np.ndarray, visit: Visit, factor: np.ndarray) -> tuple[Any, ...]:
    """A mode can sit on a kink, as where a lag equals a sample's time. There g and F have a value for each side.

    Rounding must not choose between those, so such a visit moves to the side with the greater F. Also returns the g
    between them that makes r = 0, and each kink's normal n, with |Lᵀn| = 1; that is 0 for a smooth mode.
    """
    g, normal = visit.found.gradient, np.zeros(visit.point.shape)
    size = np.linalg.norm(r := times(turned(factor), g) + visit.z, axis=1)
    if not len(rows := np.flatnonzero((size > _KINK) & ~failed(visit.found.status))):
        return visit, g, normal
    count, twice, across = len(rows), np.tile(rows, 2), _ACROSS * r[rows] / size[rows, None]
    steps, own = np.r_[across, -across], factor[twice]
    points = visit.point[twice] + times(own, steps)
    sides = Visit(visit.z[twice] + steps, points, conditional.at(subjects[twice], points), visit.out_of_steps[twice])
    pulls = times(turned(own), sides.found.gradient) + sides.z
    rises = ((pulls * steps).sum(axis=1) > 0) & ~failed(sides.found.status)
    lead = np.subtract(*np.split(np.linalg.slogdet(precision_of(own, sides.found.fisher))[1], 2))
    kinked = np.flatnonzero(rises[:count] & rises[count:] & (abs(lead) > 10 * _JUMP))
    chosen, rows = kinked + count * (lead[kinked] < 0), rows[kinked]

    put(visit := take(visit, np.arange(len(subjects))), rows, take(sides, chosen))
    jump = sides.found.gradient[kinked] - sides.found.gradient[count + kinked]
    whitened = times(turned(factor[rows]), jump)
    length, g = np.linalg.norm(whitened, axis=1, keepdims=True), visit.found.gradient.copy()
    normal[rows] = jump / length
    g[rows] -= normal[rows] * (pulls[chosen] * whitened / length).sum(axis=1, keepdims=True)
    return visit, g, normal


def _conditional(conditional: Conditional, subjects: np.ndarray, visit: Visit, factor: np.ndarray) -> tuple[Any, ...]:
    """The value, its derivatives by the centre and by L; and F with its slopes by the SDs."""
    joint, (visit, g, normal) = visit.joint(), _on_kinks(conditional, subjects, visit, factor)
    z, curvature = visit.z, visit.found.fisher
    if laplace := conditional.population.second_order:
        slopes = _exactly(conditional, subjects, visit, factor)
        curvature = slopes.hessian
    precision = precision_of(factor, curvature)
    reach = factor @ solved(precision)
    if not laplace:
        slopes = _by_differences(conditional, subjects, visit, reach @ turned(factor))
    exact = precision_of(factor, slopes.hessian)
    hessian = np.where(positive := _is_positive(exact), slopes.hessian, curvature)
    exact = np.where(positive, exact, precision)
    if normal.any():  # a kink holds the mode as a very steep valley would
        exact = precision_of(factor, hessian := hessian + _STEEP * normal[:, :, None] * normal[:, None])
    # The search leaves a small r. One Newton step on paper takes it out of the value and of the gradient.
    r, pull = times(turned(factor), g) + z, times(turned(factor), slopes.by_log_det)
    inverse = solved(exact)
    s, rest = times(inverse, pull + r), times(inverse, r)
    gain = np.where((rest * r).sum(axis=1) < 1e-3, (rest * (pull + r / 2)).sum(axis=1), 0.0)
    a = g + slopes.by_log_det - times(hessian @ factor, s)
    by_factor = a[:, :, None] * z[:, None] - g[:, :, None] * s[:, None] + curvature @ reach
    return joint + np.linalg.slogdet(precision)[1] / 2 - gain, a, by_factor, visit.found.fisher, slopes.by_sd


def _first_order(conditional: Conditional, subjects: np.ndarray, visit: Visit, factor: np.ndarray) -> tuple[Any, ...]:
    """As `_conditional`, for the likelihood that is quadratic around z = 0, whose mode is at u = centre + m."""
    g, fisher = visit.found.gradient, visit.found.fisher
    precision = precision_of(factor, fisher)
    reach = factor @ solved(precision)
    z = -times(turned(reach), g)
    m = times(factor, z)
    slopes = _by_differences(conditional, subjects, visit, reach @ turned(factor) + m[:, :, None] * m[:, None])
    value = visit.found.value + (np.linalg.slogdet(precision)[1] + (g * m).sum(axis=1)) / 2
    # Far from the data the two terms cancel to rounding, which must not pass for a good fit.
    value = np.where(visit.found.value > 1e6, np.maximum(value, 1e-6 * visit.found.value), value)
    by_factor = (g + times(fisher, m))[:, :, None] * z[:, None] + fisher @ reach
    return value, g + slopes.by_log_det + times(slopes.hessian, m), by_factor, fisher, slopes.by_sd


def find_modes(
    conditional: Conditional,
    subjects: np.ndarray,
    centre: Any,
    factor: Any,
    near: Visit | None,
    thorough: bool,
    trial: bool = False,
) -> Visit:
    """From where `near` predicts them, or else from z = 0. If `thorough`, from several other starts too."""
    start = np.zeros(factor[:, 0].shape) if near is None else predicted_mode(near, centre, factor)
    visit = conditional.modes(subjects, centre, factor, start, trial=trial or (near is not None and not thorough))
    if len(again := np.flatnonzero(failed(visit.found.status) | thorough)):
        put(visit, again, conditional.best_modes(subjects[again], centre[again], factor[again], take(visit, again)))
    return visit


def _harmless(visit: Visit) -> Visit:
    """A failed subject's numbers as zeros, which the linear algebra can take."""
    if not (lost := failed(visit.found.status)).any():
        return visit
    found = visit.found
    gradient, fisher = np.where(lost[:, None], 0, found.gradient), np.where(lost[:, None, None], 0, found.fisher)
    return visit._replace(found=found._replace(gradient=gradient, fisher=fisher))


@np.errstate(all="ignore")  # a rejected trial's NaNs are expected
def evaluate(
    conditional: Conditional,
    theta: np.ndarray,
    rows: Rows,
    near: Visit | None = None,
    thorough: bool = False,
    trial: bool = False,
) -> tuple[Found, Shares]:
    """Minus the log-likelihood of each group at its row of `theta`."""
    population = conditional.population
    (centres, factors), cells = population.centre_and_factor(theta), population.cells
    size, first_order = centres.shape[1] + len(cells.rows), population.settings.method == "fo"
    information, slabs = np.zeros((len(theta), size, size)), []
    for slab, part in rows.slabs(2 * centres.shape[1] ** 3):
        centre, factor, subjects = centres[slab.group], factors[slab.group], slab.subject
        if first_order:
            found = conditional.at(subjects, centre, trial=trial or near is not None)
            visit = Visit(np.zeros(factor[:, 0].shape), centre, found, found.status == Status.TOO_MANY_STEPS)
        else:
            before = near if slab is rows else jax.tree.map(operator.itemgetter(part), near)
            visit = find_modes(conditional, subjects, centre, factor, before, thorough, trial)
        visit = _harmless(visit)
        if failed(visit.found.status).any() and len(theta) == 1:  # the trial is rejected, whatever the rest may be
            slabs.append(Shares(visit, visit.joint(), np.zeros((len(subjects), size))))
            continue
        terms = _first_order if first_order else _conditional
        value, by_centre, by_factor, fisher, slopes = terms(conditional, subjects, visit, factor)
        slabs.append(Shares(visit, value, np.hstack([by_centre, by_factor[:, cells.rows, cells.columns]])))
        each = expected_information(population, factor, fisher, slopes)
        information[slab.group[slab.starts]] += slab.total(each)
    shares = slabs[0] if len(slabs) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *slabs)
    chain, found, starts = population.chain(theta), shares.visit.found, rows.starts
    value, gradient = rows.total(shares.value), times(turned(chain), rows.total(shares.score))
    status = np.maximum.reduceat(found.status, starts)
    sound = np.isfinite(value + gradient.sum(axis=1) + information.sum(axis=(1, 2)))
    status = np.where((status == Status.OK) & ~sound, np.int32(Status.ZERO_LIKELIHOOD), status)
    # The subjects' errors are independent, and each one's `noise` is a generous bound.
    noise = np.sqrt(rows.total(found.noise**2)) / 3 + 1e-13 * abs(value)
    fisher = on_theta(chain, information)
    collapsed = np.logical_or.reduceat(found.collapsed, starts)
    return Evaluation._make([value, gradient, fisher, noise, collapsed, status]), shares
