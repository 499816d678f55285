"""A traced function as one flat list of operations, with nested `jit` calls inlined and dead code dropped."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A value in a graph."""

    aval: Any

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One primitive. `apply` takes a value for each input and gives a list of outputs."""

    name: str
    apply: Callable[..., Sequence[Any]]
    params: dict[str, Any]
    inputs: list[Node]
    outputs: list[Node]

    @functools.cached_property
    def bodies(self) -> list["Graph"]:
        """The graphs inside a control-flow operation: a loop's body (then its test), or the branches."""
        if self.name == "cond":
            return [graph_of(branch) for branch in self.params["branches"]]
        return [graph_of(self.params[key]) for key in ("jaxpr", "body_jaxpr", "cond_jaxpr") if key in self.params]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    ops: list[Op]
    inputs: list[Node]
    outputs: list[Node]
    constants: dict[Node, Any]

    def __call__(self, *args: Any) -> list[Any]:
        values = self.constants | dict(zip(self.inputs, args, strict=True))
        for op in self.ops:
            values.update(zip(op.outputs, op.apply(*(values[node] for node in op.inputs))))
        return [values[node] for node in self.outputs]

    def as_function(self, structure: Any) -> Callable[..., Any]:
        """A function of pytrees again, given the `structure` of its result."""
        return lambda *args: structure.unflatten(self(*jax.tree.leaves(args)))

    def computing(self, outputs: Sequence[Node]) -> "Graph":
        """The part of the graph that `outputs` need."""
        needed, ops = set(outputs), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        constants = {node: value for node, value in self.constants.items() if node in needed}
        return Graph(ops[::-1], self.inputs, list(outputs), constants)

    def hoist(self) -> "Graph":
        """Run now whatever does not depend on the inputs, so that a loop over the graph does not repeat it."""
        known, ops = dict(self.constants), []
        for op in self.ops:
            if all(node in known for node in op.inputs):
                known.update(zip(op.outputs, op.apply(*(known[node] for node in op.inputs))))
            elif op.name == "div" and op.inputs[1] in known and op.inputs[1].is_float:
                inverse = Node(op.inputs[1].aval)  # a division costs several multiplications
                known[inverse] = 1 / jnp.asarray(known[op.inputs[1]])
                ops.append(Op("mul", lambda a, b: [jax.lax.mul(a, b)], {}, [op.inputs[0], inverse], op.outputs))
            else:
                ops.append(op)
        return Graph(ops, self.inputs, self.outputs, known).computing(self.outputs)

    def opened(self) -> tuple["Graph", list[Any]]:
        """Turn the traced values that the graph closes over into trailing inputs, and return those values."""
        captured = {node: value for node, value in self.constants.items() if isinstance(value, jax.core.Tracer)}
        constants = {node: value for node, value in self.constants.items() if node not in captured}
        return Graph(self.ops, [*self.inputs, *captured], self.outputs, constants), list(captured.values())


def graph_of(closed_jaxpr: Any) -> Graph:
    ops: list[Op] = []
    constants: dict[Node, Any] = {}

    def constant(aval: Any, value: Any) -> Node:
        constants[node := Node(aval)] = value
        return node

    def inline(closed: Any, args: list[Node]) -> list[Node]:
        jaxpr = closed.jaxpr
        nodes = {var: constant(var.aval, value) for var, value in zip(jaxpr.constvars, closed.consts)}
        nodes.update(zip(jaxpr.invars, args))

        def read(atoms: Sequence[Any]) -> list[Node]:
            return [constant(atom.aval, atom.val) if isinstance(atom, Literal) else nodes[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "jit":
                outputs = inline(eqn.params["jaxpr"], read(eqn.invars))
            else:
                outputs = [Node(var.aval) for var in eqn.outvars]
                ops.append(Op(eqn.primitive.name, functools.partial(_bind, eqn), eqn.params, read(eqn.invars), outputs))
            nodes.update(zip(eqn.outvars, outputs))
        return read(jaxpr.outvars)

    inputs = [Node(var.aval) for var in closed_jaxpr.jaxpr.invars]
    outputs = inline(closed_jaxpr, inputs)
    return Graph(ops, inputs, outputs, constants).computing(outputs)


def _bind(eqn: Any, *values: Any) -> Sequence[Any]:
    result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def trace(function: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """The graph of `function` over the leaves of `args`, and the tree structure of its result."""
    # A fresh lambda keeps JAX from caching a trace that closes over values of an enclosing one.
    jaxpr, shapes = jax.make_jaxpr(lambda *inner: function(*inner), return_shape=True)(*args)
    return graph_of(jaxpr), jax.tree.structure(shapes)


def hoisted(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, with all that does not depend on its arguments computed here, once."""
    graph, structure = trace(function, *example)
    return graph.hoist().as_function(structure)
