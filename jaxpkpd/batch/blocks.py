"""The driver for concrete values: subjects in blocks of a few fixed shapes, spread over the cores or the devices."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import pad_to
from .engine import fits_kernel, vectorised
from .place import Place
from .task import LANES, Padded, Task, put, round_up

_MOST_IN_BLOCK, _BLOCK_BYTES, _DEVICE_BYTES = 1024, 2**19, 2**28
_GROUP_RATIO = 8  # subjects whose lengths differ by more than this may get separate code
_WORTH_A_COMPILE = 500_000  # padded records saved
_WIDEST_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them; they pay only in a wide chunk


@functools.lru_cache(maxsize=128)
def _compile(task: Task, place: Place, lanes: int, specs: tuple[Any, ...]) -> Any:
    """Code for one block. It runs only as many chunks as it is told, so one compile serves any number of subjects."""

    def run(chunks: Any, *leaves: Any) -> Any:
        def arguments(i: Any) -> list[Any]:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=i * lanes, slice_size=lanes)
            return [cut(leaf) if mapped else leaf for leaf, mapped in zip(leaves, task.mapped)]

        def fill(i: Any, results: Any) -> Any:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=i * lanes, axis=0)
            return jax.tree.map(write, results, kernel(*arguments(i)))

        kernel, size = jax.jit(vectorised(task)), task.count(leaves)
        if place.is_wide:
            return kernel(*leaves)
        empty = jax.tree.map(lambda it: jnp.zeros((size, *it.shape[1:]), it.dtype), kernel.eval_shape(*arguments(0)))
        return jax.lax.fori_loop(np.uint32(0), chunks, fill, empty)

    flags = _WIDEST_VECTORS if task.lanes > LANES else None
    return place.compile(run, [((), np.uint32), *specs], [False, *task.mapped], ("block", task, lanes), flags)


def _groups(count: int, paddings: Sequence[Padded | None]) -> list[np.ndarray | None]:
    """Subjects of like length, longest first, so that a chunk does not wait for one of them. None is all, in order."""
    lengths = next((padding.lengths for padding in paddings if padding), None)
    if lengths is None or count <= LANES or lengths.max() <= 1.25 * lengths.mean():
        return [None]
    order = np.argsort(-lengths, kind="stable")
    groups: list[np.ndarray | None] = []
    while True:
        width = round_up(lengths[order[0]])
        short = np.count_nonzero(lengths[order] <= width // _GROUP_RATIO)
        if short * width < _WORTH_A_COMPILE or width <= 16 * _GROUP_RATIO:
            return [*groups, order]
        groups.append(order[:-short])
        order = order[-short:]


class _Code(NamedTuple):
    compiled: Any
    place: Place
    lanes: int  # the rows of a chunk
    room: int  # and of a block, on one device
    tails: list[tuple[int, ...]]  # each array's shape without the rows


def _code(task: Task, leaves: list[np.ndarray], tails: list[tuple[int, ...]], place: Place, rows: int) -> _Code:
    def specs(room: int) -> tuple[Any, ...]:
        each = zip(tails, leaves, task.mapped)
        return tuple(((room, *tail) if mapped else leaf.shape, leaf.dtype) for tail, leaf, mapped in each)

    weight = sum(math.prod(shape) * dtype.itemsize for (shape, dtype), own in zip(specs(1), task.mapped) if own)
    width, task = min(place.width(rows), round_up(_DEVICE_BYTES // weight)), task.as_kernel(place.kernel)
    with place.active():
        if place.kernel and not fits_kernel(task, specs(width)):
            task, place = task.as_kernel(False), dataclasses.replace(place, kernel=False)
    if place.is_wide:
        lanes = room = place.within_memory(lambda room: _compile(task, place, room, specs(room)), width)
    else:
        lanes, room = task.lanes, min(_MOST_IN_BLOCK, max(task.lanes, round_up(_BLOCK_BYTES // weight)))
    return _Code(_compile(task, place, lanes, specs(room)), place, lanes, room, tails)


def run_blocks(
    task: Task,
    leaves: list[np.ndarray],
    paddings: list[Padded | None],
    place: Place,
    cores: int | None,
    rows: int,
    done: Callable[[int], Any],
) -> tuple[Any, set[Place]]:
    """`task` for every subject, as NumPy arrays, and where it ran.

    The code is made for a batch of at least `rows`. `done` hears of each number of subjects finished.
    """
    count, workers, devices = task.count(leaves), place.workers(cores), len(place.devices)
    results, jobs, lock = None, [], threading.Lock()

    def run(job: tuple[_Code, Any]) -> None:
        (code, subjects), block = job, []
        size = len(subjects) if isinstance(subjects, np.ndarray) else subjects.stop - subjects.start
        chunks = -(-min(size, code.room) // code.lanes)
        filled = chunks * code.lanes if devices == 1 else code.room * devices
        for leaf, mapped, padding, tail in zip(leaves, task.mapped, paddings, code.tails):
            if mapped:
                shape = code.room * devices, *tail
                leaf = pad_to(leaf[subjects, *map(slice, tail)], shape, padding.fill if padding else 0)
                if size < filled:
                    leaf[size:filled] = leaf[size - 1]  # spare lanes repeat a subject, so they cannot lag
            block.append(leaf)
        put(results, subjects, jax.tree.map(lambda it: np.asarray(it)[:size], code.compiled(np.uint32(chunks), *block)))
        with lock:
            done(size)

    for group in _groups(count, paddings):
        size = count if group is None else len(group)
        longest = {id(p.lengths): p.lengths for p in paddings if p}
        longest = {key: round_up((it if group is None else it[group]).max()) for key, it in longest.items()}
        tails = [(longest[id(p.lengths)],) if p else leaf.shape[1:] for leaf, p in zip(leaves, paddings)]
        code = _code(task, leaves, tails, place, max(size, rows * size // count))
        share = code.room * devices
        if workers > 1 and not code.place.is_wide:
            share = min(share, code.lanes * math.ceil(size / code.lanes / (4 * workers)))
        if results is None:  # the first group is the longest
            results = jax.tree.map(lambda it: np.zeros((count, *it.shape[1:]), it.dtype), code.compiled.out_info)
        for first in range(0, size, share):
            part = slice(first, min(first + share, size))
            jobs.append((code, part if group is None else group[part]))
    place.run(run, jobs, workers)
    return results, {code.place for code, _ in jobs}
