"""The coordinates in which parameters are estimated, with their bounds and priors.

    LINEAR  θ = unit × u        LOG  θ = exp(u)        LOGIT  θ = low + (high − low) / (1 + exp(−u))

A stated bound is a closed bound on u, which an estimate can reach. Only the LOGIT scale and the unstated
bound at 0 are open.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import is_traced, namespace
from ..errors import ModelError
from ..model.parameter import Parameter
from ..model.priors import LogNormalPrior, NormalPrior

LINEAR, LOG, LOGIT = range(3)


class Space(NamedTuple):
    """One entry for each estimated number. All are arrays, so that changing one compiles nothing."""

    scale: Any
    unit: Any
    low: Any  # the bounds on θ
    high: Any
    lower: Any  # the bounds on u
    upper: Any
    start: Any
    shared: Any
    prior_mean: Any
    prior_weight: Any  # 1 / SD, or 0 without a prior
    prior_on_value: Any  # whether the prior is normal in θ, rather than in u

    def natural(self, u: Array) -> tuple[Array, Array]:
        """θ and dθ/du."""
        is_log, is_logit = self.scale == LOG, self.scale == LOGIT
        grown, share = jnp.exp(jnp.where(is_log, u, 0.0)), jax.nn.sigmoid(u)
        low, width = jnp.where(is_logit, self.low, 0.0), jnp.where(is_logit, self.high - self.low, 0.0)
        value = jnp.where(is_log, grown, jnp.where(is_logit, low + width * share, self.unit * u))
        slope = jnp.where(is_log, grown, jnp.where(is_logit, width * share * jax.nn.sigmoid(-u), self.unit))
        rounding = jnp.where(u <= self.lower, self.low - value, jnp.where(u >= self.upper, self.high - value, 0.0))
        return value + jax.lax.stop_gradient(rounding), slope

    def penalty(self, u: Array, counted: Any) -> tuple[Array, Array, Array]:
        """Minus the log prior of the `counted` entries, less constants; its gradient; and its diagonal information."""
        value, slope = self.natural(u)
        weight = jnp.where(counted, self.prior_weight, 0.0)
        z = jnp.where(weight > 0, jnp.where(self.prior_on_value, value, u) - self.prior_mean, 0.0) * weight
        dz = jnp.where(self.prior_on_value, slope, 1.0) * weight
        return jnp.sum(z * z) / 2, z * dz, dz * dz


def entries_of(name: str, value: Any, setting: Parameter, is_sd: bool, pooled: bool) -> Space:
    """One parameter's entries. They broadcast against its value."""
    positive = setting.kept_positive or isinstance(setting.prior, LogNormalPrior) or is_sd
    low = float(setting.lower) if setting.lower is not None else 0.0 if positive else -np.inf
    high = np.inf if setting.upper is None else float(setting.upper)
    omega = None if pooled else setting.omega
    if isinstance(setting.prior, LogNormalPrior) or low > 0 or (setting.lower is None and positive):
        scale, low = LOG, max(low, 0.0)
    elif omega is not None and math.isfinite(high - low):
        scale = LOGIT
    else:
        scale = LOG if omega is not None and low == 0 else LINEAR
    if (
        scale != LINEAR
        and not is_traced(value)
        and np.any((value <= 0) if scale == LOG else (value <= low) | (value >= high))
    ):
        raise ModelError(f"parameter {name} moves on a log or logit scale, so its value cannot be on its bound")

    xp = namespace(value, setting.value, omega, *(vars(setting.prior).values() if setting.prior else ()))
    steady_value = jax.lax.stop_gradient(value) if is_traced(value) else value
    unit = xp.where(abs(steady_value) > 0, abs(steady_value), 1.0) if np.ndim(value) == setting.per_subject else 1.0

    def own(x: Any) -> Any:
        return x / unit if scale == LINEAR else xp.log(x) if scale == LOG else xp.log((x - low) / (high - x))

    mean: Any = 0.0
    sd: Any = np.inf
    if isinstance(setting.prior, NormalPrior):
        mean, sd = setting.prior.mean, setting.prior.sd
    elif isinstance(setting.prior, LogNormalPrior):
        mean, sd = xp.log(setting.prior.median), setting.prior.sd
    elif omega is not None:
        centre = value if is_traced(setting.value) else np.asarray(setting.value, float)
        mean, sd = centre if scale == LINEAR else own(centre), omega
    with np.errstate(divide="ignore", invalid="ignore"):
        bounds = (
            (-np.inf, np.inf)
            if scale == LOGIT
            else (own(low), own(high))
            if scale == LOG
            else (own(low) if math.isfinite(low) else low, own(high) if math.isfinite(high) else high)
        )
        on_value = isinstance(setting.prior, NormalPrior) or scale == LINEAR
        return Space(
            scale,
            unit,
            low,
            high,
            *bounds,
            own(value),
            setting.shared or pooled,
            mean,
            1 / xp.asarray(sd, float),
            on_value,
        )


def space_of(parameters: Sequence[tuple[str, Any, Parameter, bool]], subjects: int, pooled: bool) -> Space:
    """(subjects, entries) arrays for parameters given as (name, value, settings, is an SD)."""
    columns = []
    for name, value, setting, sd in parameters:
        if pooled and setting.per_subject:
            raise ModelError(f"parameter {name} has a value per subject, so a pooled fit needs it fixed")
        shape = (subjects, *np.shape(value)[setting.per_subject :])
        entries = entries_of(name, value, setting, sd, pooled)
        columns.append([namespace(entry).broadcast_to(entry, shape).reshape(subjects, -1) for entry in entries])
    kinds = dict.fromkeys(Space._fields, float) | {"scale": np.int32, "shared": bool, "prior_on_value": bool}
    if not columns:
        return Space(*(np.zeros((subjects, 0), kind) for kind in kinds.values()))
    return Space(
        *(
            namespace(parts).concatenate(parts, axis=1).astype(kind)
            for parts, kind in zip(zip(*columns), kinds.values())
        )
    )
