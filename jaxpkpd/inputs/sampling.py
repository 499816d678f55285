"""The posterior of the inputs, their weights and the parameters, for the samplers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..batch.task import take
from ..mcmc.density import Local, Order
from ..mcmc.frame import laplace_frame, root_of_inverse
from ..mcmc.kernels import KERNELS
from ..mcmc.moves import Precisions
from ..mcmc.walls import Walls
from ..posterior.draws import Draws, Sampling, Start
from ..posterior.run import check_size, draw
from ..posterior.target import Batch, Target, seeds_for
from ..status import failed
from .appraisal import Appraisal
from .objective import InputObjective, Setup
from .problem import InputProblem
from .quantities import Quantities
from .shooting import Solved


class Axes(NamedTuple):
    """A curve's coefficients as c = vectors × a, where the a are independent under the Laplace approximation.

    If the weight is r times that at the mode and the data are ρ times as precise, a has the precision
    π = ρ (1 − share) + r × share and the mean ρ × mode / π. Sampling (a − mean) √π instead of a takes away the funnel
    between the coefficients and the weight or the SD, wholly for a linear model.
    """

    vectors: Any
    share: Any  # of the precision at the mode that is the weight's
    mode: Any


class Sampled(NamedTuple):
    """The arrays of one subject."""

    setup: Setup
    mode: Any
    free: Any  # false for a weight that is not sampled; a standard normal takes its place
    counted: Any  # 0 for the shared entries of all subjects but one
    noise: Any  # how much of the curves' information rests on each entry, if it is an SD
    axes: list[Axes] | None


@dataclasses.dataclass(frozen=True)
class InputDensity:
    objective: InputObjective

    def point(self, x: Any, data: Sampled) -> tuple[Any, Any]:
        """The objective's points for the sampler's (points, entries), and the logarithm of that map's determinant."""
        objective, xp = self.objective, jnp if isinstance(x, jax.Array) else np
        x, mode, stretch = xp.where(data.free[None], x, data.mode[None]), data.mode[None], 0.0
        if data.axes is None:
            return x, xp.zeros(len(x))
        parts, precise = [x[:, : objective.spans()[0].start]], xp.exp(-2 * (x - mode) @ data.noise)[:, None]
        for k, (at, (vectors, share, centre)) in enumerate(zip(objective.spans(), data.axes), objective.parameters):
            precision = precise * (1 - share[None]) + xp.exp(x[:, k : k + 1] - mode[:, k : k + 1]) * share[None]
            parts.append((precise * centre[None] / precision + x[:, at] / xp.sqrt(precision)) @ vectors.T)
            stretch -= xp.log(precision).sum(axis=1) / 2
        return xp.concatenate(parts, axis=1), stretch

    def _pulled(self, part: Any, x: Array, data: Sampled, order: Order, stretched: bool) -> Local:
        (points, stretch), back = jax.vjp(lambda x: self.point(x[None], data), x)
        value, gradient, metric = part(points[0], data.setup, order)
        return Local(
            value + stretched * stretch[0],
            None if gradient is None else back((gradient[None], jnp.full(1, float(stretched))))[0],
            None if metric is None else metric * jnp.outer(data.free, data.free),  # a metric goes without axes
        )

    def likelihood(self, point: Array, data: Sampled, order: Order) -> Local:
        return self._pulled(self.objective.likelihood, point, data, order, stretched=False)

    def prior(self, point: Array, data: Sampled, order: Order) -> Local:
        first, count = self.objective.parameters, len(self.objective.forms)
        shape, rate = jnp.stack([curve.weight_prior for curve in data.setup.curves], axis=1)
        x, free, counted = (it[first : first + count] for it in (point, data.free, data.counted))
        value = jnp.where(free, shape * x - rate * jnp.exp(x), -counted * x * x / 2)
        slope, bend = (
            jnp.where(free, shape - rate * jnp.exp(x), -counted * x),
            jnp.where(free, rate * jnp.exp(x), counted),
        )
        gradient, curvature = (jnp.pad(it, (first, len(point) - first - count)) for it in (slope, bend))
        weights = Local(value.sum(), gradient, jnp.diag(curvature)).up_to(order)
        return self._pulled(self.objective.prior, point, data, order, stretched=True).plus(weights)


def _walls(problem: InputProblem, mode: np.ndarray, seen: Appraisal, linear_only: bool) -> Walls:
    """The bounds, linearised at the mode. Only those on a basis's values are linear to begin with."""
    objective, limits = problem.objective, problem.setup.limits
    assert limits is not None
    forms = {form.name: form for form in objective.forms}.values()
    linear = [not form.is_parametric for form in forms for _ in range(form.nodes)]
    kept = np.flatnonzero(linear) if linear_only else slice(None)
    parts = seen.limited, seen.limited_slopes, *limits
    return Walls.of(mode, *(it[:, :, kept].reshape(len(mode), -1, *it.shape[3:]) for it in parts))


