"""Sparsity and linearity, proved by a pass over a graph. In doubt, the answer is "dense" and "nonlinear"."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from .graph import Graph, Node, Op

Labels = frozenset[Any]
NONE: Labels = frozenset()

FLAT = {"stop_gradient", "floor", "ceil", "round", "sign"}  # their derivative is 0
SPREAD_RULES: dict[str, Callable[[Op, list[Labels]], list[Labels]]] = {}


def spread(graph: Graph, labels: Sequence[Labels]) -> list[Labels]:
    """For each output, the labels of the inputs that its derivative can involve."""
    found = dict(zip(graph.inputs, labels))
    for op in graph.ops:
        given = [found.get(node, NONE) for node in op.inputs]
        if any(given) and op.name not in FLAT:
            rule = SPREAD_RULES.get(op.name)
            result = rule(op, given) if rule else [NONE.union(*given)] * len(op.outputs)
            found.update((node, labels) for node, labels in zip(op.outputs, result) if node.is_float)
    return [found.get(node, NONE) for node in graph.outputs]


def settle(body: Graph, labels: Sequence[Labels], first: int, size: int) -> tuple[list[Labels], list[Labels]]:
    """Feed a loop body's first `size` outputs back to its inputs from `first` on, until no label spreads further.

    Returns the labels of the carried values, and of the remaining outputs.
    """
    labels, carried = list(labels), slice(first, first + size)
    while True:
        result = spread(body, labels)
        grown = [old | new for old, new in zip(labels[carried], result)]
        if grown == labels[carried]:
            return grown, result[size:]
        labels[carried] = grown


def scan_layout(op: Op) -> tuple[int, int]:
    """A scan's numbers of constants and carried values, read from shapes since its parameters vary by JAX version."""
    body = op.bodies[0]
    carried = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(op.outputs, body.outputs))
    whole = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(op.inputs, body.inputs))
    return whole - carried, carried


def _spread_while(op: Op, labels: list[Labels]) -> list[Labels]:
    return settle(op.bodies[0], labels[op.params["cond_nconsts"] :], op.params["body_nconsts"], len(op.outputs))[0]


def _spread_scan(op: Op, labels: list[Labels]) -> list[Labels]:
    carried, stacked = settle(op.bodies[0], labels, *scan_layout(op))
    return carried + stacked


def _spread_cond(op: Op, labels: list[Labels]) -> list[Labels]:
    return [NONE.union(*each) for each in zip(*(spread(branch, labels[1:]) for branch in op.bodies))]


SPREAD_RULES.update({"while": _spread_while, "scan": _spread_scan, "cond": _spread_cond})


def dependence(graph: Graph, labels: Sequence[Collection[Hashable]]) -> list[Labels]:
    """For each output, the labels of the inputs that can change it in any way, through comparisons too."""
    found = dict(zip(graph.inputs, map(frozenset, labels)))
    for op in graph.ops:
        found.update(dict.fromkeys(op.outputs, NONE.union(*(found.get(node, NONE) for node in op.inputs))))
    return [found.get(node, NONE) for node in graph.outputs]


CONSTANT, AFFINE, OTHER = range(3)
_KEEPS_DEGREE = {"add", "add_any", "sub", "neg", "copy"}
_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign"}
_BENDS = {"max", "min", "abs"}


def degrees(graph: Graph, variables: Collection[Node], piecewise: bool = False) -> dict[Node, int]:
    """How each value depends on `variables`. With `piecewise`, how it does so between jumps and corners."""
    found = dict.fromkeys(variables, AFFINE)
    for op in graph.ops:
        given = [found.get(node, CONSTANT) for node in op.inputs]
        if any(given):
            found.update(dict.fromkeys(op.outputs, _degree(op, given, piecewise)))
    return found


def _degree(op: Op, given: list[int], piecewise: bool) -> int:
    if op.name in _KEEPS_DEGREE or (op.name == "convert_element_type" and op.outputs[0].is_float):
        return max(given)
    if op.name == "mul":
        return min(sum(given), OTHER)
    if op.name == "select_n" and given[0] == CONSTANT:
        return max(given)
    if (op.name == "div" or (piecewise and op.name == "rem")) and given[1] == CONSTANT:
        return given[0]
    if piecewise and max(given) == AFFINE and op.name in _STEPS | _BENDS:
        return AFFINE if op.name in _BENDS else CONSTANT
    return OTHER


def is_affine(graph: Graph, variables: Collection[Node], piecewise: bool = False) -> bool:
    """Whether every output is a + B·variables, with a and B free of them."""
    found = degrees(graph, variables, piecewise)
    return all(found.get(node, CONSTANT) != OTHER for node in graph.outputs)


def has_offset(graph: Graph, variables: Collection[Node]) -> list[bool]:
    """For each output, whether it can be other than 0 when all of `variables` are 0."""
    zero = set(variables)
    for op in graph.ops:
        given = [node in zero for node in op.inputs]
        if (
            (op.name in _KEEPS_DEGREE and all(given))
            or (op.name == "mul" and any(given))
            or (op.name == "div" and given[0])
        ):
            zero.update(op.outputs)
    return [node not in zero for node in graph.outputs]
