"""Work that is too varied for one kernel and takes milliseconds a row, such as a stretch of a Markov chain.

Its outer part may use any of JAX. Its solves go through `in_kernel`, and are vectorised across the rows of a chunk.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import threadpoolctl

from ..tracing import safe_vmap
from .hosts import over_hosts
from .place import Place, place_for
from .task import LANES, Common, Task, flatten
from .traced import run_traced


@functools.lru_cache(maxsize=64)
def _compiled(task: Task, place: Place, specs: tuple[Any, ...]) -> Any:
    return place.compile(safe_vmap(task, task.mapped), specs, task.mapped, ("chunk", task))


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

    def here(args: Any) -> Any:
        task, leaves, _ = flatten(function, args)
        place = place_for(count := task.count(leaves))

        def compiled_for(rows: int) -> Any:
            shapes = ((rows, *it.shape[1:]) if mapped else it.shape for it, mapped in zip(leaves, task.mapped))
            return _compiled(task, place, tuple(zip(shapes, (it.dtype for it in leaves))))

        width = place.within_memory(compiled_for, place.width(count)) if place.is_wide else lanes
        compiled, share = compiled_for(width), width * len(place.devices)

        def run(first: int) -> Any:
            rows = np.minimum(np.arange(first, first + share), count - 1)  # spare lanes repeat the last row
            found = compiled(*(leaf[rows] if mapped else leaf for leaf, mapped in zip(leaves, task.mapped)))
            return jax.tree.map(lambda it: np.asarray(it)[: count - first], found)

        chunks = place.run(run, range(0, count, share), place.workers(cores))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)

    return over_hosts(here, args)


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
