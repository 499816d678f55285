"""A group's parameters as one vector, and the linear maps that make its posterior roughly standard normal.

A group is one subject, or all those that share parameters. Its vector holds the m shared entries and then each of
the S subjects' k own. Given the shared ones the subjects are independent, so the maps cost time linear in S.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ..arrays import namespace


@dataclasses.dataclass(frozen=True)
class Layout:
    shared: tuple[bool, ...]  # for each of a subject's entries
    subjects: int  # in a group

    @property
    def joint(self) -> bool:
        return any(self.shared)

    @property
    def size(self) -> int:
        return sum(self.shared) + self.subjects * self.shared.count(False)

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Which of a subject's entries are shared, and which are its own."""
        return np.flatnonzero(self.shared), np.flatnonzero(np.logical_not(self.shared))

    def index(self) -> np.ndarray:
        """(subjects, entries): where each lies in the group's vector."""
        shared, own = self.split()
        index = np.empty((self.subjects, len(self.shared)), int)
        index[:, shared] = np.arange(len(shared))[None]
        index[:, own] = np.arange(len(shared), self.size).reshape(self.subjects, len(own))
        return index

    def spread(self, vector: Any) -> Any:
        """(..., size) to (..., subjects, entries)."""
        return vector[..., self.index()] if self.joint else vector.reshape(*vector.shape[:-1], self.subjects, -1)

    def pack(self, rows: Any, add: bool = False) -> Any:
        """The inverse of `spread`. With `add` its transpose: the subjects' shared entries are summed."""
        if not self.joint:
            return rows.reshape(*rows.shape[:-2], self.size)
        shared, own = (rows[..., it] for it in self.split())
        parts = [shared.sum(axis=-2) if add else shared[..., 0, :], own.reshape(*rows.shape[:-2], -1)]
        return namespace(rows).concatenate(parts, axis=-1)


class Arrow(NamedTuple):
    """The matrix [[shared, 0], [response, blockdiag(own)]]. Arrays may have leading axes.

    It acts on (..., points, size) arrays.
    """

    shared: Any  # (m, m)
    response: Any  # (S, k, m)
    own: Any  # (S, k, k)

    def blocks(self, vectors: Any) -> tuple[Any, Any]:
        """(..., points, m) and (..., S, points, k)."""
        m = self.shared.shape[-1]
        return vectors[..., :m], vectors[..., m:].reshape(*vectors.shape[:-1], *self.own.shape[-3:-1]).swapaxes(-2, -3)

    @staticmethod
    def joined(shared: Any, own: Any) -> Any:
        return namespace(shared, own).concatenate([shared, own.swapaxes(-2, -3).reshape(*shared.shape[:-1], -1)], -1)

    def times(self, vectors: Any) -> Any:
        shared, own = self.blocks(vectors)
        return self.joined(shared @ self.shared.mT, shared[..., None, :, :] @ self.response.mT + own @ self.own.mT)

    def transposed_times(self, vectors: Any) -> Any:
        shared, own = self.blocks(vectors)
        return self.joined(shared @ self.shared + (own @ self.response).sum(axis=-3), own @ self.own)

    def inverted(self) -> "Arrow":
        shared, own = np.linalg.inv(self.shared), np.linalg.inv(self.own)
        return Arrow(shared, -own @ self.response @ shared[..., None, :, :], own)

    def stretched(self, shared: Any, own: Any) -> "Arrow":
        """This matrix times blockdiag(shared, own)."""
        return Arrow(self.shared @ shared, self.response @ shared[..., None, :, :], self.own @ own)

    def log_determinant(self) -> Any:
        return np.linalg.slogdet(self.shared)[1] + np.linalg.slogdet(self.own)[1].sum(axis=-1)


class Frame(NamedTuple):
    """x = centre + factor z, where z is roughly standard normal. Methods take (..., points, size) arrays."""

    centre: Any
    factor: Arrow
    inverse: Arrow

    @classmethod
    def of(cls, centre: Any, factor: Arrow) -> "Frame":
        return cls(centre, factor, factor.inverted())

    def position(self, z: Any) -> Any:
        return self.centre[..., None, :] + self.factor.times(z)

    def whitened(self, x: Any) -> Any:
        return self.inverse.times(x - self.centre[..., None, :])

    def log_density(self, z: Any) -> Any:
        """Of x, if z is standard normal."""
        return -(z * z + np.log(2 * np.pi)).sum(axis=-1) / 2 - self.factor.log_determinant()[..., None]


def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Of symmetric matrices. Eigenvalues below rounding are raised, so the result is positive definite."""
    values, vectors = np.linalg.eigh(matrix)
    floor = 1e-14 * values.max(axis=-1, keepdims=True, initial=1e-280)
    return (vectors * np.maximum(values, floor)[..., None, :] ** exponent) @ vectors.mT


def root_of_inverse(matrix: np.ndarray) -> np.ndarray:
    """L with L Lᵀ = matrix⁻¹, whatever the entries' units."""
    size = np.sqrt(np.maximum(np.diagonal(matrix, axis1=-2, axis2=-1), 1e-280))[..., None]
    return power(matrix / size / size.mT, -0.5) / size


def laplace_frame(layout: Layout, points: np.ndarray, metrics: np.ndarray) -> Frame:
    """The normal approximation, from each subject's mode (..., S, entries) and its part of the metric there."""
    shared, own = layout.split()
    own_root, cross = root_of_inverse(metrics[..., own[:, None], own]), metrics[..., own[:, None], shared]
    follows = -own_root @ (own_root.mT @ cross)
    shared_root = root_of_inverse((metrics[..., shared[:, None], shared] + cross.mT @ follows).sum(axis=-3))
    return Frame.of(layout.pack(points), Arrow(shared_root, follows @ shared_root[..., None, :, :], own_root))


def refined(frame: Frame, z: np.ndarray, gradient: np.ndarray | None, several: np.ndarray) -> tuple[Frame, np.ndarray]:
    """The frame that suits these draws, shrunk towards the present one; and their SD along its widest direction.

    For a normal posterior the covariance of the gradients is the inverse of the draws'. Their geometric mean
    A # B⁻¹ is then exact from few draws, and otherwise it lies between the posterior's width and its narrows.
    The spread of draws from `several` modes says nothing of any one mode's width, so it is left out.
    """

    def scatter(block: np.ndarray) -> np.ndarray:
        block, size = block - block.mean(axis=-2, keepdims=True), block.shape[-1]
        weight = 10 + size * (8 if gradient is None else 1)
        return (block.mT @ block + weight * np.eye(size)) / (block.shape[-2] + weight)

    spreads = [
        np.where(several.reshape(-1, *[1] * (it.ndim - 1)), np.eye(it.shape[-1]), scatter(it))
        for it in frame.factor.blocks(z)
    ]
    covariances, widest = spreads, np.ones(len(z))
    if gradient is not None:
        roots = [power(it, 0.5) for it in spreads]
        covariances = [a @ power(a @ scatter(b) @ a, -0.5) @ a for a, b in zip(roots, frame.factor.blocks(gradient))]
    for spread, covariance in zip(spreads, covariances):
        variances = np.linalg.eigvalsh(power(covariance, -0.5) @ spread @ power(covariance, -0.5))
        widest = np.maximum(widest, variances.reshape(len(z), -1).max(axis=1, initial=1))
    centre = frame.position(z.mean(axis=-2, keepdims=True))[..., 0, :]
    return Frame.of(centre, frame.factor.stretched(*(power(it, 0.5) for it in covariances))), np.sqrt(widest)
