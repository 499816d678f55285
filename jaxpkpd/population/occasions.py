"""Between-occasion variability: a model whose parameters shift from one occasion to the next."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.tree_util import keystr

from ..arrays import total
from ..data.dataset import OVER_TIME, Column, Data
from ..errors import DataError, ModelError, suggest
from ..model.base import Covariates, Dosing, Model, State
from ..model.parameter import Parameter, paths, take_apart
from ..objective.space import LINEAR, LOG, entries_of
from .columns import column_of

MAX_OCCASIONS = 50
_NUMBER = "occasion number"  # a column that no equation can name


class Shifted(NamedTuple):
    """A parameter that varies between occasions."""

    name: str
    path: str  # to its value in the model
    scale: int
    low: float
    high: float


def effect_name(name: str, occasion: int) -> str:
    return f"kappa({name}, {occasion + 1})"


class WithOccasions(Model):
    """`inner`, with each of `shifted` moved on its own scale by the effect of the present occasion."""

    inner: Model
    effects: dict[str, Any]
    shifted: tuple[Shifted, ...] = eqx.field(static=True)

    def _now(self, covariates: Covariates) -> Model:
        occasion, count = covariates.next(_NUMBER), len(self.effects) // len(self.shifted)
        by_path = {it.path: it for it in self.shifted}

        def shift(path: Any, value: Any) -> Any:
            if (it := by_path.get(keystr(path))) is None:
                return value
            effect = total(jnp.where(occasion == k, self.effects[effect_name(it.name, k)], 0.0) for k in range(count))
            if it.scale in (LINEAR, LOG):
                return value + effect if it.scale == LINEAR else value * jnp.exp(effect)
            above = (value - it.low) * jnp.exp(effect)
            return it.low + (it.high - it.low) * above / (above + it.high - value)

        return jax.tree.map_with_path(shift, self.inner)

    def initial(self, covariates: Covariates) -> Mapping[str, Any]:
        return self._now(covariates).initial(covariates)

    def rates(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self._now(covariates).rates(t, state, covariates)

    def outputs(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self._now(covariates).outputs(t, state, covariates)

    def dosing(self, t: Array, covariates: Covariates) -> Mapping[str, Dosing]:
        return self._now(covariates).dosing(t, covariates)

    def breakpoints(self, covariates: Covariates) -> Sequence[Any]:
        return self._now(covariates).breakpoints(covariates)


def with_occasions(model: Model, count: int, names: Sequence[str]) -> WithOccasions:
    parts, shifted = take_apart(model), []
    for name in names:
        if name not in parts.names:
            raise ModelError(f'omega_occasion: the model has no parameter "{name}"{suggest(name, parts.names)}')
        if parts.shape(i := parts.names.index(name)):
            raise ModelError(f"omega_occasion: {name} is an array, and only a number can vary between occasions")
        own = entries_of(name, parts.values[i], dataclasses.replace(parts.settings[i], omega=1.0), pooled=False)
        shifted.append(Shifted(name, paths(model)[i], own.scale, own.low, own.high))
    effects = {effect_name(name, k): Parameter(0.0, fixed=True) for name in names for k in range(count)}
    return WithOccasions(model, effects, tuple(shifted))


def numbered(data: Data, column: str | None) -> tuple[Data, np.ndarray]:
    """`data` with each subject's occasions numbered in the order in which they begin, and how many each has.

    A record without a value stays in the occasion before it. Without a `column`, each subject has one occasion.
    """
    present, labels = data.kind > 0, np.zeros(data.time.shape) if column is None else column_of(data, column)[1]
    records = pd.DataFrame({"subject": np.nonzero(present)[0], "label": labels[present]})
    serial = records.groupby(["subject", "label"], sort=False).ngroup()
    number = np.full(data.time.shape, np.nan)
    number[present] = serial - serial.groupby(records["subject"]).transform("min")
    counts = np.nan_to_num(number).max(axis=1).astype(int) + 1
    if counts.max() > MAX_OCCASIONS:
        raise DataError(
            f'{data.layout.source}, column {column}: subject "{data.ids[counts.argmax()]}" has {counts.max()} '
            f"occasions; the limit is {MAX_OCCASIONS}"
        )
    others = (it for it in data.layout.columns if it.name != _NUMBER)
    layout = dataclasses.replace(data.layout, columns=(*others, Column(_NUMBER, OVER_TIME)))
    return dataclasses.replace(data, columns=data.columns | {_NUMBER: number}, layout=layout), counts
