"""Keeping batches of large matrices away from LAPACK on a CPU, where they can hang the process.

jaxlib splits such a batch among XLA's threads, and waits for them on one of those same threads. When as many calls
wait as there are threads, none is left to do the work. A single matrix, or a batch of small ones, is never split.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

from .kernel import on_cpu

_SPLIT_FROM = 200_000  # operations in a batch
_OPERATIONS = {"cholesky": 1, "lu": 1, "triangular_solve": 1} | dict.fromkeys(("qr", "eigh", "eig", "svd", "schur"), 40)
_SMALL = 12  # rows


def safe_vmap(function: Callable[..., Any], mapped: Sequence[bool]) -> Callable[..., Any]:
    """`vmap` over the `mapped` arguments, or a loop if that would make such a batch, as a large stiff model does."""
    together = jax.jit(jax.vmap(function, [0 if own else None for own in mapped]))

    def run(*args: Any) -> Any:
        if not on_cpu() or not _could_hang(together.trace(*args).jaxpr.jaxpr):
            return together(*args)

        def one(row: list[Any]) -> Any:
            return function(*(part if own else arg for part, arg, own in zip(row, args, mapped)))

        return jax.lax.map(one, [arg if own else None for arg, own in zip(args, mapped)])

    return run


def _could_hang(jaxpr: Any) -> bool:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _OPERATIONS:
            *batch, rows, columns = eqn.invars[0].aval.shape
            work = _OPERATIONS[eqn.primitive.name] * eqn.invars[-1].aval.size * max(rows, columns)
            if math.prod(batch) > 1 and work >= _SPLIT_FROM:
                return True
    return any(_could_hang(inner) for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params))


def _matrix_by_matrix(function: Callable[..., Array], matrix: Array, *others: Array) -> Array:
    """Under `vmap`, a loop over large matrices. The work around it stays vectorised."""
    looped = len(matrix) > _SMALL and on_cpu()
    return (jax.custom_batching.sequential_vmap(function) if looped else function)(matrix, *others)


def cholesky(matrix: Array) -> Array:
    """The lower factor; NaN unless the matrix is positive definite."""
    return _matrix_by_matrix(jnp.linalg.cholesky, matrix)


def solve_lower(root: Array, right: Array, transposed: bool = False) -> Array:
    solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=True, trans=int(transposed))
    return _matrix_by_matrix(solve, root, right)


def solve_factored(root: Array, right: Array) -> Array:
    """(root rootᵀ)⁻¹ right."""
    return _matrix_by_matrix(lambda root, right: jax.scipy.linalg.cho_solve((root, True), right), root, right)
