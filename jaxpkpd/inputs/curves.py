"""One unknown function of one subject: its values from its coefficients, and their prior."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import namespace
from ..mcmc.density import Local, Order

# Between two records a curve is a cubic in Bernstein's form, which stays within the range of its four values.
NODES = (1 + np.polynomial.legendre.leggauss(4)[0]) / 2
BERNSTEIN = np.linalg.inv(
    np.array([1, 3, 3, 1]) * NODES[:, None] ** np.arange(4) * (1 - NODES[:, None]) ** np.arange(4)[::-1]
)


class Curve(NamedTuple):
    """u is `level` × f, or `level` × exp(f), where f has no unit. Arrays are padded to the largest of the batch."""

    design: Any  # (records, nodes, coefficients): f's Bernstein values; for a sum of terms, (records, nodes) times
    on: Any  # whether the input runs on the way to each record
    level: Any
    roughness: Any  # as in `Basis`
    centre: Any  # of the wide normal prior of what is not penalised
    precision: Any  # of that; 0 for the others
    rank: Any  # how many directions the weight acts on
    weight_prior: Any  # the shape and rate of its Gamma prior; both 0 if it does not count for this subject


@dataclasses.dataclass(frozen=True)
class Form:
    """The static half of a curve."""

    name: str  # of its input
    kind: str  # "basis", "entropy" (a basis with that prior), "exponentials" or "inverse-gaussians"
    is_log: bool
    nodes: int  # 1 for steps, otherwise 4
    size: int
    compartment: str | None  # that it flows into, unless the model reads it

    @property
    def is_parametric(self) -> bool:
        return self.kind not in ("basis", "entropy")

    def terms(self, coefficients: Any, times: Any) -> Any:
        """A sum of terms at (times,), for (..., coefficients). Each term integrates to its first coefficient's exp.

        Its mean time is that of the term before plus the second's exp, so that terms cannot swap places.
        """
        xp, width = namespace(coefficients, times), 2 if self.kind == "exponentials" else 3
        parts = xp.exp(coefficients.reshape(*coefficients.shape[:-1], 1, -1, width))
        amount, mean = parts[..., 0], xp.cumsum(parts[..., 1], axis=-1)
        ratio = xp.maximum(times, 1e-12).reshape(*[1] * (mean.ndim - 2), -1, 1) / mean
        if self.kind == "exponentials":
            return xp.sum(amount / mean * xp.exp(-ratio), axis=-1)
        spread = parts[..., 2]  # the squared coefficient of variation
        density = xp.exp(-((ratio - 1) ** 2) / (2 * spread * ratio)) / xp.sqrt(2 * np.pi * spread * ratio**3)
        return xp.sum(amount / mean * density, axis=-1)

    def values(self, coefficients: Array, curve: Curve) -> Array:
        """(records, nodes): f in Bernstein's form."""
        if self.is_parametric:
            return (
                self.terms(coefficients, curve.design.ravel()).reshape(curve.design.shape)
                @ BERNSTEIN.T
                * curve.on[:, None]
            )
        return curve.design @ coefficients

    def slopes(self, coefficients: Array, curve: Curve) -> Array:
        return jax.jacfwd(self.values)(coefficients, curve) if self.is_parametric else curve.design

    def roughness(self, coefficients: Array, curve: Curve) -> Local:
        """R, where minus the log prior is λ R, with its gradient and its Gauss-Newton matrix."""
        if self.kind != "entropy":
            gradient = curve.roughness * coefficients
            return Local(gradient @ coefficients / 2, gradient, jnp.diag(curve.roughness))
        used = curve.roughness > 0
        neighbours = (np.eye(self.size, k=1) + np.eye(self.size, k=-1)) * used[None, :]
        neighbours /= jnp.maximum(neighbours.sum(axis=1, keepdims=True), 1)

        def parts(coefficients: Array) -> tuple[Array, Array, Array]:
            u, counted = (
                jnp.where(used, jnp.exp(coefficients) if self.is_log else coefficients, 1.0),
                neighbours.any(axis=1),
            )
            return u, jnp.where(used & counted, neighbours @ u, u), u if self.is_log else jnp.ones(self.size)

        def entropy(coefficients: Array) -> Array:
            u, mean, _ = parts(coefficients)
            return curve.roughness @ (u * jnp.log(u / mean) - u + mean)

        u, mean, slope = parts(coefficients)
        rows = (np.eye(self.size) - (u / mean)[:, None] * neighbours) * slope[None, :]
        return Local(*jax.value_and_grad(entropy)(coefficients), rows.T @ (rows * (curve.roughness / u)[:, None]))

    def prior(self, log_weight: Array, coefficients: Array, curve: Curve, order: Order) -> Local:
        """Of the coefficients given the weight, over (log λ, coefficients). The entropy's lacks its constant."""
        weight, rough, offset = jnp.exp(log_weight), self.roughness(coefficients, curve), coefficients - curve.centre
        known = curve.precision + (curve.roughness if self.kind == "basis" else 0)
        constant = jnp.sum(jnp.log(jnp.where(known > 0, known, 2 * np.pi) / (2 * np.pi))) / 2
        value = curve.rank / 2 * log_weight - weight * rough.value - curve.precision @ offset**2 / 2 + constant
        gradient = jnp.append(
            curve.rank / 2 - weight * rough.value, -weight * rough.gradient - curve.precision * offset
        )
        metric = jax.scipy.linalg.block_diag(curve.rank / 2, weight * rough.metric + jnp.diag(curve.precision))
        return Local(value, gradient, metric).up_to(order)
