"""Checking a model against a data set by calling each of its methods once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..data.dataset import Layout
from ..data.table import Text
from ..errors import DataError, ModelError, listed, suggest
from ..model.base import Covariates, Dosing, Model
from ..model.parameter import Skeleton
from .covariates import Use, resolve

MAX_STATES = 500


class Findings(NamedTuple):
    states: tuple[str, ...]
    outputs: tuple[str, ...]
    uses: tuple[Use, ...]
    dosing: dict[str, set[str]]  # by state, the settings that the model gives
    lags: frozenset[int]  # the parameters that are a lag as they stand


def explore(skeleton: Skeleton, names: Sequence[str], shapes: Sequence[Any], layout: Layout) -> Findings:
    uses: dict[Use, None] = {}
    states: list[str] = []
    outputs: list[str] = []
    dosing: dict[str, set[str]] = {}
    lags: set[int] = set()

    resolved = functools.cache(lambda name, rule: resolve(name, rule, layout, [*names, *states]))

    def look_up(name: str, rule: str | None) -> Any:
        use, column = resolved(name, rule)
        uses[use] = None
        return jnp.zeros(()) if use.labels is None else Text(jnp.zeros(()), use.labels, name, column.why_not_numbers)

    def call_all(values: Sequence[Any]) -> None:
        model, covariates, t = skeleton.build(values), Covariates(look_up), jnp.zeros(())
        if not isinstance(model, Model):
            raise ModelError(
                f"the model must come from from_equations or derive from Model, not be a {type(model).__name__}"
            )
        states.extend(_scalars("initial", model.initial(covariates)))
        if len(states) > MAX_STATES:
            raise ModelError(f"the model has {len(states)} states; the limit is {MAX_STATES}")
        state = dict.fromkeys(states, t)
        if unmatched := set(_scalars("rates", model.rates(t, state, covariates))) ^ set(states):
            raise ModelError(
                f"initial and rates must name the same states, but only one has {listed(sorted(unmatched))}"
            )
        outputs.extend(_scalars("outputs", model.outputs(t, state, covariates)))
        if both := set(outputs) & set(states):
            raise ModelError(f"{listed(sorted(both))} is both a state and an output; states are reported anyway")
        for name, given in model.dosing(t, covariates).items():
            if name not in states or not isinstance(given, Dosing):
                raise ModelError(f'dosing must give a Dosing for a state, but has "{name}"{suggest(name, states)}')
            dosing[name] = set(
                _scalars("dosing", {key: value for key, value in vars(given).items() if value is not None})
            )
            lags.update(i for i, value in enumerate(values) if value is given.lag)
        model.breakpoints(covariates)

    jax.eval_shape(call_all, list(shapes))
    return Findings(tuple(states), tuple(outputs), tuple(uses), dosing, frozenset(lags))


def _scalars(method: str, result: Any) -> list[str]:
    if not hasattr(result, "items"):
        raise ModelError(f"{method} must return a dict from names to scalars, not a {type(result).__name__}")
    for name, value in result.items():
        if jnp.shape(+value if isinstance(value, Text) else value):
            raise ModelError(
                f'{method} must give a scalar for "{name}", not shape {jnp.shape(value)}; '
                "a model is written for one subject, and per_subject(values) gives each its own value"
            )
    return list(result)


def target_of(label: str, states: tuple[str, ...], layout: Layout) -> int:
    numbered = {str(i + 1): i for i in range(len(states))} | {name.lower(): i for i, name in enumerate(states)}
    if label in states or label.lower() in numbered:
        return states.index(label) if label in states else numbered[label.lower()]
    choices = listed((f"{i + 1} ({name})" for i, name in enumerate(states)), 20) or "none"
    raise DataError(
        f'{layout.source}, column CMT: a dose goes into "{label}", but the model\'s compartments are {choices}'
    )
