"""The columns that a model reads, and how they run between records."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..arrays import select
from ..data.dataset import CONSTANT, OVER_TIME, RESET, Column, Layout
from ..data.records import RESERVED
from ..data.table import Text
from ..errors import DataError, suggest
from ..model.base import Covariates


class Use(NamedTuple):
    """One way in which a model reads a column."""

    column: str  # in lower case
    asked: str  # the rule that the model gave, or ""
    rule: str  # "constant", "next", "previous" or "linear"
    labels: tuple[str, ...] | None


class Course(NamedTuple):
    """A varying covariate at a record, and on the way there, where it is `before + slope × (t − time)`."""

    at: Array
    before: Array
    slope: Array | None
    time: Array | None

    def value(self, t: Array) -> Array:
        return self.before if self.slope is None else self.before + self.slope * (t - self.time)  # type: ignore[operator]


def resolve(name: str, asked: str | None, layout: Layout, known: list[str]) -> tuple[Use, Column]:
    """What a model means by a name that is not its own. Raises if the data cannot give it."""
    column = next((column for column in layout.columns if column.name.lower() == name.lower()), None)
    if column is None and name.upper() in RESERVED:
        raise DataError(f'the model reads "{name}", a reserved column; copy it to a column of another name')
    if column is None:
        choices = suggest(name, [*known, *(column.name for column in layout.columns)])
        raise DataError(f'"{name}" is no state, definition or parameter, nor a column of {layout.source}{choices}')
    if column.why_no_covariate:
        raise DataError(column.why_no_covariate)
    if column.labels is not None and asked == "linear":
        raise DataError(column.why_not_numbers)
    if column.varies == OVER_TIME and asked is None and not layout.has_dose_rows:
        raise DataError(
            f"{layout.source}: column {column.name} varies within a subject, so say how it runs between records: "
            f"linear({name}) for measurements, previous({name}) for a value that holds until changed, or next({name})"
        )
    rule = "constant" if column.varies == CONSTANT else asked or "next"
    return Use(name.lower(), asked or "", rule, column.labels), column


def present(values: Mapping[Use, Any]) -> Covariates:
    """Values as a model sees them."""
    by_name = {(use.column, use.asked): (use, value) for use, value in values.items()}

    def look_up(name: str, rule: str | None) -> Any:
        use, value = by_name[name.lower(), rule or ""]
        return value if use.labels is None else Text(value, use.labels, name, f"column {name} holds text")

    return Covariates(look_up)


def course(rule: str, values: Array, time: Array, kind: Array) -> Course:
    """Fill in a column, NaN where missing, from the nearest records that have a value, if possible in one period."""

    def nearest(reverse: bool) -> tuple[Array, Array, Array]:
        def carry_on(held: Any, record: Any) -> Any:
            value, t, reset = record
            if not reverse:
                held = (*held[:2], held[2] & ~reset)
            found = select(jnp.isnan(value), held, (value, t, np.True_))
            return (*found[:2], found[2] & ~reset) if reverse else found, found

        nothing = np.float64(np.nan), np.float64(0), np.False_
        return lax.scan(carry_on, nothing, (values, time, kind & RESET > 0), reverse=reverse)[1]

    (last, last_time, has_last), (coming, coming_time, has_coming) = nearest(False), nearest(True)
    previous = jnp.where(has_last | (~has_coming & ~jnp.isnan(last)), last, coming)
    upcoming = jnp.where(has_coming, coming, previous)
    previous, upcoming = jnp.where(kind > 0, previous, 0.0), jnp.where(kind > 0, upcoming, 0.0)

    def earlier(array: Array) -> Array:
        return jnp.concatenate([array[:1], array[:-1]])

    if rule == "next":
        return Course(upcoming, upcoming, None, None)
    if rule == "previous":
        return Course(previous, earlier(previous), None, None)
    gap = coming_time - earlier(last_time)
    sloped = earlier(has_last) & has_coming & (gap > 0) & (kind & RESET == 0)
    slope = jnp.where(sloped, (upcoming - earlier(previous)) / jnp.where(sloped, gap, 1.0), 0.0)
    at = upcoming + slope * (time - coming_time)
    return Course(at, at, slope, time)
