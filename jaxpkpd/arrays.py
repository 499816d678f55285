"""Array helpers that every layer needs. The linear algebra is elementwise, so that it fits in one kernel."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree = TypeVar("Tree")


def is_traced(tree: Any) -> bool:
    """Whether a caller's `jit`, `vmap` or `grad` has reached any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*trees: Any) -> Any:
    """NumPy for concrete values, which keeps float64 and compiles nothing; `jax.numpy` for traced ones."""
    return jnp if is_traced(trees) else np


def as_float(value: Any) -> Any:
    """A float64 NumPy array, or a traced array in the caller's precision."""
    return namespace(value).asarray(value, dtype=float)


def select(condition: Any, chosen: Tree, otherwise: Tree) -> Tree:
    """`where` over a pytree."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def total(terms: Iterable[Any]) -> Any:
    """`sum` without the leading 0, which would be traced as one more operation."""
    terms = list(terms)
    return functools.reduce(operator.add, terms) if terms else np.float64(0)


def all_of(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, np.True_)


def pad_to(array: Any, shape: tuple[int, ...], fill: Any = 0) -> np.ndarray:
    """Extend a NumPy array at the end of each axis."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype) if fill == 0 else np.full(shape, fill, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def dot(a: Array, b: Array) -> Array:
    """`a @ b` for a vector `b`."""
    return jnp.sum(a * jnp.broadcast_to(b, a.shape), axis=-1)


def product(*matrices: Array) -> Array:
    """`a @ b @ ...`."""
    return functools.reduce(lambda a, b: jnp.sum(a[:, None, :] * b.T[None], axis=-1), matrices)


def outer(a: Array, b: Array) -> Array:
    return a[:, None] * b[None, :]


def sweep(matrix: Array, chosen: Array, least_pivot: Array | float = -np.inf) -> tuple[Array, Array]:
    """Gauss-Jordan elimination on the `chosen` diagonal entries. With A the chosen block:

        [A B]      [ A⁻¹     A⁻¹B     ]
        [C D]  ->  [-CA⁻¹    D - CA⁻¹B]

    One operation thus inverts, solves and takes Schur complements. A pivot that is not above
    `least_pivot` is passed over. Returns the matrix, and which entries were eliminated.
    """
    if not len(chosen):
        return matrix, chosen
    rows, columns = (jnp.arange(size) for size in matrix.shape)
    floor = jnp.broadcast_to(least_pivot, chosen.shape)

    def eliminate(matrix: Array, at: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        k, wanted, least = at
        row, column = (jax.lax.dynamic_index_in_dim(matrix, k, axis, keepdims=False) for axis in (0, 1))
        pivot = jax.lax.dynamic_index_in_dim(row, k, keepdims=False)
        usable = wanted & (pivot > least)
        row = jnp.where(columns == k, 1.0, row) / jnp.where(usable, pivot, 1.0)
        rest = jnp.where((columns == k)[None, :], 0.0, matrix) - outer(column, row)
        return jnp.where(usable, jnp.where((rows == k)[:, None], row[None, :], rest), matrix), usable

    return jax.lax.scan(eliminate, matrix, (jnp.arange(len(chosen), dtype=jnp.uint32), chosen, floor))
