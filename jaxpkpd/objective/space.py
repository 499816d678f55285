"""The coordinates in which parameters are estimated, with their bounds and priors.

    LINEAR  θ = unit × u        LOG  θ = exp(u)        LOGIT  θ = low + (high − low) / (1 + exp(−u))

A stated bound is a closed bound on u, which an estimate can reach. Only the LOGIT scale and the LOG scale's
bound at 0 are open.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import dot, is_traced, namespace
from ..errors import ModelError, listed
from ..model.parameter import Parameter
from ..model.priors import (
    BetaPrior,
    GammaPrior,
    JointNormalPrior,
    LogNormalPrior,
    NormalPrior,
    PrecisionPrior,
    StudentTPrior,
    UniformPrior,
)

LINEAR, LOG, LOGIT = range(3)


class Space(NamedTuple):
    """One entry for each estimated number. All are arrays, so that changing one compiles nothing.

    Minus the log prior is ½ z² − a log θ − b log(1 − θ) + c θ + d/θ², where z = mixing × weight × (θ or u − mean).
    Under Student's t, ½ (df + 1) log(1 + z²/df) takes the place of ½ z².
    """

    scale: Any
    unit: Any
    low: Any  # the bounds on θ
    high: Any
    lower: Any  # the bounds on u
    upper: Any
    start: Any
    shared: Any
    held: Any  # at its start, as in a profile
    on_value: Any  # whether the prior is normal in θ, rather than in u
    mean: Any = 0.0
    weight: Any = 0.0  # 1 / SD
    a: Any = 0.0
    b: Any = 0.0
    c: Any = 0.0
    d: Any = None  # if some prior has it
    df: Any = None  # if some prior is Student's t; 0 for the others
    mixing: Any = None  # a matrix, if some prior is joint

    def natural(self, u: Any) -> tuple[Any, Any]:
        """θ and dθ/du."""
        xp, is_log, is_logit = namespace(self, u), self.scale == LOG, self.scale == LOGIT
        logit = xp.clip(u, -700, 700)
        grown, share, rest = xp.exp(xp.where(is_log, u, 0.0)), 1 / (1 + xp.exp(-logit)), 1 / (1 + xp.exp(logit))
        low, width = xp.where(is_logit, self.low, 0.0), xp.where(is_logit, self.high - self.low, 0.0)
        value = xp.where(is_log, grown, xp.where(is_logit, low + width * share, self.unit * u))
        slope = xp.where(is_log, grown, xp.where(is_logit, width * share * rest, self.unit))
        exact = xp.where(u == self.lower, self.low, xp.where(u == self.upper, self.high, value))  # without rounding
        return exact if xp is np else jax.lax.stop_gradient(exact) + (value - jax.lax.stop_gradient(value)), slope

    def penalty(self, u: Array, counted: Any) -> tuple[Array, Array, Array]:
        """Minus the log prior of the `counted` entries, less constants; its gradient; and its information matrix."""
        value, slope = self.natural(jnp.asarray(u))
        weight, a, b, c = (jnp.where(counted, it, 0.0) for it in (self.weight, self.a, self.b, self.c))
        z = jnp.where(weight > 0, jnp.where(self.on_value, value, u) - self.mean, 0.0) * weight
        dz = jnp.where(self.on_value, slope, 1.0) * weight
        hits, misses = jnp.where(a != 0, value, 1.0), jnp.where(b != 0, 1 - value, 1.0)
        shaped = jnp.sum(jnp.where(c != 0, c * value, 0.0) - a * jnp.log(hits) - b * jnp.log(misses))
        pull = jnp.where((a != 0) | (b != 0) | (c != 0), (c - a / hits + b / misses) * slope, 0.0)
        bend = jnp.where((a != 0) | (b != 0), jnp.maximum(a / hits**2 + b / misses**2, 0.0) * slope**2, 0.0)
        if self.d is not None:  # on the LOG scale, so these are derivatives by u
            steep = jnp.where(counted & (self.d > 0), self.d / jnp.where(self.d > 0, value, 1.0) ** 2, 0.0)
            shaped, pull, bend = shaped + jnp.sum(steep), pull - 2 * steep, bend + 4 * steep
        if self.df is not None:  # it pulls like a normal prior of less weight
            heavy, df = self.df > 0, jnp.where(self.df > 0, self.df, 1.0)
            t, z = jnp.where(heavy, z, 0.0), jnp.where(heavy, 0.0, z)
            weakened = jnp.where(heavy, (df + 1) / (df + t * t), 0.0)
            shaped += jnp.sum((df + 1) / 2 * jnp.log1p(t * t / df))
            pull, bend, dz = pull + weakened * t * dz, bend + weakened * dz * dz, jnp.where(heavy, 0.0, dz)
        identity = jnp.eye(len(u))
        if self.mixing is None:
            return jnp.sum(z * z) / 2 + shaped, z * dz + pull, identity * (dz * dz + bend)[None, :]
        z, rows = dot(self.mixing, z), self.mixing * dz[None, :]
        information = jnp.sum(rows[:, :, None] * rows[:, None, :], axis=0) + identity * bend[None, :]
        return jnp.sum(z * z) / 2 + shaped, dot(rows.T, z) + pull, information


def _range_and_scale(setting: Parameter, omega: Any) -> tuple[float, float, int]:
    least, most = setting.prior.support() if setting.prior else (-np.inf, np.inf)
    stated = setting.lower is not None or isinstance(setting.prior, UniformPrior)
    low = max(
        least,
        float(setting.lower) if setting.lower is not None else 0.0 if setting.kept_positive and not stated else -np.inf,
    )
    high = min(most, np.inf if setting.upper is None else float(setting.upper))
    if low > 0:
        return low, high, LOG
    if isinstance(setting.prior, BetaPrior) or (omega is not None and stated and math.isfinite(high - low)):
        return low, high, LOGIT
    open_at_zero = not stated or omega is not None or (least == 0 and not isinstance(setting.prior, UniformPrior))
    return low, high, LOG if low == 0 and open_at_zero else LINEAR


def entries_of(name: str, value: Any, setting: Parameter, pooled: bool) -> Space:
    """One parameter's entries. They broadcast against its value."""
    omega, prior = None if pooled else setting.omega, setting.prior
    low, high, scale = _range_and_scale(setting, omega)
    if not is_traced(value):
        on_open_end = ((value == 0) & (scale == LOG)) | (((value == low) | (value == high)) & (scale == LOGIT))
        if np.any(on_open_end | (value < low) | (value > high)):
            raise ModelError(
                f"parameter {name} must start inside the range of its bounds and its prior, {low:g} to {high:g}"
            )
    xp = namespace(value, setting.value, omega, prior and prior.numbers())
    size = abs(jax.lax.stop_gradient(value) if is_traced(value) else value)
    unit = xp.where(size > 0, size, 1.0) if np.ndim(value) == setting.per_subject else 1.0

    def own(x: Any) -> Any:
        if scale == LINEAR:
            return x if isinstance(x, float) and math.isinf(x) else x / unit
        return xp.log(x) if scale == LOG else xp.log((x - low) / (high - x))

    with np.errstate(divide="ignore", invalid="ignore"):
        lower, upper = (-np.inf, np.inf) if scale == LOGIT else (own(low), own(high))
        space = Space(
            scale, unit, low, high, lower, upper, own(value), setting.shared or pooled, False, scale == LINEAR
        )
    match prior:
        case NormalPrior():
            return space._replace(on_value=True, mean=prior.mean, weight=1 / xp.asarray(prior.sd))
        case StudentTPrior():
            return space._replace(on_value=True, mean=prior.centre, weight=1 / xp.asarray(prior.scale), df=prior.df)
        case PrecisionPrior():
            return space._replace(a=-2 * prior.shape - 1, d=prior.rate)
        case LogNormalPrior():
            return space._replace(mean=xp.log(prior.median), weight=1 / xp.asarray(prior.sd))
        case GammaPrior():
            return space._replace(a=prior.shape - 1, c=prior.rate)
        case BetaPrior():
            return space._replace(a=prior.a - 1, b=prior.b - 1)
        case JointNormalPrior() if name in prior.centre:
            centre = prior.centre[name]
            return space._replace(on_value=not prior.log, mean=xp.log(centre) if prior.log else centre, weight=1.0)
    if omega is None:
        return space
    centre = value if is_traced(setting.value) or setting.value is None else np.asarray(setting.value, float)
    return space._replace(mean=centre if scale == LINEAR else own(centre), weight=1 / xp.asarray(omega, float))


