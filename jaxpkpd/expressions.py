"""The arithmetic of equations and row filters. It is parsed, checked against a list of forms, and never executed."""

import ast
import functools
import operator
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
from jax import Array

from .errors import ModelError, suggest

MAX_LENGTH, MAX_DEPTH = 20_000, 200
_LARGEST = np.finfo(float).max.item()
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, or chains as many terms; split it into definitions"
RULES = ("linear", "previous", "next")

# name -> (function, number of arguments, or None for two or more)
FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    **{
        name: (getattr(jnp, name), 1)
        for name in (
            *("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "abs", "sign", "floor", "ceil", "round"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
        )
    },
    "ceiling": (jnp.ceil, 1),
    "logit": (special.logit, 1),
    "expit": (special.expit, 1),
    "erf": (special.erf, 1),
    "pnorm": (special.ndtr, 1),
    "lgamma": (special.gammaln, 1),
    "gamma": (special.gamma, 1),
    "min": (lambda *values: functools.reduce(jnp.minimum, values), None),
    "max": (lambda *values: functools.reduce(jnp.maximum, values), None),
    "hill": (lambda c, c50, n: (x := power(c / c50, n)) / (1 + x), 3),
    "ifelse": (lambda condition, yes, no: jnp.where(condition != 0, yes, no), 3),
}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: jnp.add,
    ast.Sub: jnp.subtract,
    ast.Mult: jnp.multiply,
    ast.Div: jnp.divide,
    ast.Mod: jnp.mod,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}

# R's spellings, as Python's parser needs them. Names get a prefix so that `lambda` or `in` can be one.
_PREFIX = "_"
_SPELLINGS = {"^": "**", "%%": "%", "&&": " and ", "&": " and ", "||": " or ", "|": " or ", "!": " not "}
_TOKEN = re.compile(
    r"""(?P<text>"[^"]*"|'[^']*')|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<name>[^\W\d]\w*|`[^`]+`)"""
    r"|\^|%%|&&?|\|\|?|!(?!=)"
)


class Expression(NamedTuple):
    tree: ast.expr
    names: frozenset[str]  # what it reads by bare name
    columns: frozenset[str]  # what it reads through `linear`, `previous` or `next`


def parse(text: str) -> Expression:
    """Parse the right-hand side of an equation, or raise a `ModelError`."""
    if len(text) > MAX_LENGTH:
        raise ModelError(f"it is longer than {MAX_LENGTH:,} characters; split it into definitions")
    spelled: list[str] = []  # Python's parser would normalise µ to μ, so it sees only the positions of names

    def respell(token: re.Match[str]) -> str:
        if token["text"]:
            return repr(token[0][1:-1])  # a backslash stands for itself
        if token["number"]:
            return repr(min(float(token[0]), _LARGEST))
        if token["name"] and token[0] not in ("and", "or", "not"):
            spelled.append(token[0].strip("`"))
            return f" {_PREFIX}{len(spelled) - 1}"
        return _SPELLINGS.get(token[0], token[0])

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(_TOKEN.sub(respell, text).strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise ModelError(_TOO_DEEP) from None
        raise ModelError("this is not a complete expression; check its brackets and operators") from None
    except (RecursionError, MemoryError):
        raise ModelError(_TOO_DEEP) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            if not re.fullmatch(rf"{_PREFIX}\d+", node.id):
                raise ModelError(f'"{node.id}" is not a name')
            node.id = spelled[int(node.id.removeprefix(_PREFIX))]
    names: set[str] = set()
    columns: set[str] = set()
    _check(tree, names, columns, 0)
    return Expression(tree, frozenset(names), frozenset(columns))


def _check(node: ast.expr, names: set[str], columns: set[str], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ModelError(_TOO_DEEP)
    operands: list[ast.expr] = []
    match node:
        case ast.Constant(value=float() as number):
            if number >= _LARGEST:
                raise ModelError("a number in it is too large")
        case ast.Name(id=name):
            names.add(name)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Not()):
            operands = [node.operand]
        case ast.BinOp(op=ast.Mod(), left=ast.BinOp(op=ast.Mult() | ast.Div())) if _lacks_brackets(node):
            raise ModelError("R and C read a * b %% c differently; write (a * b) %% c or a * (b %% c)")
        case ast.BinOp() if type(node.op) in (*_ARITHMETIC, ast.Pow):
            operands = [node.left, node.right]
        case ast.BoolOp():
            operands = node.values
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[right]) if _is_text(left, right):
            operands = [right if _is_text(left) else left]
            if not isinstance(operands[0], ast.Name | ast.Call):
                raise ModelError("text can only be compared with a column of the data")
        case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
            operands = [node.left, *node.comparators]
        case ast.Call(func=ast.Name(id=rule)) if rule in RULES:
            if node.keywords or len(node.args) != 1 or not isinstance(node.args[0], ast.Name):
                raise ModelError(f"{rule}() takes the name of one column of the data")
            columns.add(node.args[0].id)
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            if name not in FUNCTIONS:
                raise ModelError(f'there is no function "{name}"{suggest(name, [*FUNCTIONS, *RULES])}')
            count = FUNCTIONS[name][1]
            if len(node.args) != (count or max(2, len(node.args))):
                raise ModelError(f"{name}() takes {count or '2 or more'} argument(s), not {len(node.args)}")
            operands = node.args
        case _:
            raise ModelError("only numbers, names, arithmetic, comparisons and the listed functions are allowed")
    for operand in operands:
        _check(operand, names, columns, depth + 1)


