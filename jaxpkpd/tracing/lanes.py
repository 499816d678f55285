"""A graph for one subject, run for a block of subjects with a lane for each: the body of a GPU kernel.

This does the work of `vmap`, whose loops Mosaic GPU cannot lower. A loop goes on while any lane needs it, and the
others keep their values. A lane that has left an outer loop no longer holds up the inner ones.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .entries import LONG, Column, Entries, constant, each, entries_of, folded, long_axis, read, rearranged, written_out
from .flow import opened_flow
from .graph import Graph, Op, graph_of
from .scalars import choose, compute, convert, is_constant, pick, rule_for, select
from .structure import scan_layout

_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and", "reduce_or": "or"}


@dataclasses.dataclass(frozen=True)
class Memory:
    """A block's part of a float64 matrix that has a column for each subject.

    An array takes a row for each entry, or a run of rows for each column.
    """

    ref: Any
    lanes: Any
    free: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def allocate(self, shape: Sequence[int]) -> np.ndarray:
        """The first row of each entry."""
        rows = np.fromiter(self.free, np.int32, math.prod(shape))
        if len(rows) and rows[-1] >= self.ref.shape[0]:
            raise NotImplementedError("more rows than were counted")
        return rows[:: max(1, len(rows) // max(1, math.prod(written_out(shape))))].reshape(written_out(shape))

    def load(self, rows: np.ndarray, aval: Any) -> Entries:
        def at(row: Any, position: Any, _: Any = None) -> Any:
            return convert(self.ref[row + position, self.lanes], aval.dtype)

        is_long = long_axis(aval.shape) is not None
        return entries_of(
            (Column(functools.partial(at, row)) if is_long else at(row, np.int32(0)) for row in rows.flat), rows.shape
        )


def stored_rows(graph: Graph) -> int:
    """How many rows of memory a graph's loops need for what they stack."""

    def of(op: Op) -> int:
        inner = sum(map(stored_rows, op.bodies))
        if op.name != "scan":
            return inner
        if op.params["length"] < LONG:
            return inner * op.params["length"]
        return inner + sum(node.aval.size for node in op.outputs[scan_layout(op)[1] :])

    return sum(map(of, graph.ops))


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Raises NotImplementedError for what a kernel cannot do."""

    memory: Memory
    loaded: Any  # any condition that was read from memory
    active: Any = np.True_
    spans: dict[int, Any] = dataclasses.field(default_factory=dict)  # see `_span`

    def run(self, graph: Graph, arrays: Sequence[Entries]) -> list[Entries]:
        values = {node: constant(value, node.aval) for node, value in graph.constants.items()}
        values.update(zip(graph.inputs, arrays, strict=True))
        scope = dataclasses.replace(self, spans={})
        for op in graph.ops:
            values.update(zip(op.outputs, scope._apply(op, [values[node] for node in op.inputs]), strict=True))
        return [values[node] for node in graph.outputs]

    def store(self, rows: np.ndarray, array: Entries, position: Any, known: dict[Column, Any]) -> None:
        for row, entry in zip(rows.flat, array.flat, strict=True):
            number = convert(read(entry, position, known), np.float64)
            self.memory.ref[row + position, self.memory.lanes] = self._in_lanes(number)

    def _apply(self, op: Op, arrays: list[Entries]) -> list[Entries]:
        if rule := rule_for(op.name, op.params):
            return [each(rule, *arrays)]
        match op.name:
            case "while" | "scan" | "cond" | "dynamic_slice":
                return getattr(self, f"_{op.name}")(op, arrays)
            case "flow":
                return self.run(opened_flow(op), arrays)
            case "custom_jvp_call":
                return self.run(graph_of(op.params["call_jaxpr"]), arrays)
            case "any_lane":
                return [each(self._anywhere, *arrays)]
            case name if name in _REDUCTIONS:
                return [self._reduce(op, *arrays)]
        return rearranged(op, arrays)

    def _in_lanes(self, number: Any) -> Any:
        """Mosaic GPU lays out a broadcast scalar in a way of its own, and what a loop carries must keep one layout."""
        if isinstance(number, Column):
            raise NotImplementedError("a loop or branch that changes a long array")
        return number if np.shape(number) else select(self.loaded, number, number)

    def _flat(self, arrays: Sequence[Entries]) -> list[Any]:
        return [self._in_lanes(entry) for array in arrays for entry in array.flat]

    def _largest(self, number: Any, least: int) -> Any:
        """Of a whole number, over the active lanes. Only float32 can be reduced."""
        return jnp.max(self._in_lanes(choose(self.active, convert(number, np.float32), np.float32(least))))

    def _anywhere(self, condition: Any) -> Any:
        return self._largest(condition, 0) > 0 if np.shape(condition) else condition

    def _while(self, op: Op, arrays: list[Entries]) -> list[Entries]:
        (body, test), first, carried = op.bodies, op.params["cond_nconsts"], len(arrays) - len(op.outputs)

        def going(lanes: Lanes, carry: list[Entries]) -> Any:
            return self._in_lanes(compute("and", lanes.active, lanes.run(test, [*arrays[:first], *carry])[0][()]))

        def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            lanes, carry = dataclasses.replace(self, active=state[0]), _shaped(state[1], arrays[carried:])
            new = lanes.run(body, [*arrays[first:carried], *carry])
            return going(lanes, new), [choose(lanes.active, *pair) for pair in zip(self._flat(new), state[1])]

        start = going(self, arrays[carried:]), self._flat(arrays[carried:])
        return _shaped(lax.while_loop(lambda state: self._anywhere(state[0]), step, start)[1], arrays[carried:])

    def _scan(self, op: Op, arrays: list[Entries]) -> list[Entries]:
        (first, size), length, reverse = scan_layout(op), op.params["length"], op.params["reverse"]
        fixed, start, rows = arrays[:first], arrays[first : first + size], arrays[first + size :]
        if 0 < length < LONG:
            carry, stacked = start, {}
            for i in range(length)[:: -1 if reverse else 1]:
                results = self.run(op.bodies[0], [*fixed, *carry, *(row[i, ...] for row in rows)])
                carry, stacked[i] = results[:size], results[size:]
            return [*carry, *map(np.stack, zip(*(stacked[i] for i in range(length))))]
        if not length:
            raise NotImplementedError("an empty loop")
        places = [self.memory.allocate(node.aval.shape) for node in op.outputs[size:]]

        def step(i: Any, flat: list[Any]) -> list[Any]:
            position, known = np.int32(length - 1) - i if reverse else i, dict[Column, Any]()
            row = [entries_of((read(it, position, known) for it in row.flat), row.shape[1:]) for row in rows]
            results = self.run(op.bodies[0], [*fixed, *_shaped(flat, start), *row])
            for place, result in zip(places, results[size:]):
                self.store(place, result, position, known)
            return self._flat(results[:size])

        end = _shaped(repeated(0, length, step, self._flat(start)), start)
        return [*end, *(self.memory.load(place, node.aval) for place, node in zip(places, op.outputs[size:]))]

    def _cond(self, op: Op, arrays: list[Entries]) -> list[Entries]:
        index = arrays[0][()]
        if is_constant(index):
            return self.run(op.bodies[index], arrays[1:])
        if np.shape(index):
            branches = (
                dataclasses.replace(self, active=compute("and", self.active, index == i)).run(body, arrays[1:])
                for i, body in enumerate(op.bodies)
            )
            return [each(pick, arrays[0], *cases) for cases in zip(*branches)]
        found = lax.switch(index, [lambda body=body: self._flat(self.run(body, arrays[1:])) for body in op.bodies])
        return _shaped(found, [np.empty(written_out(node.aval.shape)) for node in op.outputs])

    def _span(self, index: Any, length: int) -> tuple[Any, Any, Any]:
        """An index kept in range, and the least and greatest that it is in any lane."""
        if id(index) not in self.spans:
            within = lax.clamp(np.int32(0), convert(index, np.int32), np.int32(length - 1))
            least, greatest = -self._largest(-within, -length), self._largest(within, -1)
            # The index is kept too, so that no other can take its id.
            self.spans[id(index)] = within, least.astype(np.int32), greatest.astype(np.int32), index
        return self.spans[id(index)][:3]

    def _gather(self, array: Entries, index: Any, length: int) -> Entries:
        """Lanes cannot read different rows at once, so each row that some lane wants is read in turn."""
        if is_constant(index):
            position, known = np.int32(np.clip(index, 0, length - 1)), dict[Column, Any]()
            return entries_of((read(entry, position, known) for entry in array.flat), array.shape)
        within, least, greatest = self._span(index, length)

        def at(position: Any) -> list[Any]:
            known: dict[Column, Any] = {}
            return [self._in_lanes(read(entry, position, known)) for entry in array.flat]

        def visit(position: Any, found: list[Any]) -> list[Any]:
            return [choose(within == position, *pair) for pair in zip(at(position), found)]

        least = lax.min(least, np.int32(length - 1))  # where no lane is active
        return entries_of(repeated(least + np.int32(1), greatest + np.int32(1), visit, at(least)), array.shape)

    def _dynamic_slice(self, op: Op, arrays: list[Entries]) -> list[Entries]:
        array, shape = arrays[0], op.inputs[0].aval.shape
        for axis, (index, size) in enumerate(zip(arrays[1:], op.params["slice_sizes"])):
            if size == shape[axis]:
                continue
            if shape[axis] < LONG:
                starts = range(shape[axis] - size + 1)
                array = each(pick, index, *(array.take(range(i, i + size), axis) for i in starts))
            elif size == 1:
                array = self._gather(array, index[()], shape[axis])
            else:
                raise NotImplementedError("a slice of a long axis")
        return [array]

    def _reduce(self, op: Op, array: Entries) -> Entries:
        shape, join = op.inputs[0].aval.shape, functools.partial(compute, _REDUCTIONS[op.name])
        if not array.size:
            return constant(op.apply(np.zeros(shape, op.inputs[0].aval.dtype))[0], op.outputs[0].aval)
        if long_axis(shape) in op.params["axes"]:
            raise NotImplementedError("a reduction along a long axis")
        for axis in sorted(op.params["axes"], reverse=True):
            array = folded(join, array, axis)
        return array


def repeated(first: Any, end: Any, step: Callable[[Any, Any], Any], start: Any) -> Any:
    """A `fori_loop` whose index is 32 bits wide, as Mosaic GPU's addresses must be."""

    def onward(state: Any) -> Any:
        return state[0] + np.int32(1), step(*state)

    return lax.while_loop(lambda state: state[0] < end, onward, (jnp.int32(first), start))[1]


def _shaped(flat: Sequence[Any], like: Sequence[np.ndarray]) -> list[Entries]:
    numbers = iter(flat)
    return [entries_of(numbers, array.shape) for array in like]
