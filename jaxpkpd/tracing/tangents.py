"""Forward derivatives in many directions at once, with no arithmetic spent on structural zeros.

`jax.jacfwd` carries a dense vector beside every value. Here a tangent is a dict that holds only the
directions that reach its value, and each operation's partial derivatives serve all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .graph import Graph, Op, trace
from .structure import FLAT, SPREAD_RULES, Labels, scan_layout, settle

Tangent = dict[Any, Any]  # direction -> derivative; directions must sort, since JAX flattens dicts by key
Pushed = tuple[Sequence[Any], Sequence[Tangent]]

ONE, MINUS_ONE = np.float64(1), np.float64(-1)
PUSH_RULES: dict[str, Callable[[Op, list[Any], list[Tangent]], Pushed]] = {}


def push(graph: Graph, values: Sequence[Any], tangents: Sequence[Tangent]) -> tuple[list[Any], list[Tangent]]:
    """The outputs of `graph` and their tangents."""
    value = graph.constants | dict(zip(graph.inputs, values, strict=True))
    tangent = dict(zip(graph.inputs, tangents, strict=True))
    for op in graph.ops:
        given, moved = [value[node] for node in op.inputs], [tangent.get(node, {}) for node in op.inputs]
        if any(moved) and op.name not in FLAT and any(node.is_float for node in op.outputs):
            results, derivatives = PUSH_RULES.get(op.name, _push_any)(op, given, moved)
            tangent.update(zip(op.outputs, derivatives))
        else:
            results = op.apply(*given)
        value.update(zip(op.outputs, results))
    return [value[node] for node in graph.outputs], [tangent.get(node, {}) for node in graph.outputs]


def partials(function: Callable[[Any], list[Any]], scalars: Sequence[Any]) -> tuple[list[Any], list[Tangent]]:
    """`function(scalars)`, and for each of its results `{j: derivative by scalars[j]}` without the zeros."""
    return push(trace(function, list(scalars))[0], scalars, [{j: ONE} for j in range(len(scalars))])


def frozen_partials(function: Callable[[Any], list[Any]], scalars: Sequence[Any]) -> list[Tangent]:
    """The derivatives of `partials`, as constants: no enclosing derivative spends work on them."""
    graph, captured = trace(function, list(scalars))[0].opened()
    seeds: list[Tangent] = [{j: ONE} for j in range(len(scalars))]
    return push(graph, lax.stop_gradient([*scalars, *captured]), seeds + [{}] * len(captured))[1]


def combine(terms: Sequence[tuple[Any, Tangent]]) -> Tangent:
    """Σ factor × tangent."""
    result: Tangent = {}
    for factor, tangent in terms:
        for direction, derivative in tangent.items():
            term = derivative if factor is ONE else factor if derivative is ONE else lax.mul(factor, derivative)
            result[direction] = lax.add(result[direction], term) if direction in result else term
    return result


def _zeros(value: Any) -> Any:
    return np.zeros(jnp.shape(value), jnp.result_type(value))


def _filled(values: Sequence[Any], tangents: Sequence[Tangent], labels: Sequence[Labels]) -> list[Tangent]:
    """Tangents with explicit zeros, since what a loop carries must keep one structure."""
    return [
        {direction: tangent[direction] if direction in tangent else _zeros(value) for direction in directions}
        for value, tangent, directions in zip(values, tangents, labels)
    ]


def _push_any(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    """JAX's own rule, one direction at a time."""
    derivatives: list[Tangent] = [{} for _ in op.outputs]
    for direction in sorted(set().union(*tangents)):
        moved = [i for i, tangent in enumerate(tangents) if direction in tangent]

        def of_moved(*parts: Any, moved: list[int] = moved) -> Any:
            replaced = dict(zip(moved, parts))
            return op.apply(*(replaced.get(i, value) for i, value in enumerate(values)))

        _, results = jax.jvp(of_moved, [values[i] for i in moved], [tangents[i][direction] for i in moved])
        for node, derivative, result in zip(op.outputs, derivatives, results):
            if node.is_float:
                derivative[direction] = result
    return op.apply(*values), derivatives


