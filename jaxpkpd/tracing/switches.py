"""Where a function of time jumps, read from its comparisons with `t`, so that a solver can stop there."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .graph import Graph, Op
from .structure import AFFINE, CONSTANT, degrees, dependence
from .tangents import ONE, push

_COMPARISONS = {"lt", "le", "gt", "ge", "max", "min"}
_COMPARISONS |= {
    "abs",
    "sign",
    "logistic",
    "tanh",
    "erf",
    "square",
    "integer_pow",
}  # with 0, the middle of a smooth switch
_PERIODIC = {"floor", "ceil", "round", "rem"}


def switch_times(graph: Graph, t: Array, others: list[Any]) -> list[Array]:
    """The next time at which each jump or corner in `graph(t, *others, *states)` can happen; some may lie in the past.

    A jump is found if what it compares or rounds is piecewise affine in `t` and free of the states.
    """
    states = graph.inputs[1 + len(others) :]
    degree = degrees(graph, graph.inputs[:1], piecewise=True)
    clock = Graph(graph.ops, graph.inputs[: 1 + len(others)], [], graph.constants)
    times = []
    for op in graph.ops:
        if op.name not in _COMPARISONS | _PERIODIC or max(degree.get(node, CONSTANT) for node in op.inputs) != AFFINE:
            continue
        marks = [{"state"} if node in states else set() for node in graph.inputs]
        if any(dependence(graph.computing(op.inputs), marks)) or op.outputs[0].aval.shape:
            continue
        values, tangents = push(clock.computing(op.inputs), [t, *others], [{0: ONE}, *[{}] * len(others)])
        times.append(t + _wait(op, values, [tangent.get(0, 0.0) for tangent in tangents]))
    return times


def _wait(op: Op, values: list[Any], slopes: list[Any]) -> Array:
    """The time until an operation's result jumps, if its operands keep their slopes."""
    if op.name in _COMPARISONS:
        gap, slope = sum(values[1:]) - values[0], slopes[0] - sum(slopes[1:])
    else:
        period = values[1] if op.name == "rem" else 1.0
        phase, slope = values[0] / period + (0.5 if op.name == "round" else 0.0), slopes[0] / period
        gap = jnp.where(slope > 0, jnp.floor(phase) + 1, jnp.ceil(phase) - 1) - phase
    return jnp.where(slope == 0, jnp.inf, gap / jnp.where(slope == 0, 1.0, slope))
