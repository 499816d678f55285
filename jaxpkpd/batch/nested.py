"""Work that is too varied for one kernel and takes milliseconds a row, such as a stretch of a Markov chain.

Its outer part may use any of JAX. Its solves go through `in_kernel`, and are vectorised across the rows of a chunk.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import threadpoolctl

from .blocks import core_count
from .task import LANES, Common, Task, flatten
from .traced import run_traced

_MOST_ON_DEVICE = 2**14  # rows in one call


@functools.lru_cache(maxsize=64)
def _compiled(task: Task, shapes: tuple[Any, ...]) -> Any:
    return jax.jit(task.vmapped()).trace(*(jax.ShapeDtypeStruct(*it) for it in shapes)).lower().compile()


@functools.cache
def _blas() -> Any:
    importlib.import_module("scipy.linalg")  # JAX calls SciPy's copy of the library, which must be loaded to be found
    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """One BLAS thread for the while, also as a decorator.

    Our matrices are small and our own threads fill the cores, where its threads make a solve 200 times slower.
    They would also make the last digits depend on the number of cores.
    """
    with _blas().limit(limits=1, user_api="blas"):
        yield


@serial_blas()
def map_chunks(function: Callable[..., Any], *args: Any, cores: int | None, lanes: int = LANES) -> Any:
    """Like `Driver.map` on concrete values, with a call for each chunk of `lanes` rows.

    A row's result does not depend on `cores`.
    """
    task, leaves, _ = flatten(function, args)
    count, on_cpu = task.count(leaves), jax.default_backend() == "cpu"
    lanes = lanes if on_cpu else min(_MOST_ON_DEVICE, 2 ** (count - 1).bit_length())

    def chunk(first: int) -> list[Any]:
        rows = np.minimum(np.arange(first, first + lanes), count - 1)  # spare lanes repeat the last row
        return [leaf[rows] if mapped else leaf for leaf, mapped in zip(leaves, task.mapped)]

    def run(first: int) -> Any:
        with jax.enable_x64(True):  # the setting is per thread
            return jax.tree.map(lambda it: np.asarray(it)[: count - first], compiled(*chunk(first)))

    with jax.enable_x64(True):
        compiled = _compiled(task, tuple((it.shape, it.dtype) for it in chunk(0)))
    if count <= lanes:
        return jax.tree.map(np.array, run(0))
    with ThreadPoolExecutor(core_count(cores) if on_cpu else 1) as pool:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pool.map(run, range(0, count, lanes)))


def lanes_for(rows: int) -> int:
    """The width of a chunk. A narrow one is slower for each row, but a few rows cannot fill a wide one."""
    return min(LANES, 2 ** (rows - 1).bit_length())


def across(function: Callable[..., Any], *args: Any) -> Any:
    """`function` for each row, inside such work."""
    task, leaves, _ = flatten(function, args)
    return task.vmapped()(*leaves)


@dataclasses.dataclass(frozen=True)
class _TracedOnce:
    """Each enclosing `vmap` and loop asks for the function again."""

    function: Callable[..., Any]
    differentiates = True

    def __call__(self, *args: Any) -> Any:
        return _jitted(self.function)(*args)


_jitted = functools.lru_cache(maxsize=64)(lambda function: jax.jit(lambda *args: function(*args)))


def in_kernel(function: Callable[..., Any], point: Any, *args: Any) -> Any:
    """`function(point, *args)`, which must hash by value. All enclosing `vmap`s become chunks of one kernel."""
    task, leaves, _ = flatten(_TracedOnce(function), (jax.tree.map(lambda it: it[None], point), *map(Common, args)))
    return jax.tree.map(lambda it: it[0], run_traced(task, leaves))
