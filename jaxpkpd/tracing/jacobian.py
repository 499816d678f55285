"""The Jacobian of any function that solves ODEs through `flow`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .graph import trace
from .tangents import Tangent, push

MOST_AT_ONCE = 16


def jacobian(
    function: Callable[[list[Any]], Any], inputs: Sequence[Array], sizes: Array, at_once: bool = True
) -> tuple[Any, Any]:
    """`function(inputs)`, and for each of its leaves the derivatives by every number in `inputs`, on a last axis.

    Derivative j is multiplied by `sizes[j]`. That should be a natural change of input j, since the solver holds
    the product to the same tolerance as the states. A leaf that no input reaches has None.

    A few directions go through one solve. The code to compile grows with their number, so many directions, or any
    if not `at_once`, go through a loop instead.
    """
    graph, structure = trace(function, list(inputs))
    shapes = [jnp.shape(value) for value in inputs]
    edges = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    spans, count = [range(a, b) for a, b in itertools.pairwise(edges)], edges[-1]

    def seed(j: Any, span: range, shape: tuple[int, ...]) -> Array:
        return jnp.where(np.reshape(span, shape) == j, sizes[j], 0.0)

    if at_once and count <= MOST_AT_ONCE:
        seeds = [{j: seed(j, span, shape) if shape else sizes[j] for j in span} for span, shape in zip(spans, shapes)]
        values, tangents = push(graph, inputs, seeds)
        columns = [_stacked(tangent, value, count) for tangent, value in zip(tangents, values)]
    else:

        def along(j: Array) -> tuple[list[Any], list[Tangent]]:
            return push(graph, inputs, [{0: seed(j, span, shape)} for span, shape in zip(spans, shapes)])

        repeated, tangents = jax.lax.map(along, np.arange(count, dtype=np.uint32))
        values = [value[0] for value in repeated]
        columns = [jnp.moveaxis(tangent[0], 0, -1) if tangent else None for tangent in tangents]
    return structure.unflatten(values), structure.unflatten(columns)


def _stacked(tangent: Tangent, value: Array, count: int) -> Array | None:
    zero = np.zeros(jnp.shape(value))
    return jnp.stack([tangent.get(j, zero) for j in range(count)], axis=-1) if tangent else None
