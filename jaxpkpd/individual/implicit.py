"""Derivatives of a finished fit, by the implicit function theorem: at the optimum g = 0, so du = −H⁻¹ dg."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..batch.traced import over_tracers
from ..objective.likelihood import Evaluation, Likelihood, Problem
from ..objective.space import Space
from ..optimise.information import Blocks, eliminate, movable
from .optimum import Finder, Optimum
from .summary import Information


@dataclasses.dataclass(frozen=True)
class _Evaluate:
    likelihood: Likelihood
    differentiates = True

    def __call__(self, point: Array, problem: Problem) -> Evaluation:
        return self.likelihood.evaluate(point, problem)


def _own_blocks(point: Array, hessian: Array, space: Space) -> Blocks:
    inside = movable(point, space)
    return eliminate(hessian, inside & ~space.shared, inside & space.shared)


def _shared_prior_gradient(point: Array, space: Space) -> Array:
    return space.penalty(point, space.shared)[1]


def _newton_step(point: Array, hessian: Array, change: Array, space: Space) -> Array:
    """−H⁻¹ change, through the Schur complement of the subjects' own blocks."""
    blocks, first = jax.vmap(_own_blocks)(point, hessian, space), jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), space)
    prior = jax.jacfwd(_shared_prior_gradient)(point[0], first)
    shared = first.shared & movable(point[0], first)
    inverse = eliminate(blocks.schur.sum(axis=0) + prior, shared, jnp.zeros_like(shared)).inverse
    common = inverse @ jnp.einsum("spq,sp->q", blocks.response, change)
    return -jnp.einsum("spq,sq->sp", blocks.inverse, change) - blocks.response @ common


def differentiable(
    search: Callable[[Problem], tuple[Optimum, Any]], finder: Finder, likelihood: Likelihood, problem: Problem
) -> tuple[Optimum, Any]:
    """`search(problem)`, an optimum and what else was found, with derivatives that ignore the iterations."""
    leaves, structure = jax.tree.flatten(problem)
    rebuild, traced = over_tracers(functools.partial(jax.tree.unflatten, structure), leaves)

    @jax.custom_jvp
    def find(*values: Any) -> tuple[Optimum, Any]:
        return search(rebuild(*values))

    def linearise(values: Any, tangents: Any) -> Any:
        moving = {
            i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
        }
        (optimum, others), problem = find(*values), rebuild(*values)

        def moved(parts: dict[int, Any]) -> Problem:
            return rebuild(*(parts.get(i, value) for i, value in enumerate(values)))

        def evaluate(point: Array, parts: dict[int, Any]) -> Evaluation:
            return finder.driver.map(_Evaluate(likelihood), point, moved(parts))

        def gradient(parts: dict[int, Any]) -> Array:
            space = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), moved(parts).space)
            return evaluate(optimum.point, parts).gradient.at[0].add(_shared_prior_gradient(optimum.point[0], space))

        parts = {i: values[i] for i in moving}
        hessian = finder.driver.map(Information(likelihood, "observed"), optimum.point, problem)
        change = jax.jvp(gradient, (parts,), (moving,))[1]
        step = _newton_step(optimum.point, jnp.nan_to_num(hessian), change, problem.space)
        found = jax.jvp(evaluate, (optimum.point, parts), (step, moving))[1]
        still = (np.zeros(leaf.shape, jax.dtypes.float0) for leaf in optimum[2:])
        return (optimum, others), (Optimum(step, found, *still), jax.tree.map(jnp.zeros_like, others))

    find.defjvp(linearise, symbolic_zeros=True)
    return find(*(leaves[i] for i in traced))
