"""An ODE solve as one primitive, whose derivative is a larger ODE solve.

Differentiating through a stepper leaves its error control blind to the derivatives: a response that rests at
baseline is crossed in a few huge steps, and its sensitivities come out as nonsense. So `push` does not look
inside `flow`. It extends the system by its sensitivity equations, less their structural zeros,

    S' = (∂f/∂y) S + ∂f/∂θ,      S(t0) = dy0 − f(t0, y0) dt0,      dy1 = S(t1) + f(t1, y1) dt1,

and the stepper controls all of it. The result is again a `flow`, so higher orders follow by repetition.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .crossings import Across, Crossings, Passage
from .graph import Graph, Op, trace
from .structure import NONE, SPREAD_RULES, Labels, settle
from .tangents import ONE, PUSH_RULES, Pushed, Tangent, combine, push

Field = Callable[[Array, list[Array]], list[Array]]  # (t, y) -> dy/dt


class Stepper(Protocol):
    """Solves from `t0` to `t1`. `control` is its own memory, which has no derivative.

    `owners[i]` is the state that component `i` is, or is a sensitivity of. `across` corrects the end of each
    step for the thresholds that it has crossed. Must be hashable.
    """

    def __call__(
        self,
        field: Field,
        t0: Array,
        t1: Array,
        y: list[Array],
        control: Any,
        owners: tuple[int, ...],
        across: Across | None,
    ) -> tuple[list[Array], Any]: ...


@dataclasses.dataclass(frozen=True)
class _System:
    """The static half of a flow. Its operands are t0, t1, the control's leaves, y, and what the field closes over."""

    stepper: Stepper
    field: Graph
    control: Any
    owners: tuple[int, ...]
    jumping: Crossings | None = None  # of a system with sensitivities, whose field has thresholds

    @functools.cached_property
    def crossings(self) -> Crossings | None:
        is_plain = self.owners == tuple(range(len(self.owners)))
        return Crossings.of(self.field) if is_plain else self.jumping

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any, list[Any], list[Any], list[Any]]:
        t0, t1, *rest = operands
        first, end = self.control.num_leaves, self.control.num_leaves + len(self.owners)
        return t0, t1, rest[:first], rest[first:end], rest[end:]

    def bind(self, t0: Any, t1: Any, control: list[Any], y: list[Any], captured: list[Any]) -> tuple[Any, Any]:
        """The control's leaves and y at `t1`."""
        results = _flow_p.bind(t0, t1, *control, *y, *captured, system=self)
        return results[: len(control)], results[len(control) :]


def flow(stepper: Stepper, field: Field, t0: Any, t1: Any, y: list[Any], control: Any) -> tuple[list[Array], Any]:
    """`stepper(field, t0, t1, y, control)`, in a form that `push` can differentiate."""
    graph, captured = trace(field, t0, y)[0].hoist().opened()
    leaves, structure = jax.tree.flatten(control)
    leaves, y = _System(stepper, graph, structure, tuple(range(len(y)))).bind(t0, t1, leaves, y, captured)
    return y, jax.tree.unflatten(structure, leaves)


def move_end(field: Field, t: Array, y: list[Array]) -> list[Array]:
    """`y` itself, but with the derivatives of a solution of `field` that is read at the moving time `t`."""
    return flow(_stay, field, lax.stop_gradient(t), t, y, ())[0]


def _stay(field: Field, t0: Array, t1: Array, y: list[Array], control: Any, owners: Any, across: Any) -> Any:
    return y, control


def _solve(*operands: Any, system: _System) -> list[Any]:
    t0, t1, leaves, y, captured = system.split(operands)
    control = system.control.unflatten(leaves)
    across = system.jumping.across(captured) if system.jumping else None
    y, control = system.stepper(lambda t, y: system.field(t, *y, *captured), t0, t1, y, control, system.owners, across)
    return [*jax.tree.leaves(control), *y]


def opened_flow(op: Op) -> Graph:
    """The stepper's own operations, for an interpreter that has no rule for a flow."""
    example = (jax.ShapeDtypeStruct(node.aval.shape, node.aval.dtype) for node in op.inputs)
    return trace(functools.partial(_solve, system=op.params["system"]), *example)[0]


def _shapes(*avals: Any, system: _System) -> list[Any]:
    _, _, control, y, _ = system.split(avals)
    return [aval.update(weak_type=False) for aval in (*control, *y)]


