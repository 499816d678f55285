"""The driver for a function that is called hundreds of times on the same subjects.

Their arrays are padded and handed to the device once. A call then names a subject for each of its rows, so that many
rows can read one subject's records without a copy of them, and costs a tenth of what `Driver.map` does.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import pad_to
from ..tracing import one_kernel, safe_vmap
from .hosts import gathered, share_of
from .place import Place, place_for
from .task import LANES, flatten, round_up, take

_ROOM = 128  # rows in one call of the compiled code, on a CPU
_LEAST_SUBJECTS = 64  # studies up to this size share compiled code
_WORTH_A_THREAD = 1e-3  # seconds


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Packing:
    """A pytree of arrays as the columns of one matrix. Each array that crosses to the device has a cost of its own."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # each one's shape without the rows, and its type

    @staticmethod
    def of(leaves: Sequence[Any], structure: Any) -> "_Packing":
        return _Packing(structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves))

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.leaves)

    def unpack(self, matrix: Any) -> Any:
        edges = itertools.pairwise(itertools.accumulate((math.prod(shape) for shape, _ in self.leaves), initial=0))
        return self.structure.unflatten(
            matrix[:, a:b].reshape(len(matrix), *shape).astype(dtype, copy=False)
            for (a, b), (shape, dtype) in zip(edges, self.leaves)
        )


def _packed(leaves: Sequence[Any], xp: Any) -> Any:
    return xp.concatenate([leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves], axis=1, dtype=float)


class _Held(NamedTuple):
    """The shapes of what stays on the devices."""

    structure: Any
    mapped: tuple[bool, ...]
    specs: tuple[Any, ...]
    place: Place


@functools.lru_cache(maxsize=128)
def _compile(function: Callable[..., Any], held: _Held, inputs: _Packing, room: int) -> tuple[Any, _Packing]:
    structure, mapped, specs, place = held
    lanes = room if place.is_wide else LANES

    def one(option: Any, args: Any, *own: Any) -> Any:
        return function(*structure.unflatten(own), *args, option)

    def run(orders: Any, block: Any, *arrays: Any) -> Any:
        def chunk(i: Any) -> tuple[Any, ...]:
            rows = jax.lax.dynamic_slice_in_dim(block, i * lanes, lanes)
            subjects = rows[:, 0].astype(np.uint32)
            own = [it.at[subjects].get(mode="promise_in_bounds") if by else it for it, by in zip(arrays, mapped)]
            return orders[1], inputs.unpack(rows[:, 1:]), *own

        def fill(i: Any, results: Any) -> Any:
            found = _packed(jax.tree.leaves(kernel(*chunk(i))), jnp)
            return jax.lax.dynamic_update_slice_in_dim(results, found, i * lanes, 0)

        kernel = jax.jit(one_kernel(safe_vmap(one, (False, True, *mapped))))
        outputs = _Packing.of(*jax.tree.flatten(kernel.eval_shape(*chunk(0))))
        return jax.lax.fori_loop(np.uint32(0), orders[0], fill, jnp.zeros((room, outputs.width))), outputs

    given = ((2,), np.uint32), ((room, 1 + inputs.width), np.float64), *specs
    compiled = place.compile(run, given, [False, True, *[False] * len(specs)], (function, structure, mapped, inputs))
    return compiled, compiled.out_info[1]


class _OnDevices:
    """Some subjects' arrays in one place, and the code that reads them."""

    def __init__(self, held: Any, place: Place, cores: int | None) -> None:
        task, leaves, paddings = flatten(len, (held,))
        self.width = place.width(task.count(leaves)) if place.is_wide and any(task.mapped) else _ROOM
        for i, (leaf, mapped, padding) in enumerate(zip(leaves, task.mapped, paddings)):
            if mapped:
                tail = (round_up(padding.lengths.max()),) if padding else leaf.shape[1:]
                shape = (round_up(max(len(leaf), _LEAST_SUBJECTS)), *tail)
                leaves[i] = pad_to(leaf[:, *map(slice, tail)], shape, padding.fill if padding else 0)
        self.held = _Held(task.structure, task.mapped, tuple((leaf.shape, leaf.dtype) for leaf in leaves), place)
        self.arrays, self.workers = place.hold(leaves), place.workers(cores)
        self.compiled: dict[Any, Any] = {}  # by the function's identity, which is quicker than its hash
        self.pace: dict[Any, float] = {}  # seconds a row, as last seen

    def map(self, function: Callable[..., Any], subjects: np.ndarray, args: Any, option: int) -> Any:
        (leaves, structure), place = jax.tree.flatten(args), self.held.place
        if (key := (id(function), inputs := _Packing.of(leaves, structure))) not in self.compiled:
            room = place.within_memory(lambda room: _compile(function, self.held, inputs, room)[0], self.width)
            self.compiled[key] = (*_compile(function, self.held, inputs, room), room, function)
        (compiled, outputs, room, _), count, devices = self.compiled[key], len(subjects), len(place.devices)
        rows, results = _packed([subjects, *leaves], np), np.empty((count, outputs.width))
        lanes = room if place.is_wide else LANES

        def run(first: int) -> float:
            began, size = time.perf_counter(), min(share, count - first)
            block, chunks = np.empty((room * devices, rows.shape[1])), -(-min(size, room) // lanes)
            block[:size] = rows[first : first + size]
            block[size : None if devices > 1 else chunks * lanes] = block[size - 1]  # so that spare lanes cannot lag
            found, _ = compiled(np.array([chunks, option], np.uint32), block, *self.arrays)
            results[first : first + size] = np.asarray(found)[:size]
            return (time.perf_counter() - began) / size

        workers = self.workers if count * self.pace.get((id(function), option), 0.0) > _WORTH_A_THREAD else 1
        share = min(room * devices, lanes * devices * math.ceil(count / lanes / workers))
        *_, self.pace[id(function), option] = place.run(run, range(0, count, share), workers)
        return outputs.unpack(results)


class Resident:
    """`held` has `count` subjects on its first axis, unless marked `Common`, as for `Driver.map`.

    Among several hosts, each keeps only its own share of the subjects on its devices.
    """

    def __init__(self, held: Any, count: int, cores: int | None) -> None:
        self._held, self._count, self._cores = held, count, cores
        self._placed: dict[Any, _OnDevices] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code cannot be pickled."""
        return vars(self) | {"_placed": {}}

    def map(self, function: Callable[..., Any], subjects: np.ndarray, *args: Any, option: int = 0) -> Any:
        """`function(held[subject], *row of args, option)` for each of `subjects`, as NumPy arrays.

        `option` is a whole number that all rows share, so a `cond` on it is a real branch.
        """
        share = share_of(self._count)
        if (key := (share, place_for(len(share or range(self._count))))) not in self._placed:
            own = self._held if share is None else take(self._held, slice(share.start, share.stop))
            self._placed[key] = _OnDevices(own, key[1], self._cores)
        if share is None:
            return self._placed[key].map(function, subjects, args, option)
        return gathered(
            lambda rows: self._placed[key].map(
                function, np.clip(rows[0] - share.start, 0, len(share) - 1), rows[1], option
            ),
            (subjects, args),
            np.flatnonzero((subjects >= share.start) & (subjects < share.stop)),
            option,
        )
