"""Random variation for simulations: between subjects, and in measurements."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.scipy.special
import numpy as np
from jax import Array
from scipy import special

from ..arrays import namespace
from ..batch.driver import Driver
from ..batch.task import Padded
from ..data.dataset import Data
from ..errors import InputError, ModelError
from ..model.base import Model
from ..model.parameter import Skeleton, take_apart, with_values
from ..objective.observation import Observation
from ..objective.space import LINEAR, LOG, entries_of
from .setup import count_true, parameter_arguments

_BETWEEN_SUBJECTS, _RESIDUAL = range(2)  # separate streams, so that one seed can serve both


def _generator(seed: Any, *stream: int) -> np.random.Generator:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"random variation needs a seed, a whole number from 0, not {seed!r}")
    return np.random.default_rng([int(seed), *stream])


def virtual_population(model: Model, subjects: int | Data, *, seed: int) -> Model:
    """`model` with a random value for each subject, for every parameter that has an `omega`.

    Values are normal around the model's on the parameter's own scale, and cut off at its bounds.

    >>> import jaxpkpd as pk
    >>> model = pk.from_equations("d/dt(central) = -k * central", k=pk.Parameter(0.1, omega=0.3))
    >>> pk.virtual_population(model, 1000, seed=1).k.shape
    (1000,)
    """
    count, parts, drawn = len(subjects) if isinstance(subjects, Data) else subjects, take_apart(model), {}
    for i, (name, value, setting) in enumerate(zip(parts.names, parts.values, parts.settings)):
        if setting.omega is None:
            continue
        if setting.per_subject and len(value) != count:
            raise ModelError(f"parameter {name} has {len(value)} values, but there are {count} subjects")
        entries = entries_of(name, value, setting, is_sd=False, pooled=False)
        xp, sd = namespace(entries), setting.omega / (entries.unit if entries.scale == LINEAR else 1.0)
        share = _generator(seed, _BETWEEN_SUBJECTS, i).random((count, *np.shape(value)[setting.per_subject :]))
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
class Draw:
    """One subject's observations, from predictions and standard normal noise."""

    observation: Skeleton

    def __call__(self, values: list[Array], prediction: Array, noise: Array) -> Array:
        return self.observation.build(values).draw(prediction, noise)


def add_noise(
    values: Mapping[str, Any], observe: Mapping[str, Observation], data: Data, seed: Any, driver: Driver
) -> dict[str, Any]:
    mask, drawn = data.samples >= 0, {}
    for k, (name, observation) in enumerate(observe.items()):
        parts, noise = take_apart(observation), _generator(seed, _RESIDUAL, k).standard_normal(mask.shape)
        arguments = parameter_arguments(parts), *(Padded(it, count_true(mask)) for it in (values[name], noise))
        column = dataclasses.replace(driver, native_derivatives=True).map(Draw(parts.skeleton), *arguments)
        drawn[f"observed({name})"] = namespace(column, mask).where(mask, column[:, : mask.shape[1]], 0.0)
    return drawn
