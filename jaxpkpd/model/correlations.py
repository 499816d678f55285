"""Blocks of parameters whose random effects are correlated, as a user writes them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError, ModelError, listed, suggest


def _correlations(names: Sequence[str], given: Any) -> np.ndarray:
    """From one number for all pairs, or the lower triangle row by row, without the diagonal."""
    matrix, below, about = np.eye(len(names)), np.tril_indices(len(names), -1), f"the block of {listed(names)}"
    try:
        matrix[below] = matrix.T[below] = np.asarray(given, float)
    except (TypeError, ValueError):
        raise InputError(f"{about} needs one correlation, or {len(below[0])} for its lower triangle") from None
    if not (np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix).min() > 1e-14):
        raise InputError(f"{about} cannot have these correlations: their matrix is not positive definite")
    return matrix


def correlated_groups(correlated: Any, known: Collection[str], lacks: str) -> list[tuple[list[str], np.ndarray]]:
    """Each block's names and its correlation matrix. `lacks` says what is wrong with a name that is not `known`."""
    if not isinstance(correlated, list | tuple) or any(isinstance(it, str) for it in correlated):
        correlated = [correlated]  # one block, without the outer list
    groups, seen = [], set()
    for it in correlated:
        table = dict(it) if isinstance(it, Mapping) else {"parameters": it}
        names, correlation = table.pop("parameters", None), table.pop("correlation", 0.0)
        if table or not isinstance(names, list | tuple) or len(names) < 2 or not all(type(it) is str for it in names):
            raise InputError(
                'a correlated block is a list of at least two names, as in [["CL", "V"]], '
                f"or a table of parameters and correlation; not {it!r}"
            )
        for name in names:
            if name not in known:
                raise ModelError(f'"{name}" is in a correlated block, but {lacks}{suggest(name, known)}')
            if name in seen:
                raise ModelError(f"{name} is named twice in the correlated blocks; it can be in only one")
            seen.add(name)
        groups.append((list(names), _correlations(names, correlation)))
    return groups
