"""The driver for concrete values: subjects in blocks of a few fixed shapes, spread over the cores."""

import collections
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import pad_to
from ..errors import InputError
from ..tracing import one_kernel
from .task import LANES, Padded, Task, put

_MOST_IN_BLOCK, _BLOCK_BYTES, _DEVICE_BYTES = 1024, 2**19, 2**28
_GROUP_RATIO = 8  # subjects whose lengths differ by more than this may get separate code
_WORTH_A_COMPILE = 500_000  # padded records saved


def core_count(cores: int | None) -> int:
    if cores is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(cores, int) or cores < 1:
        raise InputError(f"cores must be a whole number from 1, not {cores!r}")
    return cores


def round_up(size: int) -> int:
    """A power of 2, so that data sets of similar size share compiled code. Padding is skipped at little cost."""
    return 1 if size <= 1 else max(16, 2 ** math.ceil(math.log2(size)))


@functools.lru_cache(maxsize=128)
def _compile(task: Task, lanes: int, shapes: tuple[Any, ...]) -> Any:
    """Code for one block. It runs only as many chunks as it is told, so one compile serves any number of subjects."""

    def run(chunks: Any, *leaves: Any) -> Any:
        def arguments(i: Any) -> list[Any]:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=i * lanes, slice_size=lanes)
            return [cut(leaf) if mapped else leaf for leaf, mapped in zip(leaves, task.mapped)]

        def fill(i: Any, results: Any) -> Any:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=i * lanes, axis=0)
            return jax.tree.map(write, results, kernel(*arguments(i)))

        kernel, size = jax.jit(one_kernel(task.vmapped())), task.count(leaves)
        empty = jax.tree.map(lambda it: jnp.zeros((size, *it.shape[1:]), it.dtype), kernel.eval_shape(*arguments(0)))
        return jax.lax.fori_loop(np.uint32(0), chunks, fill, empty)

    specs = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    return jax.jit(run).trace(jax.ShapeDtypeStruct((), np.uint32), *specs).lower().compile()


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


def run_blocks(
    task: Task, leaves: list[np.ndarray], paddings: list[Padded | None], cores: int, done: Callable[[int], Any]
) -> Any:
    """`task` for every subject, as NumPy arrays. `done` hears of each number of subjects finished."""
    count, on_cpu = task.count(leaves), jax.default_backend() == "cpu"
    results, jobs, lock = None, [], threading.Lock()

    def run(compiled: Any, shapes: Any, lanes: int, subjects: Any) -> None:
        size = len(subjects) if isinstance(subjects, np.ndarray) else subjects.stop - subjects.start
        chunks, block = -(-size // lanes), []
        for leaf, mapped, padding, (shape, _) in zip(leaves, task.mapped, paddings, shapes):
            if mapped:
                leaf = pad_to(leaf[subjects, *map(slice, shape[1:])], shape, padding.fill if padding else 0)
                if size < chunks * lanes:
                    leaf[size : chunks * lanes] = leaf[size - 1]  # spare lanes repeat a subject, so they cannot lag
            block.append(leaf)
        with jax.enable_x64(True):  # the setting is per thread
            put(results, subjects, jax.tree.map(lambda it: np.asarray(it)[:size], compiled(np.uint32(chunks), *block)))
        with lock:
            done(size)

    for group in _groups(count, paddings):
        size = count if group is None else len(group)
        longest = {id(p.lengths): p.lengths for p in paddings if p}
        longest = {
            key: round_up((lengths if group is None else lengths[group]).max()) for key, lengths in longest.items()
        }
        tails = [(longest[id(p.lengths)],) if p else leaf.shape[1:] for leaf, p in zip(leaves, paddings)]
        weight = sum(
            math.prod(tail) * leaf.itemsize for tail, leaf, mapped in zip(tails, leaves, task.mapped) if mapped
        )
        if on_cpu:
            lanes, room = LANES, min(_MOST_IN_BLOCK, max(LANES, round_up(_BLOCK_BYTES // weight)))
            share = min(room, lanes * math.ceil(size / lanes / (1 if cores == 1 else 4 * cores)))
        else:
            lanes = room = share = min(round_up(size), round_up(_DEVICE_BYTES // weight))
        shapes = tuple(
            ((room, *tail) if mapped else leaf.shape, leaf.dtype)
            for tail, leaf, mapped in zip(tails, leaves, task.mapped)
        )
        with jax.enable_x64(True):
            compiled = _compile(task, lanes, shapes)
        if results is None:  # the first group is the longest
            results = jax.tree.map(lambda it: np.zeros((count, *it.shape[1:]), it.dtype), compiled.out_info)
        for first in range(0, size, share):
            part = slice(first, min(first + share, size))
            jobs.append(functools.partial(run, compiled, shapes, lanes, part if group is None else group[part]))

    if cores == 1 or len(jobs) == 1 or not on_cpu:
        for job in jobs:
            job()
    else:
        with ThreadPoolExecutor(cores) as pool:  # on Ctrl-C, `map` cancels the blocks that have not begun
            collections.deque(pool.map(lambda job: job(), jobs), maxlen=0)
    return results
