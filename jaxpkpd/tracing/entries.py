"""One subject's arrays inside a GPU kernel, where a thread holds only single numbers.

An array is a NumPy array of objects, each one of the numbers of `scalars`. An axis of `LONG` or more, such as that of
the records, is too long to write out. It has length 1 here, and an entry that varies along it is a `Column`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .graph import Op
from .scalars import held_as

LONG = 16
Entries = np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """`read(position, known)` gives a number. `known` has the columns that were already read at that position."""

    read: Callable[[Any, dict["Column", Any]], Any]


def read(entry: Any, position: Any, known: dict[Column, Any]) -> Any:
    if not isinstance(entry, Column):
        return entry
    if entry not in known:
        known[entry] = entry.read(position, known)
    return known[entry]


def written_out(shape: Sequence[int]) -> tuple[int, ...]:
    if sum(size >= LONG for size in shape) > 1:
        raise NotImplementedError("an array with two long axes")
    return tuple(1 if size >= LONG else size for size in shape)


def long_axis(shape: Sequence[int]) -> int | None:
    return next((axis for axis, size in enumerate(shape) if size >= LONG), None)


def entries_of(numbers: Any, shape: Sequence[int]) -> Entries:
    return np.fromiter(numbers, object, math.prod(shape)).reshape(shape)


def _cut(array: Any, slices: Any) -> np.ndarray:
    """An array even if it has no axes."""
    return array[*slices, ...]


def constant(value: Any, aval: Any) -> Entries:
    array = np.asarray(value, held_as(aval.dtype))
    first = _cut(array, map(slice, written_out(aval.shape)))
    if not np.array_equal(np.broadcast_to(first, array.shape), array, equal_nan=True):
        raise NotImplementedError("a long constant")
    return entries_of(first.flat, first.shape)


def each(function: Callable[..., Any], *arrays: Entries) -> Entries:
    """`function`, entry by entry. On columns it is put off until they are read."""

    def one(*entries: Any) -> Any:
        if any(isinstance(entry, Column) for entry in entries):
            return Column(lambda position, known: function(*(read(entry, position, known) for entry in entries)))
        return function(*entries)

    alike = np.broadcast_arrays(*arrays)
    return entries_of(map(one, *(array.flat for array in alike)), alike[0].shape)


def folded(function: Callable[[Any, Any], Any], array: Entries, axis: int) -> Entries:
    return functools.reduce(functools.partial(each, function), _unstacked(array, axis))


def _unstacked(array: Entries, axis: int) -> list[Entries]:
    return [np.moveaxis(array, axis, 0)[i, ...] for i in range(array.shape[axis])]


def rearranged(op: Op, arrays: list[Entries]) -> list[Entries]:
    """The results of an operation that only moves entries about, and leaves a long axis whole."""
    params, shape = op.params, op.outputs[0].aval.shape
    before, wanted = [node.aval.shape for node in op.inputs], written_out(shape)

    def short(axes: Sequence[int]) -> None:
        if any(it[axis] >= LONG for it in (*before, shape) for axis in axes if axis < len(it)):
            raise NotImplementedError(f"{op.name} along a long axis")

    match op.name:
        case "copy" | "reshard" | "stop_gradient" | "optimization_barrier":
            return arrays
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], arrays[0].shape))
            return [np.broadcast_to(arrays[0].reshape([sizes.get(axis, 1) for axis in range(len(shape))]), wanted)]
        case "transpose":
            return [arrays[0].transpose(params["permutation"])]
        case "reshape" | "squeeze" if params.get("dimensions") is None or op.name == "squeeze":
            if _around_long(before[0]) == _around_long(shape):
                return [arrays[0].reshape(wanted)]
        case "slice":
            cuts = zip(params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape))
            short([axis for axis in range(len(shape)) if before[0][axis] != shape[axis]])
            return [_cut(arrays[0], (slice(*cut) for cut in cuts))]
        case "rev":
            short(params["dimensions"])
            return [np.flip(arrays[0], params["dimensions"])]
        case "concatenate":
            short([params["dimension"]])
            return [np.concatenate(arrays, params["dimension"])]
        case "stack" if len(arrays) < LONG:
            return [np.stack(arrays, params["axis"])]
        case "unstack" if len(op.outputs) < LONG:
            return _unstacked(arrays[0], params["axis"])
        case "split":
            short([params["axis"]])
            return np.split(arrays[0], np.cumsum(params["sizes"])[:-1], params["axis"])
        case "iota":
            return [constant(np.indices(shape)[params["dimension"]], op.outputs[0].aval)]
    raise NotImplementedError(op.name)


def _around_long(shape: Sequence[int]) -> tuple[int, int] | None:
    axis = long_axis(shape)
    return None if axis is None else (math.prod(shape[:axis]), shape[axis])
