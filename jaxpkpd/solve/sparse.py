"""Small matrices as rows of `{column: scalar}`. Only entries that can be other than 0 cost anything."""

from collections.abc import Sequence
from typing import Any

from ..arrays import total
from ..tracing import Tangent, combine

Matrix = list[Tangent]


def multiply(a: Matrix, b: Matrix) -> Matrix:
    return [combine([(entry, b[k]) for k, entry in row.items()]) for row in a]


def apply(matrix: Matrix, vector: Sequence[Any]) -> list[Any]:
    return [total(entry * vector[j] for j, entry in row.items()) for row in matrix]


def shifted_negative(matrix: Matrix, shift: Any) -> Matrix:
    """shift·I − matrix."""
    return [
        {j: -entry for j, entry in row.items()} | {i: shift - row[i] if i in row else shift}
        for i, row in enumerate(matrix)
    ]


def factorise(matrix: Matrix) -> Matrix:
    """L and U in one matrix, with U's diagonal inverted. There is no pivoting: the diagonal should dominate."""
    factors: Matrix = []
    for i, given in enumerate(matrix):
        row = dict(given)
        for k in range(i):
            if k in row:
                row[k] = row[k] * factors[k][k]
                for j, entry in factors[k].items():
                    if j > k:
                        row[j] = row[j] - row[k] * entry if j in row else -row[k] * entry
        factors.append(row | {i: 1 / row[i]})
    return factors


def substitute(factors: Matrix, right: Sequence[Any]) -> list[Any]:
    """The x of matrix·x = right."""
    x = list(right)
    for i, row in enumerate(factors):
        for j in row:
            if j < i:
                x[i] = x[i] - row[j] * x[j]
    for i, row in reversed(list(enumerate(factors))):
        for j in row:
            if j > i:
                x[i] = x[i] - row[j] * x[j]
        x[i] = x[i] * row[i]
    return x
