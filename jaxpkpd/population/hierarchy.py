"""A population's joint posterior, in coordinates that a sampler finds easy.

A subject's point holds the shared entries x, then its own w. x is the typical values, the omegas, and for each row of
a block the numbers v that give its correlations: the row of L is omega × (v, 1)/|(v, 1)|. Neither centred nor
non-centred effects suit both rich and sparse subjects, so z is whitened by the normal density that it would have, given
x, if the subject's likelihood were quadratic around its fitted mode:

    z = H⁻¹Lᵀ(F (mode − centre) − g) + H^(−1/2) w,      H = I + LᵀFL.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from ..batch.nested import in_kernel
from ..mcmc.density import Local, Order
from ..objective.continuous import HALF_LOG_2PI
from ..objective.likelihood import Likelihood, Problem
from ..posterior.priors import Priors


class Wiring(NamedTuple):
    """Constant matrices that take x to the centre and to L. The numbers of all blocks are its cells."""

    centre: Any  # of the typical values that are fixed
    spread: Any  # (entries with a prior, coordinates)
    cells: Any  # those that are fixed
    omegas: Any  # (cells, entries with a prior): the omega of each cell's row, in the coordinate's unit
    numbers: Any  # (cells, v)
    diagonal: Any
    same_row: Any  # (cells, cells)
    places: Any  # (coordinates, effects, cells)
    exponents: Any  # of each cell's row in the LKJ prior; 0 off the diagonal
    log_mass: Any  # of that prior


class Member(NamedTuple):
    """The arrays of one subject's posterior."""

    problem: Problem
    priors: Priors | None  # of the typical values and omegas; None if the population is known
    wiring: Wiring
    mode: Any
    gradient: Any
    fisher: Any


class Unfolded(NamedTuple):
    point: Any  # u
    z: Any
    log_stretch: Any  # log |dz/dw|
    bounded: Any  # the entries with a prior, in their `Space`
    cells: Any


def _squares(x: Array, wiring: Wiring) -> tuple[Array, Array]:
    """Each cell before its row is scaled, and the squared length of that row."""
    known, size = wiring.omegas.shape[1], wiring.numbers.shape[1]
    raw = wiring.diagonal + wiring.numbers @ x[known : known + size]
    return raw, wiring.same_row @ (raw * raw)


def unfold(x: Array, member: Member) -> Unfolded:
    wiring, (raw, squares) = member.wiring, _squares(x, member.wiring)
    bounded = natural = x[: wiring.omegas.shape[1]]
    if member.priors is not None:
        natural = member.priors.space.natural(bounded := member.priors.bounded(bounded)[0])[0]
    cells = wiring.cells + (wiring.omegas @ natural) * raw / jnp.sqrt(squares)
    centre, factor = wiring.centre + bounded @ wiring.spread, wiring.places @ cells
    root = jnp.linalg.cholesky(factor.T @ member.fisher @ factor + jnp.eye(factor.shape[1]))
    pull = factor.T @ (member.fisher @ (member.mode - centre) - member.gradient)
    z = solve_triangular(root.T, solve_triangular(root, pull, lower=True) + x[-factor.shape[1] :])
    return Unfolded(centre + factor @ z, z, -jnp.log(jnp.diagonal(root)).sum(), bounded, cells)


@dataclasses.dataclass(frozen=True)
class _AtPoint:
    model: Likelihood
    order: Order

    def __call__(self, point: Array, problem: Problem) -> tuple[Local, Array]:
        if self.order == Order.VALUE:
            loss, status = self.model(problem.subject, problem.measured, self.model.values_at(point, problem))
            return Local(-loss), status
        found = self.model.evaluate(point, problem)
        return Local(-found.value, -found.gradient, found.fisher).up_to(self.order), found.status


@dataclasses.dataclass(frozen=True)
class HierarchicalDensity:
    model: Likelihood

    def likelihood(self, point: Array, data: Member, order: Order) -> Local:
        """With the density of the subject's effects, which needs the same algebra."""
        (u, z, stretch), back = jax.vjp(lambda x: unfold(x, data)[:3], point)
        found, status = in_kernel(_AtPoint(self.model, order), u, data.problem)
        local = Local(found.value - z @ z / 2 - len(z) * HALF_LOG_2PI + stretch)
        if order >= Order.GRADIENT:
            local = local._replace(gradient=back((found.gradient, -z, jnp.ones(())))[0])
        if order == Order.METRIC:
            by_u, by_z = jax.jacfwd(lambda x: unfold(x, data)[:2])(point)
            local = local._replace(metric=by_u.T @ found.metric @ by_u + by_z.T @ by_z)
        return local.unless(status)

    def prior(self, point: Array, data: Member, order: Order) -> Local:
        size, wiring = len(point), data.wiring
        whole = Local(jnp.zeros(()), jnp.zeros(size), jnp.zeros((size, size))).up_to(order)
        known, counted = wiring.omegas.shape[1], False
        if data.priors is not None:
            own, counted = data.priors.local(point[:known], order), data.priors.counted[0]
            whole = jax.tree.map(lambda it: jnp.pad(it, [(0, size - known)] * it.ndim) if it.ndim else it, own)
        if not wiring.numbers.shape[1]:
            return whole

        def correlations(x: Array) -> Array:
            return jnp.where(counted, -wiring.exponents @ jnp.log(_squares(x, wiring)[1]) - wiring.log_mass, 0.0)

        bend = np.pad(np.ones(wiring.numbers.shape[1]), (known, size - known - wiring.numbers.shape[1]))
        return whole.plus(Local(*jax.value_and_grad(correlations)(point), counted * np.diag(bend)).up_to(order))