@functools.lru_cache(maxsize=16)
def _batched_solve(system: _System, axes: tuple[int | None, ...]) -> Callable[..., Any]:
    """`vmap` revisits a loop's body several times. The `jit` makes the stepper cost one trace, not one a visit."""
    return jax.jit(jax.vmap(functools.partial(_solve, system=system), axes))


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, system: _System) -> tuple[list[Any], list[int]]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    moving = 2 + system.control.num_leaves + len(system.owners)
    front = [batching.bdim_at_front(operand, axis, size) for operand, axis in zip(operands[:moving], axes)]
    results = _batched_solve(system, (*[0] * moving, *axes[moving:]))(*front, *operands[moving:])
    return results, [0] * len(results)


def _sensitivities(system: _System, labels: Sequence[Labels]) -> list[Labels]:
    """For each state, the directions in which it needs a sensitivity equation."""
    t0, _, _, y, captured = system.split(labels)
    needed = [state | t0 for state in y]
    while True:
        needed = settle(system.field, [NONE, *needed, *captured], 1, len(y))[0]
        jumps = system.crossings.spread([NONE, *needed, *captured]) if system.crossings else needed
        if all(more <= own for more, own in zip(jumps, needed)):
            return needed
        needed = [own | more for more, own in zip(jumps, needed)]


def _spread_flow(op: Op, labels: list[Labels]) -> list[Labels]:
    system = op.params["system"]
    return [NONE] * system.control.num_leaves + [state | labels[1] for state in _sensitivities(system, labels)]


def _push_flow(op: Op, values: list[Any], tangents: list[Tangent]) -> Pushed:
    system: _System = op.params["system"]
    t0, t1, leaves, y, captured = system.split(values)
    dt0, dt1, _, dy, d_captured = system.split(tangents)
    n = len(y)
    needed = _sensitivities(system, [frozenset(tangent) for tangent in tangents])
    slots = [(i, direction) for i in range(n) for direction in sorted(needed[i])]

    def unpack(z: list[Any]) -> list[Tangent]:
        return [{direction: s for (j, direction), s in zip(slots, z[n:]) if j == i} for i in range(n)]

    def pack(y: list[Any], s: list[Tangent]) -> list[Any]:
        return [*y, *(s[i].get(direction, np.float64(0)) for i, direction in slots)]

    def extended(t: Array, z: list[Array]) -> list[Array]:
        point = [t, *z[:n], *captured]
        rates, by_parameter = push(system.field, point, [*[{}] * (1 + n), *d_captured])
        _, by_state = push(system.field, point, [{}, *({j: ONE} for j in range(n)), *[{}] * len(captured)])
        s = unpack(z)
        ds = [combine([(ONE, b), *((a, s[j]) for j, a in row.items())]) for row, b in zip(by_state, by_parameter)]
        return pack(rates, ds)

    def passage(old: list[Any], new: list[Any], t: Array, z: list[Array]) -> Passage | None:
        if system.crossings is None:
            return None
        here, ds, s = system.crossings.pushed(old, new, [t, *z[:n], *captured], [{}, *unpack(z), *d_captured])
        return here._replace(rates=pack(here.rates, ds), after=pack(here.after, s))

    def shifted(s: list[Tangent], t: Any, y: list[Any], dt: Tangent) -> list[Tangent]:
        return [combine([(ONE, part), (rate, dt)]) for part, rate in zip(s, system.field(t, *y, *captured))]

    s0 = shifted(dy, t0, y, {direction: -d for direction, d in dt0.items()}) if dt0 else dy
    z0, sides = pack(y, s0), [np.False_] * (system.crossings.count if system.crossings else 0)
    # Traced together, so that they close over the same values.
    both, closed = trace(lambda *it: (extended(*it[2:]), passage(*it)), sides, sides, t0, z0)[0].hoist().opened()
    wider = dataclasses.replace(
        system,
        field=dataclasses.replace(both.computing(both.outputs[: len(z0)]), inputs=both.inputs[2 * len(sides) :]),
        owners=(*system.owners, *(system.owners[i] for i, _ in slots)),
        jumping=Crossings(both.computing(both.outputs[len(z0) :]), len(sides)) if sides else None,
    )
    control, z = wider.bind(t0, t1, leaves, z0, closed)
    s1 = shifted(unpack(z), t1, z[:n], dt1) if dt1 else unpack(z)
    return [*control, *z[:n]], [*[{}] * len(leaves), *s1]


_flow_p = Primitive("flow")
_flow_p.multiple_results = True
_flow_p.def_impl(_solve)
_flow_p.def_abstract_eval(_shapes)
mlir.register_lowering(_flow_p, mlir.lower_fun(_solve))
batching.primitive_batchers[_flow_p] = _batch
SPREAD_RULES["flow"], PUSH_RULES["flow"] = _spread_flow, _push_flow
