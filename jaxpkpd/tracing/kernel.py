"""Compiling a batch of subjects, loops included, as one native CPU function."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir

from ..arrays import Tree
from .graph import Graph
from .structure import FLAT
from .tangents import ELEMENTWISE, REARRANGING

# What XLA can emit inside such a function. It raises on scatter, matrix products, LAPACK, sorts and callbacks.
_BITS = {"bitcast_convert_type", "shift_left", "shift_right_arithmetic"}
_LOGIC = {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "xor", "is_finite", "clamp", "lt_to", "le_to"}
_CALLS = {"jit", "while", "scan", "cond", "custom_jvp_call", "closed_call", "optimization_barrier"}
_ALLOWED = (
    ELEMENTWISE
    | REARRANGING
    | FLAT
    | _BITS
    | _LOGIC
    | _CALLS
    | {"gather", "iota", "pad", "split", "unstack", "any_lane"}
)
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and"}
_LONGEST_REDUCTION, _LARGEST_REDUCTION = 32, 4095  # beyond these XLA builds a tree, or calls a library
_FOR_GPU = contextvars.ContextVar("for_gpu", default=False)


def on_cpu() -> bool:
    """Whether what is traced now is for a CPU."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return not _FOR_GPU.get() and (getattr(chosen, "platform", chosen) or jax.default_backend()) == "cpu"


@contextlib.contextmanager
def as_for_gpu() -> Iterator[None]:
    """So that a GPU kernel that is interpreted on a CPU has the very body that a card would run."""
    token = _FOR_GPU.set(True)
    try:
        yield
    finally:
        _FOR_GPU.reset(token)


def one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled whole where that is possible; the results are the same either way.

    XLA's CPU back end otherwise runs each operation of a loop body as a task of its own, which is 2 to 7 times
    slower for small arrays. The attributes that ask for this are undocumented, so they appear only here.
    """

    # XLA aborts the process if such a function has an argument that it does not use, and its own simplifier can
    # leave one so. Handing the arguments back uses them all; the barriers keep JAX from dropping that again.
    @jax.jit
    def echoing(*args: Any) -> Any:
        return function(*args), jax.lax.optimization_barrier(args)

    def run(*args: Any) -> Any:
        if not on_cpu() or not _fits(echoing.trace(*args).jaxpr.jaxpr):
            return echoing(*args)[0]
        whole = set_xla_metadata(echoing(*args), xla_cpu_small_call="true", inlineable="false")
        return jax.lax.optimization_barrier(whole)[0]

    return run


def _fits(jaxpr: Any) -> bool:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _REDUCTIONS:
            shape = eqn.invars[0].aval.shape
            if math.prod(shape) > _LARGEST_REDUCTION or any(shape[i] > _LONGEST_REDUCTION for i in eqn.params["axes"]):
                return False
        elif eqn.primitive.name not in _ALLOWED:
            return False
    return all(_fits(inner) for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params))


def computed_once(values: Tree) -> Tree:
    """`values`, which XLA will store rather than compute again inside each of their users.

    Its CPU back end copies cheap arithmetic into every user, six times over in a Runge-Kutta step, but it never
    copies a division. So this divides by a 1 that XLA does not recognise and LLVM does, which costs nothing.
    """
    if not on_cpu():
        return values
    two, values = jax.lax.optimization_barrier((np.float64(2), values))
    one = jax.lax.mul(two, np.float64(0.5))
    return jax.tree.map(lambda value: jax.lax.div(value, one), values)


def is_elementwise(graph: Graph) -> bool:
    """Whether a graph is plain arithmetic, which gains most from a lean loop."""
    return all(op.name in _ALLOWED or op.name == "reduce_sum" for op in graph.ops)


def any_lane(condition: Array) -> Array:
    """`condition`, or under `vmap` whether it holds anywhere in the batch.

    A `cond` on this stays a real branch, where one on `condition` would compute both sides. The branch must
    leave the result unchanged for a subject whose own condition is false.
    """
    return _any_lane_p.bind(condition)


def _batch_any(operands: Sequence[Array], axes: Sequence[int]) -> tuple[Array, None]:
    return any_lane(jnp.any(operands[0], axis=axes[0])), None


_any_lane_p = Primitive("any_lane")
_any_lane_p.def_impl(lambda condition: condition)
_any_lane_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_any_lane_p, lambda context, condition: [condition])
batching.primitive_batchers[_any_lane_p] = _batch_any
