"""What the data say about a MAP's weights and SDs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..mcmc.density import Order
from ..tracing import cholesky, solve_factored
from .objective import InputObjective, Path, Setup


class Appraisal(NamedTuple):
    """At a MAP, leaving out the bounds. With h the leverage of an observation, and z its residual in SDs:"""

    log_likelihood: Any
    log_evidence: Any  # by Laplace's method, at these weights and SDs
    squares: Any  # Σ z²
    left_out: Any  # Σ (z / (1 − h))²: the squared errors of predicting each value from the others, to first order
    freedom: Any  # Σ h
    roughness: Any  # R, of each curve
    determined: Any  # for each curve, how many of its penalised directions the data determine
    shows: Any  # and whether it has any effect on the observations
    informing: Any  # for each entry, how many observations it is the SD of
    absorbed: Any  # and the sum of their leverages
    gradient: Any
    metric: Any
    limited: Any  # the values that `Limits` bounds
    limited_slopes: Any  # None if nothing is bounded


def appraise(objective: InputObjective, x: Array, integrated: Array, setup: Setup, path: Path) -> Appraisal:
    """`integrated` marks the entries that the evidence and the leverages allow for."""
    (found, rows), prior = objective.misfit(x, setup, path), objective.prior(x, setup, Order.METRIC)
    metric, both = found.fisher + prior.metric, integrated[:, None] & integrated[None, :]
    root = cholesky(jnp.where(both, metric, np.eye(len(x))))
    covariance = jnp.where(both, solve_factored(root, jnp.eye(len(x))), 0.0)
    leverage = jnp.sum(rows.location @ covariance * rows.location, axis=1)
    volume = jnp.sum(integrated * np.log(2 * np.pi) / 2 - jnp.log(jnp.diagonal(root)))
    roughness, determined = [], []
    for k, (form, at, curve) in enumerate(zip(objective.forms, objective.spans(), setup.curves), objective.parameters):
        rough = form.roughness(x[at], curve)
        roughness.append(rough.value)
        determined.append(curve.rank - jnp.exp(x[k]) * jnp.sum(covariance[at, at] * rough.metric))
    return Appraisal(
        -found.value,
        prior.value - found.value + volume,
        jnp.sum(rows.residual**2),
        jnp.sum((rows.residual / (1 - leverage)) ** 2),
        jnp.sum(leverage),
        jnp.stack(roughness),
        jnp.stack(determined),
        jnp.stack([jnp.any(rows.location[:, at] != 0) for at in objective.spans()]),
        rows.scale.sum(axis=0),
        leverage @ rows.scale,
        found.gradient - prior.gradient,
        metric,
        objective.limited(objective.nodes(x, setup), path.values),
        None if setup.limits is None else objective.limited(objective.node_slopes(x, setup), path.slopes),
    )