def space_of(parameters: Sequence[tuple[str, Any, Parameter]], subjects: int, pooled: bool) -> Space:
    """(subjects, entries) arrays for parameters given as (name, value, settings)."""
    columns: list[list[Any]] = [[np.zeros((subjects, 0))] for _ in Space._fields[:-1]]
    owners: list[tuple[str, Parameter]] = []
    for name, value, setting in parameters:
        if pooled and setting.per_subject:
            raise ModelError(f"parameter {name} has a value per subject, so a pooled fit needs it fixed")
        shape = (subjects, *np.shape(value)[setting.per_subject :])
        owners += [(name, setting)] * math.prod(shape[1:])
        for column, entry in zip(columns, entries_of(name, value, setting, pooled)):
            column.append(namespace(entry).broadcast_to(0.0 if entry is None else entry, shape).reshape(subjects, -1))
    kinds = {"scale": np.int32, "shared": bool, "held": bool, "on_value": bool}
    arrays = (
        namespace(it).concatenate(it, axis=1).astype(kinds.get(key, float)) for key, it in zip(Space._fields, columns)
    )
    priors = {type(setting.prior) for _, setting in owners}
    unused = {key: None for key, prior in (("d", PrecisionPrior), ("df", StudentTPrior)) if prior not in priors}
    return Space(*arrays)._replace(mixing=_mixing(owners, subjects), **unused)


def _mixing(owners: list[tuple[str, Parameter]], subjects: int) -> Any:
    """The matrix that turns deviations under the joint priors into independent standard normal ones."""
    joint = dict.fromkeys(setting.prior for _, setting in owners if isinstance(setting.prior, JointNormalPrior))
    if not joint:
        return None
    xp = namespace([prior.covariance for prior in joint])
    matrix = identity = np.eye(len(owners))
    for prior in joint:
        members = [(name, i) for i, (name, setting) in enumerate(owners) if setting.prior is prior]
        if (
            sorted(name for name, _ in members) != sorted(prior.centre)
            or len({owners[i][1].shared for _, i in members}) > 1
        ):
            raise ModelError(
                f"the joint prior of {listed(prior.centre)} needs just those, all estimated, and all or none shared"
            )
        picks = identity[[dict(members)[name] for name in prior.centre]]
        whitening = xp.linalg.inv(xp.linalg.cholesky(xp.asarray(prior.covariance, float)))
        matrix = matrix + picks.T @ (whitening - np.eye(len(members))) @ picks
    return xp.broadcast_to(matrix, (subjects, *identity.shape))
