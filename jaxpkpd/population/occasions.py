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
from ..errors import DataError, suggest
from ..model.base import Covariates, Dosing, Model, State
from ..objective.space import LINEAR, LOG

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


def numbered(data: Data, column: str | None) -> tuple[Data, np.ndarray]:
    """`data` with each subject's occasions numbered in the order in which they begin, and how many each has.

    A record without a value stays in the occasion before it. Without a `column`, each subject has one occasion.
    """
    labels = np.zeros(data.time.shape)
    if column is not None:
        columns = {it.name.lower(): it for it in data.layout.columns}
        if column.lower() not in columns:
            choices = suggest(column, (it.name for it in columns.values()))
            raise DataError(f'{data.layout.source}: there is no column "{column}" for the occasions{choices}')
        if problem := columns[column.lower()].why_no_covariate:
            raise DataError(problem)
        labels = np.broadcast_to(data.columns[column.lower()].reshape(len(data), -1), data.time.shape)
    present = data.kind > 0
    records = pd.DataFrame({"subject": np.nonzero(present)[0], "label": labels[present]})
    records["label"] = records.groupby("subject")["label"].ffill().groupby(records["subject"]).bfill()
    serial = records.groupby(["subject", "label"], sort=False).ngroup()
    number = np.full(data.time.shape, np.nan)
    number[present] = serial - serial.groupby(records["subject"]).transform("min")
    counts = np.nan_to_num(number).max(axis=1).astype(int) + 1
    if counts.max() > MAX_OCCASIONS:
        raise DataError(
            f'{data.layout.source}, column {column}: subject "{data.ids[counts.argmax()]}" has {counts.max()} '
            f"occasions; the limit is {MAX_OCCASIONS}"
        )
    layout = dataclasses.replace(data.layout, columns=(*data.layout.columns, Column(_NUMBER, OVER_TIME)))
    return dataclasses.replace(data, columns=data.columns | {_NUMBER: number}, layout=layout), counts
