"""A model whose inputs are polynomials between one record and the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ..errors import ModelError, suggest
from ..model.base import Covariates, Dosing, Model, State
from ..model.parameter import Parameter
from .curves import Form

CLOCK = ("input: begin", "input: pace")  # the last record's time, and 1 over the time to the next


def node_names(form: Form) -> list[str]:
    return [f"{form.name}: node {k}" for k in range(form.nodes)]


def level_name(form: Form) -> str:
    return f"{form.name}: level"


class WithInputs(Model):
    """`present` holds what `Stepwise` gives each record for itself."""

    model: Model
    present: dict[str, Any]
    forms: tuple[Form, ...] = eqx.field(static=True)
    moving: bool = eqx.field(static=True)  # if not, the inputs are constant, to show what else depends on time

    @classmethod
    def of(cls, model: Model, forms: Sequence[Form], moving: bool = True) -> "WithInputs":
        names = [*CLOCK, *(name for form in forms for name in (*node_names(form), level_name(form)))]
        return cls(model, dict.fromkeys(names, Parameter(0.0, fixed=True)), tuple(forms), moving)

    def _input(self, form: Form, t: Array) -> Array:
        values = [self.present[name] for name in node_names(form)]
        s = (t - self.present[CLOCK[0]]) * self.present[CLOCK[1]] if self.moving else 0.0
        if form.nodes == 1:
            f = values[0] + 0 * s  # it changes from record to record, so it must not be taken for a constant
        else:
            r = 1 - s
            f = r * r * r * values[0] + 3 * s * r * r * values[1] + 3 * s * s * r * values[2] + s * s * s * values[3]
        return self.present[level_name(form)] * (jnp.exp(f) if form.is_log else f)

    def _seen(self, t: Array | None, covariates: Covariates) -> Covariates:
        forms = {form.name: form for form in self.forms}

        def look_up(name: str, rule: str | None) -> Any:
            if name not in forms:
                return covariates.look_up(name, rule)
            if t is None:
                raise ModelError(f"the input {name} can act on rates and outputs, but not on initial values or doses")
            return self._input(forms[name], t)

        return Covariates(look_up)

    def initial(self, covariates: Covariates) -> Mapping[str, Any]:
        return self.model.initial(self._seen(None, covariates))

    def rates(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        rates = dict(self.model.rates(t, state, self._seen(t, covariates)))
        for form in self.forms:
            if (into := form.compartment) is not None:
                if into not in rates:
                    raise ModelError(f'input {form.name}: there is no compartment "{into}"{suggest(into, rates)}')
                rates[into] = rates[into] + self._input(form, t)
        return rates

    def outputs(self, t: Array, state: State, covariates: Covariates) -> Mapping[str, Any]:
        return self.model.outputs(t, state, self._seen(t, covariates))

    def dosing(self, t: Array, covariates: Covariates) -> Mapping[str, Dosing]:
        return self.model.dosing(t, self._seen(None, covariates))

    def breakpoints(self, covariates: Covariates) -> Sequence[Any]:
        return self.model.breakpoints(self._seen(None, covariates))
