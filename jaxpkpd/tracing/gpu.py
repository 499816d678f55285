"""A function of one subject, loops and all, as one Pallas kernel with a GPU thread for each subject."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas

from .entries import Column, long_axis
from .graph import Graph, trace
from .kernel import as_for_gpu
from .lanes import Lanes, Memory, repeated, stored_rows

WIDTH = 128  # the threads of a warpgroup


def gpu_kernel(function: Callable[..., Any], mapped: Sequence[bool], interpret: bool) -> Callable[..., Any]:
    """Like `vmap(function)` over the `mapped` arguments. With `interpret`, the kernel's body runs as ordinary JAX.

    Tracing it raises NotImplementedError if the function does something that a kernel cannot.
    """

    @as_for_gpu()
    def run(*leaves: Array) -> Any:
        count = next(len(leaf) for leaf, own in zip(leaves, mapped) if own)
        rows = [leaf if own else jnp.broadcast_to(leaf, (count, *leaf.shape)) for leaf, own in zip(leaves, mapped)]
        graph, structure = trace(function, *(jax.ShapeDtypeStruct(it.shape[1:], it.dtype) for it in rows))
        # Subjects lie along the last axis, so that a warp reads adjacent numbers. Spare lanes repeat a subject.
        given = jnp.pad(jnp.concatenate([*map(_to_rows, rows)]), ((0, 0), (0, -count % WIDTH)), "edge")
        avals, blocks = [node.aval for node in graph.outputs], given.shape[1] // WIDTH
        ends = np.cumsum([aval.size for aval in avals])
        found = jax.ShapeDtypeStruct((int(ends[-1]) + stored_rows(graph), given.shape[1]), np.float64)
        if interpret:
            body = functools.partial(_body, graph, lambda: pallas.program_id(0))
            launch = pallas.pallas_call(body, found, grid=(blocks,), interpret=True)
        else:
            from jax.experimental.pallas import mosaic_gpu  # slow to import

            body = functools.partial(_body, graph, lambda: jax.lax.axis_index("block"))
            # The other semantics infers a layout for each operation, which takes minutes here; all have the same.
            params = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)
            launch = mosaic_gpu.kernel(
                body, out_type=found, compiler_params=params, grid=(blocks,), grid_names=("block",)
            )
        return structure.unflatten(map(_from_rows, jnp.split(launch(given)[:, :count], ends), avals))

    return run


def _to_rows(array: Array) -> Array:
    axis = long_axis(array.shape[1:])
    moved = jnp.moveaxis(array if axis is None else jnp.moveaxis(array, 1 + axis, -1), 0, -1)
    return moved.reshape(array.size // len(array), len(array)).astype(np.float64)


def _from_rows(rows: Array, aval: Any) -> Array:
    count, axis = rows.shape[1], long_axis(aval.shape)
    if axis is None:
        return rows.T.reshape(count, *aval.shape).astype(aval.dtype)
    moved = rows.T.reshape(count, *aval.shape[:axis], *aval.shape[axis + 1 :], aval.shape[axis])
    return jnp.moveaxis(moved, -1, 1 + axis).astype(aval.dtype)


def _body(graph: Graph, block: Callable[[], Any], given: Any, found: Any) -> None:
    """`found` has the results, and after them room for what the loops stack."""
    own = pallas.ds(block() * np.int32(WIDTH), WIDTH)
    source, lanes = Memory(given, own), Lanes(Memory(found, own), given[0, own] > 0)
    places = [lanes.memory.allocate(node.aval.shape) for node in graph.outputs]
    results = lanes.run(graph, [source.load(source.allocate(node.aval.shape), node.aval) for node in graph.inputs])
    by_length: dict[int, list[Any]] = {}
    for node, *output in zip(graph.outputs, places, results):
        axis = long_axis(node.aval.shape)
        by_length.setdefault(1 if axis is None else node.aval.shape[axis], []).append(output)

    def write(outputs: list[Any], position: Any, _: None = None) -> None:
        known: dict[Column, Any] = {}
        for place, result in outputs:
            lanes.store(place, result, position, known)

    for length, outputs in by_length.items():
        repeated(0, length, functools.partial(write, outputs), None) if length > 1 else write(outputs, np.int32(0))
