"""The driver under a caller's `jit`, `vmap` or `grad`: a plain loop over chunks, and the rule for derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..arrays import is_traced
from ..tracing import jacobian, on_cpu
from .engine import vectorised
from .task import LANES, Task


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


@functools.partial(jax.jit, static_argnums=0)
def _in_chunks(task: Task, *leaves: Any) -> Any:
    count, kernel = task.count(leaves), vectorised(task)
    if task.kernel or not on_cpu():
        return kernel(*leaves)
    lanes = min(count, LANES)
    rows = np.minimum(np.arange(-(-count // lanes) * lanes), count - 1).reshape(-1, lanes)

    def chunk(own: list[Any]) -> Any:
        return kernel(*(leaf if part is None else part for leaf, part in zip(leaves, own)))

    def split(leaf: Array) -> Array:
        return leaf.reshape(*rows.shape, *leaf.shape[1:]) if rows.size == count else leaf[rows]

    results = jax.lax.map(chunk, [split(leaf) if mapped else None for leaf, mapped in zip(leaves, task.mapped)])
    return jax.tree.map(lambda it: it.reshape(rows.size, *it.shape[2:])[:count], results)


def over_tracers(function: Callable[..., Any], leaves: Sequence[Any]) -> tuple[Callable[..., Any], list[int]]:
    """`function` of the traced leaves alone, and their positions. The others stay NumPy, and so keep float64."""
    traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    kept = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
    return lambda *values: function([dict(zip(traced, values)).get(i, leaf) for i, leaf in enumerate(kept)]), traced


def _vectorised(task: Task, leaves: Sequence[Any]) -> Any:
    """`_in_chunks` in float64. A caller's `vmap` adds subjects, rather than widening the chunks past the cache."""
    precision = jnp.result_type(float)
    count = task.count(leaves)

    def run(leaves: list[Any]) -> Any:
        with jax.enable_x64(True):
            results = _in_chunks(
                task, *(jnp.asarray(leaf, float) if _is_float(leaf) else jnp.asarray(leaf) for leaf in leaves)
            )
            return jax.tree.map(lambda it: it.astype(precision) if _is_float(it) else it, results)

    of_tracers, traced = over_tracers(run, leaves)
    complete, _ = over_tracers(list, leaves)
    call = jax.custom_batching.custom_vmap(of_tracers)

    @call.def_vmap
    def merge_axes(size: int, batched: list[bool], *values: Any) -> Any:
        merged, is_batched = complete(*values), dict(zip(traced, batched))
        for i, (leaf, mapped) in enumerate(zip(merged, task.mapped)):
            if is_batched.get(i):
                merged[i] = leaf.reshape(size * count, *leaf.shape[2:]) if mapped else jnp.repeat(leaf, count, axis=0)
            elif mapped:
                merged[i] = (np if isinstance(leaf, np.ndarray) else jnp).tile(leaf, (size, *[1] * (leaf.ndim - 1)))
        wider = dataclasses.replace(
            task, mapped=tuple(m or is_batched.get(i, False) for i, m in enumerate(task.mapped))
        )
        results = jax.tree.map(lambda it: it.reshape(size, count, *it.shape[1:]), _vectorised(wider, merged))
        return results, jax.tree.map(lambda _: True, results)

    return call(*(leaves[i] for i in traced))


@dataclasses.dataclass(frozen=True)
class _WithJacobian:
    """A task's results, and their derivatives by the arguments at `moved`."""

    task: Task
    moved: tuple[int, ...]

    def __call__(self, *leaves: Any) -> Any:
        def of_moved(values: list[Any]) -> Any:
            return self.task(*(dict(zip(self.moved, values)).get(i, leaf) for i, leaf in enumerate(leaves)))

        values = [leaves[i] for i in self.moved]
        flat = jax.lax.stop_gradient(jnp.concatenate([jnp.ravel(value) for value in values]))
        sizes = jnp.where(abs(flat) > 0, abs(flat), 1.0)
        first_order = not isinstance(self.task.function, _WithJacobian) and not getattr(
            self.task.function, "differentiates", False
        )
        results, slopes = jacobian(of_moved, values, sizes, at_once=first_order)
        return results, jax.tree.map(lambda slope: slope / jnp.broadcast_to(sizes, slope.shape), slopes)


def run_traced(task: Task, leaves: Sequence[Any]) -> Any:
    """`task` for every subject, with derivatives from forward sensitivities.

    The tangent is J·v, which JAX can transpose, so the one rule serves `jvp` and `grad`. J comes from this same
    function, which serves `hessian` and beyond.
    """
    of_tracers, traced = over_tracers(functools.partial(_vectorised, task), leaves)
    complete, _ = over_tracers(list, leaves)
    call = jax.custom_jvp(of_tracers)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def linearise(values: Any, tangents: Any) -> Any:
        moving = {
            i: t for i, t in zip(traced, tangents) if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
        }
        arguments = complete(*values)
        count = task.count(arguments)
        flat = jax.tree.structure((0,) * len(arguments))
        wider = dataclasses.replace(task, function=_WithJacobian(task, tuple(moving)), structure=flat)
        results, slopes = run_traced(wider, arguments)
        rows = [
            t.reshape(count, -1) if task.mapped[i] else jnp.broadcast_to(t.ravel(), (count, t.size))
            for i, t in moving.items()
        ]
        direction = jnp.concatenate(rows, axis=1)

        def along(result: Any, slope: Any) -> Any:
            if result is None or slope is None:
                return result if result is None else SymbolicZero(jax.typeof(result).to_tangent_aval())
            flat = slope.reshape(count, math.prod(result.shape[1:]), -1)
            return jnp.einsum("srd,sd->sr", flat, direction.astype(slope.dtype), precision="highest").reshape(
                result.shape
            )

        return results, jax.tree.map(along, results, slopes, is_leaf=lambda node: node is None)

    return call(*(leaves[i] for i in traced))


def in_float64(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function(tree)` in float64, with the results in the precision of the caller's trace, if there is one."""
    if not is_traced(tree) or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return function(tree)

    def cast(tree: Any, precision: Any) -> Any:
        return jax.tree.map(
            lambda it: it.astype(precision) if isinstance(it, jax.Array) and _is_float(it) else it, tree
        )

    with jax.enable_x64(True):
        return cast(function(cast(tree, np.float64)), np.float32)
