"""Random variation for simulations: between subjects, and in measurements."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.scipy.special
import numpy as np
from jax import Array
from scipy import special

from ..arrays import namespace
from ..batch.driver import Driver
from ..data.dataset import SAMPLE, Data
from ..errors import InputError, ModelError
from ..model.base import Model
from ..model.correlations import correlated_groups
from ..model.parameter import Parts, Skeleton, take_apart, with_values
from ..objective.observation import Measured, Observation
from ..objective.space import LINEAR, LOG, entries_of
from .setup import count_true, padded, parameter_arguments

_BETWEEN_SUBJECTS, _RESIDUAL = range(2)  # separate streams, so that one seed can serve both


def generator(seed: Any, *stream: int) -> np.random.Generator:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"random variation needs a seed, a whole number from 0, not {seed!r}")
    return np.random.default_rng([int(seed), *stream])


def _shares(parts: Parts, count: int, seed: Any, correlated: Any) -> dict[int, np.ndarray]:
    """For each parameter with an omega, the quantile of its distribution at which each subject lies."""
    varying = [i for i, setting in enumerate(parts.settings) if setting.omega is not None]
    shares = {i: generator(seed, _BETWEEN_SUBJECTS, i).random((count, *parts.shape(i))) for i in varying}
    numbers = {parts.names[i]: i for i in varying if not parts.shape(i)}
    for names, matrix in correlated_groups(correlated, numbers, "is no number with an omega"):
        members = [numbers[name] for name in names]
        shares |= zip(members, special.ndtr(np.linalg.cholesky(matrix) @ special.ndtri([shares[i] for i in members])))
    return shares


def virtual_population(model: Model, subjects: int | Data, *, seed: int, correlated: Any = ()) -> Model:
    """`model` with a random value for each subject, for every parameter that has an `omega`.

    Values are normal around the model's on the parameter's own scale, and cut off at its bounds. `correlated`
    gives blocks, such as `[{"parameters": ["CL", "V"], "correlation": 0.6}]`.

    >>> import jaxpkpd as pk
    >>> model = pk.from_equations("d/dt(central) = -k * central", k=pk.Parameter(0.1, omega=0.3))
    >>> pk.virtual_population(model, 1000, seed=1).k.shape
    (1000,)
    """
    count, parts, drawn = len(subjects) if isinstance(subjects, Data) else subjects, take_apart(model), {}
    parts.check_subjects(count)
    for i, share in _shares(parts, count, seed, correlated).items():
        name, value, setting = parts.names[i], parts.values[i], parts.settings[i]
        entries = entries_of(name, value, setting, pooled=False)
        xp, sd = namespace(entries), setting.omega / (entries.unit if entries.scale == LINEAR else 1.0)
        functions: Any = special if xp is np else jax.scipy.special
        if np.isfinite(entries.high) or entries.low > (0 if entries.scale == LOG else -np.inf):
            low, high = (functions.ndtr((bound - entries.start) / sd) for bound in (entries.lower, entries.upper))
            share = low + (high - low) * share
        u = entries.start + sd * functions.ndtri(share)
        if entries.scale == LINEAR:
            drawn[i] = u * entries.unit
        else:
            drawn[i] = (
                xp.exp(u) if entries.scale == LOG else entries.low + (entries.high - entries.low) * functions.expit(u)
            )
    if not drawn:
        raise ModelError("no parameter has an omega, so the subjects would all be the same")
    return with_values(model, drawn, {})


@dataclasses.dataclass(frozen=True)
class _Draw:
    observation: Skeleton

    def __call__(self, values: list[Array], prediction: Array, measured: Measured, key: Array) -> Array:
        model = self.observation.build(values)
        return model.draw(jax.random.wrap_key_data(key, impl="threefry2x32"), model.law(prediction), measured)


def random_keys(seed: Any, stream: int, count: int) -> np.ndarray:
    return generator(seed, _RESIDUAL, stream).integers(2**32, size=(count, 2), dtype=np.uint32)


def by_record(values: Any, data: Data) -> Any:
    """From (subjects, observations) to (subjects, records), with NaN at the other records."""
    xp, is_sample = namespace(values, data), data.kind & SAMPLE > 0
    return xp.where(
        is_sample, xp.take_along_axis(values, xp.maximum(xp.cumsum(is_sample, axis=-1) - 1, 0), axis=-1), np.nan
    )


def by_sample(values: Any, data: Data) -> Any:
    """From (subjects, records) to (subjects, observations), with 0 for padding."""
    xp = namespace(values, data)
    return xp.where(data.samples >= 0, xp.take_along_axis(values, xp.maximum(data.samples, 0), axis=-1), 0)


def add_noise(
    values: Mapping[str, Any], observe: Mapping[str, Observation], data: Data, seed: Any, driver: Driver
) -> dict[str, Any]:
    drawn, lengths = {}, count_true(data.kind)
    for k, (name, observation) in enumerate(observe.items()):
        parts, prediction = take_apart(observation), by_record(values[name], data)
        parts.check_subjects(len(data))
        columns = padded((prediction, observation.prepare(Measured(prediction), data)), lengths)
        arguments = parameter_arguments(parts), *columns, random_keys(seed, k, len(data))
        column = dataclasses.replace(driver, native_derivatives=True).map(_Draw(parts.skeleton), *arguments)
        drawn[f"observed({name})"] = by_sample(column, data)
    return drawn
