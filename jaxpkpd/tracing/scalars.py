"""The arithmetic of a GPU kernel, in the few operations that Mosaic GPU can lower.

A number is a NumPy constant, a traced scalar that all subjects share, or a traced vector with a lane for each subject.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .elementary import log_series, power

_NATIVE = {"abs", "neg", "div", "sign", "exp", "exp2", "log", "rsqrt", "sin", "cos", "tanh", "erf", "atan2", "square"}
# Masks and indices are worked out while tracing, so that a small matrix is plain arithmetic on its entries.
_FOLDED: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lax.add, np.add),
    "add_any": (lax.add, np.add),
    "sub": (lax.sub, np.subtract),
    "mul": (lax.mul, np.multiply),
    "max": (lax.max, np.maximum),
    "min": (lax.min, np.minimum),
    "and": (lax.bitwise_and, np.bitwise_and),
    "or": (lax.bitwise_or, np.bitwise_or),
    "xor": (lax.bitwise_xor, np.bitwise_xor),
    "not": (lax.bitwise_not, np.invert),
    **{name: (getattr(lax, name), getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def is_constant(number: Any) -> bool:
    return isinstance(number, np.generic)


def held_as(dtype: Any) -> Any:
    """Mosaic GPU has no arithmetic on the narrowest integers."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else np.dtype(dtype)


def _alike(*numbers: Any) -> list[Any]:
    shape = max(map(np.shape, numbers))
    return [it if np.shape(it) == shape else lax.broadcast(it, shape) for it in numbers]


def compute(name: str, *numbers: Any) -> Any:
    traced, folded = _FOLDED[name]
    if all(map(is_constant, numbers)):
        with np.errstate(all="ignore"):
            return folded(*numbers)
    return traced(*numbers)


def choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if chosen is otherwise or is_constant(condition):
        return chosen if chosen is otherwise or condition else otherwise
    return select(condition, chosen, otherwise)


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Mosaic GPU loses an integer's sign if the condition has lanes and the first choice has none."""
    if chosen.dtype.kind != "i" or np.shape(chosen) or not np.shape(condition):
        return lax.select(*_alike(condition, chosen, otherwise))
    if np.shape(otherwise):
        return select(~condition, otherwise, chosen)
    return convert(select(condition, convert(chosen, np.float64), convert(otherwise, np.float64)), chosen.dtype)


def convert(number: Any, dtype: Any) -> Any:
    dtype = held_as(np.dtype(dtype))
    if is_constant(number) or number.dtype == dtype:
        return number.astype(dtype)
    if number.dtype == bool:
        return choose(number, dtype.type(1), dtype.type(0))
    return lax.ne(number, number.dtype.type(0)) if dtype.kind == "b" else lax.convert_element_type(number, dtype)


def _floor(x: Any) -> Any:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _integer_power(x: Any, exponent: int) -> Any:
    whole = functools.reduce(lax.mul, [x] * abs(exponent)) if exponent else x.dtype.type(1)
    return lax.div(x.dtype.type(1), whole) if exponent < 0 else whole


def _log1p(x: Any) -> Any:
    return jnp.where(abs(x) < 0.25, log_series(x / (2 + x)), lax.log(1 + x))


def _expm1(x: Any) -> Any:
    half = lax.tanh(x / 2)
    return jnp.where(abs(x) < 1, 2 * half / (1 - half), lax.exp(x) - 1)


_COMPOSED: dict[str, Callable[..., Any]] = {
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "is_finite": lambda x: abs(x) < np.inf,
    "sqrt": lambda x: jnp.where((x == 0) | (x == np.inf), x, x * lax.rsqrt(x)),
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "log1p": _log1p,
    "expm1": _expm1,
    "pow": lambda x, y: power(x, convert(y, x.dtype), lax.log),
    "clamp": lambda low, x, high: compute("min", compute("max", x, low), high),
}


def rule_for(name: str, params: dict[str, Any]) -> Callable[..., Any] | None:
    """An elementwise operation as a function of numbers, or None if it is not one that a kernel can do."""
    if name in _FOLDED:
        return functools.partial(compute, name)
    if name in _NATIVE:
        return lambda *numbers: getattr(lax, name)(*_alike(*numbers))
    if name == "convert_element_type":
        return lambda number: convert(number, params["new_dtype"])
    if name == "integer_pow":
        return lambda x: _integer_power(x, params["y"])
    if name == "round":
        return lambda x: lax.round(x, params["rounding_method"])
    if name == "select_n":
        return pick
    return _COMPOSED.get(name)


def pick(index: Any, *cases: Any) -> Any:
    """`cases[index]`, where an index out of range means the nearer end."""
    if index.dtype == bool:
        return choose(index, cases[1], cases[0])
    picked = cases[0]
    for position, case in enumerate(cases[1:], 1):
        picked = choose(compute("ge", index, index.dtype.type(position)), case, picked)
    return picked
