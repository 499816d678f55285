"""A task for all rows of a chunk: as one GPU kernel if it is to be one and can, and otherwise by `vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..tracing import on_cpu, one_kernel, safe_vmap
from .task import Task


@functools.lru_cache(maxsize=64)
def _gpu_kernel(task: Task, interpret: bool) -> Any:
    from ..tracing.gpu import gpu_kernel  # Pallas is slow to import

    return jax.jit(gpu_kernel(task, task.mapped, interpret))


@functools.lru_cache(maxsize=64)
def _can_trace(task: Task, interpret: bool, specs: tuple[Any, ...]) -> bool:
    try:
        _gpu_kernel(task, interpret).trace(*(jax.ShapeDtypeStruct(*spec) for spec in specs))
    except NotImplementedError:
        return False
    return True


def fits_kernel(task: Task, specs: Sequence[Any]) -> bool:
    """`specs` are the shapes and types of a chunk's arrays."""
    return task.kernel and _can_trace(task, on_cpu(), tuple(specs))


def vectorised(task: Task) -> Callable[..., Any]:
    def run(*leaves: Any) -> Any:
        if fits_kernel(task, [(leaf.shape, leaf.dtype) for leaf in leaves]):
            return _gpu_kernel(task, on_cpu())(*leaves)
        return one_kernel(safe_vmap(task, task.mapped))(*leaves)

    return run
