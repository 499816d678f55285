"""Linear algebra on stacks of small matrices, one for each row."""

import numpy as np


def turned(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def precision_of(factor: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """H = I + LᵀFL: the precision of z given the data, if the likelihood has the curvature F."""
    return turned(factor) @ curvature @ factor + np.eye(factor.shape[-1])


def solved(matrices: np.ndarray) -> np.ndarray:
    """The inverses. Where a matrix is singular to rounding, so that its subject is lost anyway, NaN."""
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        singular = (np.linalg.slogdet(matrices)[0] == 0)[..., None, None]
        return np.linalg.inv(np.where(singular, np.nan, matrices))
