"""The driver for a function that is called hundreds of times on the same subjects.

Their arrays are padded and handed to the device once. A call then names a subject for each of its rows, so that many
rows can read one subject's records without a copy of them, and costs a tenth of what `Driver.map` does.
"""

import collections
import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import pad_to
from ..tracing import one_kernel
from .blocks import core_count, round_up
from .task import LANES, flatten

_ROOM, _DEVICE_ROOM = 128, 2**14  # rows in one call of the compiled code
_LEAST_SUBJECTS = 64  # studies up to this size share compiled code
_WORTH_A_THREAD = 1e-3  # seconds


class _Packing(NamedTuple):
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


def _sizes() -> tuple[int, int]:
    """The rows of a chunk and of a block."""
    return (LANES, _ROOM) if jax.default_backend() == "cpu" else (_DEVICE_ROOM, _DEVICE_ROOM)


@functools.lru_cache(maxsize=128)
def _compile(function: Callable[..., Any], held: Any, inputs: _Packing) -> tuple[Any, _Packing]:
    (structure, mapped, shapes), (lanes, room), outputs = held, _sizes(), []

    def one(option: Any, own: list[Any], args: Any) -> Any:
        return function(*structure.unflatten(own), *args, option)

    def run(orders: Any, block: Any, *arrays: Any) -> Any:
        def chunk(i: Any) -> tuple[Any, list[Any], Any]:
            rows = jax.lax.dynamic_slice_in_dim(block, i * lanes, lanes)
            subjects = rows[:, 0].astype(np.uint32)
            own = [it.at[subjects].get(mode="promise_in_bounds") if by else it for it, by in zip(arrays, mapped)]
            return orders[1], own, inputs.unpack(rows[:, 1:])

        def fill(i: Any, results: Any) -> Any:
            found = _packed(jax.tree.leaves(kernel(*chunk(i))), jnp)
            return jax.lax.dynamic_update_slice_in_dim(results, found, i * lanes, 0)

        kernel = jax.jit(one_kernel(jax.vmap(one, (None, [0 if by else None for by in mapped], 0))))
        outputs.append(_Packing.of(*jax.tree.flatten(kernel.eval_shape(*chunk(0)))))
        return jax.lax.fori_loop(np.uint32(0), orders[0], fill, jnp.zeros((room, outputs[0].width)))

    specs = ((2,), np.uint32), ((room, 1 + inputs.width), np.float64), *shapes
    with jax.enable_x64(True):
        return jax.jit(run).trace(*(jax.ShapeDtypeStruct(*spec) for spec in specs)).lower().compile(), outputs[0]


@functools.lru_cache(maxsize=4)
def _pool(cores: int, process: int) -> ThreadPoolExecutor:
    """Kept, since starting threads takes as long as a small call. A forked process needs its own."""
    return ThreadPoolExecutor(cores)


class Resident:
    """`held` has subjects on its first axis, unless marked `Common`, as for `Driver.map`."""

    def __init__(self, held: Any, cores: int | None) -> None:
        task, leaves, paddings = flatten(len, (held,))
        for i, (leaf, mapped, padding) in enumerate(zip(leaves, task.mapped, paddings)):
            if mapped:
                tail = (round_up(padding.lengths.max()),) if padding else leaf.shape[1:]
                shape = (round_up(max(len(leaf), _LEAST_SUBJECTS)), *tail)
                leaves[i] = pad_to(leaf[:, *map(slice, tail)], shape, padding.fill if padding else 0)
        held = task.structure, task.mapped, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self.__setstate__((leaves, held, core_count(cores)))

    def __getstate__(self) -> Any:
        """Compiled code cannot be pickled, and a JAX array would come back in float32."""
        return [np.asarray(array) for array in self._arrays], self._held, self._cores

    def __setstate__(self, state: Any) -> None:
        (leaves, self._held, self._cores), self._sizes = state, _sizes()
        with jax.enable_x64(True):
            self._arrays = jax.device_put(leaves)
        self._compiled: dict[Any, Any] = {}  # by the function's identity, which is quicker than its hash
        self._pace: dict[Any, float] = {}  # seconds a row, as last seen

    def map(self, function: Callable[..., Any], subjects: np.ndarray, *args: Any, option: int = 0) -> Any:
        """`function(held[subject], *row of args, option)` for each of `subjects`, as NumPy arrays.

        `option` is a whole number that all rows share, so a `cond` on it is a real branch.
        """
        leaves, structure = jax.tree.flatten(args)
        if (key := (id(function), inputs := _Packing.of(leaves, structure))) not in self._compiled:
            self._compiled[key] = (*_compile(function, self._held, inputs), function)
        (compiled, outputs), count, (lanes, room) = self._compiled[key][:2], len(subjects), self._sizes
        rows, results = _packed([subjects, *leaves], np), np.empty((count, outputs.width))

        def run(first: int) -> float:
            began, size = time.perf_counter(), min(share, count - first)
            block, chunks = np.empty((room, rows.shape[1])), -(-size // lanes)
            block[:size] = rows[first : first + size]
            block[size : chunks * lanes] = block[size - 1]  # spare lanes repeat a row, so they cannot lag
            with jax.enable_x64(True):  # the setting is per thread
                found = compiled(np.array([chunks, option], np.uint32), block, *self._arrays)
            results[first : first + size] = np.asarray(found)[:size]
            return (time.perf_counter() - began) / size

        work = count * self._pace.get((id(function), option), 0.0)
        cores = self._cores if work > _WORTH_A_THREAD and lanes < room else 1
        share = min(room, lanes * math.ceil(count / lanes / cores))
        spread = map if cores == 1 or count <= share else _pool(cores, os.getpid()).map
        self._pace[id(function), option] = collections.deque(spread(run, range(0, count, share)), maxlen=1)[0]
        return outputs.unpack(results)
