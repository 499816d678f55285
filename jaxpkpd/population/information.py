"""A subject's expected information on the population, in the model that is linear in its random effects.

There the data are normal with the covariance C = G Ω Gᵀ + R. The information is GᵀC⁻¹G on the centre, and
½ tr(C⁻¹ dC C⁻¹ dC) on Ω and on the errors' SDs. Woodbury's identity gives them from the Fisher matrix F = GᵀR⁻¹G and
its slopes, without a matrix over the observations: with M = L H⁻¹Lᵀ, GᵀC⁻¹G = W = F − F M F.
"""

import numpy as np

from .algebra import precision_of, solved, turned
from .problem import Population


def expected_information(
    population: Population, factor: np.ndarray, fisher: np.ndarray, by_sd: np.ndarray
) -> np.ndarray:
    """For each row, a matrix over the centre and the cells of L. `by_sd` is ∂F/∂u for the errors' SDs."""
    (count, size, effects), (rows, columns, _, _), sds = factor.shape, population.cells, population.sds
    inverse = solved(precision_of(factor, fisher))
    reach = factor @ inverse
    pulled = fisher @ reach  # W L
    marginal = fisher - pulled @ turned(fisher @ factor)
    information = np.zeros((count, size + len(rows), size + len(rows)))
    information[:, :size, :size] = marginal
    crossed, seen = pulled[:, rows[:, None], columns], np.eye(effects) - inverse  # the second is LᵀWL
    information[:, size:, size:] = (
        crossed * turned(crossed) + marginal[:, rows[:, None], rows] * seen[:, columns[:, None], columns]
    )
    if len(sds):
        covariance = reach @ turned(factor)
        across = -((np.eye(size) - fisher @ covariance)[:, None] @ by_sd @ reach[:, None])[:, :, rows, columns]
        information[:, sds, size:], information[:, size:, sds] = across, turned(across)
        information[:, sds[:, None], sds] += _spent(fisher[:, sds[:, None], sds], covariance[:, None] @ by_sd)
    return information


def _spent(known: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """What estimating z takes from the information on the SDs, `known`. `slopes` is M ∂F/∂u.

    With w an SD's share of an observation's variance and h that observation's leverage, this is
    −4 Σ h w w' + ½ tr(M ∂F M ∂F'). Where an output has two SDs, the first term is approximate: it takes mean leverages.
    """
    leverage = np.clip(-np.trace(slopes, axis1=2, axis2=3) / (known.sum(axis=2) + 1e-300), 0.0, 1.0)
    return np.einsum("raij,rbji->rab", slopes, slopes) / 2 - known * (leverage[:, :, None] + leverage[:, None])


def on_theta(chain: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Each group's information on θ. Where an approximation has made an eigenvalue negative, its size is taken."""
    matrices = turned(chain) @ np.nan_to_num(information, posinf=0, neginf=0) @ chain
    size = np.sqrt(abs(np.diagonal(matrices, axis1=1, axis2=2))) + 1e-150
    size = size[:, :, None] * size[:, None]
    values, axes = np.linalg.eigh(np.nan_to_num(matrices / size, posinf=0, neginf=0))
    return matrices - 2 * size * ((axes * np.minimum(values, 0)[:, None]) @ turned(axes))