def _push_linear(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    """An operation that only moves or adds numbers does the same to their derivatives."""

    def along(direction: Any) -> Any:
        parts = zip(op.inputs, values, tangents)
        return op.apply(*(t.get(direction, _zeros(v)) if node.is_float else v for node, v, t in parts))[0]

    return op.apply(*values), [{direction: along(direction) for direction in sorted(set().union(*tangents))}]


def _push_elementwise(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    (result,) = op.apply(*values)
    derivative = combine([(_slope(op, values, result, i), tangent) for i, tangent in enumerate(tangents) if tangent])
    shape = op.outputs[0].aval.shape
    return [result], [
        {key: d if jnp.shape(d) == shape else jnp.broadcast_to(d, shape) for key, d in derivative.items()}
    ]


def _slope(op: Op, values: list[Any], result: Any, i: int) -> Any:
    """The derivative of an elementwise operation by its operand `i`."""
    match op.name, i:
        case ("add" | "add_any", _) | ("sub", 0):
            return ONE
        case ("sub" | "neg", _):
            return MINUS_ONE
        case ("mul", _):
            return values[1 - i]
        case ("div", _):
            inverse = lax.div(ONE, values[1])
            return lax.neg(lax.mul(result, inverse)) if i else inverse
    unit = np.ones(jnp.shape(values[i]), jnp.result_type(values[i]))
    slope = jax.jvp(lambda x: op.apply(*values[:i], x, *values[i + 1 :])[0], [values[i]], [unit])[1]
    if op.name in ("pow", "sqrt") and i == 0:
        # A Hill term before any drug: an infinite slope times a derivative of 0 must give 0, not NaN.
        return jnp.where((values[0] == 0) & ~jnp.isfinite(slope), 0.0, slope)
    return slope


def _push_while(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    body, test = op.bodies
    first, carried = op.params["cond_nconsts"], len(values) - len(op.outputs)
    labels = SPREAD_RULES["while"](op, [frozenset(tangent) for tangent in tangents])

    def step(carry: Pushed) -> Pushed:
        results, derivatives = push(body, [*values[first:carried], *carry[0]], [*tangents[first:carried], *carry[1]])
        return results, _filled(results, derivatives, labels)

    start: Pushed = values[carried:], _filled(values[carried:], tangents[carried:], labels)
    return lax.while_loop(lambda carry: test(*values[:first], *carry[0])[0], step, start)


def _push_scan(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    (body,) = op.bodies
    first, size = scan_layout(op)
    end = first + size
    labels, _ = settle(body, [frozenset(tangent) for tangent in tangents], first, size)

    def step(carry: Pushed, row: Pushed) -> tuple[Pushed, Pushed]:
        results, derivatives = push(
            body, [*values[:first], *carry[0], *row[0]], [*tangents[:first], *carry[1], *row[1]]
        )
        return (results[:size], _filled(results, derivatives, labels)), (results[size:], derivatives[size:])

    start: Pushed = values[first:end], _filled(values[first:end], tangents[first:end], labels)
    rows: Pushed = values[end:], tangents[end:]
    last, stacked = lax.scan(step, start, rows, length=op.params["length"], reverse=op.params["reverse"])
    return [*last[0], *stacked[0]], [*last[1], *stacked[1]]


def _push_cond(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    labels = SPREAD_RULES["cond"](op, [frozenset(tangent) for tangent in tangents])

    def through(branch: Graph) -> Pushed:
        results, derivatives = push(branch, values[1:], tangents[1:])
        return results, _filled(results, derivatives, labels)

    return lax.switch(values[0], [lambda branch=branch: through(branch) for branch in op.bodies])


ELEMENTWISE = {
    *("add", "add_any", "sub", "neg", "mul", "div", "rem", "max", "min", "abs", "square", "integer_pow", "pow"),
    *(
        "sqrt",
        "rsqrt",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "logistic",
        "erf",
        "erfc",
        "lgamma",
        "digamma",
        "polygamma",
    ),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
}
REARRANGING = {
    *("select_n", "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice"),
    *("concatenate", "stack", "rev", "copy", "convert_element_type"),
}
PUSH_RULES.update(dict.fromkeys(ELEMENTWISE, _push_elementwise))
PUSH_RULES.update(dict.fromkeys(REARRANGING | {"reduce_sum"}, _push_linear))
PUSH_RULES.update({"while": _push_while, "scan": _push_scan, "cond": _push_cond})
