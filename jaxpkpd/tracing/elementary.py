"""Logarithms and powers as plain arithmetic.

In float64 XLA's CPU back end calls the C library for these, one number at a time. A Hill term then takes longer
than all the rest of a step.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .graph import trace
from .kernel import computed_once, on_cpu

_SQRT_HALF_BITS = np.sqrt(0.5).view(np.int64)


def log_series(s: Array) -> Array:
    """log((1 + s)/(1 − s)) = 2 (s + s³/3 + s⁵/5 + ...), to full precision for |s| up to 0.18."""
    square, series = s * s, jnp.asarray(2 / 21, s.dtype)
    for k in range(19, 0, -2):
        series = series * square + 2 / k
    return s * series


def log(x: Array) -> Array:
    """With x = 2^e × m and m in [√½, √2): log x = e log 2 + log m."""
    bits = lax.bitcast_convert_type(jnp.float64(x), np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    m = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    ordinary = exponent.astype(np.int32) * np.log(2) + log_series((m - 1) / (m + 1))
    return computed_once(jnp.where(x > 0, jnp.where(x < np.inf, ordinary, x), jnp.where(x == 0, -np.inf, np.nan)))


def power(x: Array, y: Array, log: Callable[[Array], Array] = log) -> Array:
    """exp(y log |x|), with the sign that a whole power of a negative number has."""
    sign = jnp.where(y != jnp.round(y), np.nan, jnp.where(y == 2 * jnp.round(y / 2), 1.0, -1.0))
    return jnp.where(y == 0, 1.0, jnp.exp(y * log(abs(x))) * jnp.where(x < 0, sign, 1.0))


def vectorisable(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function` with its logarithms and powers replaced. The result must not be differentiated."""
    graph, structure = trace(function, *example)
    plain: dict[str, Any] = {"log": lambda x: [log(x)], "pow": lambda x, y: [power(x, y)]}
    ops = [
        dataclasses.replace(op, apply=plain[op.name])
        if op.name in plain and on_cpu() and all(node.aval.dtype == np.float64 for node in op.inputs)
        else op
        for op in graph.ops
    ]
    return dataclasses.replace(graph, ops=ops).as_function(structure)
