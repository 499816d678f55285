"""The random effects: which parameters vary, in which blocks, and the Cholesky factor L of their covariance Ω."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError, listed
from ..model.correlations import correlated_groups

OMEGAS = ("omega(", "omega_occasion(")  # how the labels of the SDs begin


class Block(NamedTuple):
    """Effects that are drawn together: once for a subject, or once for each of its occasions."""

    names: tuple[str, ...]
    by_occasion: bool
    entries: np.ndarray  # (draws, names): the subject's coordinates that each draw moves
    units: np.ndarray  # of those coordinates, on each parameter's own scale
    factor: np.ndarray  # to start from, in those units
    fixed: bool

    def labels(self) -> list[str]:
        """For the lower triangle, row by row."""
        suffix = "_occasion" * self.by_occasion
        return [
            f"omega{suffix}({self.names[i]})" if i == j else f"correlation{suffix}({self.names[j]}, {self.names[i]})"
            for i, j in zip(*np.tril_indices(len(self.names)))
        ]

    def unpacked(self, cells: np.ndarray) -> np.ndarray:
        factor = np.zeros((*cells.shape[:-1], *self.factor.shape))
        factor[..., *np.tril_indices(len(self.names))] = cells
        return factor

    def described(self, cells: np.ndarray) -> np.ndarray:
        """The SDs and correlations that go with `labels`, from the factor's lower triangle."""
        factor = self.unpacked(cells)
        covariance, (i, j) = factor @ factor.swapaxes(-1, -2), np.tril_indices(len(self.names))
        sd = np.sqrt(np.diagonal(covariance, axis1=-1, axis2=-2))
        return np.where(i == j, (sd * self.units)[..., i], covariance[..., i, j] / (sd[..., i] * sd[..., j]))


class Effect(NamedTuple):
    sd: float
    unit: float
    entries: Sequence[int]  # one, or one for each occasion


def blocks_of(effects: Mapping[str, Effect], correlated: Any, fixed: Sequence[str], by_occasion: bool) -> list[Block]:
    """The blocks in `correlated`, and one for each other effect, in the order of `effects`."""
    lacks = "does not vary between occasions" if by_occasion else "is no parameter with an omega"
    given, blocks = correlated_groups(correlated, effects, lacks), []
    named = {name for names, _ in given for name in names}
    for names, correlations in (*given, *(([name], np.ones((1, 1))) for name in effects if name not in named)):
        sds, units, entries = (np.array(column) for column in zip(*(effects[name] for name in names)))
        factor = (sds / units)[:, None] * np.linalg.cholesky(correlations)
        block = Block(tuple(names), by_occasion, entries.T, units, factor, False)
        held = [label in fixed for label in block.labels() if label.startswith("omega")]
        if any(held) != all(held):
            raise ModelError(f"fix all the omegas in the block of {listed(block.names)}, or none")
        blocks.append(block._replace(fixed=all(held)))
    return sorted(blocks, key=lambda block: block.entries.min())


class Cells(NamedTuple):
    """Where the blocks' numbers go in L, which has a row for each coordinate and a column for each effect."""

    rows: np.ndarray
    columns: np.ndarray
    sources: np.ndarray  # for each of those places, its position among all the blocks' numbers
    effects: int

    @staticmethod
    def of(blocks: Sequence[Block]) -> "Cells":
        places, column, source = [], 0, 0
        for block in blocks:
            i, j = np.tril_indices(len(block.names))
            for entries in block.entries:
                places.append([entries[i], column + j, source + np.arange(len(i))])
                column += len(block.names)
            source += len(i)
        rows, columns, sources = np.concatenate(places, axis=1)
        return Cells(rows, columns, sources, column)