def _lacks_brackets(node: ast.BinOp) -> bool:
    return node.left.col_offset == node.col_offset


def _is_text(*nodes: ast.expr) -> bool:
    return any(isinstance(node, ast.Constant) and isinstance(node.value, str) for node in nodes)


def evaluate(node: ast.expr, look_up: Callable[[str, str | None], Any], solved: Collection[str]) -> Any:
    """The value of a checked expression. `solved` names what comes from the solver, and so can undershoot 0."""

    def raw(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=str() as text):
                return text
            case ast.Constant(value=float() as constant):
                return np.float64(constant)
            case ast.Name(id=name):
                return look_up(name, None)
            case ast.Call(func=ast.Name(id=rule), args=[ast.Name(id=name)]) if rule in RULES:
                return look_up(name, rule)
            case ast.Call(func=ast.Name(id="sqrt"), args=[base]) if is_solved(base):
                return power(number(base), 0.5)
            case ast.Call(func=ast.Name(id=name)):
                return FUNCTIONS[name][0](*map(number, node.args))
            case ast.UnaryOp(op=ast.Not()):
                return number(node.operand) == 0
            case ast.UnaryOp():
                return -number(node.operand) if isinstance(node.op, ast.USub) else number(node.operand)
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=float() as n)) if n % 1 == 0 and n <= 64:
                return jax.lax.integer_pow(number(node.left), int(n))
            case ast.BinOp(op=ast.Pow()):
                return (power if is_solved(node.left) else jnp.power)(number(node.left), number(node.right))
            case ast.BinOp():
                return _ARITHMETIC[type(node.op)](number(node.left), number(node.right))
            case ast.BoolOp():
                join = operator.and_ if isinstance(node.op, ast.And) else operator.or_
                return functools.reduce(join, [value != 0 for value in list(map(number, node.values))])
            case ast.Compare():
                nodes = [node.left, *node.comparators]
                sides = list(map(raw if (has_text := _is_text(*nodes)) else number, nodes))
                if has_text and any(isinstance(side, jax.Array | np.generic | np.ndarray) for side in sides):
                    raise ModelError(f"{ast.unparse(node)} compares a number with text")
                tests = (_COMPARISONS[type(op)](a, b) for op, a, b in zip(node.ops, sides, sides[1:]))
                return functools.reduce(operator.and_, tests)
        raise AssertionError(f"unchecked expression {ast.dump(node)}")

    def number(node: ast.expr) -> Any:
        value = raw(node)
        return jnp.asarray(value if isinstance(value, jax.Array | np.generic | np.ndarray) else +value, float)

    def is_solved(node: ast.expr) -> bool:
        return any(isinstance(part, ast.Name) and part.id in solved for part in ast.walk(node))

    return number(node)


def power(base: Any, exponent: Any) -> Array:
    """`base ** exponent` for a quantity, such as a concentration, that a solver may carry just below 0.

    There a fractional power is 0 rather than NaN, and all derivatives are finite.
    """
    whole = exponent == jnp.round(exponent)
    spent = jnp.maximum(base, 0) == 0  # `base <= 0` would count as a threshold at which the rates may jump
    empty = (exponent > 0) & spent & ((base == 0) | ~whole)
    return jnp.where(empty, jnp.where(exponent == 1, base, 0.0), jnp.where(empty, 1.0, base) ** exponent)