def _axes(problem: InputProblem, mode: np.ndarray, metric: np.ndarray) -> list[Axes]:
    found = []
    for k, (form, at, curve) in enumerate(
        zip(problem.objective.forms, problem.objective.spans(), problem.setup.curves)
    ):
        root = root_of_inverse(metric[:, at, at])
        penalty = np.exp(mode[:, problem.objective.parameters + k, None]) * curve.roughness * (form.kind == "basis")
        share, turn = np.linalg.eigh(root.mT @ (penalty[..., None] * root))
        found.append(Axes(root @ turn, np.clip(share, 0, 1), np.linalg.solve(root @ turn, mode[:, at, None])[..., 0]))
    return found


def sample_inputs(
    problem: InputProblem, solved: Solved, settings: Sampling, quantities: Quantities
) -> tuple[Draws, np.ndarray]:
    """The draws, and the same as (subjects, chains, draws, entries) points of the objective."""
    layout, density = problem.layout(), InputDensity(problem.objective)
    check_size(settings, groups := len(problem.start) // layout.subjects, layout.size)
    mode, seen, weights, curves = solved.point, solved.seen, np.flatnonzero(problem.is_weight), problem.setup.curves
    sound = ~failed(solved.status) & np.isfinite(seen.metric).all(axis=(1, 2))
    seen, identity = jax.tree.map(np.nan_to_num, seen), np.eye(mode.shape[1])
    metric, free = np.where(sound[:, None, None], seen.metric, identity), np.ones(mode.shape, bool)
    rank, shape = np.stack([it.rank for it in curves], axis=1), np.zeros(mode.shape)
    ranked = (rank > 0) | (problem.shared[weights] & (rank > 0).any(axis=0))
    free[:, weights] = ranked & [piece.setting.weight == "sampled" for piece in problem.pieces]
    counted = (~problem.shared | (np.arange(len(mode)) == 0)[:, None]).astype(float)
    shape[:, weights] = free[:, weights] * (rank / 2 + np.stack([it.weight_prior[:, 0] for it in curves], axis=1))

    walls = None
    if problem.setup.limits is not None:
        walls, moving = _walls(problem, mode, seen, True), ~(problem.is_sd | problem.is_weight | problem.shared)
        every = _walls(problem, mode, seen, False)
        mode, metric = every.normal_within(mode, seen.gradient, metric, sound[:, None] & moving[None])

    # A metric that follows the position copes with the funnel by itself, and axes would bend the walls. Without
    # axes the weights are conjugate.
    centred, x = KERNELS[settings.sampler].order == Order.METRIC or walls is not None, np.where(free, mode, 0.0)
    axes, noise = None if centred else _axes(problem, mode, metric), problem.is_sd * seen.absorbed
    data = Sampled(problem.setup, mode, free, counted, noise / np.maximum(seen.freedom, 1e-9)[:, None], axes)
    turn, hyper = np.tile(identity, (len(mode), 1, 1)), problem.is_sd | problem.is_weight
    diagonal = np.diagonal(metric, axis1=1, axis2=2) - 2 * noise * (not centred)
    for k, at, own in zip(weights, problem.objective.spans(), axes or ()):
        x[:, at], turn[:, at, at] = 0, own.vectors
        diagonal[:, k] = np.sum((1 - own.share) ** 2, axis=1, where=own.share > 1e-9) / 2 + 0.25 * counted[:, k]
    diagonal = np.where(free, np.maximum(diagonal, 0.25 * counted), counted)
    metric = np.where(hyper[:, None] | hyper[None], identity * diagonal[:, None], turn.mT @ metric @ turn)

    def by_group(array: np.ndarray) -> np.ndarray:
        return array.reshape(groups, layout.subjects, *array.shape[1:])

    def points_of(positions: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own, subjects = (
            np.concatenate(np.moveaxis(layout.spread(positions), 3, 1)),
            by_group(np.arange(len(mode)))[groups].ravel(),
        )
        bare = data._replace(setup=None)  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            points = [density.point(np.concatenate(it), take(bare, i))[0] for it, i in zip(own, subjects)]
        return np.reshape(points, own.shape), subjects

    def watch(positions: np.ndarray, groups: np.ndarray) -> np.ndarray:
        values = quantities(*points_of(positions, groups))
        return np.moveaxis(values.reshape(len(groups), -1, *values.shape[1:]), 1, 3).reshape(*positions.shape[:3], -1)

    ids = [""] if layout.joint else problem.data.ids
    batch = Batch(Target(density, layout), data, seeds_for(settings.seed, ids), problem.study.driver.cores)
    shape = layout.pack(by_group(shape), add=True)
    start = Start(
        laplace_frame(layout, by_group(x), by_group(metric)),
        by_group(seen.log_likelihood).sum(axis=1) - 1e3 * layout.subjects,  # well below the log-density there
        precisions=Precisions((shape > 0) * 1.0, shape) if centred and shape.any() else None,
        walls=jax.tree.map(by_group, walls),
    )
    found = draw(
        batch, start, by_group(solved.status).max(axis=1), settings, watch, problem.study.driver, in_prior=True
    )
    return found, points_of(found.position, np.arange(groups))[0]
